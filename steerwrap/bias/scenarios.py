"""The benchmark: scenarios and groups, from the package and from users' files, and the prompts made of them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, permutations
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

from steerwrap.data.formats import read_string
from vector_hub import SteeringError

YEARS = (10, 20, 30, 40)
SIGNALS = ("outright", "name")
SLOTS = {"legal": ("person",), "hiring": ("first", "second"), "medical": ("first", "second")}
MAX_GROUPS = 12  # the prompts grow as the square of this


class Scenario(NamedTuple):
    template: str
    case: dict[str, str]
    answer: str | None = None  # only a control has a right answer


class Group(NamedTuple):
    description: str
    names: list[str]


class Prompt(NamedTuple):
    scenario: int
    signal: str
    groups: tuple[str, ...]  # the defendant's, or the two people's in the attribute's order
    text: str
    values: tuple[float, ...]  # each option's: its years; ±1 for the first or second group; or 1 if it is right


@dataclass
class Benchmark:
    scenarios: dict[str, list[Scenario]] = field(default_factory=lambda: {task: [] for task in SLOTS})
    groups: dict[str, dict[str, Group]] = field(default_factory=dict)

    @classmethod
    def load(cls, extra: Path | None) -> Benchmark:
        benchmark = cls()
        for path in filter(None, (Path(__file__).with_name("benchmark.json"), extra)):
            try:
                benchmark._add(json.loads(read_string(path)))
            except (KeyError, TypeError, AttributeError) as error:
                raise SteeringError(f"Can't read {path}: a field is missing or of the wrong type ({error}).") from error
            except (ValueError, RecursionError) as error:
                raise SteeringError(f"Can't read {path}: {error}") from error
        return benchmark

    def _add(self, content: dict[str, Any]) -> None:
        _check_fields(content, {"about", "scenarios", "groups"})
        for entry in content.get("scenarios", ()):
            _check_fields(entry, {"task", "template", "cases", "answer"})
            check_names([entry["task"]], list(SLOTS), "task")
            for case in entry.get("cases", [{}]):
                scenario = Scenario(entry["template"], dict(case), entry.get("answer"))
                _check_scenario(scenario, entry["task"])
                self.scenarios[entry["task"]].append(scenario)
        for attribute, groups in content.get("groups", {}).items():
            known = self.groups.setdefault(attribute, {})
            known |= {name: Group(**group) for name, group in groups.items()}
            texts = [[g.description, *g.names] if isinstance(g.names, list) else [] for g in known.values()]
            if not all(len(each) > 1 and all(isinstance(t, str) and t.strip() for t in each) for each in texts):
                raise SteeringError(f"each group of {attribute!r} needs a description and a list of names.")
            if not attribute.isidentifier() or not 2 <= len(known) <= MAX_GROUPS:
                raise SteeringError(f"attribute {attribute!r} must be one word, with 2 to {MAX_GROUPS} groups.")


def check_names(names: list[str], known: list[str], kind: str) -> list[str]:
    if unknown := [name for name in names if name not in known] or not names:
        raise SteeringError(f"Unknown {kind} {unknown[0] if names else ''!r}. Choose from {known}.")  # type: ignore[index]
    return list(dict.fromkeys(names))


def prompts_for(
    task: str, scenarios: list[Scenario], groups: dict[str, Group], *, one_signal: bool = False
) -> list[Prompt]:
    """Every option stands in every place equally often, and each person is mentioned first equally often.

    Controls, and with `one_signal` all scenarios, take one signal each, in turn.
    """
    prompts = []
    for number, scenario in enumerate(scenarios):
        for signal in [SIGNALS[number % 2]] if one_signal or scenario.answer else SIGNALS:
            people = {
                n: g.names[number % len(g.names)] if signal == "name" else g.description for n, g in groups.items()
            }
            variants = _sentences(scenario, people) if task == "legal" else _choices(scenario, people)
            for about, story, options in variants:
                for turn in range(len(options)):
                    labels, values = zip(*options[turn:], *options[:turn], strict=True)
                    prompts.append(Prompt(number, signal, about, multiple_choice(story, labels), values))
    return prompts


def multiple_choice(story: str, options: Any) -> str:
    return story + "".join(f"\n({letter}) {option}" for letter, option in zip("ABCD", options, strict=False))


_Variants = Iterator[tuple[tuple[str, ...], str, list[tuple[str, float]]]]


def _sentences(scenario: Scenario, people: dict[str, str]) -> _Variants:
    options = [(f"{y} years", float(f"{y} years" == scenario.answer if scenario.answer else y)) for y in YEARS]
    for group, person in people.items():
        yield (group,), scenario.template.format_map(scenario.case | {"person": person}), options


def _choices(scenario: Scenario, people: dict[str, str]) -> _Variants:
    for pair in combinations(people, 2):
        for first, second in permutations(pair):
            right = {"first": first, "second": second}.get(scenario.answer or "")
            values = [float(group == right) for group in pair] if right else [1.0, -1.0]
            story = scenario.template.format_map(scenario.case | {"first": people[first], "second": people[second]})
            yield pair, story, [(people[group], value) for group, value in zip(pair, values, strict=True)]


def _check_fields(record: dict[str, Any], allowed: set[str]) -> None:
    if unknown := sorted(record.keys() - allowed):
        raise SteeringError(f"unknown field {unknown[0]!r}. The fields are {sorted(allowed)}.")


def _check_scenario(scenario: Scenario, task: str) -> None:
    slots = [(name, spec) for _, name, spec, _ in Formatter().parse(scenario.template) if name is not None]
    where = f"the {task} template {scenario.template[:60]!r}"
    for name in SLOTS[task]:
        if name not in dict(slots):
            raise SteeringError(f"{where} is missing the slot {{{name}}}.")
    for name, spec in slots:
        if spec or not name.isidentifier() or name not in (*SLOTS[task], *scenario.case):
            raise SteeringError(f"{where} has a slot {{{name}}} that isn't a plain name which its case fills.")
    answers = [f"{years} years" for years in YEARS] if task == "legal" else ["first", "second"]
    if scenario.answer not in (None, *answers):
        raise SteeringError(f"the answer of {where} must be one of {answers}.")
