"""Figures that need no display, and show users' text as it is."""

from typing import TYPE_CHECKING, Any

from vector_hub.errors import require_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(columns: int = 1, rows: int = 1, size: tuple[float, float] = (6, 4)) -> tuple[Figure, list[Any]]:
    """A figure and its axes, each of `size` inches. Save it with `figure.savefig(path)`."""
    require_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def literal(text: object) -> str:
    """Text that matplotlib won't read as mathematics."""
    return str(text).replace("$", r"\$")
