"""One feature of a sparse autoencoder's decoder, from SAELens, sparsify or Gemma Scope."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from vector_hub import storage
from vector_hub.config import whole_number
from vector_hub.errors import SteeringError

CONFIG_FILES = ("cfg.json", "config.json")
MAX_NPZ_BYTES = 2**35  # Gemma Scope's widest file is under 2**35 bytes

# How each tool names a place in the residual stream, and the block whose output that is, less n.
_RESIDUAL_SITES = {
    r"blocks\.(\d+)\.hook_resid_post": 0,
    r"blocks\.(\d+)\.hook_resid_pre": -1,
    r"(?:\w+\.)*(?:layers|h)\.(\d+)(?:\.output)?": 0,
}


def read(path: Path, layer: int | None, feature: int | None) -> dict[int, Any]:
    if feature is None:
        raise SteeringError("a sparse autoencoder has many directions. Pass feature=, the one to steer with.")
    stated = _stated_layer(path)
    if stated is not None and layer not in (None, stated):
        raise SteeringError(f"it was trained on the output of block {stated}, but layer={layer} was given.")
    layer = stated if layer is None else layer
    if layer is None:
        raise SteeringError(
            "it doesn't say its layer. Pass layer=, the block whose output it reads: n for resid_post n, "
            "and n - 1 for resid_pre n. Only autoencoders of the residual stream apply."
        )
    return {layer: _decoder_row(path, whole_number(feature, "feature", minimum=0))}


def _decoder_row(path: Path, feature: int) -> Any:
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            storage.check_size(sum(member.file_size for member in arrays.zip.infolist()), MAX_NPZ_BYTES)
            decoder = arrays[_decoder_name(arrays.files)]
            return _row(decoder, len(decoder), feature).astype(np.float32)
    storage.read_metadata(path)
    with safetensors.safe_open(path, "pt") as tensors:
        decoder = tensors.get_slice(_decoder_name(tensors.keys()))
        return _row(decoder, decoder.get_shape()[0], feature)


def _decoder_name(names: list[str]) -> str:
    for name in ("W_dec", "w_dec"):
        if name in names:
            return name
    raise SteeringError(f"it isn't a sparse autoencoder: it has no W_dec, but tensors such as {list(names)[:3]}.")


def _row(decoder: Any, features: int, feature: int) -> Any:
    if feature >= features:
        raise SteeringError(f"feature {feature} is out of range: it has {features} features.")
    return decoder[feature]


def _stated_layer(path: Path) -> int | None:
    site = _stated_site(path)
    if site is None:
        return None
    for pattern, offset in _RESIDUAL_SITES.items():
        if (match := re.fullmatch(pattern, site)) and int(match[1]) + offset >= 0:
            return int(match[1]) + offset
    raise SteeringError(f"it was trained on {site!r}, which isn't the residual stream at a block's output.")


def _stated_site(path: Path) -> str | None:
    for file in filter(Path.is_file, map(path.with_name, CONFIG_FILES)):
        config = json.loads(file.read_bytes())
        config |= config.get("metadata") or {}
        for key in ("hook_name", "hook_point", "hf_hook_point_out", "hf_hook_point_in"):
            if config.get(key):
                return str(config[key])
    # sparsify, and many SAELens releases, name the folder after the site.
    return path.parent.name if re.search(r"\b(layers|h|blocks)\.\d+", path.parent.name) else None
