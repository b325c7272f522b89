"""Vectors from differences of means: mean-centring, and contrastive activation addition."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from operator import length_hint
from typing import Literal

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.records import pairs_in, texts_in
from steerwrap.data.tokens import Tokenizer
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Sums
from steerwrap.extraction.stream import WINDOW
from steerwrap.extraction.texts import Read, check_read, sum_texts
from steerwrap.methods.background import Background
from steerwrap.methods.calibration import OF_REPLIES, calibrate
from steerwrap.methods.config import MEANS, choose_layers
from steerwrap.methods.pairs import pair_examples, pair_states
from steerwrap.models.blocks import placement
from steerwrap.models.decoder import BlockSpec, LayerSpec
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import Setting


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
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
    blocks: BlockSpec | None = None,
    distributed: bool = True,
) -> SteeringVector:
    """The mean activation over `texts`, minus the mean over ordinary text (Jorgensen et al.).

    Args:
        model: A loaded model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        texts: Strings, chats or records that show what you want. Of a chat, only the final message is read.
        background: Ordinary texts, or a `Background`. By default, they're sampled from the model.
        layers: A list of layers, or "all". By default, the middle half.
        read: "mean" reads every token of a text, and "last" its last one.
        pooled: Whether to take the paper's plain means. Otherwise first tokens are left out, and the background's
            positions are weighted as the texts' are.
        max_length: The most tokens in each text. By default, the first 1,024 of a string or a final message are read.
        batch_tokens: The most tokens in a batch.
        calibrated: Whether to set a strength that works as it is, or leave it at 1. By default, it's set unless
            `layers` names just one layer.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling of the background and of the calibration.
        blocks: Where a plain `nn.Module` keeps its blocks.
        distributed: Whether to share the work between the processes of a process group.
    """
    with Reader.of(
        model,
        tokenizer,
        blocks=blocks,
        max_length=max_length,
        batch_tokens=batch_tokens,
        chat_template_kwargs=chat_template_kwargs,
        distributed=distributed,
    ) as reader:
        chosen = _checked_layers(reader, layers, read)
        if isinstance(background, Background):
            background.check(reader, chosen)
        vector = centred_mean(reader, texts, background, chosen, read=read, pooled=pooled, seed=seed)
        return calibrate(reader, vector, seed) if _wants_calibration(layers, chosen, calibrated) else vector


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
    """Algorithm 1 of Jorgensen et al., arXiv 2312.03813."""
    target = _Target(reader, texts, layers, read, pooled)
    if not isinstance(background, Background):
        background = target.read_background(background, seed)
    directions = target.mean() - target.mean_of(background)
    _check_not_noise(reader, directions, target.mean(), "The texts and the background have the same mean")
    return target.vector(directions, "mean_centred", background="sampled" if background.sampled else "given")


def mean_activation(
    model: nn.Module,
    tokenizer: Tokenizer,
    texts: Iterable[object],
    layers: LayerSpec | None = None,
    read: Read = "mean",
    *,
    pooled: bool = False,
    max_length: int | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
) -> SteeringVector:
    """The uncentred mean over `texts`: a baseline, or one side of a difference.

    The arguments are `mean_centred`'s. Named layers have strength 1, so that two means can be subtracted.
    """
    with Reader.of(model, tokenizer, max_length=max_length, chat_template_kwargs=chat_template_kwargs) as reader:
        target = _Target(reader, texts, _checked_layers(reader, layers, read), read, pooled)
        vector = target.vector(target.mean(), "mean_activation")
        return calibrate(reader, vector, seed=0) if layers is None else vector


def contrastive(
    model: nn.Module,
    tokenizer: Tokenizer,
    pairs: Iterable[object],
    layers: LayerSpec | None = None,
    read: Read | None = None,
    *,
    direction: Literal["mean", "pca"] = "mean",
    max_length: int | None = None,
    batch_tokens: int | None = None,
    calibrated: bool | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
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
        read: "last" reads each side's last token. "mean" reads a string's tokens but the first, or a chat's final
            message. By default it's "last", except on a chat model's replies when `layers` is left out.
        direction: "pca" takes the first principal component of the pairs, each centred on its own midpoint, as
            repeng's "pca_center" does. Its length is the mean difference along it.
        max_length: The most tokens in each side, with `read="mean"`.
        batch_tokens: The most tokens in a batch.
        calibrated: Whether to set a strength that works as it is, or leave it at 1. By default, it's set unless
            `layers` names just one layer.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the calibration.
        blocks: Where a plain `nn.Module` keeps its blocks.
        distributed: Whether to share the work between the processes of a process group.
    """
    with Reader.of(
        model,
        tokenizer,
        blocks=blocks,
        max_length=max_length,
        batch_tokens=batch_tokens,
        chat_template_kwargs=chat_template_kwargs,
        distributed=distributed,
    ) as reader:
        are_replies, pairs = _are_replies(reader, pairs)
        if read is None:  # a reply's last token says little of its style
            read = "mean" if are_replies and layers is None else "last"
        chosen = _checked_layers(reader, layers, read)
        if direction not in ("mean", "pca"):
            raise SteeringError(f"direction must be 'mean' or 'pca', not {direction!r}.")
        vector = (paired_mean if direction == "mean" else _principal_direction)(reader, pairs, chosen, read)
        if are_replies and read == "mean":
            vector = vector.replace(settings={**vector.settings, OF_REPLIES: True})
        return calibrate(reader, vector, seed) if _wants_calibration(layers, chosen, calibrated) else vector


def _are_replies(reader: Reader, pairs: Iterable[object]) -> tuple[bool, Iterable[object]]:
    """Whether the pairs are a chat model's replies, with the pairs again. Only the first of many are seen."""
    if not reader.is_chat_model:
        return False, pairs
    parsed = pairs_in(pairs)
    head = list(islice(parsed, WINDOW))
    return Dataset("pairs", head).ends_in_replies, head if len(head) < WINDOW else chain(head, parsed)


def paired_mean(reader: Reader, pairs: Iterable[object], layers: list[int], read: Read) -> SteeringVector:
    examples = pair_examples(reader.encoder, pairs, read)
    sums = reader.reduce(examples, layers, Sums(len(layers)), total=2 * length_hint(pairs) or None)
    count = sums.examples // 2
    directions = sums.totals[0] / count
    _check_not_noise(reader, directions, sums.unsigned / sums.examples, "The pairs cancel each other out")
    settings = {"read": read, "texts_cut": reader.encoder.report_cut("text")}
    return _vector(reader, layers, directions, "contrastive", count, settings)


def _principal_direction(reader: Reader, pairs: Iterable[object], layers: list[int], read: Read) -> SteeringVector:
    positives, negatives = pair_states(reader, pairs, layers, read)
    differences = positives - negatives
    units = torch.stack([torch.linalg.svd(each, full_matrices=False).Vh[0] for each in differences])
    directions = units * (differences.mean(1) * units).sum(1, keepdim=True)  # which also settles each one's sign
    _check_not_noise(reader, directions, positives.mean(1), "The pairs cancel each other out")
    settings = {"read": read, "direction": "pca", "texts_cut": reader.encoder.report_cut("text")}
    return _vector(reader, layers, directions, "contrastive", differences.shape[1], settings)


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
        self.read: Read = read
        self.pooled = pooled
        total = length_hint(texts) or None
        places = sum_texts(reader, texts_in(texts), layers, read=read, start=0 if pooled else 1, total=total)
        if not places:
            raise SteeringError("The data is empty: it has no texts, or only blank ones.")
        self.examples = sum(each.examples for each in places.values())
        self.places = [places[name] for name in sorted(places) if places[name].sums.counts.sum()]
        if not self.places:
            raise SteeringError("Every text is a single token, and first tokens are left out. Use longer texts.")
        self.cut = reader.encoder.report_cut("text")

    def mean(self) -> Tensor:
        return self._weighted([each.sums.mean() for each in self.places])

    def mean_of(self, background: Background) -> Tensor:
        """Over ordinary text that stands where these texts do."""
        return self._weighted([background.mean_like(self.reader, each, self.read, self.pooled) for each in self.places])

    def read_background(self, texts: Iterable[object] | None, seed: int) -> Background:
        is_matched = self.read == "mean" and not self.pooled
        positions = max(len(each.sums.counts) for each in self.places) if is_matched else None
        names = [each.place for each in self.places]
        background = Background.read(self.reader, texts, self.layers, seed, places=names, positions=positions)
        self.reader.encoder.report_cut(None if is_matched else "background text")
        return background

    def vector(self, directions: Tensor, method: str, **settings: Setting) -> SteeringVector:
        settings = {"read": self.read, "pooled": self.pooled, **settings, "texts_cut": self.cut}
        if self.read == "mean" and method == "mean_centred" and [each.place for each in self.places] == ["assistant"]:
            settings[OF_REPLIES] = True
        return _vector(self.reader, self.layers, directions, method, self.examples, settings)

    def _weighted(self, means: list[Tensor]) -> Tensor:
        """One mean for each place, weighted by its tokens."""
        tokens = torch.stack([each.sums.counts.sum() for each in self.places]).double()
        mean: Tensor = torch.tensordot(tokens / tokens.sum(), torch.stack(means), dims=1)
        return mean


def _checked_layers(reader: Reader, layers: LayerSpec | None, read: Read) -> list[int]:
    check_read(read)
    if isinstance(layers, list) and layers and isinstance(layers[0], str):
        raise SteeringError("layers holds strings. Two lists of texts are one argument: zip(positives, negatives).")
    return choose_layers(reader.decoder, layers, "mean")


def _wants_calibration(layers: LayerSpec | None, chosen: list[int], calibrated: bool | None) -> bool:
    """At strength 1, one layer steers well and several break the text."""
    if calibrated is not None:
        return calibrated
    return layers is None or len(chosen) > 1


def _check_not_noise(reader: Reader, directions: Tensor, states: Tensor, cause: str) -> None:
    """Calibration would blow rounding errors up into a vector."""
    rounding = max(MEANS.noise_floor, torch.finfo(placement(reader.decoder.blocks[0]).dtype).eps / 16)
    if (directions.norm(dim=1) <= rounding * states.norm(dim=1)).all():
        raise SteeringError(f"{cause}, so the vector would be only rounding noise.")


def _vector(
    reader: Reader, layers: list[int], directions: Tensor, method: str, size: int, settings: Mapping[str, Setting]
) -> SteeringVector:
    by_layer = dict(zip(layers, directions, strict=True))
    return SteeringVector(by_layer, method=method, data_size=size, settings=settings, **reader.decoder.origin)
