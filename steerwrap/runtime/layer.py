"""The module that steers one block's output, and the per-call state that it reads."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from steerwrap.models import internals
from steerwrap.models.blocks import Placement, hidden_of, placement, with_hidden
from steerwrap.models.decoder import Decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.patching import Patch
from steerwrap.models.threads import current
from steerwrap.runtime.gates import Decision, GatePass
from steerwrap.runtime.monitor import Watch
from steerwrap.runtime.operators import apply_edit
from steerwrap.runtime.plan import Plan, Step
from steerwrap.runtime.steady import SteadyStep
from vector_hub import SteeringError

CHILD_NAME = "steering"


class Call(NamedTuple):
    """The steering of one call, fixed when it begins."""

    owner: Layers
    plan: Plan
    shape: tuple[int, ...] | None = None  # (rows, tokens) of this forward pass, where known
    masks: Tensor | None = None  # [stages, rows, tokens], for this forward pass
    prompt_masks: Tensor | None = None  # [stages, rows, prompt + 1], for a whole `generate`
    generating: bool = False
    decision: Decision | None = None  # the gates, for a whole `generate`
    gate_pass: GatePass | None = None  # their part in this forward pass
    watch: Watch | None = None  # a monitor's
    steady: SteadyStep | None = None  # for a whole `generate`
    row_shifts: dict[int, Tensor] | None = None  # by layer, all that this forward pass must do there


class Layers:
    """A model's steering layers. They act during a `Call` that names this object as its owner."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.name = decoder.name
        self.layers: dict[int, SteeringLayer] = {}
        self.patches: list[Patch] = []

    def placements(self, indices: Iterable[int]) -> dict[int, Placement]:
        """Of the patched blocks, and of these."""
        known = {index: layer.placement for index, layer in self.layers.items()}
        return known | {index: placement(self.decoder.blocks[index]) for index in set(indices) - known.keys()}

    def patch(self, indices: Iterable[int]) -> None:
        """Give each of these blocks a steering layer, unless it has one."""
        for index in set(indices) - self.layers.keys():
            block = self.decoder.blocks[index]
            self.layers[index] = layer = SteeringLayer(self, index, block)
            if not isinstance(block, nn.Sequential):  # which would run its new child a second time
                internals.set_child(block, CHILD_NAME, layer)
            self.patches.append(Patch.apply(block, "forward", layer.run_block))

    def unpatch(self) -> None:
        for patch in self.patches:
            patch.undo()
        for index in self.layers:
            internals.set_child(self.decoder.blocks[index], CHILD_NAME, None)
        self.layers, self.patches = {}, []

    def call_for_lone_block(
        self, index: int, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        """The steering of a block that was given these arguments, and gave `hidden`, outside any call."""
        return None

    def replan(self) -> None:
        """Called when a block has moved to another device or precision."""


class SteeringLayer(internals.ConversionObserver):
    """A steered block's child. It has no parameters or buffers, so checkpoints don't change."""

    def __init__(self, owner: Layers, index: int, block: nn.Module) -> None:
        super().__init__()
        self.owner = owner
        self.index = index
        self.placement = placement(block)
        self.training = block.training

    def run_block(self, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the block's `forward`."""
        output = block_forward(*args, **kwargs)
        call = current.call
        # The commonest cases, one plain shift for every token or for each row, cost a single addition.
        if not is_dynamo_compiling() and call is not None and call.owner is self.owner and type(output) is Tensor:
            shift = call.plan.shifts.get(self.index)
            if shift is None and call.row_shifts:
                shift = call.row_shifts.get(self.index)
                if shift is not None and shift.shape != output.shape:
                    shift = None
            if shift is not None and output.dtype is shift.dtype:
                try:
                    return torch.add(output, shift)
                except RuntimeError:  # the block has moved to another device
                    pass
        if "steering" in kwargs:
            raise SteeringError("steering= goes to the whole model's forward or generate, not to a part of it.")
        hidden = hidden_of(output)
        if call is None or call.owner is not self.owner:
            call = None if current.suspended else self.owner.call_for_lone_block(self.index, hidden, args, kwargs)
        return output if call is None else with_hidden(output, self.forward(hidden, call))

    def forward(self, hidden: Tensor, call: Call) -> Tensor:
        if call.watch is not None:
            call.watch.read(self.index, hidden)
        if call.gate_pass is not None:
            call.gate_pass.read(self.index, hidden)
        steps = call.plan.compiled_steps if is_dynamo_compiling() else call.plan.eager_steps
        for step in steps.get(self.index, ()):
            rows, _, width = step.edit.tensors[0].shape
            shape = hidden.shape
            if step.mask is None and len(shape) == 3 and shape[2] == width and rows in (1, shape[0]):
                hidden = apply_edit(step.edit, hidden)
            else:
                hidden = self._apply_by_token(step, call, hidden)
        return hidden

    def _apply_by_token(self, step: Step, call: Call, hidden: Tensor) -> Tensor:
        """The general case: chosen positions, several beams a row, or several streams a token."""
        rows, _, width = step.edit.tensors[0].shape
        if hidden.shape[-1] != width:
            raise SteeringError(f"The vector has width {width}, but {self.owner.name} has {hidden.shape[-1]}.")
        if step.mask is None and call.plan.is_uniform:
            return apply_edit(step.edit.first_row(), hidden.reshape(1, -1, width)).view(hidden.shape)
        # Some models put their streams first, which a batch of just the wrong size would hide.
        has_streams_first = hidden.ndim == 4 and hidden.shape[1:3] == call.shape
        lines_up = hidden.shape[:2] == call.shape and not has_streams_first
        is_one_choice = has_streams_first and call.plan.is_uniform and not call.plan.is_positional
        if is_one_choice and hidden.shape[:2] != call.shape:
            return torch.stack([self._apply_by_token(step, call, stream) for stream in hidden])
        if call.shape is None or not lines_up or (step.mask is not None and call.masks is None):
            raise UnsupportedModelError(
                f"{self.owner.name}'s blocks return {tuple(hidden.shape)}, which doesn't line up with the "
                "input's rows and tokens. Only plain addition at positions='all', one choice a call, can steer it."
            )
        # A row's beams are adjacent, so they can share its tensors as more tokens of that row.
        steered = apply_edit(step.edit, hidden.reshape(rows, -1, width)).view(hidden.shape)
        if step.mask is None or call.masks is None:
            return steered
        mask = call.masks[step.mask].to(hidden.device)
        if call.gate_pass is not None:
            mask = call.gate_pass.narrow(mask, step.mask, self.index)
        return torch.where(mask.view(*call.shape, *[1] * (hidden.ndim - 2)), steered, hidden)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> None:
        moved = convert(torch.empty(0, device=self.placement.device, dtype=self.placement.dtype))
        if (moved.device, moved.dtype) != self.placement and not moved.is_meta:
            self.placement = Placement(moved.device, moved.dtype)
            self.owner.replan()

    def extra_repr(self) -> str:
        return f"layer={self.index}"
