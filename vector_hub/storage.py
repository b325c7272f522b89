"""The file format (see docs/format.md), and writing files so that a failure loses nothing."""

import json
import os
import re
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from vector_hub.config import ProbeConfig, Provenance, VectorConfig
from vector_hub.directions import MAX_VALUES, Directions
from vector_hub.erasers import Erasers
from vector_hub.errors import SteeringError

VECTOR_FILE = "steering_vector.safetensors"
PROBE_FILE = "probe.safetensors"
FORMAT_VERSION = 2
MAX_HEADER_BYTES = 2**20
MAX_FILE_BYTES = 4 * MAX_VALUES + MAX_HEADER_BYTES

_VECTOR_KEY, _PROBE_KEY = "steering_vector", "probe"  # in a file's metadata
_PROBE_TENSOR = "probe.weight"
_ERASER_ROLES = ("read", "write", "target")

Fields = dict[str, Any]


class StoredProbe(NamedTuple):
    weight: Tensor
    config: Fields


class StoredGate(NamedTuple):
    probe: StoredProbe
    negated: bool


def encode_vector(config: VectorConfig, directions: Directions | Erasers, gate: StoredGate | None) -> bytes:
    header = {"layers": list(directions), "crc32": _checksum(_values(directions))} | config.config_dict()
    if isinstance(directions, Erasers):
        tensors = {
            f"{role}.{layer}": part
            for layer, eraser in directions.items()
            for role, part in zip(_ERASER_ROLES, eraser, strict=True)
        }
    else:
        tensors = {f"layer.{layer}": direction for layer, direction in directions.items()}
    if gate is not None:
        header["gate"] = {"negated": gate.negated, "probe": _probe_header(gate.probe)}
        tensors[_PROBE_TENSOR] = gate.probe.weight
    return _encode(_VECTOR_KEY, header, tensors)


def encode_probe(probe: StoredProbe) -> bytes:
    return _encode(_PROBE_KEY, _probe_header(probe), {_PROBE_TENSOR: probe.weight})


def read_vector(path: Path) -> tuple[Directions | Erasers, Fields, StoredGate | None]:
    config, tensors = _read(path, _VECTOR_KEY)
    layers, checksum, gate = (config.pop(name, None) for name in ("layers", "crc32", "gate"))
    _check_fields(config, VectorConfig)
    if config.get("operator") == "cap" and "targets" not in config:
        raise SteeringError("its cap is missing its targets.")
    if gate is not None:
        if gate.keys() != {"negated", "probe"} or not isinstance(gate["negated"], bool):
            raise SteeringError(f"its gate must have just 'probe' and a boolean 'negated', but has {sorted(gate)}.")
        gate = StoredGate(_take_probe(gate["probe"], tensors), gate["negated"])
    elif _PROBE_TENSOR in tensors:
        raise SteeringError("it has a probe's tensor, but its config lacks the gate.")
    directions: Directions | Erasers
    if config.get("operator") == "erase":
        directions = Erasers(_by_layer(tensors, _ERASER_ROLES))
    else:
        directions = Directions({layer: row for layer, (row,) in _by_layer(tensors, ("layer",)).items()})
    if layers != list(directions):
        raise SteeringError(f"its config lists layers {layers}, but its tensors are for {list(directions)}.")
    if config.get("width") not in (None, directions.width):
        raise SteeringError(f"its config says width {config['width']}, its tensors {directions.width}.")
    _check_intact(_values(directions), checksum)
    config["targets"] = {int(layer): target for layer, target in config.get("targets", {}).items()}  # JSON's keys
    return directions, config, gate


def read_probe(path: Path) -> StoredProbe:
    config, tensors = _read(path, _PROBE_KEY)
    probe = _take_probe(config, tensors)
    if tensors:
        raise SteeringError(f"it has unknown tensors {sorted(tensors)}.")
    return probe


def read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        _check_header_size(file.read(8))
    with safetensors.safe_open(path, "pt") as tensors:
        return tensors.metadata() or {}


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


def _encode(key: str, header: Fields, tensors: dict[str, Tensor]) -> bytes:
    content = safetensors.torch.save(tensors, {key: json.dumps({"format_version": FORMAT_VERSION} | header)})
    _check_header_size(content[:8])
    return content


def _read(path: Path, key: str) -> tuple[Fields, dict[str, Tensor]]:
    metadata = read_metadata(path)
    if key not in metadata:
        raise SteeringError(f"it holds no {key.replace('_', ' ')}, but {_contents(path)}.")
    check_size(path.stat().st_size)
    config = json.loads(metadata[key])
    _check_version(config.pop("format_version", None))
    return config, safetensors.torch.load(path.read_bytes())


def _probe_header(probe: StoredProbe) -> Fields:
    return {"crc32": _checksum(probe.weight)} | probe.config


def _take_probe(config: Fields, tensors: dict[str, Tensor]) -> StoredProbe:
    """Removes the probe's tensor from `tensors`. A default in place of a lost field would move a gate in silence."""
    required = (_PROBE_TENSOR, "layer", "bias", "threshold", "turn")
    if missing := [name for name in required if name not in config | tensors]:
        raise SteeringError(f"its probe is missing {missing}.")
    weight = tensors.pop(_PROBE_TENSOR)
    _check_intact(weight, config.pop("crc32", None))
    _check_fields(config, ProbeConfig)
    return StoredProbe(weight, config)


def _check_fields(config: Fields, kind: type[Provenance]) -> None:
    if unknown := sorted(config.keys() - {f.name for f in fields(kind)}):
        raise SteeringError(f"its config has unknown fields {unknown}. Upgrade steerwrap, or remove them.")


def _check_intact(values: Tensor, checksum: int | None) -> None:
    if checksum not in (None, _checksum(values)):
        raise SteeringError("it is damaged: the tensors don't match their checksum.")


def _contents(path: Path) -> str:
    """What some other safetensors file is, and what to do with it."""
    with safetensors.safe_open(path, "pt") as tensors:
        names = list(tensors.keys())
    if _VECTOR_KEY in read_metadata(path):
        return "a steering vector. Load that with SteeringVector.from_pretrained"
    if _PROBE_TENSOR in names:
        return "a probe. Load that with Probe.from_pretrained"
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


def _by_layer(tensors: dict[str, Tensor], roles: tuple[str, ...]) -> dict[int, tuple[Tensor, ...]]:
    """Each layer's tensors, in the order of `roles`."""
    for name, tensor in tensors.items():
        if not re.fullmatch(rf"({'|'.join(roles)})\.(0|[1-9][0-9]*)", name) or tensor.dtype != torch.float32:
            names = " or ".join(f"'{role}.N'" for role in roles)
            raise SteeringError(f"tensor {name!r} ({tensor.dtype}) should be a float32 tensor named {names}.")
    layers = {int(name.partition(".")[2]) for name in tensors}
    if missing := sorted({f"{role}.{layer}" for role in roles for layer in layers} - tensors.keys()):
        raise SteeringError(f"it is missing the tensors {missing}.")
    return {layer: tuple(tensors[f"{role}.{layer}"] for role in roles) for layer in layers}


def _values(directions: Directions | Erasers) -> Tensor:
    return directions.flattened() if isinstance(directions, Erasers) else directions.stacked()


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.numpy().astype("<f4", copy=False).tobytes())
