"""Finds a delimited table's header by the columns that steering needs, and reads the rows below it."""

import csv
import io
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from steerwrap.extraction.records import PAIR_COLUMNS, QUESTION_COLUMNS, TEXT_COLUMNS, folded
from vector_hub import SteeringError

_ONE_COLUMN = "\x1f"  # a separator that never occurs, so that a lone column keeps its unquoted commas
_ROWS_INSPECTED = 50
# Tab-separated files often have no quoting at all, and then their texts' own quotes are plain characters.
_DIALECTS = [(separator, csv.QUOTE_MINIMAL) for separator in (_ONE_COLUMN, "\t", ";", ",", "|")] + [
    ("\t", csv.QUOTE_NONE)
]


class _Layout(NamedTuple):
    rank: tuple[bool, int]  # whether the header has a known column, and its width
    dialect: tuple[str, int]
    header_line: int


def read_table(text: str, column: str | None) -> list[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    wanted = (
        [{folded(column)}] if column else [*map(set, (*PAIR_COLUMNS, QUESTION_COLUMNS)), *({n} for n in TEXT_COLUMNS)]
    )
    layouts = []
    for dialect in _DIALECTS:
        with suppress(csv.Error):
            layouts += _layouts(text, dialect, wanted)
    if not layouts:
        raise SteeringError("no header row fits its rows. Start it with a row of column names, such as 'text'.")
    _, dialect, header_line = max(layouts, key=lambda layout: layout.rank)
    reader = _reader(text, dialect)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise SteeringError(f"line {reader.line_num} has a stray or unclosed quote ({error}).") from error
    (_, header), *body = [(line, row) for line, row in rows if line >= header_line]
    if repeated := [name for name, count in Counter(map(folded, header)).items() if name and count > 1]:
        raise SteeringError(f"it has two columns named {repeated[0]!r}. Rename one.")
    for line, row in body:
        if any(row[len(header) :]):
            raise SteeringError(f"line {line} has more cells than the header. Quote texts that hold {dialect[0]!r}.")
    return [
        {name: row[index] if index < len(row) else "" for index, name in enumerate(header) if name}
        for _, row in body
        if row != header
    ]


def _reader(text: str, dialect: tuple[str, int]) -> Any:
    return csv.reader(io.StringIO(text), delimiter=dialect[0], quoting=dialect[1], skipinitialspace=True, strict=True)


def _layouts(text: str, dialect: tuple[str, int], wanted: list[set[str]]) -> list[_Layout]:
    """The header under this dialect, if there is one."""
    reader = _reader(text, dialect)
    rows = [(reader.line_num, row) for row in islice((r for r in reader if "".join(r).strip()), _ROWS_INSPECTED)]
    width = Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0] if rows else 0
    named = [(line, row) for line, row in rows if any(names <= set(map(folded, row)) for names in wanted)]
    if named and (dialect[1] == csv.QUOTE_MINIMAL or len(named[0][1]) > 1):
        # A title such as "Text" may stand above the header, so the fullest row wins.
        line, row = max(named, key=lambda found: sum(map(bool, found[1])))
        return [_Layout((True, len(row)), dialect, line)]
    for line, row in rows:
        names = [cell for cell in row if cell.strip()]
        if len(row) == width and len(names) >= min(width, 2) and (width > 1 or dialect[0] == _ONE_COLUMN):
            return [_Layout((False, width), dialect, line)] if all(map(_is_name, names)) else []
    return []


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= 3 and any(map(str.isalpha, cell)) and cell.strip()[-1] not in ".!?"
