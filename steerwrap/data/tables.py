"""Finds a delimited table's separator and header, and reads the rows below it."""

import importlib.util
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from steerwrap.data.columns import folded, has_words, is_known_shape
from vector_hub import SteeringError

SEPARATORS = ("\t", ";", ",", "|")
_NO_SEPARATOR = "\x1f"  # never occurs, so a lone column keeps its unquoted commas
_ROWS_INSPECTED = 50
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!"}
_TOTALS = re.compile(r"(grand )?totals?\b[\W\d]*", re.IGNORECASE)


def _own_csv() -> Any:
    """A second instance of Python's csv reader, since the limit on a cell's size is global to an instance."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(2**31 - 1)
    return module


_csv = _own_csv()


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(text: str, wanted: Sequence[str] = (), separators: Sequence[str] = SEPARATORS) -> list[dict[str, str]]:
    """A record for each row. `wanted` lists the columns that the user has named."""
    header = find_header(text, wanted, separators)
    if header is None:
        first = text.strip().partition("\n")[0][:200]
        problem = f"no row has the columns {list(wanted)}" if wanted else "it has no header with a known column name"
        raise SteeringError(
            f"{problem}. Its first line is {first!r}. If that's the header, name the text's column with column=, or "
            "a pair's with columns=. If not, add a header such as 'text'."
        )
    separator, line = header
    (_, names), *body = [row for row in read_rows(text, separator) if row.line >= line]
    if repeated := [name for name, count in Counter(map(folded, names)).items() if name and count > 1]:
        raise SteeringError(f"it has two columns named {repeated[0]!r}. Rename one.")
    if body and len(names) > 1 and _TOTALS.fullmatch(" ".join(body[-1].cells).strip()):
        body.pop()
    # A short row has blanks in the columns that are read. Filling every column would take quadratic time.
    blanks = {name: "" for name in names if folded(name) in map(folded, wanted) or is_known_shape([folded(name)])}
    records = []
    for line, cells in body:
        if any(cells[len(names) :]):
            raise SteeringError(f"line {line} has more cells than the header. Quote texts that hold {separator!r}.")
        if cells != names:  # files that were joined repeat their header
            values = ("" if cell in _SPREADSHEET_ERRORS else cell for cell in cells)
            records.append(blanks | {name: value for name, value in zip(names, values, strict=False) if name})
    return records


def find_header(text: str, wanted: Sequence[str], separators: Sequence[str]) -> tuple[str, int] | None:
    """The separator, and the header's line. Lines above the header are titles, and have fewer cells."""
    samples = {each: list(islice(_rows(text, each), _ROWS_INSPECTED)) for each in (*separators, _NO_SEPARATOR)}
    lines = samples.pop(_NO_SEPARATOR)
    tables = [(separator, table) for separator, rows in samples.items() for table in _below_titles(rows)]
    tables.sort(key=lambda found: found[1][0].line)

    def is_named(row: Row) -> bool:
        names = set(map(folded, row.cells))
        return set(map(folded, wanted)) <= names if wanted else is_known_shape(names)

    # A header of several columns, with known names.
    for separator, (header, *body) in tables:
        fits_body = header.line == lines[0].line or (body and all(len(row.cells) > 1 for row in body))
        if is_named(header) and fits_body and all(has_words(cell) for cell in header.cells if cell):
            return separator, header.line
    # A header of one column, with a known name.
    for line in lines[:5]:
        if is_named(line):
            return _NO_SEPARATOR, line.line
    if wanted:
        return None
    # Unknown names, told from data because one of them heads a column of numbers.
    for separator, (header, *body) in tables:
        if body and all(len(row.cells) == len(header.cells) for row in body):
            columns = zip(header.cells, *(row.cells for row in body), strict=True)
            is_numeric = (any(cells) and not any(map(has_words, cells)) for _, *cells in columns)
            if any(is_numeric) and all(has_words(cell) for cell in header.cells if cell):
                return separator, header.line
    # One column under an unknown name, unless every line below it splits as a table's would.
    is_split = any(len(rows) > 1 and all(len(row.cells) > 1 for row in rows[1:]) for rows in samples.values())
    return (_NO_SEPARATOR, lines[0].line) if not is_split and starts_with_names(lines) else None


def starts_with_names(rows: Sequence[Row]) -> bool:
    """Whether the first row's cells are each one short word, or end in "text", while no other row's are."""

    def is_names(row: Row) -> bool:
        return all(re.fullmatch(r"\w+( text)?", cell) and len(cell.encode()) <= 20 for cell in row.cells)

    return len(rows) > 1 and is_names(rows[0]) and not any(map(is_names, rows[1:]))


def read_rows(text: str, separator: str) -> list[Row]:
    """The rows that aren't empty."""
    try:
        return list(_rows(text, separator, strict=True))
    except SteeringError:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        return list(_rows(text, separator, quoting=_csv.QUOTE_NONE))  # such files often have no quoting at all


def _below_titles(rows: list[Row]) -> Iterator[list[Row]]:
    """The rows from each possible header on. That has several cells, and more filled ones than any row above it."""
    most = 0
    for index, row in enumerate(rows):
        filled = sum(map(bool, row.cells))
        follows_a_gap = index > 0 and row.line > rows[index - 1].line + 1 and filled == most
        if len(row.cells) > 1 and (filled > most or follows_a_gap or most == filled == 1):
            yield rows[index:]
        most = max(most, filled)


def _rows(text: str, separator: str, **dialect: object) -> Iterator[Row]:
    reader = _csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(reader.line_num, [cell.strip() for cell in cells])
    except _csv.Error as error:
        raise SteeringError(f"a quote is stray or unclosed by line {reader.line_num} ({error}).") from error
