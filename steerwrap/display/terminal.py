"""Showing text in a terminal as text, never as markup or escape codes."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vector_hub import errors


def printable(value: object) -> str:
    return errors.printable(f"{value:.3g}" if isinstance(value, float) else str(value))


def print_table(rows: Sequence[Mapping[str, Any]], *, lines: bool = False) -> None:
    """`lines` rules the rows off from one another, for long cells."""
    table = Table(show_lines=lines, box=box.SQUARE if lines else box.SIMPLE_HEAD)
    for name in rows[0]:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(value)) for value in row.values()))
    Console().print(table)
