"""Reads a file or a folder into a list of items: strings, lists and records."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import chardet

from steerwrap.data import columns, tables
from vector_hub import SteeringError
from vector_hub.errors import require_extra
from vector_hub.storage import check_size

MAX_BYTES = 2**30
_DOCUMENTS = (".txt", ".text", ".md")
_DATA_FILES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_ENCODINGS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    as_pairs: bool = False
    wanted: Sequence[str] = ()  # the columns that the user has named
    key: str | None = None
    paragraphs: bool | None = None
    encoding: str | None = None


def read_items(path: Path, options: ReadOptions) -> list[Any]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    suffix = path.suffix.lower()
    if path.is_dir():
        return _folder_items(path, options)
    if options.key is not None and suffix != ".json":
        raise SteeringError("key= picks a list in a .json file.")
    if options.paragraphs and suffix not in (*_DOCUMENTS, ""):
        raise SteeringError("paragraphs= is for a .txt or .md file.")
    if suffix == ".parquet":
        return _parquet_items(path)
    if suffix not in (*_DOCUMENTS, *_DATA_FILES, ""):
        raise SteeringError("the known kinds of file are .txt, .md, .json, .jsonl, .csv, .tsv and .parquet.")
    text = read_string(path, options.encoding)
    if suffix in (".csv", ".tsv"):
        return tables.read_table(text, options.wanted)
    if suffix in _DATA_FILES:
        return _json_items(text, options.key, is_lines=suffix != ".json")
    return _text_items(text, options)


def read_string(path: Path, encoding: str | None = None) -> str:
    check_size(path.stat().st_size, MAX_BYTES)
    content = path.read_bytes()
    try:
        text = content.decode(encoding or _encoding_of(content))
    except LookupError as error:
        raise SteeringError(f"{encoding!r} is not the name of an encoding.") from error
    except UnicodeDecodeError as error:
        raise SteeringError(f"{error}. Save it as UTF-8, or name its encoding with encoding=.") from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", text, re.DOTALL)  # as copied from a chat
    return fenced[1] if fenced and "\n```" not in fenced[1] and path.suffix.lower() != ".md" else text


def normalised(value: Any) -> Any:
    """No-break spaces and split accents look like the ordinary ones, and tokenise quite differently."""
    if isinstance(value, dict):
        return {name: normalised(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [normalised(inner) for inner in value]
    if isinstance(value, str) and not value.isascii():
        return unicodedata.normalize("NFC", value).replace("\xa0", " ")
    return value


def _encoding_of(content: bytes) -> str:
    detected = chardet.detect(content, encoding_era=_ENCODINGS, max_bytes=len(content) + 1, prefer_superset=True)
    encoding = detected["encoding"] or "utf-8"
    # Two answers can't be trusted: a Mac encoding is often Windows-1252, and UTF-8's quotes mean a mixed file.
    is_mixed = encoding.startswith(("Windows", "ISO")) and re.search(b"\xe2\x80[\x93-\x9d]|\xc3[\xa0-\xbf]", content)
    if encoding.startswith("Mac") or (is_mixed and not encoding.endswith(("1251", "1253", "1255", "1256"))):
        raise SteeringError(f"it isn't all UTF-8, and may be {encoding}. Save it as UTF-8, or pass encoding=.")
    return encoding


def _folder_items(folder: Path, options: ReadOptions) -> list[Any]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in (*_DOCUMENTS, *_DATA_FILES) and file.stem.lower() not in _NOT_DATA and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)  # such as Jupyter's checkpoints
    ]
    if not files:
        raise SteeringError("the folder has no text or data files.")
    if all(file.suffix.lower() in _DOCUMENTS for file in files):
        check_size(sum(file.stat().st_size for file in files), MAX_BYTES)
        documents = [read_string(file, options.encoding).strip() for file in files]
        return [each for text in documents for each in _paragraphs(text)] if options.paragraphs else documents
    if len(files) > 1:
        names = [str(file.relative_to(folder)) for file in files[:10]]
        raise SteeringError(f"the folder holds several kinds or parts of data, among them {names}. Name one file.")
    return read_items(files[0], options)


def _text_items(text: str, options: ReadOptions) -> list[Any]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if options.paragraphs:
        return _paragraphs(text)
    has_tabs = bool(lines) and all("\t" in line for line in lines)
    names = map(columns.folded, lines[0].split("\t")) if lines and "\t" in lines[0] else ()
    if options.wanted or columns.is_known_shape(names) or (has_tabs and not options.as_pairs):
        return tables.read_table(text, options.wanted, "\t")  # spreadsheets save tables as .txt
    if options.as_pairs:
        return _tabbed_pairs(tables.read_rows(text, "\t"))
    if options.paragraphs is None and _is_hard_wrapped(text):
        raise SteeringError(
            "its lines break off in mid-sentence. Pass paragraphs=True to read a text from each paragraph, or "
            "paragraphs=False to read one from each line."
        )
    return lines


def _tabbed_pairs(rows: list[tables.Row]) -> list[list[str]]:
    pairs = [[cell for cell in row.cells if cell] for row in rows]
    if tables.starts_with_names(rows):
        raise SteeringError(f"its first line, {pairs[0]}, may be a header. If so, name the two with columns=.")
    if all(len(pair) == 2 for pair in pairs):
        worded = [any(map(columns.has_words, side)) for side in zip(*pairs, strict=True)]
        has_few_values = [len(pairs) > 3 and len(set(side)) == 2 for side in zip(*pairs, strict=True)]
        if sum(worded) == 1 or sum(has_few_values) == 1:
            raise SteeringError(
                "one of its two columns holds numbers or labels, not a pair's side. To contrast two classes, add the "
                "header 'text', a tab and 'label', and name the classes with labels=."
            )
    return pairs


def _paragraphs(text: str) -> list[str]:
    return [" ".join(line.strip() for line in block.split("\n")) for block in re.split(r"\n\s*\n", text.strip())]


def _is_hard_wrapped(text: str) -> bool:
    """Whether it has paragraphs that end as sentences do, in which most lines stop at a word and run on."""
    blocks = [block.split("\n") for block in re.split(r"\n\s*\n", text.strip())]
    if len(blocks) < 2 or not all(block[-1].strip()[-1] in ".!?\"'”’" for block in blocks):
        return False
    runs_on = [line.strip()[-1].isalpha() and after[0].islower() for each in blocks for line, after in pairwise(each)]
    return 2 * sum(runs_on) > len(runs_on)


def _json_items(text: str, key: str | None, *, is_lines: bool) -> list[Any]:
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"\s*")
    values, position = [], 0
    while (gap := space.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        values.append(value)
    whole = values[0] if len(values) == 1 else None
    if key is not None:
        if not isinstance(whole, dict) or not isinstance(whole.get(key), list):
            raise SteeringError(f"it has no list under the key {key!r}. Its keys are {list(whole or {})[:20]}.")
        return list(whole[key])
    if isinstance(whole, list) and not _is_chat(whole):
        return whole
    return _object_items(whole) if isinstance(whole, dict) and not is_lines else values


def _object_items(whole: dict[str, Any]) -> list[Any]:
    """An object is one record, one list among metadata, or a table stored by column."""
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    if not lists or any(map(_is_chat, lists.values())):
        return [whole]
    shared = {name: whole[name] for name in whole.keys() - lists.keys()}
    shared = {name: value for name, value in shared.items() if columns.folded(name) in columns.PROMPT + columns.SYSTEM}
    if len(lists) == 1 and not shared:
        return next(iter(lists.values()))
    holds_records = any(isinstance(item, dict) for items in lists.values() for item in items)
    if holds_records or len({len(items) for items in lists.values()}) > 1:
        raise SteeringError(f"it holds {[*shared, *lists]}, which aren't one table's columns. Pick a list with key=.")
    return [shared | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def _parquet_items(path: Path) -> list[Any]:
    require_extra("pyarrow", "parquet")
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(path)
    check_size(sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)), MAX_BYTES)
    return list(pyarrow.parquet.read_table(path).to_pylist())
