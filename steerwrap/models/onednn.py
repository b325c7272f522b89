"""Matrix products by oneDNN, for a replica on one of AMD's AVX-512 CPUs.

There, PyTorch's default takes twice as long in float32. In either precision it also rearranges the weights for every
product, which doubles the cost of decoding.
"""

from typing import Any

import psutil
import torch
from torch import Tensor, nn

from steerwrap.models import internals

_CPU = torch.cpu.get_capabilities()
IS_FASTER_HERE = internals.HAS_ONEDNN and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
MIN_WEIGHTS = 256 * 256  # for smaller matrices, the call costs more than it saves
_DTYPES = (torch.float32, torch.bfloat16) if _CPU.get("avx512_bf16", False) else (torch.float32,)
_FEW_TOKENS = 128  # a product over more hardly gains from rearranged weights
_PRODUCTS_BEFORE_PACKING = 4  # so that a short job never pays for a copy of the weights
_MOST_MEMORY = 0.25  # the share of free memory that those copies may take


def speed_up_linear_layers(replica: nn.Module) -> None:
    """Reroute the plain linear layers of a replica. Their weights get no gradients afterwards."""
    from transformers.pytorch_utils import Conv1D

    if not IS_FASTER_HERE or not torch.backends.mkldnn.enabled or torch.is_autocast_enabled("cpu"):
        return
    layers = [module for module in replica.modules() if type(module) in (nn.Linear, Conv1D) and _is_plain(module)]
    size = sum(layer.get_parameter("weight").nbytes for layer in layers)
    may_pack = size < _MOST_MEMORY * psutil.virtual_memory().available
    for layer in layers:
        vars(layer)["forward"] = _Product(layer, is_transposed=type(layer) is Conv1D, may_pack=may_pack)


def _is_plain(layer: Any) -> bool:
    """Patched layers aren't, and nor are those with quantised, sharded or computed weights."""
    weights = [weight for weight in (layer.weight, layer.bias) if weight is not None]
    are_plain = all(
        type(weight) is nn.Parameter and weight.is_cpu and weight.dtype in _DTYPES and weight.is_contiguous()
        for weight in weights
    )
    return are_plain and layer.weight.numel() >= MIN_WEIGHTS and "forward" not in vars(layer)


class _Product:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: Any, *, is_transposed: bool, may_pack: bool) -> None:
        self.layer = layer
        self.weight: Tensor = layer.weight.detach().T if is_transposed else layer.weight.detach()  # as GPT-2's is
        self.packed: Tensor | None = None
        self.products_left = _PRODUCTS_BEFORE_PACKING if may_pack else -1

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _WithGradient.apply(inputs, self)  # type: ignore[no-any-return]
        return self.multiply(inputs)

    def multiply(self, inputs: Tensor) -> Tensor:
        if self.packed is None and inputs.numel() <= _FEW_TOKENS * inputs.shape[-1]:
            self.products_left -= 1
            if self.products_left == 0:
                self.packed = internals.onednn_pack(self.weight)
        return internals.onednn_linear(inputs, self.weight if self.packed is None else self.packed, self.layer.bias)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, product: _Product) -> Tensor:
        ctx.weight = product.weight
        return product.multiply(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return internals.onednn_linear(gradients[0], ctx.weight.T, None), None
