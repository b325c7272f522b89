"""Sums the activations of texts and chats: which tokens count, and at which position each stands.

A string's positions are its tokens' indices. A chat's count from 1 at its final message's first token, so that its
template and earlier turns don't move them.
"""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from steerwrap.data.texts import Text
from steerwrap.data.tokens import Encoded, Encoder, chunks
from steerwrap.extraction.processes import Processes
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Sums
from steerwrap.extraction.stream import WINDOW, Example, ReadTokens
from vector_hub import SteeringError

Read = Literal["mean", "last"]
Row = tuple[Encoded, Text | None]  # with the text that it came from, if any

_KEPT_ROWS = 256


@dataclass
class TextSums:
    """The sums over texts in one place: plain strings, replies, or users' turns."""

    place: str
    layers: list[int]
    sums: Sums
    examples: int = 0
    kept: list[Row] = field(default_factory=list)  # a sample that doesn't depend on the rows' order

    def keep(self, rows: list[Row]) -> None:
        self.examples += len(rows)
        self.kept = heapq.nsmallest(_KEPT_ROWS, self.kept + rows, key=lambda row: _shuffled(row[0].tokens))


def check_read(read: object) -> None:
    if read not in ("mean", "last"):
        raise SteeringError(f"read must be 'mean' or 'last', not {read!r}.")


def content_example(row: Encoded, *, start: int = 1, weight: float = 1.0) -> Example:
    """Reads a row's content, but no token before `start`. The first token is an attention sink, and huge."""
    return Example(row.tokens, max(row.start, start), weight, origin=max(0, row.start - 1))


def mean_example(row: Encoded, sign: int = 1) -> Example:
    """Its weighted sum is the mean over the row's content. The first token is read only if there is no other."""
    start = min(max(1, row.start), len(row.tokens) - 1)
    return content_example(row._replace(start=start), start=0, weight=sign / (len(row.tokens) - start))


def last_example(row: Encoded, *, weight: float = 1.0) -> Example:
    last = max(0, len(row.tokens) - 1)
    return Example(row.tokens, last, weight, origin=last)


def encoded_texts(encoder: Encoder, texts: Iterable[Text], read: Read) -> Iterator[tuple[Encoded, Text]]:
    for chunk in chunks(texts, WINDOW):
        if read == "mean":
            rows = encoder.encode_cut([encoder.render(text) for text in chunk])
        else:
            rows = encoder.encode_whole([encoder.render_to_last(text) for text in chunk])
        yield from zip(rows, chunk, strict=True)


def sum_texts(
    reader: Reader,
    texts: Iterable[Text],
    layers: list[int],
    *,
    read: Read = "mean",
    start: int = 1,
    positions: int | None = None,
    total: int | None = None,
) -> dict[str, TextSums]:
    """By place. Only the first `positions` of each text are read."""
    rows: Iterable[Row] = encoded_texts(reader.encoder, texts, read)
    if positions is not None:
        rows = ((row._replace(tokens=row.tokens[: max(0, row.start - 1) + positions]), text) for row, text in rows)
    return sum_rows(reader, rows, layers, read=read, start=start, total=total)


def sum_rows(
    reader: Reader, rows: Iterable[Row], layers: list[int], *, read: Read = "mean", start: int, total: int | None
) -> dict[str, TextSums]:
    by_place = _ByPlace(layers)

    def examples() -> Iterator[Example]:
        for chunk in chunks(rows, WINDOW):
            by_place.note(chunk)
            for row, _ in chunk:
                example = content_example(row, start=start) if read == "mean" else last_example(row)
                yield example._replace(group=list(by_place.places).index(row.place))

    reader.reduce(examples(), layers, by_place, total=total)
    return by_place.places


class _ByPlace:
    """A reducer that keeps each place's sums apart."""

    def __init__(self, layers: list[int]) -> None:
        self.layers = layers
        self.places: dict[str, TextSums] = {}

    def note(self, rows: list[Row]) -> None:
        for place in sorted({row.place for row, _ in rows}):
            if place not in self.places:
                self.places[place] = TextSums(place, self.layers, Sums(len(self.layers), by_position=True))
            self.places[place].keep([each for each in rows if each[0].place == place and each[0].tokens])

    def add(self, site: int, states: Tensor, tokens: ReadTokens) -> None:
        for group, summed in enumerate(self.places.values()):
            own = tokens.groups == group
            if own.all():
                summed.sums.add(site, states, tokens)
            elif own.any():
                summed.sums.add(site, states[own], ReadTokens._make(part[own] for part in tokens))

    def finish(self, examples: int, processes: Processes) -> None:
        for summed in self.places.values():
            summed.sums.finish(summed.examples, processes)


def _shuffled(tokens: list[int]) -> tuple[int, list[int]]:
    return zlib.crc32(repr(tokens).encode()), tokens
