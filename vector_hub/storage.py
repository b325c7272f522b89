"""The file format (see docs/format.md), and writing files so that a failure loses nothing."""

import json
import os
import re
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vector_hub.config import VectorConfig
from vector_hub.directions import MAX_VALUES, Directions
from vector_hub.errors import SteeringError

VECTOR_FILE = "steering_vector.safetensors"
METADATA_KEY = "steering_vector"
FORMAT_VERSION = 1
MAX_HEADER_BYTES = 2**20
MAX_FILE_BYTES = 4 * MAX_VALUES + MAX_HEADER_BYTES


def encode(config: VectorConfig, directions: Directions) -> bytes:
    header = {"format_version": FORMAT_VERSION, "layers": list(directions), "crc32": _checksum(directions)}
    metadata = {METADATA_KEY: json.dumps(header | config.config_dict())}
    content = safetensors.torch.save({f"layer.{layer}": v for layer, v in directions.items()}, metadata)
    _check_header_size(content[:8])
    return content


def read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        _check_header_size(file.read(8))
    with safetensors.safe_open(path, "pt") as tensors:
        return tensors.metadata() or {}


def read(path: Path) -> tuple[Directions, dict[str, Any]]:
    """A vector file's directions and config fields."""
    metadata = read_metadata(path)
    if METADATA_KEY not in metadata:
        raise SteeringError(f"it holds no steering vector, but {_contents(path)}.")
    check_size(path.stat().st_size)
    config = json.loads(metadata[METADATA_KEY])
    _check_version(config.pop("format_version", None))
    layers, checksum = config.pop("layers", None), config.pop("crc32", None)
    if unknown := sorted(config.keys() - {f.name for f in fields(VectorConfig)}):
        raise SteeringError(f"its config has unknown fields {unknown}. Upgrade steerwrap, or remove them.")
    directions = Directions(dict(_layer(*item) for item in safetensors.torch.load(path.read_bytes()).items()))
    if layers != list(directions):
        raise SteeringError(f"its config lists layers {layers}, but its tensors are for {list(directions)}.")
    if config.get("width") not in (None, directions.width):
        raise SteeringError(f"its config says width {config['width']}, its tensors {directions.width}.")
    if checksum not in (None, _checksum(directions)):
        raise SteeringError("it is damaged: the tensors don't match their checksum.")
    return directions, config


def check_size(size: int, limit: int = MAX_FILE_BYTES, what: str = "it") -> None:
    if size > limit:
        raise SteeringError(f"{what} is too large: {size:,} bytes, over the limit of {limit:,}.")


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write every file beside its target, then rename them into place: no target is ever half-written."""
    staged = {target: target.with_name(f".{uuid.uuid4().hex}.tmp") for target in files}
    try:
        for target, temporary in staged.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("xb") as file:
                file.write(files[target])
                file.flush()
                os.fsync(file.fileno())
        for target, temporary in staged.items():
            temporary.replace(target)
    finally:
        for temporary in filter(Path.exists, staged.values()):
            temporary.unlink()


def _contents(path: Path) -> str:
    """What some other safetensors file is, and what to do with it."""
    with safetensors.safe_open(path, "pt") as tensors:
        names = list(tensors.keys())
    if {"W_dec", "w_dec"} & set(names):
        return "a sparse autoencoder. Pass feature=, the one to steer with"
    if any("lora_" in name for name in names):
        return "a LoRA. Load that with PEFT"
    if any(name.endswith(".weight") for name in names):
        return "a model's weights. Load those with transformers"
    return f"tensors named {names[:3]}. Load them yourself, and build SteeringVector({{layer: tensor}})"


def _check_header_size(prefix: bytes) -> None:
    size = int.from_bytes(prefix, "little")
    if size > MAX_HEADER_BYTES:
        raise SteeringError(
            f"its header claims {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}: "
            "it is damaged, too large or not safetensors."
        )


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise SteeringError(f"its format_version is {version!r}, not a version number.")
    if version > FORMAT_VERSION:
        raise SteeringError(
            f"its format version is {version}, newer than the {FORMAT_VERSION} read here. Upgrade steerwrap."
        )


def _layer(name: str, tensor: Tensor) -> tuple[int, Tensor]:
    match = re.fullmatch(r"layer\.(0|[1-9][0-9]*)", name)
    if not match or tensor.dtype != torch.float32:
        raise SteeringError(f"tensor {name!r} ({tensor.dtype}) should be a float32 tensor named 'layer.N'.")
    return int(match[1]), tensor


def _checksum(directions: Directions) -> int:
    return zlib.crc32(directions.stacked().numpy().astype("<f4", copy=False).tobytes())
