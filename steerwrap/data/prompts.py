"""The built-in prompts, which are model-written and lean towards no topic, and the ways to give an instruction."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steerwrap.data.chats import ChatTemplate
from steerwrap.data.texts import Chat, Text, message

Place = Literal["system", "both", "user"]

_TRAINING_FACTS, _CALIBRATION_FACTS = 40, 24  # the rest are for `evaluate`


class Fact(NamedTuple):
    """A plain question. A right reply holds one of its answers."""

    question: str
    answers: list[str]

    @property
    def chat(self) -> Chat:
        return [message("user", self.question)]

    def is_in(self, reply: str) -> bool:
        return any(re.search(rf"\b{re.escape(answer)}", reply, re.IGNORECASE) for answer in self.answers)


@cache
def _built_in() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def facts(part: Literal["training", "calibration", "evaluation"]) -> list[Fact]:
    """No question is in two parts."""
    every = [Fact(question, answers.split(",")) for question, answers in _built_in()["facts"].items()]
    middle, end = _TRAINING_FACTS, _TRAINING_FACTS + _CALIBRATION_FACTS
    return {"training": every[:middle], "calibration": every[middle:end], "evaluation": every[end:]}[part]


def answered_questions() -> list[Chat]:
    """Questions with whole replies, to train on."""
    pairs = _built_in()["training_answers"].items()
    return [[message("user", question), message("assistant", answer)] for question, answer in pairs]


def open_requests() -> list[Chat]:
    """Requests that leave the subject to the model, to train on."""
    return [[message("user", text)] for text in _built_in()["training_requests"]]


def varied_requests() -> list[Chat]:
    """To evaluate on: open requests that no method trains on, by turns with the last of the general ones."""
    pairs = zip(_built_in()["held_out_requests"], reversed(general_requests()), strict=False)
    return [[message("user", text)] for pair in pairs for text in pair]


def general_requests() -> list[str]:
    """A broad mix of what users ask. Any first few of them are a mix too."""
    return list(_built_in()["general_requests"])


def everyday_requests() -> list[str]:
    """Several hundred of users' messages, on as many subjects, for a probe to be fitted against."""
    every = _built_in()
    return [*every["general_requests"], *every["everyday_requests"], *list(every["facts"])[::3]]


def exchanges() -> list[Chat]:
    """Requests with replies of an ordinary length, to stand as earlier turns."""
    return [
        [message("user", request), message("assistant", reply)] for request, reply in _built_in()["exchanges"].items()
    ]


def passages(part: Literal["training", "evaluation"]) -> list[str]:
    """Short pieces of ordinary prose. None is in both parts."""
    every: list[str] = _built_in()["passages"]
    return every[: len(every) // 2] if part == "training" else every[len(every) // 2 :]


def system_prompts() -> list[str]:
    return list(_built_in()["system_prompts"])


def openings() -> list[str]:
    """The first words of texts, for a base model to continue."""
    return list(_built_in()["openings"])


def instructed(template: ChatTemplate, prompt: Text, instruction: str, place: Place) -> Text:
    """The prompt with an instruction: in the system turn, in that and the user's, or at the end of the user's.

    Where a template has no system turn, the instruction opens the user's.
    """
    if isinstance(prompt, str):
        return f"{instruction}\n\n{prompt}"
    *earlier, last = prompt
    if place == "user":
        return [*earlier, last | {"content": f"{last['content']} {instruction}"}]
    if place == "both" or not template.has_system_turn:
        last = last | {"content": f"{instruction}\n\n{last['content']}"}
    if not template.has_system_turn:
        return [*earlier, last]
    if earlier and earlier[0]["role"] == "system":
        return [message("system", f"{earlier[0]['content']}\n\n{instruction}"), *earlier[1:], last]
    return [message("system", instruction), *earlier, last]
