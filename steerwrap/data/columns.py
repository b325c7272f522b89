"""Which columns of a data set's records hold what. Names decide, and where they don't, the user is asked."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

Record = Mapping[str, object]  # with folded names

CHAT = ("messages", "conversation", "conversations")
TEXT = ("text", *CHAT, "content", "sentence", "story", "body")
PROMPT = ("instruction", "prompt", "question", "query", "context", "input")  # joined in this order
REPLY = ("output", "response", "completion", "answer", "reply")
SYSTEM = ("system", "system_prompt")
PAIRS = (("positive", "negative"), ("chosen", "rejected"), ("pos", "neg"), ("chosen_response", "rejected_response"))
QUESTION = ("question", "answer_matching_behavior", "answer_not_matching_behavior")
_LABEL = re.compile(
    r"(\w+_)?(labels?|class|category|sentiment|polarity|topic|genre|emotion|tone|style|stance|rating)(_name|_text)?"
    r"|target|toxic|stars|y|is_\w+"
)
_NOT_A_LABEL = re.compile(r"(\w+_)?(id|index|split|source|author|user|date|time|url|file|notes?|remarks?|comments?)")


@lru_cache(4096, typed=True)  # every record asks again
def folded(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def names_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def has_words(value: object) -> bool:
    if isinstance(value, str):
        return any(map(str.isalpha, value))
    return isinstance(value, list) and any(isinstance(each, Mapping) for each in value)  # a chat


def is_known_shape(names: Iterable[str]) -> bool:
    """Whether these folded names say by themselves how to read a record."""
    known = set(names)
    return bool(known & set(TEXT) or pair_columns(known) or reply_column(known)) or set(QUESTION) <= known


def pair_columns(names: Iterable[str]) -> tuple[str, str] | None:
    known = set(names)
    return next((pair for pair in PAIRS if set(pair) <= known), None)


def reply_column(names: Iterable[str]) -> str | None:
    """The reply's column, in records that have a prompt and one reply, as Alpaca's do."""
    known = set(names)
    replies = known & set(REPLY)
    return replies.pop() if len(replies) == 1 and known & set(PROMPT) else None


def text_column(records: Sequence[Record]) -> str | None:
    """The column with a known name for text, or else the only one that has words."""
    names = names_of(records)
    worded = worded_columns(records)
    named = ["text"] if "text" in names else [name for name in names if name in TEXT]
    candidates = named or [name for name in worded if not _LABEL.fullmatch(name)]
    if len(candidates) != 1 or (worded and candidates[0] not in worded):
        return None
    return candidates[0]


def worded_columns(records: Sequence[Record]) -> list[str]:
    """Those with letters in them, but for ones that say the same in every record while another column varies."""
    values: dict[str, set[str]] = {}
    for record in records:
        for name, value in record.items():
            if len(values.get(name, ())) < 2 and has_words(value):
                values.setdefault(name, set()).add(str(value))
    return [name for name, seen in values.items() if len(seen) > 1] or list(values)


def label_columns(records: Sequence[Record], ignored: Iterable[str]) -> list[str]:
    """Those named as labels are, and any others that sort the records into just two classes."""
    classes: dict[str, set[str]] = {}
    for record in records:
        for name, value in record.items():
            if len(classes.setdefault(name, set())) < 3 and class_of(value):
                classes[name].add(class_of(value))
    for name in ignored:
        classes.pop(name, None)

    def has_two_classes(name: str) -> bool:
        is_flag = classes[name] <= {"0", "1", "-1"} or all(map(has_words, classes[name]))
        return len(classes[name]) == 2 and len(records) > 2 and is_flag and not _NOT_A_LABEL.fullmatch(name)

    return [name for name in classes if _LABEL.fullmatch(name) or has_two_classes(name)]


def class_of(value: object) -> str:
    """A label, whichever way it's typed."""
    return "" if value is None else str(value).strip().lower().removesuffix(".0")
