"""Vectors from differences of means: mean-centring, and contrastive activation addition."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import length_hint
from typing import Any, Literal

from torch import Tensor, nn

from steerwrap.blocks import BlockSpec, Decoder
from steerwrap.extraction.background import Background
from steerwrap.extraction.batches import Packer
from steerwrap.extraction.calibration import calibrate, default_layers
from steerwrap.extraction.capture import WINDOW, Example, Sums, capture
from steerwrap.extraction.processes import together
from steerwrap.extraction.records import Text, pairs_in, texts_in
from steerwrap.extraction.tokens import Encoder, chunks
from steerwrap.probing import Probe, probing
from vector_hub import SteeringError, SteeringVector

logger = logging.getLogger(__name__)

Layers = Sequence[int] | Literal["all"] | None
Read = Literal["mean", "last"]


def mean_centred(
    model: nn.Module,
    tokenizer: Any,
    texts: Iterable[Any],
    background: Iterable[Any] | Background | None = None,
    layers: Layers = None,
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
    """The mean activation over `texts`, minus the mean over a background (Jorgensen et al., Algorithm 1).

    With no `background`, one is sampled from the model. The first token is left out, and the background's
    positions are weighted as the texts' are; `pooled=True` takes the paper's plain means over all tokens.
    With no `layers`, the middle half are used. The strength is calibrated then, or if `calibrated`; else it's 1.
    """
    with probing(model, blocks) as probe, together(model, distributed) as processes:
        chosen = _chosen_layers(probe.decoder, layers, read)
        if isinstance(background, Background):
            background.check(probe, chosen)
        packer, encoder = (
            Packer(probe, batch_tokens, processes=processes),
            Encoder(tokenizer, probe.decoder, max_length),
        )
        start = 0 if pooled else 1  # the first token is an attention sink, many times larger than the rest
        matched = read == "mean" and not pooled
        target, first = _read_texts(packer, encoder, texts, chosen, read, start, by_position=matched)

        if not isinstance(background, Background):
            reader = Encoder(tokenizer, probe.decoder, len(target.counts) if matched else max_length)
            opening = [] if isinstance(first, str) else encoder.chat_opening(first)
            background = Background.read(packer, reader, background, chosen, seed, opening)
            if not matched:
                reader.report_cut("background text")
        centre = background.matched_mean(packer, chosen, target.counts) if matched else background.mean(chosen, start)

        settings = {"read": read, "pooled": pooled, "background": "sampled" if background.sampled else "given"}
        record = {
            "method": "mean_centred",
            "data_size": target.examples,
            "settings": settings | {"texts_cut": encoder.cut},
        }
        return _vector(
            probe, tokenizer, chosen, target.mean() - centre, record, _calibration_seed(seed, layers, calibrated)
        )


def mean_activation(
    model: nn.Module,
    tokenizer: Any,
    texts: Iterable[Any],
    layers: Layers = None,
    read: Read = "mean",
    *,
    pooled: bool = False,
    max_length: int | None = None,
) -> SteeringVector:
    """The uncentred mean over `texts`: a baseline, or one side of a difference. Options are `mean_centred`'s."""
    with probing(model) as probe:
        chosen, encoder = _chosen_layers(probe.decoder, layers, read), Encoder(tokenizer, probe.decoder, max_length)
        sums, _ = _read_texts(Packer(probe), encoder, texts, chosen, read, 0 if pooled else 1, by_position=False)
        record = {"method": "mean_activation", "data_size": sums.examples, "settings": {"read": read, "pooled": pooled}}
        return _vector(probe, tokenizer, chosen, sums.mean(), record, 0 if layers is None else None)


def contrastive(
    model: nn.Module,
    tokenizer: Any,
    pairs: Iterable[Any],
    layers: Layers = None,
    read: Read = "last",
    *,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    calibrated: bool | None = None,
    seed: int = 0,
    blocks: BlockSpec | None = None,
    distributed: bool = True,
) -> SteeringVector:
    """The mean of positive minus negative activations (CAA), over pairs of strings or chats, or A/B records.

    `read="mean"` takes each text's mean over all tokens but the first. The rest is as in `mean_centred`.
    """
    with probing(model, blocks) as probe, together(model, distributed) as processes:
        chosen = _chosen_layers(probe.decoder, layers, read)
        packer, encoder = (
            Packer(probe, batch_tokens, processes=processes),
            Encoder(tokenizer, probe.decoder, max_length),
        )
        sites = [probe.decoder.blocks[layer] for layer in chosen]
        sums = capture(packer, _pair_examples(encoder, pairs, read), sites, total=2 * length_hint(pairs) or None)
        encoder.report_cut("text")
        count = sums.examples // 2
        record = {"method": "contrastive", "data_size": count, "settings": {"read": read, "texts_cut": encoder.cut}}
        return _vector(
            probe, tokenizer, chosen, sums.totals[0] / count, record, _calibration_seed(seed, layers, calibrated)
        )


def _chosen_layers(decoder: Decoder, layers: Layers, read: Read) -> list[int]:
    if read not in ("mean", "last"):
        raise SteeringError(f"read must be 'mean' or 'last', not {read!r}.")
    if isinstance(layers, list) and layers and isinstance(layers[0], str):
        raise SteeringError("layers holds strings. Two lists of texts are one argument: zip(positives, negatives).")
    return default_layers(decoder.depth) if layers is None else decoder.check_layers(layers)


def _calibration_seed(seed: int, layers: Layers, calibrated: bool | None) -> int | None:
    return seed if (layers is None if calibrated is None else calibrated) else None


def _read_texts(
    packer: Packer,
    encoder: Encoder,
    texts: Iterable[Any],
    layers: list[int],
    read: Read,
    start: int,
    *,
    by_position: bool,
) -> tuple[Sums, Text]:
    """The texts' sums, and the first text."""
    items = texts_in(texts)
    if (first := next(items, None)) is None:
        raise SteeringError("The data is empty: it has no texts, or only blank ones.")
    examples = text_examples(encoder, chain([first], items), read, start)
    sites = [packer.probe.decoder.blocks[layer] for layer in layers]
    sums = capture(packer, examples, sites, by_position=by_position, total=length_hint(texts) or None)
    if not sums.counts.sum():
        raise SteeringError("Every text is a single token, and first tokens are left out. Use longer texts.")
    encoder.report_cut("text")
    return sums, first


def text_examples(encoder: Encoder, texts: Iterable[Text], read: Read, start: int) -> Iterator[Example]:
    for chunk in chunks(map(encoder.render, texts), WINDOW):
        if read == "last":
            yield from (Example(row, max(0, len(row) - 1)) for row in encoder.encode_whole(chunk))
        else:
            yield from (Example(row, start) for row in encoder.encode_cut(chunk))


def _pair_examples(encoder: Encoder, pairs: Iterable[Any], read: Read) -> Iterator[Example]:
    encode = encoder.encode_whole if read == "last" else encoder.encode_cut
    count = identical = 0
    for chunk in chunks(pairs_in(pairs), WINDOW // 2):
        rows = encode([side for pair in chunk for side in encoder.render_pair(pair)])
        for positive, negative in zip(rows[::2], rows[1::2], strict=True):
            count, identical = count + 1, identical + (positive == negative)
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
    probe: Probe, tokenizer: Any, layers: list[int], means: Tensor, record: dict[str, Any], calibration_seed: int | None
) -> SteeringVector:
    vector = SteeringVector(dict(zip(layers, means, strict=True)), **probe.decoder.origin, **record)
    if calibration_seed is None:
        return vector
    return vector.replace(strength=calibrate(probe, tokenizer, vector.directions, calibration_seed))
