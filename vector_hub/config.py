"""Everything about a vector but its tensors: how it steers, and where it came from."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal, get_args

from vector_hub.errors import SteeringError

Operator = Literal["add", "ablate", "clamp"]
Positions = Literal["all", "prompt", "response"] | tuple[int, ...]
Setting = str | int | float | bool | None

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VectorConfig:
    strength: float = 1.0
    positions: Positions = "all"
    operator: Operator = "add"
    preserve_norm: bool = False

    description: str | None = None
    base_model: str | None = None
    revision: str | None = None
    model_type: str | None = None
    depth: int | None = None
    width: int | None = None
    method: str | None = None
    data_size: int | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)

    usable_range: tuple[float, float] | None = None
    scores: Mapping[str, Setting] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._store("strength", finite_number(self.strength, "strength"))
        self._store("positions", _positions(self.positions))
        if self.operator not in get_args(Operator):
            raise SteeringError(f"operator must be one of {get_args(Operator)}, not {self.operator!r}.")
        if not isinstance(self.preserve_norm, bool):
            raise SteeringError(f"preserve_norm must be True or False, not {self.preserve_norm!r}.")
        for name in ("description", "base_model", "revision", "model_type", "method"):
            if not isinstance(getattr(self, name), str | None):
                raise SteeringError(f"{name} must be a string, not {getattr(self, name)!r}.")
        if self.base_model is not None and not HUB_ID.fullmatch(self.base_model):
            raise SteeringError(f"base_model must be a Hub id or None, never a path: {self.base_model!r}.")
        for name in ("depth", "width", "data_size"):
            if getattr(self, name) is not None:
                self._store(name, whole_number(getattr(self, name), name, minimum=1))
        for name in ("settings", "scores"):
            self._store(name, _scalars(getattr(self, name), name))
        if self.usable_range is not None:
            if not isinstance(self.usable_range, tuple | list) or len(self.usable_range) != 2:
                raise SteeringError(f"usable_range must be two strengths, not {self.usable_range!r}.")
            self._store("usable_range", tuple(finite_number(s, "usable_range") for s in self.usable_range))

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def is_plain_add(self) -> bool:
        """Whether steering is h + s·v and nothing else."""
        return self.operator == "add" and not self.preserve_norm

    def config_dict(self) -> dict[str, Any]:
        """The config's fields as plain values, ready for JSON or for the constructor."""
        values = {f.name: getattr(self, f.name) for f in fields(VectorConfig)}
        return values | {"settings": dict(self.settings), "scores": dict(self.scores)}


def finite_number(value: Any, name: str) -> float:
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) < math.inf:
        raise SteeringError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def positive_number(value: Any, name: str) -> float:
    if (number := finite_number(value, name)) <= 0:
        raise SteeringError(f"{name} must be above 0, not {value}.")
    return number


def whole_number(value: Any, name: str, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SteeringError(f"{name} must be an integer, not {value!r}.")
    if minimum is not None and value < minimum:
        raise SteeringError(f"{name} must be {minimum} or more, not {value}.")
    return operator.index(value)


def _positions(value: Any) -> Any:
    if isinstance(value, str) and value in ("all", "prompt", "response"):
        return value
    if isinstance(value, tuple | list | range) and value:
        return tuple(whole_number(index, "Each of positions") for index in value)
    raise SteeringError(f"positions must be 'all', 'prompt', 'response' or a tuple of token indices, not {value!r}.")


def _scalars(values: Any, name: str) -> Mapping[str, Setting]:
    if not isinstance(values, Mapping):
        raise SteeringError(f"{name} must be a mapping, not {values!r}.")
    for key, value in values.items():
        if not isinstance(key, str) or not isinstance(value, Setting):
            raise SteeringError(f"{name} maps strings to strings, numbers and booleans: {key!r}: {value!r}.")
        if isinstance(value, float):
            finite_number(value, f"{name}[{key!r}]")
    return MappingProxyType(dict(values))
