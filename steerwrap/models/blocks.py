"""What any block gives and where it runs, whatever the architecture."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from steerwrap.models import internals
from steerwrap.models.errors import UnsupportedModelError


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def hidden_of(output: object) -> Tensor:
    """The hidden state in a block's output."""
    hidden = cast("list[object]", output)[0] if type(output) in (tuple, list) else output
    if not isinstance(hidden, Tensor):
        raise UnsupportedModelError(f"A block returned {type(output).__name__}, not a tensor or a plain tuple.")
    return hidden


def with_hidden[Output](output: Output, hidden: Tensor) -> Output:
    """A block's output with its hidden state replaced."""
    if isinstance(output, tuple | list):
        return type(output)((hidden, *output[1:]))
    return cast("Output", hidden)


def placement(module: nn.Module) -> Placement:
    """Where, and in what precision, a module most likely computes."""
    weights = (weight for weight in module.parameters() if weight.is_floating_point() and weight.itemsize > 1)
    weight = next(weights, None)
    if weight is None:
        return Placement(torch.device("cpu"), torch.float32)
    if weight.is_meta:  # offloaded
        return Placement(internals.execution_device(module) or torch.device("cpu"), weight.dtype)
    return Placement(weight.device, weight.dtype)
