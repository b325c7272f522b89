"""A stock PEFT LoRA of rank 1, with zero weights and the vector as its bias."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from steerwrap.export.bias_site import as_one_shift, find_projections, refusal, skeleton
from steerwrap.models.decoder import find_decoder
from steerwrap.models.replica import Replica
from vector_hub import SteeringError, SteeringVector, VectorFileError, card, hub
from vector_hub.errors import reading
from vector_hub.hub import Source
from vector_hub.storage import VECTOR_FILE, read_metadata

_WEIGHTS = "adapter_model.safetensors"
_METADATA = {"format": "pt", "exported_by": "steerwrap"}  # PEFT drops the second when it saves a trained copy


def write_lora(model: nn.Module, vectors: Sequence[SteeringVector], folder: Source) -> None:
    import peft

    vector, decoder = as_one_shift(vectors), find_decoder(model)
    target = Path(folder).expanduser()
    if (target / "config.json").exists():
        raise SteeringError(f"{target} holds a model, which a LoRA beside it would change. Use another folder.")
    if any(target.glob("adapter_*")) and not _is_our_export(target):
        raise SteeringError(f"{target} holds another adapter, which this export would replace. Use another folder.")
    with Replica.of(model) as replica:
        projections = find_projections(replica, vector.layers)
    task = "SEQ_2_SEQ_LM" if decoder.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(
        r=1,
        lora_alpha=1,
        lora_bias=True,
        target_modules=list(projections.values()),
        task_type=task if decoder.pretrained.can_generate() else None,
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
    described = vector.replace(**decoder.origin)
    files = {
        _WEIGHTS: safetensors.torch.save(tensors, _METADATA),
        "adapter_config.json": json.dumps(settings, indent=2, default=sorted).encode(),
    }
    if not (target / VECTOR_FILE).exists():  # whose own card stays
        files[card.CARD_FILE] = card.render(card.LORA, described, described.outline(), repo_id=None, subfolder="")
    hub.save(target, files)


def _is_our_export(folder: Path) -> bool:
    try:
        with reading(folder / _WEIGHTS):
            return read_metadata(folder / _WEIGHTS) == _METADATA
    except FileNotFoundError, VectorFileError:
        return False
