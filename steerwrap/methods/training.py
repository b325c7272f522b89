"""The one training loop: Adam on additive shifts, with the model's weights untouched."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from steerwrap.data.prompts import general_requests
from steerwrap.display.progress import progress
from steerwrap.extraction.reader import Reader
from steerwrap.models.attention import UnfusedAttention
from vector_hub import SteeringError

Shifts = Mapping[int, Tensor]
Loss = Callable[[Shifts], Tensor]


def train_shifts(
    reader: Reader, start: Shifts, next_loss: Callable[[Shifts], Loss], *, steps: int, learning_rate: float
) -> Iterator[dict[int, Tensor]]:
    """Yield the shifts after each step. `next_loss` makes a step's loss, given the shifts so far.

    The learning rate is in units of each layer's typical coordinate, and is shared between the layers.
    """
    layers = list(start)
    units = _typical_coordinates(reader, layers)
    weights = (torch.stack(list(start.values())) / units).requires_grad_()
    optimiser = torch.optim.Adam([weights], learning_rate / len(layers), betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / steps)))

    def shifts() -> dict[int, Tensor]:
        return dict(zip(layers, weights * units, strict=True))

    for _ in progress("Training", range(steps)):
        loss = next_loss(shifts())
        with torch.enable_grad(), UnfusedAttention():
            value = loss(shifts())
        (weights.grad,) = torch.autograd.grad(value, [weights])  # this one alone, so the model's own stay untouched
        if not weights.grad.isfinite().all():
            raise SteeringError("The gradient holds NaN or infinity. Load the model in bfloat16 or float32.")
        optimiser.step()
        schedule.step()
        yield shifts()


def _typical_coordinates(reader: Reader, layers: list[int]) -> Tensor:
    """`[layers, 1]`"""
    (tokens,) = reader.encoder.encode_prompts([" ".join(general_requests()[:8])])
    states = reader.runner.states(layers, torch.tensor([tokens[:64]]))
    return torch.stack([states[n][0, 1:].float().square().mean(-1).median().sqrt().cpu() for n in layers])[:, None]
