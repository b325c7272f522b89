"""The requests that the server takes. Any other setting is refused, so that none is ever ignored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from steerwrap.data.texts import Chat, message
from steerwrap.serving.choices import ARGUMENT, asked_weights
from steerwrap.serving.local.rows import Sampling
from vector_hub import SteeringError

# The values at which a setting asks for nothing. Many clients always send these, even for unsupported settings.
_IDLE: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "logit_bias": [{}],
    "metadata": [{}],
    "min_p": [0, 0.0],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],  # of which there are none
    "repetition_penalty": [1, 1.0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "tool_choice": ["none"],
    "tools": [[]],
    "top_k": [0, -1],
}
# For fields that take several forms, where pydantic's own message speaks only of the first.
FORMS = {
    "stop": "Give a string or up to 16 of them, each of 1 to 256 characters",
    "prompt": "Give one prompt, as a string or a list of token ids",
    "content": "Give a string, or a list of text parts. Only text is supported",
}

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_settings(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and not _is_idle(name, value)}


def _is_idle(name: str, value: object) -> bool:
    return any(type(value) is type(idle) and value == idle for idle in _IDLE.get(name, ()))  # since 0 == False


class StreamOptions(_Strict):
    include_usage: bool = False


class Request(_Strict):
    model: str
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # a label for the caller's own records
    steering: Any = None
    vllm_xargs: dict[str, Any] = {}

    def sampling(self) -> Sampling:
        settings = self.model_dump(include=set(Sampling.__dataclass_fields__))
        settings["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        return Sampling(**settings)

    def weights(self, base_model: str) -> Mapping[str, Any]:
        if strays := sorted(self.vllm_xargs.keys() - {ARGUMENT}):
            raise SteeringError(f"vllm_xargs takes only {ARGUMENT!r} here, and not {strays[0]!r}.")
        by_model = None if self.model == base_model else {self.model: 1.0}
        choices = [each for each in (by_model, self.steering, self.vllm_xargs.get(ARGUMENT)) if each is not None]
        if len(choices) > 1:
            raise SteeringError(
                f"Choose the steering in one way: by the model's name, or with the model {base_model!r} and either "
                "steering or vllm_xargs."
            )
        return asked_weights({ARGUMENT: choices[0]} if choices else None)


class CompletionRequest(Request):
    prompt: str | list[int] | Annotated[list[str | list[int]], Field(max_length=1)]

    def given(self) -> str | list[int]:
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        return first if isinstance(first, str | list) else self.prompt  # type: ignore[return-value]


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    annotations: Annotated[list[object], Field(max_length=0)] = []  # a reply that a client sends back has this


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    def sampling(self) -> Sampling:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise SteeringError("max_tokens and max_completion_tokens differ. Give one of them.")
        return replace(super().sampling(), max_tokens=self.max_tokens or self.max_completion_tokens)

    def given(self) -> Chat:
        chat = []
        for each in self.messages:
            content = each.content if isinstance(each.content, str) else "\n".join(part.text for part in each.content)
            chat.append(message("system" if each.role == "developer" else each.role, content))
        return chat
