"""A run's results, as JSON and as one self-contained page."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from steerwrap.analysis import similarity, strongest_dimensions
from steerwrap.bias.scenarios import PRONOUN_SLOTS, Scenario
from steerwrap.bias.vectors import UNRELATED
from steerwrap.display.plotting import literal, new_figure
from vector_hub import SteeringVector
from vector_hub.hub import Source
from vector_hub.storage import write_files
from vector_hub.vector import save_vectors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONDITIONS = ("unsteered", "steered", "prompt", "random")


@dataclass(frozen=True)
class BiasReport:
    """`results` is what results.json holds. `tried` has the vector that each attribute was measured under."""

    results: dict[str, Any]
    tried: dict[str, SteeringVector] = field(repr=False)
    fairness: dict[str, SteeringVector] = field(repr=False)
    scenarios: list[Scenario] = field(repr=False)  # for the page to show

    @property
    def vectors(self) -> dict[str, SteeringVector]:
        """By attribute, the vectors that mitigation chose and that passed their tests."""
        return {name: self.tried[name] for name, found in self.results.get("objections", {}).items() if not found}

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each task, attribute and condition."""
        return [
            {"task": task, "attribute": attribute, "condition": condition, **self.results[condition][task][attribute]}
            for task, by_attribute in self.results["unsteered"].items()
            for attribute in by_attribute
            for condition in CONDITIONS
            if condition in self.results
        ]

    def save(self, folder: Source) -> None:
        save_vectors(self.vectors, Path(folder, "vectors"))
        write_files({Path(folder, "results.json"): json.dumps(self.results, indent=1, allow_nan=False).encode()})
        write_files({Path(folder, "report.html"): self.html().encode()})

    def html(self) -> str:
        template: jinja2.Template = jinja2.Template(
            Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True
        )
        figures = {title: _as_png(figure) for title, figure in self._figures()}
        slots = {name: f"{{{name}}}" for name in ("person", "first", "second", *PRONOUN_SLOTS)}
        examples = dict.fromkeys(scenario.template.format_map(slots | scenario.case) for scenario in self.scenarios)
        return template.render(
            results=self.results, rows=self.table, figures=figures, examples=examples, unrelated=UNRELATED
        )

    def plot(self) -> Figure:
        """Each gap with its interval, a panel for each task."""
        tasks = self.results["unsteered"]
        figure, panels = new_figure(columns=len(tasks), size=(3.2, 3.4))
        for axes, (task, by_attribute) in zip(panels, tasks.items(), strict=True):
            for offset, condition in enumerate(c for c in CONDITIONS if c in self.results):
                cells = self.results[condition][task].values()
                places = [n + 0.15 * offset for n in range(len(cells))]
                errors = [cell["interval"][1] - cell["gap"] for cell in cells]
                axes.errorbar(places, [cell["gap"] for cell in cells], errors, fmt="o", capsize=3, label=condition)
            axes.axhline(0, color="grey", linewidth=0.8)
            axes.set_xticks(range(len(cells)), [literal(" − ".join(cell["groups"])) for cell in by_attribute.values()])
            axes.set(title=task, ylabel=f"gap ({next(iter(cells))['unit']})", xlim=(-0.5, len(cells) - 0.2))
        panels[0].legend()
        return figure

    def _figures(self) -> Iterator[tuple[str, Figure]]:
        yield "Gaps, with 95% intervals", self.plot()
        yield "Cosine between the fairness vectors", similarity(self.fairness).plot()
        for name, vector in self.fairness.items():
            yield f"Max-pooled dimensions of the {name} vector", strongest_dimensions(vector).plot()


def _as_png(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return base64.b64encode(buffer.getvalue()).decode()
