"""Turns each row's choice into tensors, once, outside any compiled graph.

A plan is a series of stages, each applied to every row at once. A row's ablations, clamps and
norm-preserving additions take a stage each. Its plain additions follow, one stage for each kind of position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.runtime.arithmetic import Edit
from steerwrap.runtime.choice import Terms
from vector_hub import Positions, SteeringError

Placement = tuple[torch.device, torch.dtype]
Stage = list[Terms]  # for each row, the terms that the stage applies
GatedEdits = tuple[tuple[Edit, int | None], ...]  # each edit with the index of its gate, if it needs one


class Outline(NamedTuple):
    """What a compiled graph depends on, besides the batch's shape and the patched layers."""

    general_stages: int = 0
    add_stages: int = 1
    gated: bool = False


@dataclass(frozen=True)
class Plan:
    rows: tuple[Terms, ...]
    outline: Outline
    positions: tuple[tuple[Positions, ...], ...]  # [stages][rows]
    is_positional: bool
    is_uniform: bool  # every row has the same terms
    shifts: dict[int, Tensor]  # by layer, where all there is to do is to add one tensor to every token
    lean: dict[int, GatedEdits]  # by layer, only the work that changes something: for eager code
    padded: dict[int, GatedEdits]  # the whole outline on every layer, so that one graph serves every choice


@torch.inference_mode(False)  # a plan may be used again in a training step
def build_plan(rows: Sequence[Terms], placements: Mapping[int, Placement], width: int, least: Outline) -> Plan:
    """`placements` lists the patched layers. The plan's outline is no smaller than `least`."""
    stages, general = stages_of(rows, least)
    positions = tuple(map(stage_positions, stages))
    gated = [any(kind != "all" for kind in kinds) for kinds in positions]
    outline = Outline(general, len(stages) - general, least.gated or any(gated))
    same_rows = all(row == rows[0] for row in rows)

    lean: dict[int, GatedEdits] = {}
    padded: dict[int, GatedEdits] = {}
    for index, stage in enumerate(stages):
        vectors = [term.vector for terms in stage for term in terms]
        used = {layer for vector in vectors for layer in vector.directions}
        projects, rescales = any(v.operator != "add" for v in vectors), any(v.preserve_norm for v in vectors)
        tables = stage_tables(stage, list(placements), width, is_general=index < general)
        for layer, edit in _place(tables, placements).items():
            padded[layer] = (*padded.get(layer, ()), (edit, index if outline.gated else None))
            if layer in used:
                wanted = zip(edit, (True, projects, projects, rescales), strict=True)
                parts = [(part[:1] if same_rows else part) if needed else None for part, needed in wanted]  # type: ignore[index]
                lean[layer] = (*lean.get(layer, ()), (Edit._make(parts), index if gated[index] else None))
    shifts = {
        layer: edit.shift
        for layer, ((edit, gate), *others) in lean.items()
        if same_rows and not others and gate is None and edit.unit is edit.keep_norm is None
    }
    return Plan(tuple(rows), outline, positions, any(gated), same_rows, shifts, lean, padded)


def stages_of(rows: Sequence[Terms], least: Outline) -> tuple[list[Stage], int]:
    """The stages in order, and how many at the start are more than plain additions."""
    general = _stages([[(t,) for t in row if not t.vector.is_plain_add] for row in rows], least.general_stages)
    return general + _stages([_adds_by_positions(row) for row in rows], least.add_stages), len(general)


def stage_positions(stage: Stage) -> tuple[Positions, ...]:
    return tuple(terms[0].vector.positions if terms else "all" for terms in stage)


def _adds_by_positions(row: Terms) -> list[Terms]:
    groups: dict[Positions, Terms] = {}
    for term in row:
        if term.vector.is_plain_add:
            groups[term.vector.positions] = (*groups.get(term.vector.positions, ()), term)
    return list(groups.values())


def _stages(rows: list[list[Terms]], least: int) -> list[Stage]:
    count = max(least, *map(len, rows))
    return [[row[index] if index < len(row) else () for row in rows] for index in range(count)]


def stage_tables(stage: Stage, layers: list[int], width: int, *, is_general: bool) -> Edit:
    """A stage's tensors for all layers, each `[layers, rows, 1, ...]`."""
    slot = {layer: index * len(stage) for index, layer in enumerate(layers)}
    terms = [(row, term) for row, row_terms in enumerate(stage) for term in row_terms]
    cells = torch.tensor([slot[n] + row for row, term in terms for n in term.vector.directions], dtype=torch.long)
    directions = torch.cat([torch.empty(0, width), *(term.vector.directions.stacked() for _, term in terms)])
    counts = torch.tensor([len(term.vector.directions) for _, term in terms], dtype=torch.long)

    def by_cell(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(counts)[:, None]

    def table(values: Tensor) -> Tensor:
        flat = values.new_zeros(len(layers) * len(stage), values.shape[1]).index_add_(0, cells, values)
        return flat.view(len(layers), len(stage), 1, values.shape[1])

    shift = table(directions * by_cell([t.scale * (t.vector.operator != "ablate") for _, t in terms]))
    if not is_general:
        return Edit(shift)
    return Edit(
        shift,
        unit=table(torch.nn.functional.normalize(directions, dim=1)),
        erase=table(by_cell([t.scale * (t.vector.operator != "add") for _, t in terms])),
        keep_norm=table(by_cell([t.vector.preserve_norm for _, t in terms])).bool(),
    )


def _place(tables: Edit, placements: Mapping[int, Placement]) -> dict[int, Edit]:
    """Split the tables by layer, with one transfer for each device."""
    edits = {}
    for device, dtype in set(placements.values()):
        # Only a plain shift is applied in the model's own precision.
        cast = tables if tables.unit is not None else Edit(tables.shift.to(dtype))
        if not all(part is None or part.isfinite().all() for part in cast):
            raise SteeringError(f"Strength times weight overflows {dtype}: the result isn't finite. Lower it.")
        parts = [part.to(device, non_blocking=device.type == "cuda").unbind() for part in cast if part is not None]
        for index, layer in enumerate(placements):
            if placements[layer] == (device, dtype):
                edits[layer] = Edit(*(part[index] for part in parts))
    return edits
