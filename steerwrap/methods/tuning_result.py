"""What `tune` found."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from steerwrap.display.plotting import new_figure
from steerwrap.evaluation.comparison import Evaluation
from vector_hub import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """`vector` is None when nothing worked. `evaluation` is of the best candidate, on fresh samples.

    `table` has a row for each candidate, whose figures are differences from the unsteered model.
    """

    table: list[dict[str, Any]] = field(repr=False)
    budget: float
    vector: SteeringVector | None
    evaluation: Evaluation | None

    def __post_init__(self) -> None:
        if self.vector is None:
            logger.warning("%s", self.verdict)

    @classmethod
    def judged(
        cls,
        table: list[dict[str, Any]],
        budget: float,
        best: SteeringVector,
        usable_range: tuple[float, float],
        evaluation: Evaluation,
    ) -> Tuning:
        steered, plain = evaluation["vector"], evaluation["unsteered"]
        if not all(steered.over(evaluation[control]).low > 0 for control in ("random", "unsteered")):
            return cls(table, budget, None, evaluation)
        gain = steered.over(plain)
        scores = {f"effect_{name}": outcome.effect.mean for name, outcome in evaluation.items()}
        scores |= {"gain": gain.mean, "gain_low": gain.low, "gain_high": gain.high, "drift": steered.drift.mean}
        scores |= {f"added_{measure}": steered.over(plain, measure).mean for measure in ("loss", "repetition")}
        rounded = {name: round(value, 4) for name, value in scores.items()}
        recorded = {"at_strength": best.strength, "budget": budget} | rounded
        return cls(table, budget, best.replace(usable_range=usable_range, scores=recorded), evaluation)

    @property
    def verdict(self) -> str:
        if self.evaluation is None:
            least = min(self.table, key=lambda row: row["loss"])
            return (
                "No winner: no candidate stayed fluent and kept a chat model's replies sound. The most fluent, at "
                f"strength {least['strength']:g}, added {least['loss']:.2f} nats and {least['repetition']:.2f} "
                "repetition. Try lower strengths or a larger budget."
            )
        gain = self.evaluation["vector"].over(self.evaluation["random"])
        if self.vector is None:
            return (
                f"No winner: nothing clearly beat both no steering and a random vector (over random: {gain}). "
                "Try more or more distinctive data, more samples, or fit."
            )
        return f"Layers {self.vector.layers} at strength {self.vector.strength:g} beat a random vector by {gain}."

    def __str__(self) -> str:
        return f"{self.evaluation or ''}\n{self.verdict}".strip()

    def plot(self) -> Figure:
        """Effect against added loss for every candidate. Larger dots had more samples."""
        figure, (axes,) = new_figure(size=(7, 4.5))
        layers = [row["layer"] if row["layer"] != "all" else 0 for row in self.table]
        dots = axes.scatter(
            *([row[name] for row in self.table] for name in ("loss", "effect")),
            s=[8 + 80 * row["samples"] / max(r["samples"] for r in self.table) for row in self.table],
            c=layers,
            alpha=0.8,
        )
        if len(set(layers)) > 1:
            figure.colorbar(dots, label="layer")
        axes.axvline(self.budget, color="grey", linestyle="--", label="budget")
        evaluation = self.evaluation or Evaluation()
        for name, marker in (("vector", "*"), ("random", "X"), ("prompt", "s")):
            if name in evaluation:
                loss, effect = (evaluation[name].over(evaluation["unsteered"], m) for m in ("loss", "effect"))
                label = f"{'best candidate' if name == 'vector' else name}, fresh samples"
                errors = {"xerr": loss.high - loss.mean, "yerr": effect.high - effect.mean}
                axes.errorbar(loss.mean, effect.mean, **errors, fmt=marker, markersize=9, elinewidth=1, label=label)
        axes.set(xlabel="added loss (nats a token)", ylabel="added effect")
        axes.legend()
        return figure
