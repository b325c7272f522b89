"""Finds where in a block a bias equals steering, and proves it on a forward pass."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.models.decoder import Decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.replica import Replica, hooked
from vector_hub import SteeringError, SteeringVector
from vector_hub.vector import add_vectors

ALWAYS_WORKS = "save_pretrained with SteeredModel.from_pretrained"
_SAMPLE_TOKENS = torch.arange(3, 11)[None]


def as_one_shift(vectors: Sequence[SteeringVector]) -> SteeringVector:
    if not vectors:
        raise SteeringError("No adapter is active, so there is nothing to export. Call set_adapter first.")
    if any(vector.gate for vector in vectors):
        raise SteeringError(f"Weights can't hold a gated vector. Use {ALWAYS_WORKS}, or the vLLM plugin.")
    if not all(vector.is_plain_add and vector.positions == "all" for vector in vectors):
        raise SteeringError(
            "Weights can only express operator='add' at positions='all', without preserve_norm. "
            f"For other steering use {ALWAYS_WORKS}, or the vLLM plugin."
        )
    return add_vectors([vector.replace(base_model=None) for vector in vectors])


def refusal(decoder: Decoder, reason: str, also_works: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Can't express this steering in {decoder.name}'s weights: {reason}. Nothing was changed. "
        f"Use {also_works}{ALWAYS_WORKS}, or the vector's to_gguf for llama.cpp."
    )


def find_projections(replica: Replica, layers: list[int]) -> dict[int, str]:
    """By layer, the name of the projection whose output goes straight into the block's."""
    from transformers import PreTrainedModel
    from transformers.pytorch_utils import Conv1D

    decoder = replica.decoder
    if not isinstance(decoder.root, PreTrainedModel):
        raise refusal(decoder, "it isn't a transformers model")
    if any(hasattr(module, "base_layer") for module in decoder.root.modules()):
        raise refusal(decoder, "it holds PEFT layers, which must be merged or unloaded first")
    last: dict[int, nn.Module] = {}

    def note(layer: int, module: nn.Module, output: Tensor) -> None:
        if output.shape[-1] == decoder.width:
            last[layer] = module

    linear = [(n, m) for n in layers for m in decoder.blocks[n].modules() if isinstance(m, nn.Linear | Conv1D)]
    with hooked({module: partial(note, layer, module) for layer, module in linear}):
        plain = plain_states(replica, layers)
    # Shifts as large as the states themselves, so that rounding can't hide a norm or a gate in the way.
    noise = torch.randn(decoder.width or 0, generator=torch.Generator().manual_seed(0))
    shifts = {layer: (noise * plain[layer].float().std().item()).to(plain[layer]) for layer in layers}
    with hooked({module: shifts[layer].add for layer, module in last.items()}):
        prove(replica, plain, shifts)
    names = {module: name for name, module in decoder.root.named_modules()}
    return {layer: names[last[layer]] for layer in layers}


def plain_states(replica: Replica, layers: list[int]) -> dict[int, Tensor]:
    return replica.states(layers, _SAMPLE_TOKENS)


def prove(replica: Replica, plain: Mapping[int, Tensor], shifts: Mapping[int, Tensor]) -> None:
    """Check that each block now gives its `plain` output plus its shift."""

    def check(layer: int, hidden: Tensor) -> Tensor:
        shift = shifts[layer].to(hidden.device, torch.float32)
        error = (hidden.float() - plain[layer].float() - shift).norm(dim=-1)
        rounding = 4 * torch.finfo(hidden.dtype).eps * (plain[layer].float().norm(dim=-1) + shift.norm())
        if not (error <= 1e-3 * shift.norm() + rounding).all():
            raise refusal(replica.decoder, f"block {layer} has no projection that feeds the residual directly")
        return plain[layer].clone()  # so that the next block is judged on its own

    replica.read({replica.decoder.blocks[layer]: partial(check, layer) for layer in shifts}, _SAMPLE_TOKENS)


def skeleton(decoder: Decoder, **config_changes: object) -> Any:
    """The model that stock transformers would build from this config, without weights."""
    config = copy.deepcopy(decoder.pretrained.config)
    config.get_text_config(decoder=True).update(config_changes)
    with torch.device("meta"):
        return type(decoder.root)(config)
