"""`SteeredModel`: the wrapper that users hold."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from torch import nn

from steerwrap.models import internals
from steerwrap.models.decoder import STEERER, BlockSpec, find_decoder
from steerwrap.runtime.adapters import lock
from steerwrap.runtime.calls import Steerer
from steerwrap.runtime.choice import Choice, weights_of
from steerwrap.runtime.layer import SteeringLayer
from steerwrap.runtime.proxy import ModuleProxy
from vector_hub import SteeringError, SteeringVector
from vector_hub.hub import PushOptions, Source, has_subfolder, subfolders_in
from vector_hub.storage import VECTOR_FILE
from vector_hub.vector import LoadOptions, add_vectors, push_vectors, save_vectors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT = "default"


class SteeredModel(ModuleProxy):
    """A model with named steering adapters. As in PEFT, `model` itself is patched, until `unload`.

    The wrapper stands wherever the model stood: its other attributes and methods are the model's.

    Args:
        model: A loaded model. It may be compiled, quantised, split over devices or inside a `PeftModel`.
        vector: The first adapter, which becomes active. Without one, the model starts unsteered.
        adapter_name: The name for `vector`.
        blocks: For a plain `nn.Module`, the path to its list of blocks, or that list. A transformers model's blocks
            are found without it.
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
        super().__init__(model, steerer.wrapper_forward)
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
        """Wrap `model` with a saved vector.

        Args:
            model: A loaded model.
            source: A folder, a Hub id or a file.
            adapter_name: The name for the vector.
            blocks: As for the constructor.
            **options: As for `SteeringVector.from_pretrained`.
        """
        options.setdefault("depth", find_decoder(model, blocks).depth)
        return cls(model, SteeringVector.from_pretrained(source, **options), adapter_name, blocks=blocks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `forward`, with two more keywords.

        Args:
            steering: This call's steering, in place of the active adapters: an adapter's name, `{name: weight}`,
                a vector or None. A list gives one such choice for each row.
            prompt_lengths: The number of real prompt tokens in each row. By default, all the input is prompt.
        """
        return self._steerer.forward(self._inner, args, kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, with two more keywords.

        Args:
            steering: This call's steering, in place of the active adapters: an adapter's name, `{name: weight}`,
                a vector or None. A list gives one such choice for each row.
            monitor: A probe, a list or a mapping of them, or a `Monitor`. With `return_dict_in_generate=True`, the
                output then has `probe_scores`: `[rows, new tokens]`, each reply's running score.
        """
        return self._steerer.generate(cast("Any", self._inner).generate, args, kwargs)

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
        """The names of the adapters that steer calls which have no `steering=`."""
        active = self._steerer.active
        return list(active) if isinstance(active, dict) else []

    def add_adapter(self, name: str, vector: SteeringVector, *, overwrite: bool = False) -> None:
        """Add a vector as an adapter. The first adapter becomes active, and later ones wait to be chosen.

        Args:
            name: The adapter's name, which is also its subfolder when the model is saved.
            vector: The vector.
            overwrite: Whether to replace an adapter that already has this name.
        """
        self._steerer.add(name, vector, overwrite=overwrite)

    def load_adapter(
        self, source: Source, adapter_name: str = DEFAULT, *, overwrite: bool = False, **options: Unpack[LoadOptions]
    ) -> None:
        """Load a saved vector, and add it as `add_adapter` does.

        Args:
            source: A folder, a Hub id or a file.
            adapter_name: The name to give it. To choose among several saved adapters, pass `subfolder=`.
            overwrite: Whether to replace an adapter that already has this name.
            **options: As for `SteeringVector.from_pretrained`.
        """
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
        """Add the weighted sum of some adapters as a new one.

        Args:
            adapters: Their names. They must all be plain additions at the same positions.
            weights: One number for each, which may be negative.
            adapter_name: The name for the sum.
            overwrite: Whether to replace an adapter that already has this name.
        """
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
        """Choose the steering of every thread's calls that have no `steering=`.

        Args:
            choice: An adapter's name, a list of names, `{name: weight}`, a vector, or None for no steering.
        """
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
        from steerwrap.export import merge

        merge(self._inner, self._active_vectors())
        return self.unload()

    def export_lora(self, folder: Source) -> None:
        """Write the active adapters as a stock PEFT LoRA that steers alike without steerwrap."""
        from steerwrap.export import write_lora

        write_lora(self._inner, self._active_vectors(), folder)

    def save_pretrained(self, folder: Source, **checkpoint: Any) -> None:
        """Save "default" in `folder`, and each other adapter in a subfolder of its name.

        If the model's own weights have been trained since it was wrapped, they are saved there too.

        Args:
            folder: Where to save.
            **checkpoint: What `Trainer` passes: `state_dict`, with options for the inner model's `save_pretrained`.
        """
        if checkpoint and "state_dict" not in checkpoint:
            raise TypeError(f"{sorted(checkpoint)} apply to get_base_model().save_pretrained, not to adapters.")
        has_weights = bool(checkpoint) or self._steerer.training_watch.has_changed(self._steerer.decoder.root)
        if has_weights and not hasattr(self._inner, "save_pretrained"):
            raise SteeringError(
                f"This {self._steerer.name} has been trained, and has no save_pretrained for its weights. Save them "
                "with torch.save, and each of model.adapters with its own save_pretrained."
            )
        vectors = self._by_subfolder() if self._steerer.vectors or not has_weights else {}
        unwanted = {"", *self._steerer.deleted} - vectors.keys()
        if stale := [name for name in subfolders_in(folder) if name in unwanted]:
            raise SteeringError(
                f"{folder} holds {[name or DEFAULT for name in stale]}, which this model doesn't have, and which "
                "would be loaded or pushed as part of this save. Save to another folder, or first delete "
                f"{', '.join(str(Path(folder, name, VECTOR_FILE)) for name in stale)}."
            )
        if has_weights:
            cast("PreTrainedModel", self._inner).save_pretrained(folder, **checkpoint)
        if checkpoint.get("is_main_process", True):
            save_vectors(vectors, folder)

    def push_to_hub(self, repo_id: str, **options: Unpack[PushOptions]) -> str:
        """Publish every adapter in one commit, laid out as `save_pretrained` does, and return the commit's URL.

        Args:
            repo_id: The repository, such as "you/gpt2-fantasy". It's created if need be.
            **options: As for `SteeringVector.push_to_hub`.
        """
        if self._steerer.training_watch.has_changed(self._steerer.decoder.root):
            raise SteeringError(
                "The model's weights have been trained, and this would publish only its adapters. Push the weights "
                "with get_base_model().push_to_hub, and each of model.adapters with its own push_to_hub."
            )
        return push_vectors(self._by_subfolder(), repo_id, **options)

    def _by_subfolder(self) -> dict[str, SteeringVector]:
        vectors = {"" if name == DEFAULT else name: vector for name, vector in self.adapters.items()}
        if not vectors:
            raise SteeringError("There is no adapter to save. Name a vector with add_adapter first.")
        if len({name.casefold() for name in vectors}) < len(vectors):
            raise SteeringError("Adapter names that differ only in case would share a folder on some systems.")
        return vectors

    def _active_vectors(self) -> list[SteeringVector]:
        self._steerer.check_attached()
        if gated := [name for name in self.active_adapters if self.adapters[name].gate]:
            raise SteeringError(f"Adapter {gated[0]!r} is gated, and weights can't hold a gate. Use save_pretrained.")
        return [term.vector.replace(strength=term.scale) for term in self._steerer.active_terms()]


internals.never_trace(SteeredModel.forward)


def unload(model: nn.Module) -> Any:
    """Remove all steering from a model whose wrapper is no longer to hand. A plain model is left as it is."""
    inner = model.get_base_model() if isinstance(model, SteeredModel) else model
    for part in list(inner.modules()):
        if STEERER in vars(part):
            vars(part)[STEERER].detach()
    return inner
