"""Arranges every row's terms into stages. A stage is one operator, applied to all rows at once.

A row's plain additions with the same positions and gate share one stage, and so do its erasures. Each other term has
its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.runtime.choice import Term, Terms
from steerwrap.runtime.operators import OPERATORS, Edit, Erase
from vector_hub import Positions, SteeringVector
from vector_hub.probe import Gate


class StageKind(NamedTuple):
    operator: str
    is_plain_add: bool = False

    @classmethod
    def of(cls, vector: SteeringVector) -> StageKind:
        return cls(vector.operator, vector.is_plain_add)

    def edit(self, tensors: Sequence[Tensor]) -> Edit:
        """An edit from one layer's part of each of a stage's tables."""
        if self.is_plain_add:
            return Edit(self.operator, tuple(tensors))
        return Edit(self.operator, tuple(tensors[:-1]), preserve_norm=tensors[-1])


PLAIN_ADD = StageKind("add", is_plain_add=True)
StageCounts = Mapping[StageKind, int]


class Stage(NamedTuple):
    kind: StageKind
    rows: list[Terms]  # what the stage applies to each row, which may be nothing
    rank: int

    @property
    def vectors(self) -> list[SteeringVector]:
        return [term.vector for terms in self.rows for term in terms]

    @property
    def positions(self) -> tuple[Positions, ...]:
        """Each row's."""
        return tuple(terms[0].vector.positions if terms else "all" for terms in self.rows)

    @property
    def gates(self) -> tuple[Gate | None, ...]:
        """Each row's."""
        return tuple(terms[0].vector.gate if terms else None for terms in self.rows)

    @property
    def skips_sinks(self) -> tuple[bool, ...]:
        """For each row. A tuple of positions steers just the tokens that it names, sinks or not."""
        return tuple(
            bool(terms) and not self.kind.is_plain_add and not isinstance(terms[0].vector.positions, tuple)
            for terms in self.rows
        )

    def tables(self, layers: Sequence[int], width: int) -> list[Tensor]:
        """The operator's tensors, each `[layers, rows, rank, ...]`.

        Unless the stage is plain addition, one more follows, which says where the norm is preserved.
        """
        operator = OPERATORS[self.kind.operator]
        shape = len(layers), len(self.rows), self.rank
        tables = [torch.zeros(*shape, each, dtype=torch.float32, device="cpu") for each in operator.widths(width)]
        index_of = {layer: index for index, layer in enumerate(layers)}
        for row, terms in enumerate(self.rows):
            places = [torch.tensor([index_of[layer] for layer in term.vector.layers], device="cpu") for term in terms]
            parts = [operator.tensors(*term) for term in terms]
            if isinstance(operator, Erase) and len(terms) > 1:
                spread = [_on_every_layer(*each, len(layers)) for each in zip(parts, places, strict=True)]
                parts, places = [operator.together(spread)], [torch.arange(len(layers), device="cpu")]
            for tensors, indices in zip(parts, places, strict=True):
                for table, tensor in zip(tables, tensors, strict=True):
                    table[:, row, : tensor.shape[1]].index_add_(0, indices, tensor)
        if self.kind.is_plain_add:
            return tables
        preserves = [bool(terms) and terms[0].vector.preserve_norm for terms in self.rows]
        return [*tables, tables[0].new_tensor(preserves)[None, :, None, None].repeat(len(layers), 1, 1, 1)]


def erased_rank(terms: Terms) -> int:
    """The most rows that these terms erase on one layer."""
    return sum(vector.erasers.rank for vector, _ in terms if vector.erasers)


def arrange(rows: Sequence[Terms], at_least: StageCounts, rank: int) -> list[Stage]:
    """The stages in the order in which they apply. Empty ones make up the counts in `at_least`.

    The tables of an "erase" stage have room for `rank` rows.
    """
    stages = []
    for kind in (*map(StageKind, OPERATORS), PLAIN_ADD):
        groups = [_groups(row, kind) for row in rows]
        own_rank = rank if kind.operator == "erase" else 1
        for index in range(max(at_least.get(kind, 0), *map(len, groups))):
            stages.append(Stage(kind, [own[index] if index < len(own) else () for own in groups], own_rank))
    return stages


def _groups(row: Terms, kind: StageKind) -> list[Terms]:
    """The row's terms of this kind, one group for each stage that they need."""
    alike: dict[object, list[Term]] = {}
    for number, term in enumerate(row):
        vector = term.vector
        if StageKind.of(vector) == kind:
            joins = vector.operator in ("add", "erase") and not vector.preserve_norm
            alike.setdefault((vector.positions, vector.gate) if joins else number, []).append(term)
    return [tuple(group) for group in alike.values()]


def _on_every_layer(tensors: Sequence[Tensor], indices: Tensor, layers: int) -> list[Tensor]:
    return [each.new_zeros(layers, *each.shape[1:]).index_copy(0, indices, each) for each in tensors]
