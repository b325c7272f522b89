"""The OpenAI-compatible routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from openai import BaseModel
from openai.types import Model
from starlette.exceptions import HTTPException

from steerwrap.runtime.choice import weights_of
from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.limits import Busy
from steerwrap.serving.local.protocol import FORMS, ChatRequest, CompletionRequest
from steerwrap.serving.local.responses import Reply, error_response, failure_response
from steerwrap.serving.local.rows import Piece
from vector_hub import SteeringError

_CLIENT_LEFT = 499


def create_api(engine: Engine, model_name: str) -> FastAPI:
    """The application to mount at /v1. `model_name` is the unsteered model's."""
    api = FastAPI(openapi_url=None)  # its pages of documentation load scripts from other sites
    started = int(time.time())
    models = {
        name: Model(id=name, object="model", created=started, owned_by="steerwrap").to_dict()
        for name in (model_name, *engine.vectors)
    }

    def check_model(name: str, status: int) -> None:
        if name not in models:
            raise HTTPException(status, f"Unknown model {name[:100]!r}. The models are {list(models)[:20]}.")

    @api.get("/models")
    async def list_models() -> object:
        return {"object": "list", "data": list(models.values())}

    @api.get("/models/{name:path}")
    async def get_model(name: str) -> object:
        check_model(name, 404)
        return models[name]

    @api.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await respond(body, request)

    @api.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        return await respond(body, request)

    async def respond(body: ChatRequest | CompletionRequest, request: Request) -> Response:
        check_model(body.model, 400)
        engine.check_room()
        weights = weights_of(body.weights(model_name), engine.vectors)  # so not the playground visitors' own
        row = await asyncio.to_thread(engine.prepare, body.given(), weights, body.sampling())
        reply = Reply(row, body.model, is_chat=isinstance(body, ChatRequest))
        if body.stream:
            events = _events(engine, reply, with_usage=body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        pieces = await _unless_the_client_leaves(engine, reply, request)
        if pieces is None:
            return Response(status_code=_CLIENT_LEFT)
        return Response(_json(reply.whole(pieces)), media_type="application/json")

    for kind in (SteeringError, Busy, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(kind, _refusal)
    return api


async def _events(engine: Engine, reply: Reply, *, with_usage: bool) -> AsyncIterator[str]:
    is_first = True
    try:
        async with aclosing(engine.pieces(reply.row)) as pieces:
            async for piece in pieces:
                yield f"data: {_json(reply.chunk(piece, is_first=is_first))}\n\n"
                is_first = False
    except Exception as error:  # the status has been sent, so clients look for errors among the events
        yield f"data: {bytes(failure_response(error).body).decode()}\n\n"
        return
    if with_usage:
        yield f"data: {_json(reply.usage_chunk())}\n\n"
    yield "data: [DONE]\n\n"


async def _unless_the_client_leaves(engine: Engine, reply: Reply, request: Request) -> list[Piece] | None:
    async def collect() -> list[Piece]:
        return [piece async for piece in engine.pieces(reply.row)]

    # The body has been read, so the only message still to come is the disconnection.
    writing, leaving = asyncio.create_task(collect()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((writing, leaving), return_when=asyncio.FIRST_COMPLETED)
        return writing.result() if writing.done() else None
    finally:
        writing.cancel()
        leaving.cancel()


def _json(response: BaseModel) -> str:
    return response.to_json(indent=None, warnings=False)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if not isinstance(error, RequestValidationError):
        return failure_response(error)
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return error_response(400, "The body must be a JSON object, sent as application/json. " + first["msg"])
    path, problem = list(map(str, first["loc"][1:])), first["msg"]
    if first["type"] == "extra_forbidden":
        problem = "This server doesn't support that setting"
    elif field := next((part for part in path if part in FORMS), None):
        path, problem = path[: path.index(field) + 1], FORMS[field]
    return error_response(400, f"{'.'.join(path):.100}: {problem}.", f"{path[0]:.100}")
