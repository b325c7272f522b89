"""Vectors from differences of means: mean-centring, and contrastive activation addition."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import length_hint
from typing import Literal

from torch import Tensor, nn

from steerwrap.activations.reader import Reader
from steerwrap.activations.reducers import Sums
from steerwrap.activations.stream import WINDOW, Example
from steerwrap.data.dataset import Dataset
from steerwrap.data.records import Text, pairs_in, texts_in
from steerwrap.data.tokens import Encoder, Tokenizer, chunks
from steerwrap.methods.background import Background
from steerwrap.methods.calibration import calibrate
from steerwrap.methods.config import choose_layers
from steerwrap.models.decoder import BlockSpec, LayerSpec
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import Setting

logger = logging.getLogger(__name__)

Read = Literal["mean", "last"]


def mean_centred(
    model: nn.Module,
    tokenizer: Tokenizer,
    texts: Iterable[object],
    background: Iterable[object] | Background | None = None,
    layers: LayerSpec | None = None,
    read: Read = "mean",
    *,
    pooled: bool = False,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    calibrated: bool | None = None,
    seed: int = 0,
    blocks: BlockSpec | None = None,
    distributed: bool = True,
) -> SteeringVector:
    """The mean activation over `texts`, minus the mean over ordinary text (Jorgensen et al.).

    Args:
        model: A loaded model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        texts: Strings, chats or records that show what you want.
        background: Ordinary texts, or a `Background`. By default, they're sampled from the model.
        layers: A list of layers, or "all". By default, the middle half.
        read: "mean" reads every token of a text, and "last" its last one.
        pooled: Whether to take the paper's plain means. Otherwise first tokens are left out, and the background's
            positions are weighted as the texts' are.
        max_length: The most tokens read from each text: by default 1,024, or the model's context if that is less.
        batch_tokens: The most tokens in a batch.
        calibrated: Whether to set a strength that works as it is, or leave it at 1. By default, it's set when
            `layers` is left out.
        seed: Seeds the sampling of the background and of the calibration.
        blocks: Where a plain `nn.Module` keeps its blocks.
        distributed: Whether to share the work between the processes of a process group.
    """
    with Reader.of(
        model, tokenizer, blocks=blocks, max_length=max_length, batch_tokens=batch_tokens, distributed=distributed
    ) as reader:
        chosen = _checked_layers(reader, layers, read)
        if isinstance(background, Background):
            background.check(reader, chosen)
        vector = centred_mean(reader, texts, background, chosen, read=read, pooled=pooled, seed=seed)
        return calibrate(reader, vector, seed) if _wants_calibration(layers, calibrated) else vector


def centred_mean(
    reader: Reader,
    texts: Iterable[object],
    background: Iterable[object] | Background | None,
    layers: list[int],
    *,
    read: Read = "mean",
    pooled: bool = False,
    seed: int,
) -> SteeringVector:
    """Algorithm 1 of the paper."""
    target = _Target(reader, texts, layers, read, pooled)
    if not isinstance(background, Background):
        background = target.read_background(background, seed)
    directions = target.sums.mean() - target.centre(background)
    settings = {"read": read, "pooled": pooled, "background": "sampled" if background.sampled else "given"}
    return _vector(reader, layers, directions, "mean_centred", target.sums.examples, settings)


def mean_activation(
    model: nn.Module,
    tokenizer: Tokenizer,
    texts: Iterable[object],
    layers: LayerSpec | None = None,
    read: Read = "mean",
    *,
    pooled: bool = False,
    max_length: int | None = None,
) -> SteeringVector:
    """The uncentred mean over `texts`: a baseline, or one side of a difference. The arguments are `mean_centred`'s."""
    with Reader.of(model, tokenizer, max_length=max_length) as reader:
        chosen = _checked_layers(reader, layers, read)
        sums = _Target(reader, texts, chosen, read, pooled).sums
        settings = {"read": read, "pooled": pooled}
        vector = _vector(reader, chosen, sums.mean(), "mean_activation", sums.examples, settings)
        return calibrate(reader, vector, seed=0) if _wants_calibration(layers, None) else vector


def contrastive(
    model: nn.Module,
    tokenizer: Tokenizer,
    pairs: Iterable[object],
    layers: LayerSpec | None = None,
    read: Read = "last",
    *,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    calibrated: bool | None = None,
    seed: int = 0,
    blocks: BlockSpec | None = None,
    distributed: bool = True,
) -> SteeringVector:
    """The mean of positive minus negative activations: contrastive activation addition (Rimsky et al.).

    Args:
        model: A loaded model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        pairs: `(positive, negative)` pairs of strings or chats, preference records, or A/B questions.
        layers: A list of layers, or "all". By default, the middle half.
        read: "last" reads each side's last token, and "mean" all its tokens but the first.
        max_length: The most tokens read from each side, with `read="mean"`.
        batch_tokens: The most tokens in a batch.
        calibrated: Whether to set a strength that works as it is, or leave it at 1. By default, it's set when
            `layers` is left out.
        seed: Seeds the calibration.
        blocks: Where a plain `nn.Module` keeps its blocks.
        distributed: Whether to share the work between the processes of a process group.
    """
    with Reader.of(
        model, tokenizer, blocks=blocks, max_length=max_length, batch_tokens=batch_tokens, distributed=distributed
    ) as reader:
        vector = paired_mean(reader, pairs, _checked_layers(reader, layers, read), read)
        return calibrate(reader, vector, seed) if _wants_calibration(layers, calibrated) else vector


def paired_mean(reader: Reader, pairs: Iterable[object], layers: list[int], read: Read) -> SteeringVector:
    examples = _pair_examples(reader.encoder, pairs, read)
    sums = reader.reduce(examples, layers, Sums(len(layers)), total=2 * length_hint(pairs) or None)
    reader.encoder.report_cut("text")
    count = sums.examples // 2
    return _vector(reader, layers, sums.totals[0] / count, "contrastive", count, {"read": read})


def mean_difference(
    reader: Reader, data: Dataset, layers: list[int], *, background: list[str] | None = None, seed: int
) -> SteeringVector:
    """The raw mean difference for any kind of data."""
    if data.kind == "texts":
        return centred_mean(reader, data.items, background, layers, seed=seed)
    return paired_mean(reader, data.items, layers, "last" if data.kind == "questions" else "mean")


class _Target:
    """The summed activations of the texts that a vector is made from."""

    def __init__(self, reader: Reader, texts: Iterable[object], layers: list[int], read: Read, pooled: bool) -> None:
        self.reader = reader
        self.layers = layers
        self.start = 0 if pooled else 1  # the first token is an attention sink, many times larger than the rest
        self.matches_positions = read == "mean" and not pooled
        items = texts_in(texts)
        first = next(items, None)
        if first is None:
            raise SteeringError("The data is empty: it has no texts, or only blank ones.")
        self.first = first
        examples = text_examples(reader.encoder, chain([first], items), read, self.start)
        sums = Sums(len(layers), by_position=self.matches_positions)
        self.sums = reader.reduce(examples, layers, sums, total=length_hint(texts) or None)
        if not self.sums.counts.sum():
            raise SteeringError("Every text is a single token, and first tokens are left out. Use longer texts.")
        reader.encoder.report_cut("text")

    def read_background(self, texts: Iterable[object] | None, seed: int) -> Background:
        own = self.reader.encoder
        length = len(self.sums.counts) if self.matches_positions else own.max_length
        encoder = Encoder(own.tokenizer, own.decoder, length)
        opening = [] if isinstance(self.first, str) else own.chat_opening(self.first)
        background = Background.read(self.reader, encoder, texts, self.layers, seed, opening)
        if not self.matches_positions:
            encoder.report_cut("background text")
        return background

    def centre(self, background: Background) -> Tensor:
        if self.matches_positions:
            return background.matched_mean(self.reader, self.layers, self.sums.counts)
        return background.mean(self.layers, self.start)


def _checked_layers(reader: Reader, layers: LayerSpec | None, read: Read) -> list[int]:
    if read not in ("mean", "last"):
        raise SteeringError(f"read must be 'mean' or 'last', not {read!r}.")
    if isinstance(layers, list) and layers and isinstance(layers[0], str):
        raise SteeringError("layers holds strings. Two lists of texts are one argument: zip(positives, negatives).")
    return choose_layers(reader.decoder, layers, "mean")


def _wants_calibration(layers: LayerSpec | None, calibrated: bool | None) -> bool:
    return layers is None if calibrated is None else calibrated


def text_examples(encoder: Encoder, texts: Iterable[Text], read: Read, start: int) -> Iterator[Example]:
    for chunk in chunks(map(encoder.render, texts), WINDOW):
        if read == "last":
            yield from (Example(row, max(0, len(row) - 1)) for row in encoder.encode_whole(chunk))
        else:
            yield from (Example(row, start) for row in encoder.encode_cut(chunk))


def _pair_examples(encoder: Encoder, pairs: Iterable[object], read: Read) -> Iterator[Example]:
    encode = encoder.encode_whole if read == "last" else encoder.encode_cut
    count = identical = 0
    for chunk in chunks(pairs_in(pairs), WINDOW // 2):
        rows = encode([side for pair in chunk for side in encoder.render_pair(pair)])
        for positive, negative in zip(rows[::2], rows[1::2], strict=True):
            count += 1
            identical += positive == negative
            for row, sign in ((positive, 1), (negative, -1)):
                start = len(row) - 1 if read == "last" else min(1, len(row) - 1)
                yield Example(row, start, sign / (len(row) - start))
    if not count:
        raise SteeringError("The data is empty: it has no pairs.")
    if identical == count:
        raise SteeringError("The two sides of every pair are identical in the tokens read, so the vector is zero.")
    if identical:
        logger.warning("%d of %d pairs have identical sides, and add nothing to the vector.", identical, count)


def _vector(
    reader: Reader, layers: list[int], directions: Tensor, method: str, size: int, settings: Mapping[str, Setting]
) -> SteeringVector:
    return SteeringVector(
        dict(zip(layers, directions, strict=True)),
        method=method,
        data_size=size,
        settings={**settings, "texts_cut": reader.encoder.cut},
        **reader.decoder.origin,
    )
