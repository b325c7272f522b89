"""Finds a model's decoder blocks by structure, with no table of architectures."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, cast

import huggingface_hub
from torch import nn

from steerwrap.models import internals
from steerwrap.models.errors import UnsupportedModelError
from vector_hub import Probe, SteeringError, SteeringVector
from vector_hub.config import HUB_ID, Provenance, whole_number

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

BlockSpec = str | Sequence[nn.Module] | nn.ModuleList | nn.Sequential
LayerSpec = Sequence[int] | Literal["all"]
STEERER = "_steerer"  # the attribute under which a patched model keeps its steering state


class Origin(TypedDict):
    """The fields with which a vector records the model that it was made for."""

    base_model: str | None
    revision: str | None
    model_type: str | None
    depth: int
    width: int | None


@dataclass(frozen=True)
class Decoder:
    """A model as steering sees it."""

    root: nn.Module  # the model itself, inside any wrappers
    blocks: tuple[nn.Module, ...]

    @property
    def name(self) -> str:
        return type(self.root).__name__

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def pretrained(self) -> PreTrainedModel:
        """`root`, for code that only transformers' models reach."""
        return cast("PreTrainedModel", self.root)

    @property
    def config(self) -> PreTrainedConfig | None:
        """The config of the text decoder, or None for a plain module."""
        if not hasattr(getattr(self.root, "config", None), "get_text_config"):
            return None
        return self.pretrained.config.get_text_config(decoder=True)

    @property
    def width(self) -> int | None:
        size: int | None = getattr(self.config, "hidden_size", None)
        return size and size * getattr(self.config, "hc_count", 1)  # hyper-connections lay streams side by side

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, where it has a limit."""
        limits = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((limit for limit in limits if limit and limit > 0), None)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.root, "config", None), "is_encoder_decoder", False))

    @property
    def start_tokens(self) -> list[int]:
        """What an encoder-decoder's decoder reads first."""
        if not self.is_encoder_decoder:
            return []
        return [getattr(self.root.config, "decoder_start_token_id", None) or 0]

    @cached_property
    def origin(self) -> Origin:
        name = getattr(getattr(self.root, "config", None), "name_or_path", "")
        hub_id = name if HUB_ID.fullmatch(name) and not Path(name).exists() else None
        return {
            "base_model": hub_id,
            "revision": _only_cached_revision(hub_id) if hub_id else None,
            "model_type": getattr(self.config, "model_type", None) or None,
            "depth": self.depth,
            "width": self.width,
        }

    def check_layers(self, layers: LayerSpec) -> list[int]:
        """`layers` as a sorted list of this model's layers."""
        if isinstance(layers, str) and layers == "all":
            return list(range(self.depth))
        if isinstance(layers, str) or not hasattr(layers, "__len__") or not len(layers):
            raise SteeringError(f"layers must be a non-empty list of block numbers or 'all', not {layers!r}.")
        checked = sorted({whole_number(layer, "A layer") for layer in layers})
        if outside := [layer for layer in checked if not 0 <= layer < self.depth]:
            raise SteeringError(f"Layer {outside[0]} is out of range: {self.name} has layers 0 to {self.depth - 1}.")
        return checked

    def check_vector(self, vector: SteeringVector) -> None:
        if not isinstance(vector, SteeringVector):
            raise SteeringError(
                f"Expected a SteeringVector, not {type(vector).__name__}. A folder or Hub id loads with "
                "from_pretrained, and each of several vectors needs a name."
            )
        self._check_origin(vector, "vector")
        self.check_layers(vector.layers)
        if vector.gate is not None:
            self.check_probe(vector.gate.probe)

    def check_probe(self, probe: Probe) -> None:
        own = self.origin["base_model"]
        if own and probe.base_model not in (None, own):  # a vector may carry over to a fine-tune, but not a threshold
            raise SteeringError(
                f"The probe is for another model: {probe.base_model}, and not {own}. Fit one for this model. If only "
                "the name differs, use probe.replace(base_model=None)."
            )
        self._check_origin(probe, "probe")
        self.check_layers([probe.layer])

    def _check_origin(self, made: Provenance, noun: str) -> None:
        own = self.origin
        comparisons = {
            "model type": (made.model_type, own["model_type"]),
            "width": (made.width, own["width"]),
            "depth": (made.depth, own["depth"]),
        }
        for field, (recorded, actual) in comparisons.items():
            if recorded is not None and actual is not None and recorded != actual:
                raise SteeringError(
                    f"The {noun} is for another architecture: its {field} is {recorded}, but {self.name}'s is "
                    f"{actual}. Make one for this model."
                )
        if made.base_model not in (None, own["base_model"]):
            _log_other_name(noun, made.base_model, own["base_model"] or f"a local {self.name}")


def _only_cached_revision(hub_id: str) -> str | None:
    """A loaded model doesn't say its commit, so it's known only when the Hub's cache holds just one."""
    config = huggingface_hub.try_to_load_from_cache(hub_id, "config.json")
    snapshots = list(Path(config).parents[1].iterdir()) if isinstance(config, str) else []
    return snapshots[0].name if len(snapshots) == 1 else None


@cache
def _log_other_name(noun: str, made_for: str, used_on: str) -> None:
    logger.warning("A %s made for %s is being used on %s, of the same architecture.", noun, made_for, used_on)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any PEFT, steering, compile and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise SteeringError(f"Expected a loaded model (an nn.Module), not {type(model).__name__}.")
    if hasattr(type(model), "get_base_model"):
        return unwrap(model.get_base_model())  # type: ignore[operator]
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = internals.inside_compile_wrapper(model)
    return model if compiled is None else unwrap(compiled)


def find_decoder(model: nn.Module, blocks: BlockSpec | None = None) -> Decoder:
    root = unwrap(model)
    if blocks is None and STEERER in vars(root):
        return Decoder(root, vars(root)[STEERER].decoder.blocks)
    found = _search(root) if blocks is None else _named(root, blocks)
    if not found or len(set(found)) < len(found):
        raise UnsupportedModelError(f"{type(root).__name__} needs a list of distinct blocks to be steered.")
    return Decoder(root, found)


def _named(root: nn.Module, blocks: BlockSpec) -> tuple[nn.Module, ...]:
    modules = dict(root.named_modules())
    listed = modules.get(blocks) if isinstance(blocks, str) else blocks
    if not isinstance(listed, Iterable) or not set(listed) <= set(modules.values()):
        raise SteeringError(f"blocks= must be, or name, a list of modules inside {type(root).__name__}.")
    return tuple(listed)


def _search(root: nn.Module) -> tuple[nn.Module, ...]:
    if hasattr(root, "get_decoder"):
        model = cast("PreTrainedModel", root)
        # Starting at the decoder keeps encoders and vision towers out. Some models call their head `decoder`.
        for start in (model.get_decoder(), model.base_model):
            if blocks := outermost_stack(start, root):
                return blocks
    raise _not_found(root, "it isn't a transformers model with a list of decoder blocks")


def outermost_stack(start: nn.Module, root: nn.Module | None = None) -> tuple[nn.Module, ...]:
    """The one outermost list of compound modules under `start`, or nothing."""
    level = [start]
    while level:
        stacks = [module for module in level if isinstance(module, nn.ModuleList) and _holds_blocks(module)]
        if len(stacks) > 1:
            raise _not_found(root or start, "it has several lists of layers side by side")
        if stacks:
            return tuple(stacks[0])
        level = [child for module in level for child in module.children()]
    return ()


def _holds_blocks(modules: nn.ModuleList) -> bool:
    return len(modules) > 0 and all(list(module.children()) for module in modules)


def _not_found(root: nn.Module, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Can't find the decoder blocks of {type(root).__name__}: {reason}. If it has blocks that each "
        "return the [batch, tokens, width] hidden state, name them: blocks='path.to.layers'."
    )
