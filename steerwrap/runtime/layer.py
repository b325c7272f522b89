"""The module that steers one block's output, and the per-call state that it reads."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from steerwrap.blocks import UnsupportedModelError, hidden_of, placement, with_hidden
from steerwrap.runtime.arithmetic import Edit, apply
from steerwrap.runtime.plan import Placement, Plan
from steerwrap.threads import current
from vector_hub import SteeringError


class Owner(Protocol):
    name: str

    def call_for_lone_block(self) -> "Call | None": ...
    def replan(self) -> None: ...


class Call(NamedTuple):
    """The steering of one call, fixed when it begins."""

    owner: Owner
    plan: Plan
    shape: tuple[int, ...] | None = None  # (rows, tokens) of this forward pass, where known
    gates: Tensor | None = None  # [stages, rows, tokens], for this forward pass
    prompt_gates: Tensor | None = None  # [stages, rows, prompt + 1], for a whole `generate`
    generating: bool = False


class SteeringLayer(nn.Module):
    """A steered block's child. It has no parameters or buffers, so checkpoints don't change."""

    def __init__(self, owner: Owner, index: int, block: nn.Module) -> None:
        super().__init__()
        self.owner = owner
        self.index = index
        self.placement: Placement = placement(block)
        self.training = block.training

    def after(self, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = block_forward(*args, **kwargs)
        call = current.call
        # The commonest case, one plain shift for every token, costs a single addition.
        if not is_dynamo_compiling() and call is not None and call.owner is self.owner:
            shift = call.plan.shifts.get(self.index)
            if shift is not None and type(output) is Tensor and output.dtype is shift.dtype:
                try:
                    return torch.add(output, shift)
                except RuntimeError:  # the block has moved to another device
                    pass
        if "steering" in kwargs:
            raise SteeringError("steering= goes to the whole model's forward or generate, not to a part of it.")
        return with_hidden(output, self.forward(hidden_of(output)))

    def forward(self, hidden: Tensor) -> Tensor:
        call = current.call
        if call is None or call.owner is not self.owner:
            call = None if current.suspended else self.owner.call_for_lone_block()
        if call is None:
            return hidden
        edits = call.plan.padded if is_dynamo_compiling() else call.plan.lean
        for edit, gate in edits.get(self.index, ()):
            rows, _, width = edit.shift.shape
            shape = hidden.shape
            if gate is None and len(shape) == 3 and shape[2] == width and rows in (1, shape[0]):
                hidden = apply(edit, hidden)
            else:
                hidden = self._apply_by_token(edit, gate, call, hidden)
        return hidden

    def _apply_by_token(self, edit: Edit, gate: int | None, call: Call, hidden: Tensor) -> Tensor:
        """The general case: chosen positions, several beams a row, or several streams a token."""
        rows, width = len(call.plan.rows), edit.shift.shape[2]
        if hidden.shape[-1] != width:
            raise SteeringError(f"The vector has width {width}, but {self.owner.name} has {hidden.shape[-1]}.")
        if gate is None and call.plan.is_uniform:
            edit = Edit._make([None if part is None else part[:1] for part in edit])
            return apply(edit, hidden.reshape(1, -1, width)).view(hidden.shape)
        # Some models put their streams first, which a batch of just the wrong size would hide.
        lines_up = hidden.shape[:2] == call.shape and not (hidden.ndim == 4 and hidden.shape[1:3] == call.shape)
        if call.shape is None or not lines_up or (gate is not None and call.gates is None):
            raise UnsupportedModelError(
                f"{self.owner.name}'s blocks return {tuple(hidden.shape)}, which doesn't line up with the "
                "input's rows and tokens. Only one choice for the whole call, with positions='all', can steer it."
            )
        # A row's beams are adjacent, so they can share its tensors as more tokens of that row.
        steered = apply(edit, hidden.reshape(rows, -1, width)).view(hidden.shape)
        if gate is None or call.gates is None:
            return steered
        chosen = call.gates[gate].to(hidden.device)
        return torch.where(chosen.view(*call.shape, *[1] * (hidden.ndim - 2)), steered, hidden)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the block through `.to()`, `.cuda()` and `.half()`."""
        moved = fn(torch.empty(0, device=self.placement[0], dtype=self.placement[1]))
        if (moved.device, moved.dtype) != self.placement and not moved.is_meta:
            self.placement = moved.device, moved.dtype
            self.owner.replan()
        return self

    def extra_repr(self) -> str:
        return f"layer={self.index}"
