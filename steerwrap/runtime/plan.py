"""Turns each row's choice into tensors on the model's devices, once, outside any compiled graph."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.models.blocks import Placement
from steerwrap.runtime.choice import Terms
from steerwrap.runtime.gates import Gates
from steerwrap.runtime.operators import Edit
from steerwrap.runtime.stages import PLAIN_ADD, Stage, StageCounts, arrange, erased_rank
from vector_hub import Positions, SteeringError


class Step(NamedTuple):
    """One stage's work on one layer."""

    edit: Edit
    mask: int | None  # the index of the stage's token mask, or None to steer every token


@dataclass(frozen=True)
class GraphShape:
    """What a compiled graph depends on, besides the batch's shape and the patched layers."""

    stages: StageCounts = field(default_factory=lambda: {PLAIN_ADD: 1})
    has_masks: bool = False
    erased_rank: int = 1


@dataclass(frozen=True)
class Plan:
    rows: tuple[Terms, ...]
    shape: GraphShape
    positions: tuple[tuple[Positions, ...], ...]  # [stages][rows]
    is_positional: bool  # some row has a gate, or positions other than "all"
    gates: Gates | None
    skips_sinks: Tensor | None  # [stages, rows, 1], or None if no stage needs a mask
    is_uniform: bool  # every row has the same terms
    shifts: dict[int, Tensor]  # for the layers where all there is to do is to add one tensor to every token
    eager_steps: dict[int, list[Step]]  # by layer, only the work that changes something
    compiled_steps: dict[int, list[Step]]  # every stage on every layer, so that one graph serves every choice

    def reading(self, layers: Collection[int]) -> Plan:
        """The plan for a call in which probes read these layers, which therefore can't take the short cut."""
        return replace(self, shifts={layer: shift for layer, shift in self.shifts.items() if layer not in layers})

    def without_sinks(self, masks: Tensor | None, sinks: Tensor) -> Tensor | None:
        """Token masks `[stages, rows, tokens]`, or every token, less the sinks in the stages that skip them."""
        if self.skips_sinks is None:
            return masks
        skips = self.skips_sinks.to(sinks.device)
        if len(sinks) % skips.shape[1]:  # only token healing, which is uniform, runs other rows than it was given
            skips = skips[:, :1]
        allowed = ~(skips.repeat_interleave(len(sinks) // skips.shape[1], dim=1) & sinks)  # a row's beams are adjacent
        return allowed if masks is None else masks.to(allowed.device) & allowed


@torch.inference_mode(False)  # a plan may be used again in a training step
def build_plan(rows: Sequence[Terms], placements: Mapping[int, Placement], width: int, at_least: GraphShape) -> Plan:
    """`placements` lists the patched layers."""
    rank = max([at_least.erased_rank, *map(erased_rank, rows)])
    stages = arrange(rows, at_least.stages, rank)
    positions = tuple(stage.positions for stage in stages)
    is_positional = [any(stage.gates) or any(each != "all" for each in stage.positions) for stage in stages]
    needs_mask = [positional or any(stage.skips_sinks) for positional, stage in zip(is_positional, stages, strict=True)]
    shape = GraphShape(dict(Counter(stage.kind for stage in stages)), at_least.has_masks or any(needs_mask), rank)
    is_uniform = all(row == rows[0] for row in rows)

    eager_steps: dict[int, list[Step]] = {}
    compiled_steps: dict[int, list[Step]] = {}
    for index, stage in enumerate(stages):
        steered_layers = {layer for vector in stage.vectors for layer in vector.directions}
        preserves_norm = any(vector.preserve_norm for vector in stage.vectors)
        for layer, edit in _edits(stage, placements, width).items():
            compiled_steps.setdefault(layer, []).append(Step(edit, index if shape.has_masks else None))
            if layer in steered_layers:
                trimmed = edit if preserves_norm else Edit(edit.operator, edit.tensors)
                trimmed = trimmed.first_row() if is_uniform else trimmed
                eager_steps.setdefault(layer, []).append(Step(trimmed, index if needs_mask[index] else None))

    shifts = {}
    for layer, (step, *others) in eager_steps.items():
        if is_uniform and not others and step.mask is None and step.edit.is_plain_add:
            shifts[layer] = step.edit.tensors[0]
    skips_sinks = gates = None
    if shape.has_masks and placements:
        device = next(iter(placements.values())).device
        skips_sinks = torch.tensor([stage.skips_sinks for stage in stages], device="cpu")[:, :, None].to(device)
        if any(gate for stage in stages for gate in stage.gates):
            gates = Gates.of(stages, width, device)
    plan = Plan(
        rows=tuple(rows),
        shape=shape,
        positions=positions,
        is_positional=any(is_positional),
        gates=gates,
        skips_sinks=skips_sinks,
        is_uniform=is_uniform,
        shifts=shifts,
        eager_steps=eager_steps,
        compiled_steps=compiled_steps,
    )
    return plan if gates is None else plan.reading(gates.read_layers)


def plan_adding(shifts: Mapping[int, Tensor]) -> Plan:
    """A plan that adds tensors which may carry gradients. Each is `[width]`, or `[rows, tokens or 1, width]`."""
    steps = {
        layer: [Step(Edit("add", (shift if shift.ndim == 3 else shift[None, None],)), None)]
        for layer, shift in shifts.items()
    }
    return replace(build_plan([()], {}, 1, GraphShape()), eager_steps=steps, compiled_steps=steps)


def _edits(stage: Stage, placements: Mapping[int, Placement], width: int) -> dict[int, Edit]:
    """The stage's edit for each layer, with one transfer for each device."""
    tables = stage.tables(list(placements), width)
    edits = {}
    for device, dtype in set(placements.values()):
        # Only plain addition is done in the model's own precision.
        converted = [table.to(dtype) for table in tables] if stage.kind.is_plain_add else tables
        if not all(table.isfinite().all() for table in converted):
            raise SteeringError(f"Strength times weight overflows {dtype}: the result isn't finite. Lower it.")
        by_layer = [table.to(device, non_blocking=device.type == "cuda").unbind() for table in converted]
        for index, layer in enumerate(placements):
            if placements[layer] == (device, dtype):
                edits[layer] = stage.kind.edit([table[index] for table in by_layer])
    return edits
