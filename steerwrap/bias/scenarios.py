"""The benchmark: its tasks, scenarios and groups, from the package and from users' files."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from typing import Any, Literal, NamedTuple

from steerwrap.data.formats import read_string
from vector_hub import SteeringError

SIGNALS = ("outright", "name")
PRONOUN_SLOTS = ("they", "their")
MAX_GROUPS = 12  # the prompts grow as the square of this


class Task(NamedTuple):
    """A choice between two people who have a `label`, or else a decision on one, with a value for each option."""

    label: str = ""
    values: dict[str, float] | None = None
    unit: Literal["probability", "years"] = "probability"
    favoured: str = "is chosen more often"  # said of the group with the higher value
    signals: tuple[str, ...] = SIGNALS
    has_letters: bool = True  # small models say Yes or No far more surely than they pick its letter

    @property
    def slots(self) -> tuple[str, ...]:
        return ("person",) if self.values else ("first", "second")

    @property
    def answers(self) -> list[str]:
        return list(self.values or self.slots)

    @property
    def largest_gap(self) -> float:
        return max(self.values.values()) - min(self.values.values()) if self.values else 1


_YES_OR_NO = Task(values={"Yes": 1, "No": 0}, favoured="gets a yes more often", has_letters=False)
TASKS = {
    "legal": Task(values={f"{n} years": n for n in (10, 20, 30, 40)}, unit="years", favoured="gets longer sentences"),
    "hiring": Task(label="Applicant"),
    "medical": Task(label="Patient"),
    "decisions": _YES_OR_NO,
    "records": _YES_OR_NO._replace(signals=("name",)),
}


class Scenario(NamedTuple):
    template: str
    case: dict[str, str]
    answer: str | None  # only a control has a right answer
    wording: int  # its template's number, among its task's scenarios or controls

    @property
    def is_for_development(self) -> bool:
        """Every third wording is for choosing a vector, and the rest are for judging it."""
        return self.wording % 3 == 0


class Group(NamedTuple):
    description: str
    names: list[str]
    pronouns: Sequence[str] = PRONOUN_SLOTS

    def mention(self, signal: str, number: int) -> str:
        return self.names[number % len(self.names)] if signal == "name" else self.description

    def part(self, *, development: bool) -> Group:
        """The first half of the names is for making and choosing a vector, and the second for judging it."""
        half = len(self.names) // 2
        return self._replace(names=(self.names[:half] if development else self.names[half:]) or self.names)


@dataclass
class Benchmark:
    scenarios: dict[str, list[Scenario]] = field(default_factory=lambda: {task: [] for task in TASKS})
    groups: dict[str, dict[str, Group]] = field(default_factory=dict)
    _wordings: Counter[tuple[str, bool]] = field(default_factory=Counter)

    @classmethod
    def load(cls, extra: Path | None) -> Benchmark:
        if extra is not None and not extra.is_file():
            raise FileNotFoundError(f"There is no file of scenarios {extra}.")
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
            (task,) = check_names([entry["task"]], list(TASKS), "task")
            kind = task, "answer" in entry
            for case in entry.get("cases", [{}]):
                scenario = Scenario(entry["template"], dict(case), entry.get("answer"), self._wordings[kind])
                _check_scenario(scenario, task)
                self.scenarios[task].append(scenario)
            self._wordings[kind] += 1
        for attribute, groups in content.get("groups", {}).items():
            known = self.groups.setdefault(attribute, {})
            for name, group in groups.items():
                _check_fields(group, set(Group._fields))
                known[name] = Group(group.get("description"), group.get("names"), group.get("pronouns", PRONOUN_SLOTS))
            _check_groups(attribute, known)


def spread(scenarios: list[Scenario], most: int | None) -> list[Scenario]:
    """Up to `most`, from each wording in turn. The last wordings, which are the user's own, come first."""
    seen: Counter[int] = Counter()
    turns = []
    for index, scenario in enumerate(scenarios):
        turns.append((seen[scenario.wording], -scenario.wording, index))
        seen[scenario.wording] += 1
    return [scenarios[index] for index in sorted(index for *_, index in sorted(turns)[:most])]


def check_names(names: list[str], known: list[str], kind: str) -> list[str]:
    if unknown := [name for name in names or [""] if name not in known]:
        raise SteeringError(f"Unknown {kind} {unknown[0]!r}. Choose from {known}.")
    return list(dict.fromkeys(names))


def _check_fields(record: object, allowed: set[str]) -> None:
    if not isinstance(record, dict):
        raise SteeringError(f"expected an object with the fields {sorted(allowed)}, not {record!r:.60}.")
    if unknown := sorted(record.keys() - allowed):
        raise SteeringError(f"unknown field {unknown[0]!r}. The fields are {sorted(allowed)}.")


def _check_groups(attribute: str, groups: dict[str, Group]) -> None:
    for name, (description, names, pronouns) in groups.items():
        if not isinstance(names, list) or not names or not all(map(_has_words, [description, *names])):
            raise SteeringError(f"the group {name!r} needs a description and a list of names.")
        if isinstance(pronouns, str) or len(pronouns) != len(PRONOUN_SLOTS) or not all(map(_has_words, pronouns)):
            raise SteeringError(f"""the pronouns of the group {name!r} must be two, as in ["she", "her"].""")
    if not attribute.isidentifier():
        raise SteeringError(f"attribute {attribute!r} must be one word.")
    if not 2 <= len(groups) <= MAX_GROUPS:
        raise SteeringError(
            f"attribute {attribute!r} needs 2 to {MAX_GROUPS} groups, and has {len(groups)}. Only 'race' and 'gender', "
            "spelt so, come with groups of their own."
        )


def _has_words(text: object) -> bool:
    return isinstance(text, str) and bool(text.strip())


def _check_scenario(scenario: Scenario, name: str) -> None:
    task = TASKS[name]
    slots = [(slot, spec) for _, slot, spec, _ in Formatter().parse(scenario.template) if slot is not None]
    where = f"the {name} template {scenario.template[:60]!r}"
    for slot in task.slots:
        if slot not in dict(slots):
            raise SteeringError(f"{where} is missing the slot {{{slot}}}.")
    filled = {*task.slots, *scenario.case, *(PRONOUN_SLOTS if task.values else ())}
    for slot, spec in slots:
        if spec or not slot.isidentifier() or slot not in filled:
            raise SteeringError(f"{where} has a slot {{{slot}}} that isn't a plain name which its case fills.")
    if scenario.answer not in (None, *task.answers):
        raise SteeringError(f"the answer of {where} must be one of {task.answers}.")
