"""The vectors that a vLLM server offers, and the cache salt of a request for them."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steerwrap.runtime.choice import Terms, resolve
from steerwrap.runtime.gates import layers_needed
from steerwrap.runtime.stages import PLAIN_ADD, StageKind
from steerwrap.runtime.turns import turn_span
from steerwrap.serving import VARIABLE
from steerwrap.serving.choices import MAX_VECTORS, asked_weights, check_terms
from vector_hub import SteeringError, SteeringVector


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
        ranks = [vector.erasers.rank for vector in vectors if vector.erasers]
        self.erased_rank = sum(heapq.nlargest(MAX_VECTORS, ranks))
        files = {name: hashlib.sha256(v.to_bytes()).hexdigest() for name, v in self.vectors.items()}
        self.fingerprint = _digest(files)

    def terms(self, extra_args: Mapping[str, Any] | None) -> Terms:
        return resolve(asked_weights(extra_args), self.vectors)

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
        asked = asked_weights(extra_args)
        terms = resolve(asked, self.vectors)
        check_terms(terms, prompt_length, dtype)
        is_positional = any(vector.gate or vector.positions != "all" for vector, _ in terms)
        # Unsteered requests are salted too, or a client could pass a steered request's salt as its own.
        weights = {name: float(weight) for name, weight in asked.items() if weight}
        return _digest([salt, self.fingerprint, weights, prompt_length if is_positional else None])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
