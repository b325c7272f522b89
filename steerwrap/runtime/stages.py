"""Arranges every row's terms into stages. A stage is one operator, applied to all rows at once.

A row's plain additions with the same positions and gate are summed into one stage. Each other term has its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.runtime.choice import Term, Terms
from steerwrap.runtime.operators import OPERATORS, Edit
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
        """The operator's tensors, each `[layers, rows, ...]`.

        Unless the stage is plain addition, one more follows, which says where the norm is preserved.
        """
        blank = SteeringVector({0: torch.zeros(width, device="cpu")}, operator=self.kind.operator)
        tables = [
            tensor.new_zeros(len(layers), len(self.rows), *tensor.shape[1:]) for tensor in self._tensors(Term(blank, 0))
        ]
        index_of = {layer: index for index, layer in enumerate(layers)}
        for row, terms in enumerate(self.rows):
            for term in terms:
                indices = torch.tensor([index_of[layer] for layer in term.vector.directions], device="cpu")
                for table, tensor in zip(tables, self._tensors(term), strict=True):
                    table[:, row].index_add_(0, indices, tensor)
        return tables

    def _tensors(self, term: Term) -> tuple[Tensor, ...]:
        tensors = OPERATORS[self.kind.operator].tensors(term.vector, term.scale)
        if self.kind.is_plain_add:
            return tensors
        return *tensors, tensors[0].new_full((len(tensors[0]), 1, 1), term.vector.preserve_norm)


def arrange(rows: Sequence[Terms], at_least: StageCounts) -> list[Stage]:
    """The stages in the order in which they apply. Empty ones make up the counts in `at_least`."""
    stages = []
    for kind in (*map(StageKind, OPERATORS), PLAIN_ADD):
        groups = [_groups(row, kind) for row in rows]
        for index in range(max(at_least.get(kind, 0), *map(len, groups))):
            stages.append(Stage(kind, [own[index] if index < len(own) else () for own in groups]))
    return stages


def _groups(row: Terms, kind: StageKind) -> list[Terms]:
    """The row's terms of this kind, one group for each stage that they need."""
    terms = [term for term in row if StageKind.of(term.vector) == kind]
    if not kind.is_plain_add:
        return [(term,) for term in terms]
    alike: dict[tuple[Positions, Gate | None], list[Term]] = {}
    for term in terms:
        alike.setdefault((term.vector.positions, term.vector.gate), []).append(term)
    return [tuple(group) for group in alike.values()]
