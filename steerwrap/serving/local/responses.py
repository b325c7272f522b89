"""Replies and errors, in the `openai` package's own types."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from fastapi.responses import JSONResponse
from openai import BaseModel
from openai.types import Completion, CompletionChoice, CompletionUsage, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessage, chat_completion
from openai.types.chat import chat_completion_chunk as chunks

from steerwrap.serving.local.limits import Busy
from steerwrap.serving.local.rows import Piece, Row
from vector_hub import SteeringError


class Reply:
    """One request's response, whole or in chunks."""

    def __init__(self, row: Row, model: str, *, is_chat: bool) -> None:
        self.row = row
        self.is_chat = is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self.header: dict[str, Any] = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, pieces: Sequence[Piece]) -> BaseModel:
        text, reason = "".join(piece.text for piece in pieces), pieces[-1].finish_reason or "stop"
        fields: dict[str, Any] = self.header | _scores(pieces) | {"usage": self._usage()}
        if not self.is_chat:
            choice = CompletionChoice(index=0, text=text, finish_reason=reason)
            return Completion(object="text_completion", choices=[choice], **fields)
        written = ChatCompletionMessage(role="assistant", content=text)
        choices = [chat_completion.Choice(index=0, message=written, finish_reason=reason)]
        return ChatCompletion(object="chat.completion", choices=choices, **fields)

    def chunk(self, piece: Piece, *, is_first: bool) -> BaseModel:
        if not self.is_chat:  # its type demands a reason, which only the last chunk has
            choice = CompletionChoice.model_construct(index=0, text=piece.text, finish_reason=piece.finish_reason)
            return self._chunk([choice], **_scores([piece]))
        delta = chunks.ChoiceDelta(content=piece.text)
        if is_first:
            delta.role = "assistant"
        return self._chunk([chunks.Choice(index=0, delta=delta, finish_reason=piece.finish_reason)], **_scores([piece]))

    def usage_chunk(self) -> BaseModel:
        return self._chunk([], usage=self._usage())

    def _chunk(self, choices: list[Any], **fields: Any) -> BaseModel:
        if self.is_chat:
            return ChatCompletionChunk(object="chat.completion.chunk", choices=choices, **self.header, **fields)
        return Completion(object="text_completion", choices=choices, **self.header, **fields)

    def _usage(self) -> CompletionUsage:
        given, written = len(self.row.prompt), len(self.row.tokens)
        return CompletionUsage(prompt_tokens=given, completion_tokens=written, total_tokens=given + written)


def _scores(pieces: Sequence[Piece]) -> dict[str, Any]:
    by_probe = {name: [piece.scores[name] for piece in pieces] for name in pieces[0].scores}
    return {"probe_scores": by_probe} if by_probe else {}


def error_response(status: int, message: str, param: str | None = None) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = ErrorObject(message=message.encode(errors="replace").decode(), type=kind, param=param, code=None)
    return JSONResponse({"error": error.to_dict()}, status, {"Retry-After": "1"} if status == 503 else None)


def failure_response(error: Exception) -> JSONResponse:
    if isinstance(error, SteeringError | Busy):
        return error_response(400 if isinstance(error, SteeringError) else 503, str(error))
    return error_response(500, "The server failed on this request. Its log has the cause.")
