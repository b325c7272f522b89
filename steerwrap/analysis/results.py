"""Results that are one or more numbers for each layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from steerwrap.display.plotting import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Curves(dict[str, dict[int, float]]):
    """`{name: {layer: value}}`."""

    def __init__(self, quantity: str, curves: dict[str, dict[int, float]]) -> None:
        super().__init__(curves)
        self.quantity = quantity

    def plot(self) -> Figure:
        figure, (axes,) = new_figure()
        lines = [axes.plot(list(curve), list(curve.values()), marker=".")[0] for curve in self.values()]
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set(xlabel="layer", ylabel=self.quantity)
        axes.locator_params(axis="x", integer=True)
        axes.legend(lines, [literal(name) for name in self])
        return figure


@dataclass(frozen=True)
class DimensionMap:
    """`pooled` is `[layers, bins]`: the largest magnitude in each bin, as a share of that layer's norm."""

    top: dict[int, list[int]]
    pooled: Tensor
    width: int

    def plot(self) -> Figure:
        figure, (axes,) = new_figure()
        layers = list(self.top)
        extent = (0, self.width, -0.5, len(layers) - 0.5)
        image = axes.imshow(self.pooled, aspect="auto", origin="lower", extent=extent, interpolation="nearest")
        rows = range(0, len(layers), 1 + len(layers) // 16)
        axes.set_yticks(rows, [layers[row] for row in rows])
        axes.set(xlabel="dimension", ylabel="layer")
        figure.colorbar(image, label="largest magnitude / the layer's norm")
        return figure
