"""Past the prompt, every step of one `generate` is steered alike. So that is worked out once, and kept."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steerwrap.runtime.inputs import Inputs

if TYPE_CHECKING:
    from steerwrap.runtime.layer import Call


@dataclass
class SteadyStep:
    prompt_columns: int
    call: Call | None = None

    def covers(self, inputs: Inputs) -> bool:
        """Whether a pass is over one new token a row. A static cache counts on the device, so it never seems to be."""
        tokens = inputs.tokens()
        if tokens is None or tokens.shape[1] != 1 or not hasattr(inputs.cache(), "get_seq_length"):
            return False
        if self.call is not None and self.call.shape != tokens.shape[:2]:
            return False
        cached = inputs.cached_tokens()
        return isinstance(cached, int) and cached >= self.prompt_columns

    def keep(self, call: Call) -> Call:
        self.call = call._replace(row_shifts=_row_shifts(call))
        return self.call


def _row_shifts(call: Call) -> dict[int, Tensor]:
    """For each layer that only adds: its stages' sum, `[rows, 1, width]`, with zeros where they are masked or shut."""
    if call.shape is None or call.gate_pass is not None:
        return {}
    rows, shifts = call.shape[0], {}
    for layer, steps in call.plan.eager_steps.items():
        if all(step.edit.is_plain_add for step in steps) and not (call.watch and layer in call.watch.layers):
            parts = []
            for edit, mask in steps:
                (shift,) = edit.tensors
                if len(shift) != rows:  # a row's beams are adjacent
                    shift = shift.repeat_interleave(rows // len(shift), 0)
                if mask is not None and call.masks is not None:
                    shift = torch.where(call.masks[mask, :, :, None].to(shift.device), shift, 0)
                parts.append(shift)
            shifts[layer] = sum(parts[1:], parts[0])
    return shifts
