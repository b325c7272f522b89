"""Folding a vector into the model's own biases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.export.bias_site import as_one_shift, find_projections, plain_states, prove, refusal, skeleton
from steerwrap.models.decoder import Decoder, find_decoder
from steerwrap.models.replica import Replica
from vector_hub import SteeringVector


def merge(model: nn.Module, vectors: Sequence[SteeringVector]) -> None:
    vector, decoder = as_one_shift(vectors), find_decoder(model)
    with Replica.of(model) as replica:
        projections = find_projections(replica, vector.layers)
        weights = (weight for block in decoder.blocks for weight in block.parameters())
        if any(weight.is_meta or type(weight) is not nn.Parameter for weight in weights):
            raise refusal(decoder, "its weights are offloaded or quantised", "export_lora, ")
        config_changes, biases = _room_for_biases(decoder, list(projections.values()))
        modules: dict[str, Any] = dict(decoder.root.named_modules())
        for layer, name in projections.items():
            bias = biases.get(name, modules[name].bias)
            biases[name] = (bias.float() + vector.directions[layer].to(bias.device)).to(bias)

        plain = plain_states(replica, vector.layers)
        before = {name: modules[name].bias for name in biases}
        try:
            for name, bias in biases.items():  # the replica shares the model's parameters, so it sees these too
                modules[name].bias = nn.Parameter(bias, requires_grad=modules[name].weight.requires_grad)
            prove(replica, plain, vector.directions)
        except BaseException:
            for name, bias in before.items():
                modules[name].bias = bias
            raise
    decoder.pretrained.config.get_text_config(decoder=True).update(config_changes)


def _room_for_biases(decoder: Decoder, projections: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config change under which a stock reload has these biases, and the zero biases that it adds."""
    own = decoder.root.state_dict().keys()
    config = decoder.pretrained.config.get_text_config(decoder=True)
    switches = [name for name, value in config.to_dict().items() if "bias" in name and value is False]
    for change in ({}, *({switch: True} for switch in switches)):
        stock = skeleton(decoder, **change).state_dict()
        added = stock.keys() - own
        if all(f"{name}.bias" in stock for name in projections) and all(key.endswith(".bias") for key in added):
            modules = (key.removesuffix(".bias") for key in added)
            weights = {name: decoder.root.get_parameter(f"{name}.weight") for name in modules}
            return change, {name: torch.zeros(stock[f"{name}.bias"].shape).to(w) for name, w in weights.items()}
    raise refusal(decoder, "its projections have no bias, so a reload would drop the steering", "export_lora, ")
