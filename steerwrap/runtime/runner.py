"""The library's own steered passes: calibration, evaluation and training all go through the runtime's layer."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from steerwrap.models.decoder import Decoder
from steerwrap.models.replica import Replica
from steerwrap.models.threads import holding
from steerwrap.runtime.choice import resolve
from steerwrap.runtime.gates import Decision, layers_needed
from steerwrap.runtime.layer import Call, Layers
from steerwrap.runtime.plan import GraphShape, Plan, build_plan, plan_adding
from steerwrap.runtime.positions import token_masks
from vector_hub import SteeringError, SteeringVector

Candidate = SteeringVector | None  # None is the unsteered model
Mix = Candidate | tuple[SteeringVector, ...]  # several vectors apply together


def vectors_in(mix: Mix) -> tuple[SteeringVector, ...]:
    return (mix,) if isinstance(mix, SteeringVector) else mix or ()


class Runner(Replica):
    """A replica that can be steered."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.layers = Layers(decoder)

    def plan(self, mixes: Sequence[Mix]) -> Plan:
        """For one mix a row, or one for all rows."""
        vectors = [vector for mix in mixes for vector in vectors_in(mix)]
        indices = layers_needed(vectors)
        self.layers.patch(indices)
        placements = {index: self.layers.layers[index].placement for index in indices}
        rows = [tuple(term for vector in vectors_in(mix) for term in resolve(vector, {})) for mix in mixes]
        return build_plan(rows, placements, vectors[0].width if vectors else 1, GraphShape())

    def plan_adding(self, shifts: Mapping[int, Tensor]) -> Plan:
        """For shifts that may carry gradients: each `[width]`, or `[rows, tokens or 1, width]`."""
        self.layers.patch(shifts)
        return plan_adding(shifts)

    def steering(
        self, plan: Plan, position_ids: Tensor, prompt_lengths: Tensor, decision: Decision | None = None
    ) -> AbstractContextManager[Call]:
        """Steer a pass over tokens with these position ids `[rows, tokens]`, given prompts of `[rows, 1]` tokens.

        A gated plan needs its `decision`, whose last column stands for every token after the prompt.
        """
        masks = gate_pass = None
        if plan.is_positional:
            masks = token_masks(plan.positions, position_ids, prompt_lengths)
            if plan.gates is not None:
                if decision is None:
                    raise SteeringError("This call can't take a gated vector. Pass vector.replace(gate=None).")
                columns = torch.arange(position_ids.shape[1]).clamp(max=decision.shares.shape[2] - 1)
                masks, gate_pass = decision.begin_pass(columns, masks)
        masks = plan.without_sinks(masks, position_ids == 0)
        return holding(Call(self.layers, plan, tuple(position_ids.shape), masks, gate_pass=gate_pass))

    def adding(self, shifts: Mapping[int, Tensor]) -> AbstractContextManager[Call]:
        """Add these shifts to every token."""
        return holding(Call(self.layers, self.plan_adding(shifts)))
