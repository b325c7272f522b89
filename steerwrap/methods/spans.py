"""Stretches of text to train on, and the model's predictions over them."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.data.texts import Pair, Question, Text
from steerwrap.data.tokens import DEFAULT_MAX_LENGTH, Encoder, pad_rows, padding_inputs, shared_prefix
from steerwrap.runtime.runner import Runner
from vector_hub import SteeringError

SPAN = 32  # tokens scored in each text
_CONTEXT = 192  # tokens kept before them


class Span(NamedTuple):
    tokens: list[int]
    start: int  # the first token that is scored


class Spans:
    """A batch of spans. Its tensors have one row for each scored token."""

    def __init__(self, runner: Runner, spans: Sequence[Span]) -> None:
        self.runner = runner
        ids, mask = pad_rows([span.tokens for span in spans], left=True)
        self._ids, self._mask = runner.placed(ids), mask.to(runner.device)
        self._lengths = torch.tensor([len(span.tokens) - span.start for span in spans], device=runner.device)
        self._count = count = max(1, int(self._lengths.max()))
        scored = torch.arange(count, 0, -1, device=runner.device) <= self._lengths[:, None]  # [spans, count]
        if not scored.any():
            raise SteeringError("The texts are too short to train on: they need two or more tokens.")
        self._owners, self._places = scored.nonzero(as_tuple=True)
        self.targets = self._ids[:, -count:][scored][:, None]

    def logits(self) -> Tensor:
        inputs = padding_inputs(self._mask[:, :-1])
        logits = self.runner.logits(self._ids[:, :-1], last=self._count, **inputs).to(self.runner.device)
        return logits.flatten(0, 1).index_select(0, self._owners * self._count + self._places)

    def uses(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For candidates `[scored tokens, k]`: how often each came earlier, and how often after the same token."""
        window = self._ids.masked_fill(self._mask == 0, -1)[self._owners, -self._count - 1 : -1]
        places = self._places[:, None]
        earlier = window.masked_fill(torch.arange(self._count, device=window.device) > places, -1)
        same = tokens[:, :, None] == earlier[:, None]
        follows = earlier[:, None, :-1] == window.gather(1, places)[:, None]
        return same.sum(2), (same[:, :, 1:] & follows).sum(2)

    def means(self, values: Tensor) -> Tensor:
        """From one value a scored token to one a span."""
        return values.new_zeros(len(self._lengths)).index_add(0, self._owners, values) / self._lengths.clamp_min(1)


def text_span(encoder: Encoder, text: Text, rng: random.Random) -> Span:
    """A chat's last message, or a stretch of a string."""
    (row,) = encoder.encode([encoder.render(text)])
    if row.start:
        return _after_context(encoder, row.tokens, row.start)
    tokens, lead = row.tokens[:DEFAULT_MAX_LENGTH], len(encoder.leading_tokens)
    skipped = rng.randint(0, max(0, len(tokens) - lead - SPAN))
    tokens = tokens[:lead] + tokens[lead + skipped :][:SPAN]
    return Span(tokens, min(2, max(1, len(tokens) - 1)))  # the first token is a sink, and predicts badly


def pair_spans(encoder: Encoder, pair: Pair | Question) -> list[Span]:
    """Each side's content, from where the two part."""
    sides = encoder.encode(encoder.render_pair(pair))
    shared = len(shared_prefix([side.tokens for side in sides]))
    return [_after_context(encoder, tokens, min(max(shared, start), len(tokens) - 1)) for tokens, start, _ in sides]


def _after_context(encoder: Encoder, tokens: list[int], start: int) -> Span:
    start = max(1, start)
    dropped = max(0, start - min(_CONTEXT, (encoder.decoder.context or DEFAULT_MAX_LENGTH) - SPAN))
    return Span(tokens[:1] + tokens[1 + dropped : start + SPAN], start - dropped)
