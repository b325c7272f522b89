"""One request as a row of a batch: how it samples, what it has written, and when it ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.sampling import choose_tokens, uniform_draws

_CONTEXT_TOKENS = 4  # of the prompt, since some tokenizers drop the space that a text begins with


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop: Sequence[str] = ()
    seed: int | None = None


class Piece(NamedTuple):
    """What one new token adds. Its text is empty while that could be half a character, or begin a stop string."""

    text: str
    scores: Mapping[str, float]  # each probe's running score
    finish_reason: Literal["stop", "length"] | None


Event = Piece | Exception


@dataclass(eq=False, kw_only=True)
class Row:
    tokenizer: Tokenizer
    prompt: list[int]
    continues_prompt: bool  # False for a chat's reply, which is a text of its own
    weights: Mapping[str, float]
    sampling: Sampling
    max_tokens: int
    listener: Callable[[Event], object] = lambda event: None
    has_ended: bool = False  # any thread may set it, to cancel
    tokens: list[int] = field(default_factory=list)
    _sent: int = 0  # characters

    def __post_init__(self) -> None:
        seed = torch.Generator().seed() if self.sampling.seed is None else self.sampling.seed % 2**64
        self._draws = uniform_draws(self.max_tokens, 1, seed)
        self._context = self.prompt[-_CONTEXT_TOKENS:] if self.continues_prompt else []
        self._context_length = len(self._decoded(self._context))

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always the one chosen."""
        sampling = self.sampling
        return not (sampling.temperature or sampling.frequency_penalty or sampling.presence_penalty)

    def choose(self, logits: Tensor) -> Tensor:
        """The next token. It depends only on this row's own seed, whatever else is in the batch."""
        sampling = self.sampling
        if self.tokens and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(self.tokens, device=logits.device).bincount(minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if not sampling.temperature:
            return logits.argmax()
        draw = self._draws[len(self.tokens)].to(logits.device)
        return choose_tokens(
            logits[None], draw, top_k=sampling.top_k, top_p=sampling.top_p, temperature=sampling.temperature
        )[0]

    def add(self, token: int, scores: Mapping[str, float], *, is_end_token: bool) -> None:
        self.tokens.append(token)
        written = self.tokens[:-1] if is_end_token else self.tokens
        text = self._decoded(self._context + written)[self._context_length :]
        stops = [index for stop in self.sampling.stop if (index := text.find(stop)) >= 0]
        reason: Literal["stop", "length"] | None = None
        if stops or is_end_token:
            reason, text = "stop", text[: min(stops, default=None)]
        elif len(self.tokens) == self.max_tokens:
            reason = "length"
        else:
            text = self._settled(text)
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        if reason:
            self.has_ended = True
        self.listener(Piece(new, scores, reason))

    def fail(self, error: Exception) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.listener(error)

    def _decoded(self, tokens: list[int]) -> str:
        return self.tokenizer.batch_decode([tokens], skip_special_tokens=True, clean_up_tokenization_spaces=False)[0]

    def _settled(self, text: str) -> str:
        """Without the end that a later token could still change or take back."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        starts = (size for stop in self.sampling.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(starts, default=0)]
