"""What a caller may ask for, and what it means: vectors with their scales."""

from collections.abc import Mapping
from typing import NamedTuple

from vector_hub import SteeringError, SteeringVector
from vector_hub.config import finite_number

Choice = str | Mapping[str, float] | SteeringVector | None


class Term(NamedTuple):
    vector: SteeringVector
    scale: float  # the vector's strength times the caller's weight


Terms = tuple[Term, ...]


def weights_of(choice: object, adapters: Mapping[str, SteeringVector]) -> dict[str, float]:
    """A choice of named adapters as `{name: weight}`, checked."""
    if not isinstance(choice, str | Mapping | None):
        raise SteeringError(
            "A steering choice is an adapter's name, {name: weight}, a SteeringVector or None, "
            f"not {type(choice).__name__}."
        )
    weights = {choice: 1.0} if isinstance(choice, str) else choice or {}
    for name in weights:
        if name not in adapters:
            loaded = sorted(adapters)
            listed = f"{loaded[:20]} and more" if len(loaded) > 20 else f"{loaded}"
            raise SteeringError(f"Unknown adapter {name!r}. The loaded adapters are {listed}.")
    return {name: finite_number(weight, f"The weight of {name!r}") for name, weight in weights.items()}


def resolve(choice: object, adapters: Mapping[str, SteeringVector]) -> Terms:
    """The terms of a choice that do something, in order of name."""
    if isinstance(choice, SteeringVector):
        terms = [Term(choice, choice.strength)]
    else:
        weights = sorted(weights_of(choice, adapters).items())
        terms = [Term(adapters[name], weight * adapters[name].strength) for name, weight in weights]
    return tuple(term for term in terms if term.scale != 0)
