"""Finds attention sinks: each sequence's first real token.

Its state is tens of times larger than the others, and every later token attends to it. Projecting or rescaling it
damages the whole text, so only plain addition acts there.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def find_sinks(tokens: Tensor, cached: Tensor | int | None, mask: object, position_ids: object) -> Tensor:
    """`[rows, tokens]`, for a pass over `tokens` that follows `cached` earlier ones, if their number is known.

    No one sign is always there, so each that a call gives is used. Some also mark padding, which is harmless.
    """
    rows, count = tokens.shape[:2]
    sinks = torch.zeros(rows, count, dtype=torch.bool, device=tokens.device)
    if isinstance(mask, Mapping):  # one for each kind of attention
        mask = mask.get("full_attention", mask.get("sliding_attention"))
    if cached is not None:
        start = cached.to(tokens.device) if isinstance(cached, Tensor) else cached
        columns = torch.arange(count, device=tokens.device) + start
        first: Tensor | int = 0
        if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows:
            first = (mask != 0).int().argmax(1, keepdim=True).to(tokens.device)
        sinks = sinks | (columns == first)
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == count:
        visible = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] > torch.finfo(torch.float16).min / 8
        sinks = sinks | (visible.sum(-1) == 1).to(tokens.device)  # it sees only itself
    if isinstance(position_ids, Tensor) and position_ids.ndim == 2 and position_ids.shape[1] == count:
        sinks = sinks | (position_ids == 0).to(tokens.device)  # the start of each packed sequence
    return sinks


def block_sinks(index: int, hidden: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """The sinks of a block that ran outside the model's `forward`, from the block's own arguments."""
    caches = [value for value in arguments.values() if hasattr(value, "get_seq_length")]
    cached = caches[0].get_seq_length(index) - hidden.shape[1] if caches else 0  # it has just taken these tokens in
    return find_sinks(hidden, cached, arguments.get("attention_mask"), arguments.get("position_ids"))
