"""What a data set's items become: texts, chats, pairs and questions."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vector_hub import SteeringError

Chat = list[dict[str, Any]]
Text = str | Chat

_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}  # ShareGPT's names


class Completion(Chat):
    """A chat made from a record's prompt and reply. A model with no chat template reads it as one string."""

    @property
    def prompt(self) -> str:
        return "\n\n".join(message["content"] for message in self[:-1])

    def joined(self) -> str:
        prompt, reply = self.prompt, self[-1]["content"]
        needs_space = prompt[-1:].strip() and reply[:1].strip()
        return f"{prompt} {reply}" if needs_space else f"{prompt}{reply}"


class Pair(NamedTuple):
    positive: Text
    negative: Text


class Question(NamedTuple):
    """A multiple-choice question, with the answers that show the behaviour and its opposite."""

    question: str
    matching: str
    not_matching: str


def message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def is_reply(text: Text) -> bool:
    """Whether it's a chat that ends with the assistant's turn."""
    return not isinstance(text, str) and text[-1]["role"] == "assistant"


def shared_length(rows: Sequence[Sequence[Any]]) -> int:
    """How many characters or tokens all of these start with."""
    first, last = min(rows, default=()), max(rows, default=())  # type: ignore[type-var]
    return next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def as_text(item: object, number: int) -> Text:
    """Item `number` of a data set, checked."""
    if isinstance(item, str | Completion):
        return item
    if isinstance(item, list | tuple) and all(isinstance(each, Mapping) for each in item):
        return [_checked_message(each, number) for each in item]
    raise SteeringError(
        f"Item {number} is a {type(item).__name__}, not a string or a list of {{'role', 'content'}} messages."
    )


def parsed_cell(cell: object, number: int) -> object:
    """A table's cell. A chat may be written there as JSON, or as Python prints it."""
    if not isinstance(cell, str) or not re.match(r"""\[\s*\{\s*["'](role|content|from|value)["']""", cell):
        return cell
    try:
        return json.loads(cell) if cell.lstrip("[{ \n").startswith('"') else ast.literal_eval(cell)
    except (ValueError, SyntaxError) as error:
        raise SteeringError(f"Item {number} starts as a list of messages, but isn't valid JSON: {error}") from error


def is_blank(text: Text) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not text or not text[-1]["content"].strip()


def letter_end(answer: str) -> int:
    """The offset just past the letter in an answer such as " (A) Yes"."""
    letter = re.match(r"\W*\w(?!\w)", answer)
    if letter is None:
        raise SteeringError(f"The answer {answer!r} doesn't start with an option's letter, as '(A)' does.")
    return letter.end()


def _checked_message(given: Mapping[str, Any], number: int) -> dict[str, Any]:
    fields = {name: value for name, value in given.items() if value is not None}  # tables fill absent fields with None
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise SteeringError(f"Item {number} has a message with a part that isn't text, such as an image.")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise SteeringError(f"Item {number} has a message without a string 'role' and 'content'.")
    role = unicodedata.normalize("NFKC", role).strip(" .:").lower()
    return message(_SPEAKERS.get(role, role), content) | fields
