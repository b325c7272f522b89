"""A stock PEFT LoRA of rank 1, with zero weights and the vector as its bias."""

import json
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from steerwrap.export.bias_site import find_projections, refusal, skeleton
from steerwrap.probing import probing
from vector_hub import SteeringError, SteeringVector
from vector_hub.hub import Source
from vector_hub.storage import write_files


def write_lora(model: nn.Module, vector: SteeringVector, folder: Source) -> None:
    import peft

    target = Path(folder).expanduser()
    if (target / "config.json").exists():
        raise SteeringError(f"{target} holds a model, which a LoRA beside it would change. Use another folder.")
    with probing(model) as probe:
        decoder, projections = probe.decoder, find_projections(probe, vector.layers)
    config = peft.LoraConfig(
        r=1,
        lora_alpha=1,
        lora_bias=True,
        target_modules=list(projections.values()),
        task_type=("SEQ_2_SEQ_LM" if decoder.is_encoder_decoder else "CAUSAL_LM")
        if decoder.root.can_generate()
        else None,
        inference_mode=True,
    )
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):  # they concern merging
            stock = peft.get_peft_model(skeleton(decoder), config)
    except ValueError as error:
        raise refusal(decoder, f"PEFT refuses the LoRA ({error})") from error
    shapes = peft.get_peft_model_state_dict(stock, save_embedding_layers=False)
    tensors = {name: torch.zeros(weight.shape) for name, weight in shapes.items()}
    for layer, name in projections.items():
        tensors[f"base_model.model.{name}.lora_B.bias"] += vector.directions[layer]
    settings = stock.active_peft_config.to_dict() | {"base_model_name_or_path": decoder.origin["base_model"]}
    write_files(
        {
            target / "adapter_model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
            target / "adapter_config.json": json.dumps(settings, indent=2, default=sorted).encode(),
        }
    )
