"""Data sets as people keep them: txt, a folder of text files, JSON, JSON Lines, CSV, TSV and Parquet."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from steerwrap.data.records import Pair, Question, Text, cell, pairs_in, texts_in
from steerwrap.data.tables import names_known_columns, read_table
from vector_hub import SteeringError
from vector_hub.errors import require_extra
from vector_hub.hub import Source
from vector_hub.storage import check_size

MAX_BYTES = 2**30
_TEXT_SUFFIXES = (".txt", ".text", ".md")
# What Mac Roman's punctuation and accents, and UTF-8's, turn into when they are read as Windows-1252.
_MISREAD = re.compile(r"[a-z][.,?!]?[ÐÑÒÓÔÕÉŽŸ]|[ÒÔ][A-Z]?[a-z]|\s[ÐÑ]\s|Õs\b|â€|Ã[\xa0-\xbf]")


def read_texts(source: Source, *, column: str | None = None, encoding: str | None = None) -> list[Text]:
    """The texts or chats in a file or folder. A .txt file has one a line, and a folder one a file."""
    with _naming(source):
        items = _plain_spaces(_read(Path(source).expanduser(), column, encoding))
        if column is not None:
            items = [cell(item, column, number) for number, item in enumerate(items, 1)]
        texts = list(texts_in(items))
        if not texts:
            raise SteeringError("it is empty, or has only blank texts.")
        return texts


def read_pairs(source: Source, *, encoding: str | None = None) -> list[Pair | Question]:
    """The pairs or A/B questions in a file. A .txt file has one pair a line, with a tab between."""
    with _naming(source):
        items = _plain_spaces(_read(Path(source).expanduser(), None, encoding))
        pairs = list(pairs_in(item.split("\t") if isinstance(item, str) else item for item in items))
        if not pairs:
            raise SteeringError("it is empty: it has no pairs.")
        return pairs


def read_string(path: Path, encoding: str | None = None) -> str:
    check_size(path.stat().st_size, MAX_BYTES)
    content = path.read_bytes()
    try:
        text = content.decode(encoding or json.detect_encoding(content))  # Unicode, by its byte order mark
    except LookupError as error:
        raise SteeringError(f"{encoding!r} is not the name of an encoding.") from error
    except UnicodeDecodeError as error:
        # A guess among all encodings misreads short files, so only Windows' Western one is considered.
        western = None if encoding else charset_normalizer.from_bytes(content, cp_isolation=["cp1252"]).best()
        if western is None or _MISREAD.search(text := str(western)):
            raise SteeringError(f"{error}. Save it as UTF-8, or name its encoding with encoding=.") from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", text, re.DOTALL)  # as copied from a chat
    return fenced[1] if fenced else text


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise SteeringError(f"Can't read {source}: {error}") from error


def _read(path: Path, column: str | None, encoding: str | None) -> list[Any]:
    if path.is_dir():
        # Hidden folders hold copies, such as Jupyter's checkpoints.
        shown = (f for f in path.rglob("*") if not any(part[0] == "." for part in f.relative_to(path).parts))
        files = sorted(f for f in shown if f.suffix.lower() in _TEXT_SUFFIXES and f.is_file())
        if not files:
            raise SteeringError(f"the folder has no {' or '.join(_TEXT_SUFFIXES)} files.")
        check_size(sum(file.stat().st_size for file in files), MAX_BYTES)
        return [read_string(file, encoding).strip() for file in files]
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    match path.suffix.lower():
        case ".txt" | ".text" | ".md" | "":
            return _text_items(read_string(path, encoding), column)
        case ".json" | ".jsonl" | ".ndjson":
            return _json_items(read_string(path, encoding), is_lines=path.suffix.lower() != ".json")
        case ".csv" | ".tsv":
            return read_table(read_string(path, encoding), column)
        case ".parquet":
            return _parquet_items(path)
    raise SteeringError("the known kinds of file are .txt, .json, .jsonl, .csv, .tsv and .parquet.")


def _plain_spaces(value: Any) -> Any:
    """Pasted text often has no-break spaces, which look the same and tokenise quite differently."""
    if isinstance(value, dict):
        return {name: _plain_spaces(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_plain_spaces(inner) for inner in value]
    return value.replace("\xa0", " ") if isinstance(value, str) else value


def _text_items(text: str, column: str | None) -> list[Any]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    # Spreadsheets save tab-separated tables as .txt.
    is_table = bool(lines) and "\t" in lines[0] and (column or names_known_columns(lines[0].split("\t")))
    return read_table(text, column) if is_table else lines


def _json_items(text: str, *, is_lines: bool) -> list[Any]:
    decoder, values, at = json.JSONDecoder(strict=False), [], 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        value, at = decoder.raw_decode(text, at)
        values.append(value)
    if len(values) != 1 or not isinstance(values[0], list | dict):
        return values
    if isinstance(values[0], list):
        is_one_chat = bool(values[0]) and all(isinstance(m, dict) and "role" in m for m in values[0])
        return values if is_one_chat else values[0]
    if is_lines:
        return values
    lists = {name: value for name, value in values[0].items() if isinstance(value, list)}
    if not lists or "messages" in lists:
        return values
    if len(lists) == 1:  # such as {"version": 1, "data": [...]}
        return next(iter(lists.values()))
    if len({len(value) for value in lists.values()}) > 1:
        raise SteeringError(f"it holds several lists of different lengths: {list(lists)}. Keep one.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _parquet_items(path: Path) -> list[Any]:
    require_extra("pyarrow", "parquet")
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(path)
    check_size(sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)), MAX_BYTES)
    return list(pyarrow.parquet.read_table(path).to_pylist())
