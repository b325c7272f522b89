"""The operators, as one formula on tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class Edit(NamedTuple):
    """h + shift − erase·(h·unit)·unit, rescaled to |h| where `keep_norm`. Zeros leave h as it is.

    `add` has shift = s·v; `ablate` has erase = s; `clamp` has both.
    """

    shift: Tensor  # [rows, 1, width]
    unit: Tensor | None = None  # [rows, 1, width]
    erase: Tensor | None = None  # [rows, 1, 1]
    keep_norm: Tensor | None = None  # [rows, 1, 1], bool


def apply(edit: Edit, hidden: Tensor) -> Tensor:
    shift, unit, erase, keep_norm = edit
    if unit is None and keep_norm is None:
        if shift.dtype != hidden.dtype or shift.device != hidden.device:
            shift = shift.to(hidden)
        return hidden + shift
    # Dot products and norms overflow fp16.
    before = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    after = before + shift.to(before)
    if unit is not None and erase is not None:
        unit = unit.to(before)
        after = after - erase.to(before) * (before * unit).sum(-1, keepdim=True) * unit
    if keep_norm is not None:
        ratio = before.norm(dim=-1, keepdim=True) / after.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        after = torch.where(keep_norm.to(hidden.device), after * ratio, after)
    limit = torch.finfo(hidden.dtype).max
    return (after.clamp(-limit, limit) if hidden.dtype == torch.float16 else after).to(hidden.dtype)
