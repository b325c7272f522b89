"""Bare arrays in .pt and .npy files: CAA's one layer, and persona vectors' one row a layer."""

import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vector_hub import storage
from vector_hub.errors import SteeringError
from vector_hub.foreign.sites import ASK_FOR_SITE, Site, by_layer

_EMBEDDING_SHARE = 0.2  # of the next row's norm. A difference of embeddings is far smaller than one of block outputs


def read(path: Path, layer: int | None, depth: int | None, site: Site | None) -> dict[int, Tensor]:
    array = _numpy_array(path) if path.suffix.lower() == ".npy" else _torch_tensor(path)
    storage.check_size(4 * array.numel())  # a pickled view can claim far more than its storage holds
    array = array.squeeze()
    if array.ndim == 1:
        if site is not None:
            raise SteeringError("site= is for an array with a row for each layer. Give this one's layer=.")
        return {_single_layer(path, layer): array}
    if array.ndim != 2:
        raise SteeringError(f"expected [width] or [layers, width], not shape {tuple(array.shape)}.")
    if depth is None:
        raise SteeringError(
            f"its {len(array)} rows may or may not start with the embedding. Pass depth=, the model's number of blocks."
        )
    if len(array) == depth:
        norms = array.float().norm(dim=1)
        if site is None and norms[0] < _EMBEDDING_SHARE * norms[1]:
            raise SteeringError(f"its first row is nearly zero, as an embedding's would be. {ASK_FOR_SITE}")
        return by_layer(dict(enumerate(array)), site or "output")
    if len(array) == depth + 1 and site != "output":
        return dict(enumerate(array[1:-1]))  # row 0 is the embedding; the last is after the final norm
    raise SteeringError(f"it has {len(array)} rows, but a model of depth {depth} needs {depth} or {depth + 1}.")


def _single_layer(path: Path, layer: int | None) -> int:
    if layer is not None:
        return layer
    if caa_name := re.match(r"vec_layer_(\d+)[_.]", path.name):
        return int(caa_name[1])
    raise SteeringError("it doesn't say its layer. Pass layer=, the block (from 0) whose output it steers.")


def _numpy_array(path: Path) -> Tensor:
    array = np.load(path, mmap_mode="r", allow_pickle=False)  # mapped, so a false shape allocates nothing
    return torch.from_numpy(array.astype(np.float32, casting="same_kind", subok=False))


def _torch_tensor(path: Path) -> Tensor:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            storage.check_size(sum(member.file_size for member in archive.infolist()))
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SteeringError(
            "it is a pickle that is damaged or holds more than tensors, and loading it could run code."
        ) from error
    if not isinstance(loaded, Tensor):
        raise SteeringError(
            f"it holds a {type(loaded).__name__}, not one tensor. Load it yourself, and build "
            "SteeringVector({layer: tensor})."
        )
    return loaded
