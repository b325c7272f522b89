"""`SteeredModel`: the wrapper that users hold."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, Unpack

from torch import nn
from torch._dynamo.eval_frame import skip_code

from steerwrap import export
from steerwrap.blocks import STEERER, BlockSpec, find_decoder
from steerwrap.runtime.adapters import lock
from steerwrap.runtime.calls import Steerer
from steerwrap.runtime.choice import Choice, weights_of
from steerwrap.runtime.layer import SteeringLayer
from steerwrap.runtime.proxy import ModuleProxy
from vector_hub import SteeringError, SteeringVector
from vector_hub.hub import PushOptions, Source, has_subfolder, subfolders_in
from vector_hub.storage import VECTOR_FILE
from vector_hub.vector import LoadOptions, add_vectors, push_vectors, save_vectors

DEFAULT = "default"


class SteeredModel(ModuleProxy):
    """A model with named steering adapters. As in PEFT, `model` itself is patched, until `unload`.

    `blocks` says where a plain `nn.Module` keeps its blocks; a transformers model's are found.
    """

    _steerer: Steerer

    def __init__(
        self,
        model: nn.Module,
        vector: SteeringVector | None = None,
        adapter_name: str = DEFAULT,
        *,
        blocks: BlockSpec | None = None,
    ) -> None:
        with lock:
            decoder = find_decoder(model, blocks)
            parts = (decoder.root, *decoder.root.modules())
            if any(STEERER in vars(part) or isinstance(part, SteeringLayer) for part in parts):
                raise SteeringError(
                    f"This {decoder.name} is already wrapped, and a second wrapper would steer it twice. Use "
                    "the first one's load_adapter or add_adapter, or call steerwrap.unload(model) first."
                )
            steerer = Steerer(decoder)
            if vector is not None:
                steerer.add(adapter_name, vector, overwrite=False)
            steerer.attach()
        super().__init__(model)
        vars(self)["_steerer"] = steerer

    @classmethod
    def from_pretrained(
        cls,
        model: nn.Module,
        source: Source,
        adapter_name: str = DEFAULT,
        *,
        blocks: BlockSpec | None = None,
        **options: Unpack[LoadOptions],
    ) -> Self:
        """Wrap `model` with the vector in a folder, a Hub repository or a file."""
        options.setdefault("depth", find_decoder(model, blocks).depth)
        return cls(model, SteeringVector.from_pretrained(source, **options), adapter_name, blocks=blocks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `forward`, with `steering=` (a choice, or a list of one a row) and `prompt_lengths=`."""
        return self._steerer.forward(self._inner, args, kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, with `steering=` (a choice, or a list of one a row)."""
        return self._steerer.generate(self._inner.generate, args, kwargs)

    def get_base_model(self) -> Any:
        """The wrapped model, which the active adapters steer too."""
        return self._inner

    @property
    def adapters(self) -> Mapping[str, SteeringVector]:
        """A snapshot of the loaded vectors, by name."""
        with lock:
            return MappingProxyType(dict(self._steerer.vectors))

    @property
    def active_adapters(self) -> list[str]:
        active = self._steerer.active
        return list(active) if isinstance(active, dict) else []

    def add_adapter(self, name: str, vector: SteeringVector, *, overwrite: bool = False) -> None:
        """The first adapter becomes active. Later ones wait to be named."""
        self._steerer.add(name, vector, overwrite=overwrite)

    def load_adapter(
        self, source: Source, adapter_name: str = DEFAULT, *, overwrite: bool = False, **options: Unpack[LoadOptions]
    ) -> None:
        options.setdefault("depth", self._steerer.decoder.depth)
        vector = SteeringVector.from_pretrained(source, **options)
        if not options.keys() & {"subfolder", "filename"} and has_subfolder(source, adapter_name, options):
            raise SteeringError(
                f"{source} has an adapter named {adapter_name!r}, and another at its top. "
                f"Pass subfolder={adapter_name!r} for the first, or subfolder='' for the second."
            )
        self.add_adapter(adapter_name, vector, overwrite=overwrite)

    def add_weighted_adapter(
        self, adapters: Sequence[str], weights: Sequence[float], adapter_name: str, *, overwrite: bool = False
    ) -> None:
        """Add the weighted sum of some adapters as a new one."""
        if isinstance(adapters, str) or not adapters or len(adapters) != len(weights):
            raise SteeringError("add_weighted_adapter takes a list of adapters, and as many weights.")
        loaded = self.adapters
        pairs = zip(adapters, weights, strict=True)
        scaled = [weights_of({name: weight}, loaded)[name] * loaded[name] for name, weight in pairs]
        self.add_adapter(adapter_name, add_vectors(scaled), overwrite=overwrite)

    def delete_adapter(self, adapter_name: str) -> None:
        """Forget an adapter. No other becomes active in its place."""
        self._steerer.delete(adapter_name)

    def set_adapter(self, choice: Choice | Sequence[str]) -> None:
        """Choose the steering of every thread's calls that have no `steering=`."""
        self._steerer.set_active(choice)

    def disable_adapter(self) -> AbstractContextManager[None]:
        """While any thread is inside this context, calls without `steering=` run the base model."""
        return self._steerer.disabled()

    def unload(self) -> Any:
        """Remove all steering, and return the model as it was."""
        self._steerer.detach()
        return self._inner

    def merge_and_unload(self) -> Any:
        """Fold the active adapters into the model's biases, and return a plain model that steers alike."""
        export.merge(self._inner, self._active_vector())
        return self.unload()

    def export_lora(self, folder: Source) -> None:
        """Write the active adapters as a stock PEFT LoRA that steers alike without steerwrap."""
        export.write_lora(self._inner, self._active_vector(), folder)

    def save_pretrained(self, folder: Source, **checkpoint: Any) -> None:
        """Save "default" in `folder`, and each other adapter in a subfolder of its name.

        Given `state_dict=`, as `Trainer` gives it, this saves the inner model's weights too.
        """
        if checkpoint and "state_dict" not in checkpoint:
            raise TypeError(f"{sorted(checkpoint)} apply to get_base_model().save_pretrained, not to adapters.")
        vectors = self._by_subfolder() if self._steerer.vectors or not checkpoint else {}
        unwanted = {"", *self._steerer.deleted} - vectors.keys()
        if stale := [name for name in subfolders_in(folder) if name in unwanted]:
            raise SteeringError(
                f"{folder} holds {[name or DEFAULT for name in stale]}, which this model doesn't have, and which "
                "would be loaded or pushed as part of this save. Save to another folder, or first delete "
                f"{', '.join(str(Path(folder, name, VECTOR_FILE)) for name in stale)}."
            )
        if checkpoint:
            self._inner.save_pretrained(folder, **checkpoint)
        if checkpoint.get("is_main_process", True):
            save_vectors(vectors, folder)

    def push_to_hub(self, repo_id: str, **options: Unpack[PushOptions]) -> str:
        """Publish every adapter, laid out as `save_pretrained` does, in one commit. Returns its URL."""
        return push_vectors(self._by_subfolder(), repo_id, **options)

    def _by_subfolder(self) -> dict[str, SteeringVector]:
        vectors = {"" if name == DEFAULT else name: vector for name, vector in self.adapters.items()}
        if not vectors:
            raise SteeringError("There is no adapter to save. Name a vector with add_adapter first.")
        if len({name.casefold() for name in vectors}) < len(vectors):
            raise SteeringError("Adapter names that differ only in case would share a folder on some systems.")
        return vectors

    def _active_vector(self) -> SteeringVector:
        self._steerer.check_attached()
        return export.as_one_shift([term.vector.replace(strength=term.scale) for term in self._steerer.active_terms()])


skip_code(SteeredModel.forward.__code__)


def unload(model: nn.Module) -> Any:
    """Remove all steering from a model whose wrapper is no longer to hand. A plain model is left as it is."""
    inner = model.get_base_model() if isinstance(model, SteeredModel) else model
    for part in list(inner.modules()):
        if STEERER in vars(part):
            vars(part)[STEERER].detach()
    return inner
