"""Float32 matrix products by oneDNN on AMD's AVX-512 CPUs, where PyTorch's default, MKL, takes twice as long."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.models import internals

_CPU = torch.cpu.get_capabilities()
IS_FASTER_HERE = internals.HAS_ONEDNN and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
MIN_WEIGHTS = 256 * 256  # for smaller matrices, the call costs more than it saves


def speed_up_linear_layers(replica: nn.Module) -> None:
    """Reroute the plain linear layers of a replica. Their weights get no gradients afterwards."""
    from transformers.pytorch_utils import Conv1D

    if not IS_FASTER_HERE or not torch.backends.mkldnn.enabled or torch.is_autocast_enabled("cpu"):
        return
    for module in replica.modules():
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module) and _has_plain_weights(module):
            vars(module)["forward"] = partial(_forward, module, is_transposed=type(module) is Conv1D)


def _has_plain_weights(module: Any) -> bool:
    """Quantised, sharded and computed weights aren't plain."""
    weights = [weight for weight in (module.weight, module.bias) if weight is not None]
    return module.weight.numel() >= MIN_WEIGHTS and all(
        type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
        for weight in weights
    )


def _forward(module: Any, inputs: Tensor, *, is_transposed: bool) -> Tensor:
    weight = module.weight.T if is_transposed else module.weight  # GPT-2 stores its matrices transposed
    output: Tensor = _Linear.apply(weight, module.bias, inputs)  # type: ignore[no-untyped-call]
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        ctx.weight = weight
        return internals.onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, internals.onednn_linear(gradients[0], ctx.weight.T, None)
