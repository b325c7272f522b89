"""Folding a vector into the model's own biases."""

from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.blocks import Decoder
from steerwrap.export.bias_site import find_projections, plain_states, prove, refusal, skeleton
from steerwrap.probing import probing
from vector_hub import SteeringVector


def merge(model: nn.Module, vector: SteeringVector) -> None:
    with probing(model) as probe:
        decoder, root = probe.decoder, probe.decoder.root
        projections = find_projections(probe, vector.layers)
        if any(p.is_meta or type(p) is not nn.Parameter for b in decoder.blocks for p in b.parameters()):
            raise refusal(decoder, "its weights are offloaded or quantised", "export_lora, ")
        config_changes, biases = _room_for_biases(decoder, list(projections.values()))
        for layer, name in projections.items():
            bias = biases.get(name, root.get_submodule(name).bias)
            biases[name] = (bias.float() + vector.directions[layer].to(bias.device)).to(bias)

        plain = plain_states(probe, vector.layers)
        before = {module: module.bias for module in map(root.get_submodule, biases)}
        try:
            for module, bias in zip(before, biases.values(), strict=True):
                module.bias = nn.Parameter(bias, requires_grad=module.weight.requires_grad)
            prove(probe, plain, vector.directions)
        except BaseException:
            for module, bias in before.items():
                module.bias = bias
            raise
        decoder.config.update(config_changes)


def _room_for_biases(decoder: Decoder, projections: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config change under which a stock reload has these biases, and the zero biases that it adds."""
    own = decoder.root.state_dict().keys()
    switches = [name for name, value in decoder.config.to_dict().items() if "bias" in name and value is False]
    for change in ({}, *({switch: True} for switch in switches)):
        stock = skeleton(decoder, **change).state_dict()
        added = stock.keys() - own
        if all(f"{name}.bias" in stock for name in projections) and all(key.endswith(".bias") for key in added):
            modules = (key.removesuffix(".bias") for key in added)
            weights = {name: decoder.root.get_submodule(name).weight for name in modules}
            return change, {name: torch.zeros(stock[f"{name}.bias"].shape).to(w) for name, w in weights.items()}
    raise refusal(decoder, "its projections have no bias, so a reload would drop the steering", "export_lora, ")
