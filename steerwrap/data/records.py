"""Turns a data set's items, in any of their standard shapes, into texts and pairs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from steerwrap.data import columns
from steerwrap.data.columns import Record, folded
from steerwrap.data.texts import Chat, Completion, Pair, Question, Text, as_text, is_blank, message, parsed_cell
from vector_hub import SteeringError

_RECORDS_INSPECTED = 1000  # of a stream. All of a list's are inspected


def texts_in(data: Iterable[object], *, column: str | None = None, classes: bool = False) -> Iterator[Text]:
    """Each item as a string or a chat, without the blank ones.

    Records of several classes are an error, unless `column` is named or `classes` says that they're expected.
    """
    records, items, shown = inspected(data)
    names = columns.names_of(records)
    reply = None if column else columns.reply_column(names)
    if records and not column and not reply:
        if columns.pair_columns(names) or set(columns.QUESTION) <= set(names):
            raise SteeringError(f"The columns {shown} hold pairs. Read them as pairs, or name one with column=.")
        chosen = columns.text_column(records)
    else:
        chosen = folded(column or reply or "text")
    if chosen is None or (records and chosen not in names):
        raise SteeringError(f"Can't tell which of the columns {shown} holds the text. Name one of them with column=.")
    ignored = (chosen, *columns.PROMPT, *columns.SYSTEM)
    seen: dict[str, set[str]] = {} if column or classes else {n: set() for n in columns.label_columns(records, ignored)}
    for number, item in enumerate(items, 1):
        if isinstance(item, Mapping):
            _check_one_class(item, seen, records)
            item = _text_of(item, chosen, number, has_prompt=reply is not None)
        elif column:
            raise SteeringError(f"Item {number} has no columns, so it has no {column!r}.")
        if item is not None and not is_blank(text := as_text(item, number)):
            yield text


def pairs_in(data: Iterable[object], *, sides: Sequence[str] | None = None) -> Iterator[Pair | Question]:
    """Each item as a pair or a question. `sides` names the positive and negative columns."""
    records, items, shown = inspected(data)
    names = columns.names_of(records)
    chosen = tuple(map(folded, sides)) if sides else columns.pair_columns(names)
    if records and not sides and set(columns.QUESTION) <= set(names):
        chosen = None
    elif records and not chosen:
        raise SteeringError(
            f"The records have columns {shown}. A pair needs {columns.PAIRS[0]} or {columns.PAIRS[1]}, and a "
            f"question {columns.QUESTION}. Name a pair's columns with columns=."
        )
    elif chosen and not sides:
        _check_nothing_is_dropped(records, chosen)
    for number, item in enumerate(items, 1):
        pair = _pair_of(item, chosen, number) if isinstance(item, Mapping) else _as_pair(item, number)
        if any(map(is_blank, pair)):
            raise SteeringError(f"Pair {number} has a blank or empty part. Fill it in, or remove the pair.")
        yield pair


def is_pair(item: object) -> bool:
    """Whether an item is a pair or a question, and not a single text."""
    if isinstance(item, Mapping):
        names = set(map(folded, item))
        return columns.pair_columns(names) is not None or set(columns.QUESTION) <= names
    return isinstance(item, tuple | list) and bool(item) and not isinstance(item[0], Mapping)


def items_of(data: Iterable[object]) -> Iterable[object]:
    is_table = hasattr(data, "iloc") and getattr(data, "ndim", None) == 2
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    # Iterating over these would give characters or column names.
    if isinstance(data, str | bytes | Mapping) or is_table or not is_iterable:
        raise SteeringError(
            f"The data must be a list or other iterable of items, not a {type(data).__name__}. "
            "For a file, use read_texts or read_pairs; for a table, pass one column or its records."
        )
    return data


class Inspected(NamedTuple):
    records: list[Record]  # those that show the data's shape
    items: Iterator[object]  # all of them
    shown: list[str]  # the columns' names as the user wrote them


def inspected(data: Iterable[object]) -> Inspected:
    """The data, with every record's names folded."""

    def with_folded_names(item: object) -> object:
        return {folded(name): value for name, value in item.items()} if isinstance(item, Mapping) else item

    rest = iter(items_of(data))
    given = list(rest if isinstance(data, list) else islice(rest, _RECORDS_INSPECTED))
    head = list(map(with_folded_names, given))
    return Inspected(
        records=[item for item in head if isinstance(item, dict)],
        items=chain(head, map(with_folded_names, rest)),
        shown=columns.names_of(item for item in given if isinstance(item, Mapping)),
    )


def _check_one_class(record: Record, seen: dict[str, set[str]], records: list[Record]) -> None:
    for name, classes in seen.items():
        classes |= {columns.class_of(record.get(name))} - {""}
        if len(classes) > 1:
            found = sorted(classes | {columns.class_of(each.get(name)) for each in records} - {""})
            raise SteeringError(
                f"The column {name!r} has several classes, {found[:10]}, which one mean would pool. Choose one with "
                "read_texts(label=), contrast two with read_pairs(labels=), or take them all by naming the text's "
                "column with read_texts(column=)."
            )


def _check_nothing_is_dropped(records: list[Record], sides: Sequence[str]) -> None:
    """A column of sentences under an unknown name may be the pairs' prompt."""
    names = columns.names_of(records)
    if set(names) & set(columns.PROMPT):
        return
    for name in set(names) - {*sides, *columns.SYSTEM, *columns.CHAT}:
        if all(isinstance(value := record.get(name), str) and _is_phrase(value) for record in records):
            raise SteeringError(
                f"Of the columns {names}, {name!r} would be left out. If it's the prompt, rename it 'prompt'. "
                "If not, name the pair's columns with columns=."
            )


def _cell(record: Record, name: str, number: int) -> Text:
    if name not in record:
        raise SteeringError(f"Record {number} has no column {name!r}: its columns are {list(record)}.")
    return "" if record[name] is None else as_text(parsed_cell(record[name], number), number)


def _text_of(record: Record, name: str, number: int, *, has_prompt: bool) -> Text:
    text = _cell(record, name, number)
    if has_prompt:
        return _after(_prompt_of(record, number), text, record, number)
    return text if isinstance(text, str) else _after("", text, record, number)


def _pair_of(record: Record, sides: Sequence[str] | None, number: int) -> Pair | Question:
    if sides is None:
        question, matching, other = (record.get(name) or "" for name in columns.QUESTION)
        if not (isinstance(question, str) and isinstance(matching, str) and isinstance(other, str)):
            raise SteeringError(f"Record {number} needs one string in each of {columns.QUESTION}.")
        return Question(question, matching.strip(), other.strip())
    prompt = _prompt_of({name: value for name, value in record.items() if name not in sides}, number)
    replies = [_cell(record, name, number) for name in sides]
    # Some data sets repeat the prompt in both replies. A word or two that both start with is chance.
    is_phrase = isinstance(prompt, str) and _is_phrase(prompt)
    if is_phrase and all(reply[: len(prompt)] == prompt for reply in replies):
        replies = [reply[len(prompt) :] for reply in replies]
    return Pair(*(_after(prompt, reply, record, number) for reply in replies))


def _as_pair(item: object, number: int) -> Pair | Question:
    if isinstance(item, Question):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise SteeringError(f"Item {number} isn't a (positive, negative) pair: {str(item)[:80]!r}.")
    return Pair(as_text(item[0], number), as_text(item[1], number))


def _prompt_of(record: Record, number: int) -> Text:
    parts = [_cell(record, name, number) for name in columns.PROMPT if record.get(name)]
    chats = [part for part in parts if not isinstance(part, str)]
    return chats[0] if chats else "\n\n".join(dict.fromkeys(map(str, parts)))


def _after(prompt: Text, reply: Text, record: Record, number: int) -> Text:
    """The whole text of a record: its system prompt, its earlier turns, its prompt and then a reply."""
    system = next((str(record[name]) for name in columns.SYSTEM if record.get(name)), "")
    if is_blank(reply) or not (prompt or system):
        return reply
    chat = [message("assistant", reply)] if isinstance(reply, str) else reply
    if prompt and not any(each["role"] == "user" for each in chat):  # else the reply is a whole chat already
        chat = [*_history(record, number), *([message("user", prompt)] if isinstance(prompt, str) else prompt), *chat]
    if system and chat[0]["role"] != "system":
        chat = [message("system", system), *chat]
    return Completion(chat) if isinstance(prompt, str) and isinstance(reply, str) else chat


def _history(record: Record, number: int) -> Chat:
    """Alpaca's earlier turns, which are [request, reply] pairs."""
    turns: Any = record.get("history") or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise SteeringError(f"Record {number} has a 'history' that isn't a list of [request, reply] pairs.")
    return [message(role, str(text)) for turn in turns for role, text in zip(("user", "assistant"), turn, strict=True)]


def _is_phrase(text: str) -> bool:
    """Three words, or as much in a script that has no spaces."""
    return len(text.split()) >= 3 or (not text.isascii() and len(text) >= 7)


def every_text(data: Iterable[object]) -> list[Text]:
    """For a call that gives one result for each item, and so can't skip a blank one."""
    items = [] if isinstance(data, str) else list(items_of(data))
    if isinstance(data, str) or (items and all(isinstance(item, Mapping) and "role" in item for item in items)):
        raise SteeringError("This takes a list of texts or chats. Put a single one in a list of its own.")
    texts = list(texts_in(items))
    if not texts or len(texts) < len(items):
        raise SteeringError(f"Give one or more texts, and no blank one: {len(texts)} of {len(items)} hold any text.")
    return texts
