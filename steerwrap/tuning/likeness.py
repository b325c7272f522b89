"""The default measure of effect: how much a text resembles the data, as the unsteered model reads both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from steerwrap.extraction.batches import Packer
from steerwrap.extraction.capture import Example, capture
from steerwrap.extraction.tokens import Encoder
from steerwrap.probing import Probe
from steerwrap.tuning.data import Data
from vector_hub import SteeringError

_LENGTH = 128


@dataclass(frozen=True)
class Likeness:
    """A text's place on the line from neutral or negative text (0) to the data (1), in a middle layer."""

    layer: int
    zero: Tensor
    slope: Tensor

    @classmethod
    def of(cls, probe: Probe, encoder: Encoder, data: Data, neutral: list[list[int]]) -> "Likeness":
        layer = probe.decoder.depth * 2 // 3
        short = Encoder(encoder.tokenizer, probe.decoder, _LENGTH)

        def mean(rows: list[list[int]]) -> Tensor:
            examples = [Example(row, min(1, len(row) - 1)) for row in rows]
            return capture(Packer(probe), examples, [probe.decoder.blocks[layer]], transform=_unit).mean()[0].float()

        if data.kind == "texts":
            target, zero = mean(short.encode_cut([short.render(text) for text in data.items])), mean(neutral)
        else:
            sides = zip(*data.items, strict=True)
            target, zero = (mean(encoder.encode_cut([encoder.render(text) for text in side])) for side in sides)
        # A few dimensions are many times larger than the rest, and would decide the score alone.
        spread = _unit(probe.states([layer], torch.tensor(neutral))[layer][:, 1:].flatten(0, 1)).var(0).cpu()
        slope = (target - zero) / (spread + spread.median())
        if not (size := slope @ (target - zero)) > 0:
            raise SteeringError("The two sides of every pair are identical, so there is no effect to measure.")
        return cls(layer, zero, slope / size)

    def __call__(self, states: Tensor) -> Tensor:
        """From `[texts, tokens, width]` to one score a text."""
        return (_unit(states).mean(1).cpu() - self.zero) @ self.slope


def _unit(states: Tensor) -> Tensor:
    return torch.nn.functional.normalize(states.float(), dim=-1)
