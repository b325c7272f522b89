"""Notices when a wrapped model's own weights are trained, so that a save never leaves them behind."""

import torch
from torch import Tensor, nn


class TrainingWatch:
    def __init__(self) -> None:
        self._before: dict[str, Tensor] | None = None

    def note_backward(self, model: nn.Module) -> None:
        """The first backward pass comes before any update."""
        if self._before is None:
            self._before = {
                name: _digest(w) for name, w in model.named_parameters() if w.requires_grad and not w.is_meta
            }

    def has_changed(self, model: nn.Module) -> bool:
        before = self._before or {}
        weights = ((name, weight) for name, weight in model.named_parameters() if name in before)
        return any(not torch.equal(_digest(weight).cpu(), before[name].cpu()) for name, weight in weights)


def _digest(weight: Tensor) -> Tensor:
    local = weight.to_local() if hasattr(weight, "to_local") else weight  # a sharded weight's own part
    return local.detach().sum(dtype=torch.float32)
