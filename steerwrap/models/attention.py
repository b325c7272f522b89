"""Attention as two matrix products, for training on a CPU in bfloat16.

On short texts, the fused kernel's backward pass takes several times as long as theirs. PyTorch's own switch between
kernels would reach every thread, and a function mode reaches only this one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class UnfusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and _is_plain(args[0], **kwargs):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            return (query * scale @ key.mT + kwargs["attn_mask"]).softmax(-1) @ value
        return func(*args, **kwargs)


def _is_plain(query: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **switches: object) -> bool:
    has_bias = attn_mask is not None and attn_mask.dtype == query.dtype
    return query.is_cpu and query.dtype == torch.bfloat16 and has_bias and not any(switches.values())
