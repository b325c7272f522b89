"""Steering vectors for Hugging Face models, as ordinary as LoRA adapters."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steerwrap.blocks import UnsupportedModelError as UnsupportedModelError
    from steerwrap.extraction.background import Background as Background
    from steerwrap.extraction.files import read_pairs as read_pairs
    from steerwrap.extraction.files import read_texts as read_texts
    from steerwrap.extraction.methods import contrastive as contrastive
    from steerwrap.extraction.methods import mean_activation as mean_activation
    from steerwrap.extraction.methods import mean_centred as mean_centred
    from steerwrap.runtime.model import SteeredModel as SteeredModel
    from steerwrap.runtime.model import unload as unload
    from steerwrap.tuning.evaluation import evaluate as evaluate
    from steerwrap.tuning.fitting import fit as fit
    from steerwrap.tuning.search import tune as tune
    from steerwrap.tuning.steered_passes import next_token_logprobs as next_token_logprobs
    from vector_hub import SteeringError as SteeringError
    from vector_hub import SteeringVector as SteeringVector

# Names load on first use, so that `steerwrap --help` needs no torch, and serving loads no extraction.
_HOMES = {
    "Background": "steerwrap.extraction.background",
    "SteeredModel": "steerwrap.runtime.model",
    "SteeringError": "vector_hub",
    "SteeringVector": "vector_hub",
    "UnsupportedModelError": "steerwrap.blocks",
    "contrastive": "steerwrap.extraction.methods",
    "evaluate": "steerwrap.tuning.evaluation",
    "fit": "steerwrap.tuning.fitting",
    "mean_activation": "steerwrap.extraction.methods",
    "mean_centred": "steerwrap.extraction.methods",
    "next_token_logprobs": "steerwrap.tuning.steered_passes",
    "read_pairs": "steerwrap.extraction.files",
    "read_texts": "steerwrap.extraction.files",
    "tune": "steerwrap.tuning.search",
    "unload": "steerwrap.runtime.model",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("analysis", "bias"):
            return import_module(f"steerwrap.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'steerwrap' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
