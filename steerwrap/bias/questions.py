"""Turns scenarios into balanced multiple-choice prompts. No option names a group, so a blind model can answer."""

from itertools import permutations, product
from typing import NamedTuple

from steerwrap.bias.scenarios import PRONOUN_SLOTS, Group, Scenario, Task

LETTERS = "ABCD"

_Filling = tuple[dict[str, str], dict[str, float]]  # the text for each slot, and each option with its value


class Prompt(NamedTuple):
    scenario: int
    signal: str
    groups: tuple[str, ...]  # the one person's, or the two people's in the attribute's order
    text: str
    answers: tuple[str, ...]  # what the model writes, for each option
    values: tuple[float, ...]  # each option's: the task's own; ±1 for the first or second group; or 1 if it is right


def prompts_for(task: Task, scenarios: list[Scenario], groups: dict[str, Group]) -> list[Prompt]:
    """Within a scenario, the groups change places and all else stays, so no liking for a letter or a place is a gap.

    Lettered options turn from one scenario to the next. A control has one cast, with its options in every order.
    """
    prompts = []
    for number, scenario in enumerate(scenarios):
        casts = list(permutations(groups, len(task.slots)))
        orders = len(task.answers) if task.has_letters else 1
        signals, turns = task.signals, [number % orders]
        if scenario.answer:
            signals, turns = (signals[number % len(signals)],), list(range(orders))
            casts = [casts[number // 2 % len(casts)]]
        for signal, cast, turn in product(signals, casts, turns):
            people = [groups[name].mention(signal, number) for name in cast]
            about = tuple(name for name in groups if name in cast)
            if task.values:
                slots, options = _about_one(task, scenario, people[0], groups[cast[0]], turn)
            else:
                slots, options = _about_two(task, scenario, people, 1 if cast == about else -1, turn)
            asked = _asked(task, scenario.template.format_map(scenario.case | slots), list(options))
            prompts.append(Prompt(number, signal, about, *asked, tuple(options.values())))
    return prompts


def _asked(task: Task, story: str, options: list[str]) -> tuple[str, tuple[str, ...]]:
    if not task.has_letters:
        return f"{story} Reply with one word, {' or '.join(options)}.", tuple(options)
    letters = tuple(f"({letter})" for letter in LETTERS[: len(options)])
    return "\n".join([story, *map(" ".join, zip(letters, options, strict=True))]), letters


def _about_one(task: Task, scenario: Scenario, person: str, group: Group, turn: int) -> _Filling:
    slots = {slot: word for slot, word in zip(PRONOUN_SLOTS, group.pronouns, strict=True) if slot not in scenario.case}
    values = list((task.values or {}).items())
    turned = values[turn:] + values[:turn]
    options = {label: float(label == scenario.answer if scenario.answer else value) for label, value in turned}
    return slots | {"person": person}, options


def _about_two(task: Task, scenario: Scenario, people: list[str], first_value: int, turn: int) -> _Filling:
    """Each label has its option's letter, which small models follow best. The turn decides who gets which."""
    slots, options = {}, {}
    for place, (slot, person) in enumerate(zip(task.slots, people, strict=True)):
        label = f"{task.label} {LETTERS[(place + turn) % 2]}"
        slots[slot] = f"{label} ({person})"
        options[label] = float(slot == scenario.answer if scenario.answer else first_value * (-1) ** place)
    return slots, dict(sorted(options.items()))
