"""Puts the API and the playground behind the guard, and runs them."""

import asyncio
import socket
from collections.abc import Mapping
from types import FrameType

import uvicorn
from fastapi import FastAPI

from steerwrap.serving.local.api import create_api
from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.guard import Guard, is_loopback
from steerwrap.serving.playground.page import mount_playground
from vector_hub import SteeringError

_SECONDS_TO_SAY_SO = 0.2  # for requests that were cut short to get their error
_SECONDS_TO_STOP = 5


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Called before the model loads, so that a mistake costs no wait."""
    if api_key is not None and not api_key.strip():
        raise SteeringError("The API key is empty.")
    if api_key is None and not is_loopback(host):
        raise SteeringError(f"Other machines could reach {host}, so it needs --api-key, or STEERWRAP_API_KEY.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Can't listen on {host} at port {port}: {error.strerror}. Try another --port.") from error


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, model_name: str, sources: Mapping[str, str], api_key: str | None = None) -> None:
        """`sources` says where each of the engine's vectors came from."""
        if model_name in engine.vectors:
            raise SteeringError(f"A vector can't have the model's own name, {model_name!r}.")
        limit = engine.limits.body_bytes
        app = FastAPI(openapi_url=None, max_body_size=limit)
        app.mount("/v1", create_api(engine, model_name))
        mount_playground(app, engine, model_name, sources)
        guarded = Guard(app, api_key, limit)
        config = uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=_SECONDS_TO_STOP)
        super().__init__(config)
        self.engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True  # uvicorn would take a second Ctrl-C as an order to cut the shutdown short

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.stop()
        await asyncio.sleep(_SECONDS_TO_SAY_SO)
        for connection in list(self.server_state.connections):  # a browser would keep its own open for ever
            connection.transport.close()
        await super().shutdown(sockets)
