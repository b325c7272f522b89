"""The operators: what steering does to a hidden state h, given a direction v, its unit vector u, a target t
and a scale s.

To add one, write its class here, and put it in `OPERATORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from vector_hub import SteeringVector

_LEAST_INDEPENDENCE = 0.02


class Operator(ABC):
    """One class builds the tensors and applies them, for `SteeredModel`, the library's own passes and vLLM.

    Tensors that are all zero must leave h as it is: they stand in the rows and layers that have nothing to do.
    """

    @abstractmethod
    def widths(self, width: int) -> tuple[int, ...]:
        """The last dimension of each of its tensors."""

    @abstractmethod
    def tensors(self, vector: SteeringVector, scale: float) -> tuple[Tensor, ...]:
        """What `apply` needs, in float32. Each is `[the vector's layers, its rank, width or 1]`."""

    @abstractmethod
    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        """Steer `hidden`, which is `[rows, tokens, width]`. The tensors' first dimension is now the rows, or 1."""


class Add(Operator):
    """h + s·v"""

    def widths(self, width: int) -> tuple[int, ...]:
        return (width,)

    def tensors(self, vector: SteeringVector, scale: float) -> tuple[Tensor, ...]:
        return (scale * _directions(vector),)

    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        (shift,) = tensors
        return hidden + shift


class Ablate(Operator):
    """h − s·(h·u)·u"""

    def widths(self, width: int) -> tuple[int, ...]:
        return width, width

    def tensors(self, vector: SteeringVector, scale: float) -> tuple[Tensor, ...]:
        unit = normalize(_directions(vector), dim=-1)
        return unit, scale * unit

    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        unit, scaled_unit = tensors
        return hidden - _projection(hidden, unit) * scaled_unit


class Clamp(Operator):
    """h + s·(t − h·u)·u"""

    def widths(self, width: int) -> tuple[int, ...]:
        return width, width, 1

    def tensors(self, vector: SteeringVector, scale: float) -> tuple[Tensor, ...]:
        directions = _directions(vector)
        unit = normalize(directions, dim=-1)
        targets = directions.norm(dim=-1, keepdim=True)
        for layer, target in vector.targets.items():
            targets[vector.layers.index(layer)] = target
        return unit, scale * unit, targets

    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        unit, scaled_unit, target = tensors
        return hidden + (target - _projection(hidden, unit)) * scaled_unit


class Cap(Clamp):
    """h − s·max(0, h·u − t)·u"""

    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        unit, scaled_unit, target = tensors
        return hidden - (_projection(hidden, unit) - target).relu() * scaled_unit


class Erase(Operator):
    """h − s·Σ(h·r − t)·w, over k rows r to read and w to write"""

    def widths(self, width: int) -> tuple[int, ...]:
        return width, width, 1

    def tensors(self, vector: SteeringVector, scale: float) -> tuple[Tensor, ...]:
        erasers = (vector.erasers or {}).values()
        reads, writes, targets = (pad_sequence(list(part), batch_first=True) for part in zip(*erasers, strict=True))
        return reads, scale * writes, targets[..., None]

    def apply(self, hidden: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        reads, scaled_writes, targets = tensors
        with torch.autocast(hidden.device.type, enabled=False):
            return hidden - (hidden @ reads.mT - targets.mT) @ scaled_writes

    @staticmethod
    def together(parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """The tensors of several vectors, on the same layers, as one's.

        One after another, each would bring back some of what the last had erased. So their edits are solved for at
        once, with each reading the state as the others leave it.
        """
        reads, writes, targets = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
        owners = torch.cat([reads.new_full(part[0].shape[1:2], number) for number, part in enumerate(parts)])
        couplings = (reads @ writes.mT) * (owners[:, None] != owners) + torch.ones_like(owners).diag()
        # Vectors that erase much the same thing share the work, where an exact inverse would blow their difference up.
        return reads, torch.linalg.pinv(couplings, atol=_LEAST_INDEPENDENCE).mT @ writes, targets


# In the order in which they apply on a layer. Removals come first, so that they never erase an addition.
OPERATORS: dict[str, Operator] = {
    "erase": Erase(),
    "ablate": Ablate(),
    "clamp": Clamp(),
    "cap": Cap(),
    "add": Add(),
}


class Edit(NamedTuple):
    """An operator with its tensors for one layer."""

    operator: str
    tensors: tuple[Tensor, ...]
    preserve_norm: Tensor | None = None  # [rows, 1, 1]: nonzero where the result is rescaled to |h|

    @property
    def is_plain_add(self) -> bool:
        return self.operator == "add" and self.preserve_norm is None

    def first_row(self) -> Edit:
        """The edit for any number of rows, where all rows are alike."""
        preserve_norm = None if self.preserve_norm is None else self.preserve_norm[:1]
        return Edit(self.operator, tuple([tensor[:1] for tensor in self.tensors]), preserve_norm)


def apply_edit(edit: Edit, hidden: Tensor) -> Tensor:
    operator = OPERATORS[edit.operator]
    if edit.is_plain_add:
        return operator.apply(hidden, (edit.tensors[0].to(hidden),))
    before = hidden.to(torch.promote_types(hidden.dtype, torch.float32))  # dot products and norms overflow float16
    after = operator.apply(before, tuple([tensor.to(before) for tensor in edit.tensors]))
    if edit.preserve_norm is not None:
        ratio = before.norm(dim=-1, keepdim=True) / after.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        after = torch.where(edit.preserve_norm.to(hidden.device) != 0, after * ratio, after)
    if hidden.dtype == torch.float16:
        limit = torch.finfo(torch.float16).max
        after = after.clamp(-limit, limit)
    return after.to(hidden.dtype)


def _directions(vector: SteeringVector) -> Tensor:
    return vector.directions.stacked()[:, None]


def _projection(hidden: Tensor, unit: Tensor) -> Tensor:
    return (hidden * unit).sum(-1, keepdim=True)  # a matrix product would lose precision under autocast
