"""The vectors that a server offers, and what a request may ask of them."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steerwrap.runtime.choice import Terms, resolve
from steerwrap.runtime.gates import layers_needed
from steerwrap.runtime.positions import tokens_needed
from steerwrap.runtime.stages import PLAIN_ADD, StageKind
from steerwrap.runtime.turns import turn_span
from steerwrap.serving import VARIABLE
from vector_hub import SteeringError, SteeringVector

ARGUMENT = "steering"
MAX_VECTORS = 4  # in one request
_FORMAT = "Write steering as 'name' or 'name:weight,name:weight'"


class Catalogue:
    """Loaded once, at start-up. A request holds only names, so it can never make the server read anything."""

    def __init__(self, setting: str) -> None:
        self.vectors: dict[str, SteeringVector] = {}
        for entry in setting.split(","):
            name, _, source = (part.strip() for part in entry.partition("="))
            if not name or not source or ":" in name or name in self.vectors:
                raise SteeringError(f"{VARIABLE} takes distinct name=folder or name=Hub-id entries, not {entry!r}.")
            self.vectors[name] = SteeringVector.from_pretrained(source)
        vectors = self.vectors.values()
        self.layers = sorted(layers_needed(vectors))
        self.probes = list(dict.fromkeys(vector.gate.probe for vector in vectors if vector.gate))
        self.width = next(iter(vectors)).width
        needed = Counter(StageKind.of(vector) for vector in vectors)
        needed[PLAIN_ADD] = len({(vector.positions, vector.gate) for vector in vectors if vector.is_plain_add})
        self.stage_counts = {kind: min(MAX_VECTORS, count) for kind, count in needed.items()}  # for any one request
        self._peaks = {vector: max(1.0, vector.directions.stacked().abs().max().item()) for vector in vectors}
        files = {name: hashlib.sha256(v.to_bytes()).hexdigest() for name, v in self.vectors.items()}
        self.fingerprint = _digest(files)

    def terms(self, extra_args: Mapping[str, Any] | None) -> Terms:
        return resolve(_weights(extra_args), self.vectors)

    def turns(self, terms: Terms, prompt: Sequence[int] | None) -> dict[int, range]:
        """The positions that each gate must read, by its probe's index. It raises if a prompt doesn't have them."""
        probes = [vector.gate.probe for vector, _ in terms if vector.gate]
        if probes and prompt is None:
            raise SteeringError("A gate needs the prompt's token ids, and not embeddings, to find the user's turn.")
        return {self.probes.index(probe): turn_span(probe.turn, prompt or ()) for probe in probes}

    def admit(
        self, extra_args: Mapping[str, Any] | None, prompt_length: int, salt: str | None, dtype: torch.dtype
    ) -> str:
        """Check a request, and give the salt under which it may share cached blocks."""
        asked = _weights(extra_args)
        terms = resolve(asked, self.vectors)
        for vector, _ in terms:
            if prompt_length < tokens_needed(vector.positions):
                raise SteeringError(f"positions {vector.positions} lie outside this {prompt_length}-token prompt.")
        if sum(abs(scale) * self._peaks[vector] for vector, scale in terms) > torch.finfo(dtype).max / 2:
            raise SteeringError(f"Strength times weight overflows {dtype}. Lower it.")
        is_positional = any(vector.gate or vector.positions != "all" for vector, _ in terms)
        # Unsteered requests are salted too, or a client could pass a steered request's salt as its own.
        weights = {name: float(weight) for name, weight in asked.items() if weight}
        return _digest([salt, self.fingerprint, weights, prompt_length if is_positional else None])


def _weights(extra_args: Mapping[str, Any] | None) -> Mapping[str, Any]:
    arguments = extra_args or {}
    if strays := [key for key in arguments if key != ARGUMENT and key.lower().startswith("steer")]:
        raise SteeringError(f"Unknown argument {strays[0]!r}. {_FORMAT}, under {ARGUMENT!r}.")
    choice = arguments.get(ARGUMENT)
    if choice is None or isinstance(choice, Mapping):
        entries = list((choice or {}).items())
    elif isinstance(choice, str):
        entries = [_entry(part) for part in choice.split(",", MAX_VECTORS) if choice.strip()]
    else:
        raise SteeringError(f"{_FORMAT}, not as a {type(choice).__name__}.")
    if len(entries) > MAX_VECTORS:
        raise SteeringError(f"A request may use at most {MAX_VECTORS} vectors.")
    if len(weights := dict(entries)) < len(entries):
        raise SteeringError("A request may name each vector only once.")
    return weights


def _entry(text: str) -> tuple[str, float]:
    name, has_weight, weight = text.partition(":")
    try:
        return name.strip(), float(weight) if has_weight else 1.0
    except ValueError as error:
        raise SteeringError(f"The weight in {text[:80]!r} isn't a finite number. {_FORMAT}.") from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
