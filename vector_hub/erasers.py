"""The tensors of an "erase" vector: on each layer, k rows to read, k rows to write and k targets."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vector_hub.config import whole_number
from vector_hub.directions import MAX_VALUES, Directions
from vector_hub.errors import SteeringError

MAX_RANK = 32


class Eraser(NamedTuple):
    """Gives h − s·Σ(h·r − t)·w, over its rows.

    Args:
        reads: The rows r, as `[k, width]`.
        writes: The rows w, as `[k, width]`.
        targets: The numbers t, as `[k]`.
    """

    reads: Tensor
    writes: Tensor
    targets: Tensor


class Erasers(Mapping[int, Eraser]):
    """`{layer: Eraser}`. Lookups return copies, so that nothing can change a vector in use."""

    @torch.inference_mode(False)  # inference tensors would be unusable in a later training step
    def __init__(self, erasers: Mapping[int, Any]) -> None:
        if not isinstance(erasers, Mapping) or not erasers:
            raise SteeringError("directions must be a non-empty mapping of layer to Eraser.")
        checked = {whole_number(layer, "A layer", minimum=0): _checked(each, layer) for layer, each in erasers.items()}
        self._by_layer = dict(sorted(checked.items()))
        if sum(part.numel() for eraser in checked.values() for part in eraser) > MAX_VALUES:
            raise SteeringError(f"A vector is limited to {MAX_VALUES:,} values over all its layers.")
        self.rank = max(len(eraser.targets) for eraser in checked.values())
        self.directions = Directions({layer: eraser.writes[0] for layer, eraser in checked.items()})
        self.width = self.directions.width

    def __getitem__(self, layer: int) -> Eraser:
        return Eraser._make(part.clone() for part in self._by_layer[layer])

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_layer)

    def __len__(self) -> int:
        return len(self._by_layer)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Erasers):
            return NotImplemented
        return self._shapes() == other._shapes() and torch.equal(self.flattened(), other.flattened())

    def flattened(self) -> Tensor:
        """Every number: each layer's reads, writes and targets, in order of layer."""
        return torch.cat([part.flatten() for eraser in self._by_layer.values() for part in eraser])

    def _shapes(self) -> dict[int, torch.Size]:
        return {layer: eraser.reads.shape for layer, eraser in self._by_layer.items()}


def _checked(parts: Any, layer: int) -> Eraser:
    if not isinstance(parts, tuple) or len(parts) != len(Eraser._fields):
        raise SteeringError(
            f"operator='erase' takes an Eraser(reads, writes, targets) for layer {layer}, and not one direction. "
            "steerwrap.erase makes such a vector from pairs."
        )
    try:
        reads, writes, targets = (
            torch.as_tensor(part, dtype=torch.float32, device="cpu").detach().contiguous().clone() for part in parts
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteeringError(f"The eraser at layer {layer} isn't made of arrays of numbers: {error}") from error
    if reads.ndim != 2 or writes.shape != reads.shape or targets.shape != reads.shape[:1]:
        shapes = [tuple(part.shape) for part in (reads, writes, targets)]
        raise SteeringError(f"The eraser at layer {layer} needs shapes [k, width], [k, width] and [k], not {shapes}.")
    if not 1 <= len(targets) <= MAX_RANK:
        raise SteeringError(f"An eraser has 1 to {MAX_RANK} rows, and the one at layer {layer} has {len(targets)}.")
    if not all(part.norm().isfinite() for part in (reads, writes, targets)):
        raise SteeringError(f"The eraser at layer {layer} is not finite: it holds NaN or infinity.")
    return Eraser(reads, writes, targets)
