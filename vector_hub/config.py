"""Everything about a vector or a probe but its tensors: how it acts, and where it came from."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, get_args

from vector_hub.errors import SteeringError

Operator = Literal["add", "ablate", "clamp", "cap", "erase"]
Positions = Literal["all", "prompt", "response"] | tuple[int, ...]
Setting = str | int | float | bool | None

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
TAKE_TARGETS = ("clamp", "cap")


class Sample(NamedTuple):
    """What the model wrote for one prompt, before and after steering."""

    prompt: str
    before: str
    after: str


class Turn(NamedTuple):
    """How to find, from token ids alone, the part of a prompt that a probe reads."""

    start: tuple[int, ...] = ()  # the tokens that open a user's turn
    gap: int = 0  # the number of white-space tokens between those and its content
    end: tuple[int, ...] = ()  # the tokens that close it
    last: int = 32  # with no such markers, the number of tokens to read at the prompt's end


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Provenance:
    description: str | None = None
    base_model: str | None = None
    revision: str | None = None
    model_type: str | None = None
    depth: int | None = None
    width: int | None = None
    method: str | None = None
    data_size: int | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)
    scores: Mapping[str, Setting] = field(default_factory=dict)

    def __post_init__(self) -> None:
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

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def config_dict(self) -> dict[str, Any]:
        """The config's fields as plain values, ready for JSON or for the constructor."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {name: dict(value) if isinstance(value, Mapping) else value for name, value in values.items()}

    def known_fields(self) -> dict[str, Any]:
        """Those that hold something."""
        return {name: value for name, value in self.config_dict().items() if value not in (None, {}, ())}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VectorConfig(Provenance):
    strength: float = 1.0
    positions: Positions = "all"
    operator: Operator = "add"
    preserve_norm: bool = False
    targets: Mapping[int, float] = field(default_factory=dict)

    usable_range: tuple[float, float] | None = None
    samples: tuple[Sample, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store("strength", finite_number(self.strength, "strength"))
        self._store("positions", _positions(self.positions))
        if self.operator not in get_args(Operator):
            raise SteeringError(f"operator must be one of {get_args(Operator)}, not {self.operator!r}.")
        if not isinstance(self.preserve_norm, bool):
            raise SteeringError(f"preserve_norm must be True or False, not {self.preserve_norm!r}.")
        self._store("targets", _targets(self.targets))
        if self.targets and self.operator not in TAKE_TARGETS:
            raise SteeringError(f"targets go with the operators {TAKE_TARGETS}, not with {self.operator!r}.")
        if self.usable_range is not None:
            if not isinstance(self.usable_range, tuple | list) or len(self.usable_range) != 2:
                raise SteeringError(f"usable_range must be two strengths, not {self.usable_range!r}.")
            self._store("usable_range", tuple(finite_number(s, "usable_range") for s in self.usable_range))
        self._store("samples", tuple(map(_sample, self.samples)))

    @property
    def is_plain_add(self) -> bool:
        """Whether the operator is h + s·v and nothing else."""
        return self.operator == "add" and not self.preserve_norm


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ProbeConfig(Provenance):
    layer: int
    bias: float = 0.0
    threshold: float = 0.5
    turn: Turn = field(default_factory=Turn)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store("layer", whole_number(self.layer, "layer", minimum=0))
        self._store("bias", finite_number(self.bias, "bias"))
        self._store("threshold", finite_number(self.threshold, "threshold"))
        if not 0 <= self.threshold <= 1:
            raise SteeringError(f"threshold is a probability, so it must be from 0 to 1, not {self.threshold}.")
        self._store("turn", _turn(self.turn))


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


def _targets(values: Any) -> Mapping[int, float]:
    if not isinstance(values, Mapping | None):
        raise SteeringError(f"targets must be a mapping of layer to number, not {values!r}.")
    given = (values or {}).items()
    checked = {whole_number(n, "A target's layer"): finite_number(t, f"The target at layer {n}") for n, t in given}
    return MappingProxyType(dict(sorted(checked.items())))


def _sample(value: Any) -> Sample:
    if not isinstance(value, tuple | list) or [isinstance(part, str) for part in value] != [True] * 3:
        raise SteeringError(f"Each of samples must be three strings (prompt, before, after), not {value!r}.")
    return Sample(*value)


def _turn(value: Any) -> Turn:
    if not isinstance(value, tuple | list) or len(value) != len(Turn._fields) or bool(value[0]) != bool(value[2]):
        raise SteeringError(f"turn must hold {Turn._fields}, with both markers or neither, not {value!r}.")
    start, end = (tuple(whole_number(token, "A turn's marker", minimum=0) for token in value[n]) for n in (0, 2))
    return Turn(start, whole_number(value[1], "gap", minimum=0), end, whole_number(value[3], "last", minimum=1))
