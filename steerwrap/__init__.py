"""Steering vectors for Hugging Face models, as ordinary as LoRA adapters."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steerwrap.data.files import read_pairs as read_pairs
    from steerwrap.data.files import read_texts as read_texts
    from steerwrap.evaluation.comparison import evaluate as evaluate
    from steerwrap.evaluation.logprobs import next_token_logprobs as next_token_logprobs
    from steerwrap.extraction.states import activations as activations
    from steerwrap.methods.background import Background as Background
    from steerwrap.methods.capping import fit_cap as fit_cap
    from steerwrap.methods.erasure import erase as erase
    from steerwrap.methods.fitting import fit as fit
    from steerwrap.methods.means import contrastive as contrastive
    from steerwrap.methods.means import mean_activation as mean_activation
    from steerwrap.methods.means import mean_centred as mean_centred
    from steerwrap.methods.probing import fit_probe as fit_probe
    from steerwrap.methods.prompting import from_prompt as from_prompt
    from steerwrap.methods.samples import with_samples as with_samples
    from steerwrap.methods.tuning import tune as tune
    from steerwrap.models.errors import UnsupportedModelError as UnsupportedModelError
    from steerwrap.runtime.model import SteeredModel as SteeredModel
    from steerwrap.runtime.model import unload as unload
    from steerwrap.runtime.monitor import Monitor as Monitor
    from vector_hub import Eraser as Eraser
    from vector_hub import Probe as Probe
    from vector_hub import SteeringError as SteeringError
    from vector_hub import SteeringVector as SteeringVector

# Names load on first use, so that `steerwrap --help` needs no torch, and serving loads no extraction.
_HOMES = {
    "Background": "steerwrap.methods.background",
    "Eraser": "vector_hub",
    "Monitor": "steerwrap.runtime.monitor",
    "Probe": "vector_hub",
    "SteeredModel": "steerwrap.runtime.model",
    "SteeringError": "vector_hub",
    "SteeringVector": "vector_hub",
    "UnsupportedModelError": "steerwrap.models.errors",
    "activations": "steerwrap.extraction.states",
    "contrastive": "steerwrap.methods.means",
    "erase": "steerwrap.methods.erasure",
    "evaluate": "steerwrap.evaluation.comparison",
    "fit": "steerwrap.methods.fitting",
    "fit_cap": "steerwrap.methods.capping",
    "fit_probe": "steerwrap.methods.probing",
    "from_prompt": "steerwrap.methods.prompting",
    "mean_activation": "steerwrap.methods.means",
    "mean_centred": "steerwrap.methods.means",
    "next_token_logprobs": "steerwrap.evaluation.logprobs",
    "read_pairs": "steerwrap.data.files",
    "read_texts": "steerwrap.data.files",
    "tune": "steerwrap.methods.tuning",
    "unload": "steerwrap.runtime.model",
    "with_samples": "steerwrap.methods.samples",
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
