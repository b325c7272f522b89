"""Other tools' files, each read with its layer convention corrected to ours."""

from pathlib import Path
from typing import Any

from vector_hub import storage
from vector_hub.errors import SteeringError
from vector_hub.foreign import arrays, gguf, sae, svec
from vector_hub.foreign.sites import Site

__all__ = ["Site", "gguf", "read", "sae"]


def read(
    path: Path, *, layer: int | None, depth: int | None, feature: int | None, site: Site | None
) -> tuple[dict[int, Any], dict[str, Any]]:
    """The file's directions by layer, and the config fields that it gives."""
    suffix = path.suffix.lower()
    if site is not None and suffix not in (".pt", ".pth", ".npy", ".gguf"):
        raise SteeringError("site= is for a .pt, .npy or .gguf file.")
    if suffix in (".safetensors", ".npz"):
        return sae.read(path, layer, feature), {"method": "sae_feature", "settings": {"feature": feature}}
    if feature is not None:
        raise SteeringError("feature= is for a sparse autoencoder's .safetensors or .npz file.")
    if suffix == ".gguf":
        directions, hint = gguf.read(path, site)
    elif suffix in (".pt", ".pth", ".npy"):
        storage.check_size(path.stat().st_size)
        directions, hint = arrays.read(path, layer, depth, site), None
    elif suffix == ".svec":
        storage.check_size(path.stat().st_size)
        directions, hint = svec.read(path)
    else:
        raise SteeringError("the known kinds of file are .safetensors, .gguf, .pt, .npy, .npz and .svec.")
    settings = {"format": suffix[1:]} | ({"model_hint": hint} if hint else {})
    return directions, {"method": "imported", "settings": settings}
