"""The logit lens: a vector read as if it were the last block's output."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from steerwrap.data.tokens import Tokenizer
from steerwrap.display.plotting import literal, new_figure
from steerwrap.runtime.runner import Runner
from vector_hub import SteeringVector
from vector_hub.config import whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class LogitLens:
    """By layer, the tokens that the vector raises most, and those that it lowers most."""

    top: dict[int, list[str]]
    bottom: dict[int, list[str]]

    def plot(self) -> Figure:
        columns = len(next(iter(self.top.values())))
        figure, panels = new_figure(rows=2, size=(1 + 1.25 * columns, 0.9 + 0.25 * len(self.top)))
        for axes, side, colour in zip(panels, ("top", "bottom"), ("darkred", "navy"), strict=True):
            for row, tokens in enumerate(getattr(self, side).values()):
                for column, token in enumerate(tokens):
                    axes.text(column, row, literal(ascii(token)[1:-1][:16]), color=colour, va="center", size=9)
            axes.set_yticks(range(len(self.top)), list(self.top))
            axes.set(
                title=f"{side} tokens",
                ylabel="layer",
                xticks=[],
                xlim=(-0.1, columns),
                ylim=(-0.7, len(self.top) - 0.3),
            )
        return figure


def logit_lens(model: nn.Module, tokenizer: Tokenizer, vector: SteeringVector, *, top: int = 10) -> LogitLens:
    """The tokens that a vector raises and lowers most, read through the model's own final norm and head.

    Args:
        model: A loaded model.
        tokenizer: Its tokenizer.
        vector: The vector to read.
        top: How many tokens to give at each end, for each layer.
    """
    with Runner.of(model) as runner:
        runner.decoder.check_vector(vector)
        unit = torch.nn.functional.normalize(vector.directions.stacked(), dim=1) * (-1 if vector.strength < 0 else 1)
        # v and −v share the head's bias, which favours common tokens and says nothing of the vector.
        raised, lowered = runner.unembed(torch.cat([unit, -unit]) * vector.width**0.5).chunk(2)
    scores = (raised - lowered)[:, : len(tokenizer)]
    count = min(whole_number(top, "top", minimum=1), scores.shape[1])

    def tokens(largest: bool) -> dict[int, list[str]]:
        rows = scores.topk(count, largest=largest).indices.tolist()
        decoded = (tokenizer.batch_decode([[token] for token in row]) for row in rows)
        return dict(zip(vector.layers, decoded, strict=True))

    return LogitLens(tokens(True), tokens(False))
