"""What the items of a data set may look like, and what each means."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from vector_hub import SteeringError

Chat = list[dict[str, str]]
Text = str | Chat

TEXT_COLUMNS = ("text", "messages", "conversation", "conversations", "content", "sentence", "story", "body")
PAIR_COLUMNS = (("positive", "negative"), ("chosen", "rejected"), ("pos", "neg"))
QUESTION_COLUMNS = ("question", "answer_matching_behavior", "answer_not_matching_behavior")

_RECORDS_INSPECTED = 100
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


class Pair(NamedTuple):
    positive: Text
    negative: Text


class Question(NamedTuple):
    """A multiple-choice question, with the answers that show the behaviour and its opposite."""

    question: str
    matching: str
    not_matching: str


def texts_in(data: Iterable[Any]) -> Iterator[Text]:
    """Each item as a string or a chat. Blank ones are left out."""
    items = iter(items_of(data))
    head = list(islice(items, _RECORDS_INSPECTED))
    records = [item for item in head if isinstance(item, Mapping)]
    column = text_column(records) if records else "text"
    for number, item in enumerate(chain(head, items), 1):
        if isinstance(item, Mapping):
            item = cell(item, column, number)
        if item is not None and not _is_blank(text := as_text(item, number)):
            yield text


def cell(record: Any, column: str, number: int) -> Any:
    if not isinstance(record, Mapping):
        raise SteeringError(f"Item {number} has no columns, so it has no {column!r}.")
    if folded(column) not in (by_name := _folded(record)):
        raise SteeringError(f"Record {number} has no column {column!r}: its columns are {list(record)}.")
    return by_name[folded(column)]


def pairs_in(data: Iterable[Any]) -> Iterator[Pair | Question]:
    for number, item in enumerate(items_of(data), 1):
        pair = _as_pair(item, number)
        if any(map(_is_blank, pair)):
            raise SteeringError(f"Pair {number} has a blank or empty part. Fill it in, or remove the pair.")
        yield pair


def is_pair(item: Any) -> bool:
    """Whether an item is a pair or a question, and not a single text."""
    if isinstance(item, Mapping):
        return any(set(columns) <= _folded(item).keys() for columns in (*PAIR_COLUMNS, QUESTION_COLUMNS))
    return isinstance(item, tuple | list) and bool(item) and not isinstance(item[0], Mapping)


def text_column(records: Sequence[Mapping[str, Any]]) -> str:
    """The column that obviously holds the text: by its name, or as the only one with sentences in it."""
    columns = list(dict.fromkeys(name for record in records for name in record))
    named = [name for name in columns if folded(name) in TEXT_COLUMNS]
    exact = [name for name in named if folded(name) == "text"]
    prose = [name for name in columns if _is_prose([record.get(name) for record in records])]
    has_words = any(c.isalpha() for record in records for value in record.values() for c in str(value or ""))
    for candidates in (columns if has_words else [], exact, named, prose):  # a lone column may be only ids
        if len(candidates) == 1:
            if prose and candidates[0] not in prose:  # its name says one thing, and the contents another
                break
            return candidates[0]
    raise SteeringError(f"Can't tell which of the columns {columns} holds the text. Name it with column=.")


@lru_cache(256, typed=True)  # every record asks again
def folded(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _is_prose(values: list[Any]) -> bool:
    if any(isinstance(value, list) and value and isinstance(value[0], Mapping) for value in values):
        return True  # chats
    words = [len(value.split()) for value in values if isinstance(value, str)]
    return bool(words) and sum(words) >= 3 * len(words)


def as_text(item: Any, number: int) -> Text:
    if isinstance(item, str):
        return item
    if isinstance(item, list | tuple) and all(isinstance(message, Mapping) for message in item):
        return [_message(message, number) for message in item]
    raise SteeringError(
        f"Item {number} is a {type(item).__name__}, not a string or a list of {{'role', 'content'}} messages."
    )


def letter_end(answer: str) -> int:
    """The offset just past the letter in an answer such as " (A) Yes"."""
    letter = re.match(r"\W*\w(?!\w)", answer)
    if letter is None:
        raise SteeringError(f"The answer {answer!r} doesn't start with an option's letter, as '(A)' does.")
    return letter.end()


def items_of(data: Iterable[Any]) -> Iterable[Any]:
    # Iterating over these would give characters or column names.
    if isinstance(data, str | bytes | Mapping) or (hasattr(data, "iloc") and data.ndim == 2) or not _iterable(data):  # type: ignore[attr-defined]
        raise SteeringError(
            f"The data must be a list or other iterable of items, not a {type(data).__name__}. "
            "For a file, use read_texts or read_pairs; for a table, pass one column or its records."
        )
    return data


def _iterable(data: object) -> bool:
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def _as_pair(item: Any, number: int) -> Pair | Question:
    if isinstance(item, Question):
        return item
    if isinstance(item, Mapping):
        record = {name: "" if value is None else value for name, value in _folded(item).items()}
        if set(QUESTION_COLUMNS) <= record.keys():
            question, *answers = (record[name] for name in QUESTION_COLUMNS)
            if not all(isinstance(part, str) for part in (question, *answers)):
                raise SteeringError(f"Record {number} needs one string in each of {QUESTION_COLUMNS}.")
            return Question(question, *(answer.strip() for answer in answers))
        for columns in PAIR_COLUMNS:
            if set(columns) <= record.keys():
                prompt = as_text(record.get("prompt", ""), number)
                return Pair(*(_after(prompt, as_text(record[name], number)) for name in columns))
        raise SteeringError(
            f"Record {number} has columns {list(item)}. A pair needs {PAIR_COLUMNS[0]}, {PAIR_COLUMNS[1]} "
            f"or {QUESTION_COLUMNS}."
        )
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise SteeringError(f"Item {number} isn't a (positive, negative) pair: {str(item)[:80]!r}.")
    return Pair(as_text(item[0], number), as_text(item[1], number))


def _after(prompt: Text, reply: Text) -> Text:
    """A preference record's whole text. Many already repeat the prompt in the reply."""
    if _is_blank(reply):
        return reply
    if isinstance(reply, str):
        if not isinstance(prompt, str):
            return [*prompt, {"role": "assistant", "content": reply}]
        gap = " " * bool(prompt[-1:].strip() and reply[0].strip())
        return reply if reply.startswith(prompt) else prompt + gap + reply
    if not prompt or any(message["role"] == "user" for message in reply):
        return reply
    return [{"role": "user", "content": prompt}, *reply] if isinstance(prompt, str) else prompt + reply


def _message(message: Mapping[str, Any], number: int) -> dict[str, str]:
    if {"from", "value"} <= message.keys():
        message = {"role": _SPEAKERS.get(message["from"], message["from"]), "content": message["value"]}
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise SteeringError(f"Item {number} has a message without a string 'role' and 'content'.")
    return dict(message)


def _is_blank(text: Text) -> bool:
    return not (text.strip() if isinstance(text, str) else text and text[-1]["content"].strip())


def _folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {folded(name): value for name, value in record.items()}
