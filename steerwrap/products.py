"""Float32 matrix products by oneDNN on AMD's AVX-512 CPUs, where PyTorch's default, MKL, takes twice as long."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CPU = torch.cpu.get_capabilities()
_IS_BUILT_IN = hasattr(torch.ops.mkldnn, "_linear_pointwise")  # the operator that torch.compile uses
_PAYS = _IS_BUILT_IN and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
_LEAST_WIDTH = 256  # in a narrower model, looking at every call costs more than it saves


def fast_products(device: torch.device, dtype: torch.dtype, width: int) -> AbstractContextManager[Any]:
    """A context for one thread's passes through such a model. Its weights get no gradients there."""
    suits = _PAYS and device.type == "cpu" and dtype == torch.float32 and width >= _LEAST_WIDTH
    is_allowed = torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    return _Rerouting() if suits and is_allowed else nullcontext()


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and _are_plain(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and _are_plain(args[1], args[2], args[0]):  # GPT-2's Conv1D
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})


def _are_plain(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Quantised and computed weights, for two, aren't."""
    weights = [weight] if bias is None else [weight, bias]
    return (
        all(type(each) is nn.Parameter and each.is_contiguous() for each in weights)
        and all(each.is_cpu and each.dtype == torch.float32 and each.numel() for each in (inputs, *weights))
        and inputs.ndim >= weight.ndim == 2
        and (bias is None or bias.ndim == 1)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        ctx.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _product(gradient, ctx.weight.T, None), None, None


_linear: Callable[..., Tensor] = _Linear.apply


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
