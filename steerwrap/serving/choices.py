"""What a request may ask for. The local server and the vLLM plugin both read and check it here."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from steerwrap.runtime.choice import Terms
from steerwrap.runtime.positions import tokens_needed
from vector_hub import SteeringError, SteeringVector

ARGUMENT = "steering"
MAX_VECTORS = 4  # in one request
_FORMAT = "Write steering as 'name', as 'name:weight,name:weight' or, outside vllm_xargs, as {name: weight}"


def asked_weights(arguments: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """The `{name: weight}` in a request's extra arguments. `resolve` checks the names and the numbers."""
    arguments = arguments or {}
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


def check_terms(terms: Terms, prompt_length: int, dtype: torch.dtype) -> None:
    """Raise now for what would otherwise fail a whole batch."""
    for vector, _ in terms:
        if prompt_length < tokens_needed(vector.positions):
            raise SteeringError(f"positions {vector.positions} lie outside this {prompt_length}-token prompt.")
    if sum(abs(scale) * _peak(vector) for vector, scale in terms) > torch.finfo(dtype).max / 2:
        raise SteeringError(f"Strength times weight overflows {dtype}. Lower it.")


@lru_cache(maxsize=1024)
def _peak(vector: SteeringVector) -> float:
    values = vector.erasers.flattened() if vector.erasers else vector.directions.stacked()
    return max(1.0, values.abs().max().item())


def _entry(text: str) -> tuple[str, float]:
    name, has_weight, weight = text.partition(":")
    try:
        return name.strip(), float(weight) if has_weight else 1.0
    except ValueError as error:
        raise SteeringError(f"The weight in {text[:80]!r} isn't a finite number. {_FORMAT}.") from error
