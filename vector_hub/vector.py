"""`SteeringVector`: an immutable value, and its arithmetic."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from vector_hub import card, foreign, hub, storage
from vector_hub.config import TAKE_TARGETS, Provenance, VectorConfig, finite_number
from vector_hub.directions import Directions
from vector_hub.erasers import Erasers
from vector_hub.errors import SteeringError, reading
from vector_hub.probe import Gate, Probe

logger = logging.getLogger(__name__)

# Measurements that stop being true when the steering changes in more than its strength.
_UNMEASURED: dict[str, Any] = {"usable_range": None, "scores": {}, "samples": ()}
_CALIBRATION = "calibration"  # its key in `settings`
_APPLY_TOGETHER = "If one model takes them all, set_adapter({name: weight, ...}) applies them together."


class LoadOptions(hub.DownloadOptions, total=False):
    subfolder: str | None
    filename: str | None
    layer: int | None
    depth: int | None
    feature: int | None
    site: foreign.Site | None


class SteeringVector(VectorConfig):
    """Directions in a model's residual stream, by layer. Layer i is the output of decoder block i.

    A vector is immutable. `*`, `/` and unary `-` change its strength, and `+` and `-` sum plain additions.

    Args:
        directions: `{layer: 1-D tensor}`, all of one width. For "erase", `{layer: Eraser}`.
        strength: Multiplies the vector's effect. By default 1.
        positions: The tokens to steer: "all" (the default), "prompt", "response", or a tuple of prompt indices.
        operator: What to do with each direction: "add" (the default), "ablate", "clamp", "cap" or "erase".
        targets: `{layer: number}`: where "clamp" puts the projection, or where "cap" stops it. By default, the
            direction's length.
        preserve_norm: Whether to rescale each steered state to its old norm.
        description: Text for the vector's card.
        **config: The other fields of the file, such as `base_model`, which record where the vector came from.
    """

    directions: Directions  # for "erase", each layer's first row to write
    erasers: Erasers | None
    gate: Gate | None
    width: int
    __array_ufunc__ = None  # so that `numpy_scalar * vector` comes to __rmul__

    def __init__(self, directions: Mapping[int, Any], *, gate: Gate | None = None, **config: Any) -> None:
        erasers = None
        if config.get("operator") == "erase":
            erasers = directions if isinstance(directions, Erasers) else Erasers(directions)
            directions = erasers.directions
        elif isinstance(directions, Erasers):
            raise SteeringError("An 'erase' vector holds several rows a layer, so it can't take another operator.")
        checked = directions if isinstance(directions, Directions) else Directions(directions)
        if config.get("width") not in (None, checked.width):
            raise SteeringError(f"width is {config['width']}, but the directions have width {checked.width}.")
        config["width"] = checked.width
        super().__init__(**config)
        if self.depth is not None and max(checked) >= self.depth:
            raise SteeringError(f"Layer {max(checked)} is out of range for a model of depth {self.depth}.")
        if strays := sorted(self.targets.keys() - checked.keys()):
            raise SteeringError(f"targets has layer {strays[0]}, but the vector's layers are {list(checked)}.")
        if gate is not None:
            if not isinstance(gate, Gate) or not isinstance(gate.probe, Probe):
                raise SteeringError("A gate takes a Probe, as in vector.when(probe). Probe.from_pretrained loads one.")
            _shared_origin([self, gate.probe], "The vector and the probe", "Make both on one model.")
        self._store("directions", checked)
        self._store("erasers", erasers)
        self._store("gate", gate)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A SteeringVector is immutable. Use vector.replace({name}=...).")

    @property
    def layers(self) -> list[int]:
        return list(self.directions)

    @property
    def _tensors(self) -> Directions | Erasers:
        return self.erasers or self.directions

    @property
    def calibration(self) -> float | None:
        """The part of `strength` that calibration gave a mean difference. It suits adding just these layers."""
        recorded = self.settings.get(_CALIBRATION)
        return float(recorded) if isinstance(recorded, int | float) and recorded > 0 else None

    def calibrated(self, strength: float) -> SteeringVector:
        """A copy at this strength, all of which is recorded as calibration's."""
        return self.replace(strength=strength, settings={**self.settings, _CALIBRATION: abs(strength)})

    def replace(self, **changes: Any) -> SteeringVector:
        """A copy with some fields changed.

        A change of `operator` divides the calibration out of the strength. A new `strength` replaces it.
        """
        config: dict[str, Any] = self.config_dict() | {"directions": self._tensors, "gate": self.gate, "width": None}
        if changes.keys() & {"directions", "positions", "operator", "preserve_norm", "targets", "gate"}:
            config |= _UNMEASURED
        if changes.get("strength", self.strength) != self.strength:
            config["samples"] = ()
        if changes.get("operator", self.operator) not in TAKE_TARGETS:
            config["targets"] = {}
        if self.calibration and ("strength" in changes or changes.get("operator", self.operator) != self.operator):
            config["strength"] /= config["settings"].pop(_CALIBRATION)
        return SteeringVector(**config | changes)

    def when(self, probe: Probe) -> SteeringVector:
        """A copy that steers only the rows whose latest user turn the probe finds positive."""
        return self._gated(Gate(probe))

    def unless(self, probe: Probe) -> SteeringVector:
        """A copy that steers only the rows whose latest user turn the probe finds negative."""
        return self._gated(Gate(probe, negated=True))

    def _gated(self, gate: Gate) -> SteeringVector:
        if self.gate is not None:
            raise SteeringError("A vector takes one gate, and this has one. Remove it with replace(gate=None).")
        gated = self.replace(gate=gate)
        reaches_replies = self.positions in ("all", "response")
        has_last_token = self.positions == "prompt" or (isinstance(self.positions, tuple) and -1 in self.positions)
        if not reaches_replies and not (has_last_token and self.layers[-1] > gate.probe.layer):
            logger.warning(
                "Behind a gate, a vector at positions=%r will hardly ever act: of the prompt, it can steer only the "
                "last token, on layers above the probe's.",
                self.positions,
            )
        return gated

    def select(self, layers: Iterable[int]) -> SteeringVector:
        """A copy with only these layers.

        For one layer, the calibration is divided out of the strength. For several, it grows in proportion, up to 1.
        """
        layers = list(layers)
        if missing := [layer for layer in layers if layer not in self.directions]:
            raise SteeringError(f"The vector has no layer {missing[0]}: its layers are {self.layers}.")
        targets = {layer: target for layer, target in self.targets.items() if layer in layers}
        selected = self.replace(directions={layer: self._tensors[layer] for layer in layers}, targets=targets)
        if self.calibration is None:
            return selected
        own_factor = self.strength / self.calibration
        if len(selected.layers) == 1:
            return selected.replace(strength=own_factor)
        grown = min(self.calibration * len(self.layers) / len(selected.layers), 1)
        return own_factor * selected.calibrated(self.calibration if selected.layers == self.layers else grown)

    def without(self, other: SteeringVector) -> SteeringVector:
        """A copy that is orthogonal to `other` on every layer that they share."""
        _shared_origin([self, other])
        if self.erasers or other.erasers:
            raise SteeringError("without takes one direction a layer, and an 'erase' vector holds several rows.")
        if not self.directions.keys() & other.directions.keys():
            raise SteeringError(f"The vectors share no layer: {self.layers} and {other.layers}.")
        directions = dict(self.directions)
        for layer in directions.keys() & other.directions.keys():
            unit = torch.nn.functional.normalize(other.directions[layer], dim=0)
            directions[layer] -= (directions[layer] @ unit) * unit
        return self.replace(directions=directions)

    def __mul__(self, factor: float) -> SteeringVector:
        return self.replace(strength=self.strength * finite_number(factor, "A vector's factor"), settings=self.settings)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> SteeringVector:
        if finite_number(divisor, "A vector's divisor") == 0:
            raise SteeringError("Can't divide a vector by zero.")
        return self.replace(strength=self.strength / float(divisor), settings=self.settings)

    def __neg__(self) -> SteeringVector:
        return self * -1

    def __add__(self, other: SteeringVector) -> SteeringVector:
        return add_vectors([self, other]) if isinstance(other, SteeringVector) else NotImplemented

    def __radd__(self, other: int) -> SteeringVector:
        return self if other == 0 else NotImplemented  # where `sum` starts

    def __sub__(self, other: SteeringVector) -> SteeringVector:
        return self + -other if isinstance(other, SteeringVector) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SteeringVector):
            return NotImplemented
        return (self.config_dict(), self._tensors, self.gate) == (other.config_dict(), other._tensors, other.gate)

    def __hash__(self) -> int:
        return hash((*self.directions, self.width, self.strength, self.positions, self.operator))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SteeringVector, gate=self.gate, **self.config_dict()), (self._tensors,)

    def __repr__(self) -> str:
        shown = self.outline() | self.known_fields()
        return f"SteeringVector({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def outline(self) -> dict[str, object]:
        """What to show of the tensors."""
        rank = {"rank": self.erasers.rank} if self.erasers else {}
        return {"layers": self.layers, **rank} | ({"gate": str(self.gate)} if self.gate else {})

    def to_bytes(self) -> bytes:
        """The contents of the vector's file."""
        gate = self.gate and storage.StoredGate(self.gate.probe.stored(), self.gate.negated)
        return storage.encode_vector(self, self._tensors, gate)

    @classmethod
    def from_pretrained(
        cls,
        source: hub.Source,
        *,
        subfolder: str | None = None,
        filename: str | None = None,
        layer: int | None = None,
        depth: int | None = None,
        feature: int | None = None,
        site: foreign.Site | None = None,
        **download: Unpack[hub.DownloadOptions],
    ) -> SteeringVector:
        """Load from a folder, a Hub id, a vector file or another tool's file.

        Args:
            source: The folder, Hub id or file.
            subfolder: Which adapter, in a folder or repository of several.
            filename: Which file, in a repository of another tool's.
            layer: The block whose output it steers, if the file doesn't say. Of several layers, the one to keep.
            depth: The model's number of blocks, for an array with one row a layer.
            feature: Which feature of a sparse autoencoder.
            site: Whether another tool's index n means block n's "output" or its "input", if the file doesn't say.
            **download: huggingface_hub's `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`.
        """
        if unknown := sorted(download.keys() - hub.DownloadOptions.__optional_keys__):
            raise TypeError(f"from_pretrained got unknown options {unknown}.")
        name = hub.inner_path(subfolder, filename or storage.VECTOR_FILE)
        path = hub.locate(source, name, any_size=feature is not None, **download)  # autoencoders are large
        if feature is not None:
            hub.fetch_beside(source, name, foreign.sae.CONFIG_FILES, download)
        with reading(path):
            if path.suffix.lower() == ".safetensors" and feature is None:
                directions, config, stored = storage.read_vector(path)
                gate = stored and Gate(Probe(stored.probe.weight, **stored.probe.config), stored.negated)
                vector = cls(directions, gate=gate, **config)
            else:
                rows, config = foreign.read(path, layer=layer, depth=depth, feature=feature, site=site)
                vector = cls(rows, **config)
            return vector if layer is None or vector.layers == [layer] else vector.select([layer])

    def save_pretrained(self, folder: hub.Source) -> None:
        """Write `steering_vector.safetensors`, and a card unless an edited one is there."""
        save_vectors({"": self}, folder)

    def push_to_hub(self, repo_id: str, *, subfolder: str = "", **options: Unpack[hub.PushOptions]) -> str:
        """Publish the vector and its card in one commit, and return the commit's URL.

        Args:
            repo_id: The repository, such as "you/gpt2-fantasy". It's created if need be.
            subfolder: Where in the repository to put them.
            **options: huggingface_hub's `private`, `token`, `revision`, `commit_message` and `create_pr`.
        """
        return push_vectors({subfolder: self}, repo_id, **options)

    def to_gguf(self, file: hub.Source) -> None:
        """Write a llama.cpp control vector, with the strength folded in. Only an earlier export is replaced."""
        if self.gate is not None:
            raise SteeringError("GGUF can't hold a gated vector, and would steer every request. Use save_pretrained.")
        path = Path(file).expanduser()
        content = foreign.gguf.encode(self, self.directions)
        if path.exists() and not foreign.gguf.is_our_export(path):
            raise SteeringError(f"{path} exists, and isn't an earlier export. Delete it, or choose another name.")
        storage.write_files({path: content})


def add_vectors(vectors: Sequence[SteeringVector]) -> SteeringVector:
    """One vector of strength 1 that steers as all of `vectors` do together."""
    positions, gate = vectors[0].positions, vectors[0].gate
    if not all(v.is_plain_add and (v.positions, v.gate) == (positions, gate) for v in vectors):
        raise SteeringError(
            "Only plain 'add' vectors (no other operator, no preserve_norm) with the same positions and gate can be "
            "summed. To apply these together, give {name: weight, ...} to set_adapter or steering=."
        )
    origin = _shared_origin(vectors)
    total: dict[int, Tensor] = {}
    for vector in vectors:
        for layer, direction in vector.directions.items():
            total[layer] = total.get(layer, 0) + vector.strength * direction
    return SteeringVector(total, positions=positions, gate=gate, method="sum", **origin)


def _shared_origin(
    vectors: Sequence[Provenance], what: str = "The vectors", advice: str = _APPLY_TOGETHER
) -> dict[str, Any]:
    origin = {}
    for name in ("width", "depth", "model_type", "base_model", "revision"):
        known = {getattr(vector, name) for vector in vectors} - {None}
        if len(known) > 1 and name != "revision":
            raise SteeringError(
                f"{what} are for different models: their {name} is {' and '.join(sorted(map(str, known)))}. {advice}"
            )
        origin[name] = known.pop() if len(known) == 1 else None
    return origin


def save_vectors(by_subfolder: Mapping[str, SteeringVector], folder: hub.Source) -> None:
    hub.save(folder, vector_files(by_subfolder, repo_id=None))


def push_vectors(by_subfolder: Mapping[str, SteeringVector], repo_id: str, **options: Unpack[hub.PushOptions]) -> str:
    by_subfolder = {hub.inner_path(subfolder): vector for subfolder, vector in by_subfolder.items()}
    repo_id = hub.create_repository(repo_id, options)
    return hub.push(repo_id, vector_files(by_subfolder, repo_id), **options)


def vector_files(by_subfolder: Mapping[str, SteeringVector], repo_id: str | None) -> dict[str, bytes]:
    files = {}
    for subfolder, vector in by_subfolder.items():
        files[hub.inner_path(subfolder, storage.VECTOR_FILE)] = vector.to_bytes()
        text = card.render(card.VECTOR, vector, vector.outline(), repo_id=repo_id, subfolder=subfolder)
        files[hub.inner_path(subfolder, card.CARD_FILE)] = text
        if repo_id and (not subfolder or "" not in by_subfolder):
            files.setdefault(card.CARD_FILE, text)  # the Hub takes a repository's tags from its top card
    return files
