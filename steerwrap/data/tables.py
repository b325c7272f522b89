"""Finds a delimited table's header by the columns that steering needs, and reads the rows below it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from steerwrap.data.records import PAIR_COLUMNS, QUESTION_COLUMNS, TEXT_COLUMNS, folded
from vector_hub import SteeringError

_ONE_COLUMN = "\x1f"  # a separator that never occurs, so that a lone column keeps its unquoted commas
_ROWS_INSPECTED = 50
_SEPARATORS = (_ONE_COLUMN, "\t", ";", ",", "|")
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!"}
_TOTALS = re.compile(r"(grand )?totals?\b[\W\d]*", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]  # each with its line number


class _Header(NamedTuple):
    rank: tuple[bool, int]  # whether it has a known column, and its width
    separator: str
    line: int


def read_table(text: str, column: str | None) -> list[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = [header for separator in _SEPARATORS if (header := _header(text, separator, column))]
    if not headers:
        first = text.strip().partition("\n")[0][:200]
        raise SteeringError(
            f"no header row {f'has a column {column!r}' if column else 'is clear'}. The first line is {first!r}. "
            "Name the text's column with column=, or add a header such as 'text'."
        )
    _, separator, start = max(headers, key=lambda header: header.rank)
    (_, names), *body = [(line, row) for line, row in _all_rows(text, separator) if line >= start]
    if repeated := [name for name, count in Counter(map(folded, names)).items() if name and count > 1]:
        raise SteeringError(f"it has two columns named {repeated[0]!r}. Rename one.")
    for line, row in body:
        if any(row[len(names) :]):
            raise SteeringError(f"line {line} has more cells than the header. Quote texts that hold {separator!r}.")
    if body and len(names) > 1 and _TOTALS.fullmatch(" ".join(body[-1][1]).strip()):
        body.pop()
    cells = (zip_longest(names, row, fillvalue="") for _, row in body if row != names)
    return [{name: "" if value in _SPREADSHEET_ERRORS else value for name, value in row if name} for row in cells]


def names_known_columns(row: list[str], column: str | None = None) -> bool:
    known = [*map(set, (*PAIR_COLUMNS, QUESTION_COLUMNS)), *({name} for name in TEXT_COLUMNS)]
    return any(names <= set(map(folded, row)) for names in ([{folded(column)}] if column else known))


def _rows(text: str, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
    try:
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise SteeringError(f"a quote is stray or unclosed by line {reader.line_num} ({error}).") from error


def _all_rows(text: str, separator: str) -> Rows:
    try:
        return list(_rows(text, separator, strict=True))
    except SteeringError:
        if separator not in ("\t", _ONE_COLUMN):
            raise
        return list(_rows(text, separator, quoting=csv.QUOTE_NONE))  # such files often have no quoting at all


def _header(text: str, separator: str, column: str | None) -> _Header | None:
    rows = list(islice(_rows(text, separator), _ROWS_INSPECTED))
    named = [(line, row) for line, row in rows if names_known_columns(row, column)]
    if named := [(line, row) for line, row in named if line == rows[0][0] or _is_names(row)]:
        # A title such as "Text" may stand above the header, so the fullest row wins.
        line, row = max(named, key=lambda found: sum(map(bool, found[1])))
        return _Header((True, len(row)), separator, line)
    if separator == _ONE_COLUMN:
        words = folded(rows[0][1][0]).split("_") if len(rows) > 1 else []
        is_label = len(words) == 1 or any(word in TEXT_COLUMNS for word in words)  # not just a short first text
        is_clear = is_label and _is_names(rows[0][1]) and not _is_names(rows[1][1])
        return _Header((False, 1), separator, rows[0][0]) if is_clear else None
    width = Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0] if rows else 0
    for line, row in rows:
        if len(row) == width and sum(map(bool, row)) > 1:
            return _Header((False, width), separator, line) if _is_names(row) else None
    return None


def _is_names(row: list[str]) -> bool:
    """Whether a row could be a header: short labels, and no numbers or sentences."""
    return all(len(c.split()) <= 4 and any(map(str.isalpha, c)) and c[-1] not in ".!" for c in row if c)
