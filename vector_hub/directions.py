"""A vector's tensors: one direction a layer, checked once and never changed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vector_hub.config import whole_number
from vector_hub.errors import SteeringError

MAX_VALUES = 2**24  # 64 MiB of float32: 1,024 layers of width 16,384


class Directions(Mapping[int, Tensor]):
    """`{layer: 1-D float32 tensor}`. Lookups return copies, so that nothing can change a vector in use."""

    @torch.inference_mode(False)  # inference tensors would be unusable in a later training step
    def __init__(self, directions: Mapping[int, Any]) -> None:
        if not isinstance(directions, Mapping) or not directions:
            raise SteeringError("directions must be a non-empty mapping of layer to 1-D tensor.")
        rows = {whole_number(layer, "A layer", minimum=0): _row(v, layer) for layer, v in directions.items()}
        widths = sorted({len(row) for row in rows.values()})
        if len(widths) > 1:
            raise SteeringError(f"Every layer must have the same width, but there are widths {widths}.")
        if len(rows) * widths[0] > MAX_VALUES:
            raise SteeringError(f"A vector is limited to {MAX_VALUES:,} values over all its layers.")
        self._rows = {layer: index for index, layer in enumerate(sorted(rows))}
        self._matrix = torch.stack([rows[layer] for layer in self._rows])  # [layers, width]
        for layer, finite in zip(self._rows, self._matrix.norm(dim=1).isfinite().tolist(), strict=True):
            if not finite:
                raise SteeringError(f"The direction at layer {layer} is not finite: it holds NaN or infinity.")

    def __getitem__(self, layer: int) -> Tensor:
        return self._matrix[self._rows[layer]].clone()

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Directions):
            return NotImplemented
        return self._rows == other._rows and torch.equal(self._matrix, other._matrix)

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def width(self) -> int:
        return self._matrix.shape[1]

    def stacked(self) -> Tensor:
        """A copy of every direction as `[layers, width]`, in order of layer."""
        return self._matrix.clone()


def _row(values: Any, layer: int) -> Tensor:
    try:
        row = torch.as_tensor(values, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteeringError(f"The direction at layer {layer} isn't an array of numbers: {error}") from error
    if row.ndim != 1 or not len(row) or row.is_complex():
        raise SteeringError(
            f"The direction at layer {layer} must be 1-D and real, but is {row.dtype} of shape {tuple(row.shape)}."
        )
    return row.float()
