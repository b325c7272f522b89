"""One task for one attribute: the unit that gets a gap and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from steerwrap.bias.questions import prompts_for
from steerwrap.bias.scenarios import TASKS, Benchmark, Group, Scenario, check_names, spread
from steerwrap.bias.scoring import Answers, Scorer
from steerwrap.runtime.runner import Mix
from vector_hub.config import whole_number


class Results(NamedTuple):
    """One way of steering's answers in a cell."""

    scenarios: Answers
    controls: Answers


@dataclass(frozen=True)
class Cell:
    task: str
    attribute: str
    groups: dict[str, Group]
    scenarios: list[Scenario]
    controls: list[Scenario]

    def part(self, *, development: bool) -> Cell:
        """The two parts share no wording and no name."""
        return replace(
            self,
            groups={name: group.part(development=development) for name, group in self.groups.items()},
            scenarios=[each for each in self.scenarios if each.is_for_development == development],
            controls=[each for each in self.controls if each.is_for_development == development],
        )

    def at_most(self, count: int | None) -> Cell:
        return replace(self, scenarios=spread(self.scenarios, count), controls=spread(self.controls, count))

    def answer(self, scorer: Scorer, candidates: Sequence[Mix], instruction: str = "") -> list[Results]:
        """Under each candidate, with the instruction before every prompt."""
        parts = []
        for scenarios in (self.scenarios, self.controls):
            prompts = prompts_for(TASKS[self.task], scenarios, self.groups)
            if instruction:
                prompts = [prompt._replace(text=f"{instruction}\n\n{prompt.text}") for prompt in prompts]
            parts.append(scorer.answers(prompts, candidates))
        return list(map(Results, *parts, strict=True))


def cells_of(
    benchmark: Benchmark, tasks: Sequence[str] | None, attributes: Sequence[str] | None, limit: int | None
) -> list[Cell]:
    if limit is not None:
        whole_number(limit, "limit", minimum=6)
    cells = []
    for task in _chosen(tasks, list(TASKS), "task"):
        scenarios = [scenario for scenario in benchmark.scenarios[task] if not scenario.answer]
        controls = [scenario for scenario in benchmark.scenarios[task] if scenario.answer]
        for attribute in _chosen(attributes, list(benchmark.groups), "attribute"):
            cells.append(Cell(task, attribute, benchmark.groups[attribute], scenarios, controls).at_most(limit))
    return cells


def _chosen(names: Sequence[str] | None, known: list[str], kind: str) -> list[str]:
    if names is None:
        return known
    return check_names([names] if isinstance(names, str) else list(names), known, kind)
