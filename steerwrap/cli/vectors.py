"""How every command names vectors and probes, and finds the model that they were made for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from steerwrap.cli import options

if TYPE_CHECKING:
    from vector_hub import Probe, SteeringVector

FORM = "[NAME=]SOURCE"
_SOURCE = "a folder, a Hub id or a vector file"
NeededVector = Annotated[str, Option(metavar=FORM, help=f"The vector: {_SOURCE}.")]


class Named(NamedTuple):
    name: str
    source: str

    @classmethod
    def of(cls, given: str) -> Named:
        """Without a name, it takes the last part of its source."""
        name, has_name, source = given.partition("=")
        if not has_name or Path(given).expanduser().exists():
            path = Path(given).expanduser().resolve()
            path = path.parent if path.stem in ("steering_vector", "probe") and path.is_file() else path
            name, source = path.stem if path.is_file() else path.name, given
        if not name or not source or set(name) & set(":,"):
            raise ValueError(
                f"{given!r} must be {FORM}, with no comma or colon in the name. A weight goes in --weight."
            )
        return cls(name, source)


def by_name(given: Sequence[str] | None, flag: str) -> dict[str, str]:
    """Each one's source."""
    named = [Named.of(each) for each in given or ()]
    if len(sources := dict(named)) < len(named):
        raise ValueError(
            f"Each {flag} needs its own name, and these are {[name for name, _ in named]}. Use NAME=SOURCE."
        )
    return sources


def load_vector(given: str, model: str | None, **settings: Any) -> SteeringVector:
    from vector_hub import SteeringVector

    if model and settings.get("depth") is None:  # another tool's array can't be read without it
        settings["depth"] = options.load_config(model).get_text_config(decoder=True).num_hidden_layers
    return SteeringVector.from_pretrained(Named.of(given).source, **settings)


def with_recorded_model(loading: options.ModelOptions, *made: SteeringVector | Probe | None) -> options.ModelOptions:
    """If --model was left out, it's the one that these were made for."""
    if loading.model:
        return loading
    recorded = sorted({each.base_model for each in made if each and each.base_model})
    if len(recorded) > 1:
        raise ValueError(f"These were made for different models, {recorded}. Choose one with --model.")
    return replace(loading, model=recorded[0]) if recorded else loading


@dataclass(frozen=True)
class VectorOptions:
    vector: Annotated[list[str] | None, Option(metavar=FORM, help=f"A vector: {_SOURCE}. It may be repeated.")] = None
    subfolder: options.Subfolder = None

    @property
    def sources(self) -> dict[str, str]:
        return by_name(self.vector, "--vector")

    def load(self, model: str | None) -> dict[str, SteeringVector]:
        if self.subfolder is not None and len(self.sources) != 1:
            raise ValueError("--subfolder goes with just one --vector.")
        given = zip(self.sources, self.vector or (), strict=True)
        return {name: load_vector(each, model, subfolder=self.subfolder) for name, each in given}


Weights = Annotated[
    list[float] | None, Option("--weight", help="Multiplies a vector's own strength. Give one for each --vector.")
]


def weights_for(names: Sequence[str], weights: Sequence[float] | None) -> dict[str, float]:
    if weights and len(weights) != len(names):
        raise ValueError(f"Give one --weight for each --vector, and not {len(weights)} for {len(names)}.")
    return dict(zip(names, weights or [1.0] * len(names), strict=True))
