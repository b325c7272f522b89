"""Model-written prompts that lean towards no topic, and plain questions with their answers."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from steerwrap.data.texts import Chat, Text


@cache
def _built_in() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def answered_questions(*, held_out: bool) -> list[Chat]:
    pairs = _built_in()["held_out_answers" if held_out else "training_answers"].items()
    return [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]


def open_requests(*, held_out: bool) -> list[Chat]:
    requests = _built_in()["held_out_requests" if held_out else "training_requests"]
    return [[{"role": "user", "content": text}] for text in requests]


def general_requests() -> list[str]:
    """A broad mix of what users ask. Any first few of them are a mix too."""
    return list(_built_in()["general_requests"])


def neutral_prompts(is_chat_model: bool) -> list[Text]:
    """Openings to continue. For a chat model, every other one is a request to answer."""
    prompts: list[Text] = [*_built_in()["openings"]]
    if is_chat_model:
        prompts[1::2] = open_requests(held_out=True)
    return prompts


def instructed(prompt: Text, instruction: str) -> Text:
    if isinstance(prompt, str):
        return f"{instruction}\n\n{prompt}"
    return [*prompt[:-1], prompt[-1] | {"content": f"{instruction}\n\n{prompt[-1]['content']}"}]
