"""The default measure of effect: how much a text resembles the data, as the unsteered model reads both."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steerwrap.data.dataset import Dataset
from steerwrap.data.texts import Text
from steerwrap.evaluation.replies import reply_states
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Sums
from steerwrap.extraction.stream import Example
from steerwrap.extraction.texts import encoded_texts
from vector_hub import SteeringError

_LENGTH = 128


@dataclass(frozen=True)
class Likeness:
    """A text's place on the line from neutral or negative text (0) to the data (1), in a middle layer."""

    layer: int
    zero: Tensor
    slope: Tensor

    @classmethod
    def of(cls, reader: Reader, data: Dataset, neutral: list[list[int]]) -> Likeness:
        layer, encoder = reader.decoder.depth * 2 // 3, reader.encoder

        def mean(rows: list[tuple[list[int], int]]) -> Tensor:
            examples = [
                Example(tokens[: start + _LENGTH], min(max(1, start), len(tokens) - 1)) for tokens, start in rows
            ]
            return reader.reduce(examples, [layer], Sums(1, transform=_unit)).mean()[0].float()

        def encoded(texts: Sequence[Text]) -> list[tuple[list[int], int]]:
            return [(row.tokens, row.start) for row, _ in encoded_texts(encoder, texts, "mean")]

        if data.kind == "texts":
            target, zero = mean(encoded(data.items)), mean([(tokens, 0) for tokens in neutral])
        else:
            sides = zip(*data.items, strict=True)
            target, zero = (mean(encoded(side)) for side in sides)
        # A few dimensions are many times larger than the rest, and would decide the score alone.
        neutral_states = reader.runner.states([layer], torch.tensor(neutral))[layer]
        spread = _unit(neutral_states[:, 1:].flatten(0, 1)).var(0).cpu()
        slope = (target - zero) / (spread + spread.median())
        if not (size := slope @ (target - zero)) > 0:
            raise SteeringError("The two sides of every pair are identical, so there is no effect to measure.")
        return cls(layer, zero, slope / size)

    def of_replies(self, reader: Reader, prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        """One score for each."""
        scores = torch.empty(len(replies))
        for indices, states in reply_states(reader, prompts, replies, [self.layer]):
            by_reply = _unit(states[self.layer]).cpu().split([len(replies[index]) for index in indices])
            scores[indices] = (torch.stack([each.mean(0) for each in by_reply]) - self.zero) @ self.slope
        return scores


def _unit(states: Tensor) -> Tensor:
    return torch.nn.functional.normalize(states.float(), dim=-1)
