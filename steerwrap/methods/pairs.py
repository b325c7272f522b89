"""Reads the two sides of pairs, so that only what sets them apart is left in their difference."""

import logging
from collections.abc import Iterable, Iterator

from torch import Tensor

from steerwrap.data.records import pairs_in
from steerwrap.data.tokens import PLAIN, Encoded, Encoder, chunks
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.states import example_states
from steerwrap.extraction.stream import WINDOW, Example
from steerwrap.extraction.texts import Read, last_example, mean_example
from steerwrap.methods.config import MEANS
from vector_hub import SteeringError

logger = logging.getLogger(__name__)


def pair_states(reader: Reader, pairs: Iterable[object], layers: list[int], read: Read) -> tuple[Tensor, Tensor]:
    """The positive sides' states and the negative sides', each `[layers, pairs, width]`."""
    states = example_states(reader, list(pair_examples(reader.encoder, pairs, read)), layers)
    return states[:, ::2], -states[:, 1::2]


def pair_examples(encoder: Encoder, pairs: Iterable[object], read: Read) -> Iterator[Example]:
    """Two for each pair. Their weighted sums add up to the positive side's state minus the negative's."""
    encode = encoder.encode_whole if read == "last" else encoder.encode_cut
    count = identical = 0
    for chunk in chunks(pairs_in(pairs), WINDOW // 2):
        rows = encode([side for pair in chunk for side in encoder.render_pair(pair, to_last=read == "last")])
        for positive, negative in zip(rows[::2], rows[1::2], strict=True):
            count += 1
            identical += positive.tokens == negative.tokens
            if read == "last":
                yield from (last_example(positive), last_example(negative, weight=-1))
            else:
                yield mean_example(_no_longer_than(positive, negative), sign=1)
                yield mean_example(_no_longer_than(negative, positive), sign=-1)
    if not count:
        raise SteeringError("The data is empty: it has no pairs.")
    if identical == count:
        raise SteeringError("The two sides of every pair are identical in the tokens read, so the vector is zero.")
    if identical:
        logger.warning("%d of %d pairs have identical sides, and add nothing to the vector.", identical, count)


def _no_longer_than(row: Encoded, other: Encoded) -> Encoded:
    """A final message far longer than the other side's is cut to match, or lateness would pass for the concept."""
    length, other_length = len(row.tokens) - row.start, len(other.tokens) - other.start
    if row.place == PLAIN or length <= max(MEANS.length_ratio * other_length, other_length + MEANS.length_slack):
        return row
    return row._replace(tokens=row.tokens[: row.start + other_length])
