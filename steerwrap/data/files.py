"""`read_texts` and `read_pairs`: data sets as people keep them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

from steerwrap.data.columns import class_of, folded, label_columns, names_of
from steerwrap.data.formats import ReadOptions, normalised, read_items
from steerwrap.data.records import inspected, pairs_in, texts_in
from steerwrap.data.texts import Pair, Question, Text
from vector_hub import SteeringError
from vector_hub.hub import Source


def read_texts(
    source: Source,
    *,
    column: str | None = None,
    label: object = None,
    label_column: str | None = None,
    key: str | None = None,
    paragraphs: bool | None = None,
    encoding: str | None = None,
) -> list[Text]:
    """The texts or chats in a file or a folder.

    Args:
        source: A .txt, .md, .json, .jsonl, .csv, .tsv or .parquet file, or a folder of text files.
        column: The column that holds the text. Naming it takes the rows of every class.
        label: Keep only the rows of this class.
        label_column: The column that holds the classes, where that isn't clear.
        key: Which list to read, in a JSON object that holds several.
        paragraphs: Whether a text file has one text in each paragraph, and not on each line.
        encoding: The file's encoding. By default, it's detected.
    """
    options = ReadOptions(wanted=[column] if column else [], key=key, paragraphs=paragraphs, encoding=encoding)
    with _naming(source):
        items = normalised(read_items(Path(source).expanduser(), options))
        if label is not None:
            return _texts_of_class(items, label, column, label_column)
        if label_column is not None:
            raise SteeringError("label_column= goes with label=.")
        if not (texts := list(texts_in(items, column=column))):
            raise SteeringError("it is empty, or has only blank texts.")
        return list(map(_trimmed, texts))


def read_pairs(
    source: Source,
    *,
    columns: Sequence[str] | None = None,
    labels: Sequence[object] | None = None,
    column: str | None = None,
    label_column: str | None = None,
    key: str | None = None,
    encoding: str | None = None,
) -> list[Pair | Question]:
    """The pairs, preference records or A/B questions in a file.

    Args:
        source: A .json, .jsonl, .csv, .tsv or .parquet file, or a .txt file with a tab between each line's sides.
        columns: The names of the positive and the negative column.
        labels: Two classes to contrast, in a file of labelled texts. The smaller class is repeated to fill the pairs.
        column: With `labels`, the column that holds the text.
        label_column: With `labels`, the column that holds the classes, where that isn't clear.
        key: Which list to read, in a JSON object that holds several.
        encoding: The file's encoding. By default, it's detected.
    """
    for name, given in (("columns", columns), ("labels", labels)):
        if given is not None and (isinstance(given, str) or len(given) != 2 or given[0] == given[1]):
            raise SteeringError(f"{name}= takes two different names, the positive and the negative, not {given!r}.")
    if (labels and columns) or (not labels and (column or label_column)):
        raise SteeringError("Give either columns=, or labels= with perhaps column= and label_column=.")
    wanted = columns or ([column] if column else [])
    options = ReadOptions(as_pairs=not labels, wanted=wanted, key=key, encoding=encoding)
    with _naming(source):
        items = normalised(read_items(Path(source).expanduser(), options))
        if labels:
            sides = [_texts_of_class(items, label, column, label_column) for label in labels]
            return list(islice(map(Pair, *map(cycle, sides), strict=True), max(map(len, sides))))
        if not (pairs := list(pairs_in(items, sides=columns))):
            raise SteeringError("it is empty: it has no pairs.")
        return [Pair(*map(_trimmed, pair)) if isinstance(pair, Pair) else pair for pair in pairs]


def _texts_of_class(items: list[object], label: object, column: str | None, label_column: str | None) -> list[Text]:
    records, _, shown = inspected(items)
    names = names_of(records)
    candidates = [folded(label_column)] if label_column else label_columns(records, [folded(column or "text")])
    if len(candidates) != 1 or candidates[0] not in names:
        raise SteeringError(f"Can't tell which of the columns {shown} holds the classes. Name it with label_column=.")
    (name,) = candidates
    kept = [
        {other: value for other, value in record.items() if other != name}
        for record in records
        if class_of(record.get(name)) == class_of(label)
    ]
    if not (texts := list(texts_in(kept, column=column, classes=True))):
        classes = sorted({class_of(record.get(name)) for record in records})
        raise SteeringError(f"no text has the {name} {label!r}. The classes are {classes[:20]}.")
    return list(map(_trimmed, texts))


def _trimmed(text: Text) -> Text:
    return text.strip() if isinstance(text, str) else text


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise SteeringError(f"Can't read {source}: {error}") from error
