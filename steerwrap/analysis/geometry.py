"""Angles and sizes: of vectors, and of the activations that they steer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool1d, normalize

from steerwrap.analysis.results import Curves, DimensionMap
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.records import texts_in
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.sampling import neutral_texts
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Sums
from steerwrap.extraction.stream import stream_activations
from steerwrap.extraction.texts import content_example, encoded_texts
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import whole_number

_PARTS = {"attention": "Attention|Attn", "mlp": "MLP|Mlp|Moe|MoE|FeedForward|FFN|LayerFF"}  # by class name


def anisotropy(
    model: nn.Module,
    tokenizer: Tokenizer,
    texts: Iterable[object],
    *,
    max_length: int | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
) -> Curves:
    """The mean cosine over all pairs of tokens, in each block's "residual", "attention" and "mlp" outputs.

    Args:
        model: A loaded model.
        tokenizer: Its tokenizer.
        texts: The strings to read, or chats whose final messages are read.
        max_length: The most tokens read from each.
        chat_template_kwargs: Variables for the chat template.
    """
    with Reader.of(model, tokenizer, max_length=max_length, chat_template_kwargs=chat_template_kwargs) as reader:
        sites = {(part, layer): m for layer, block in enumerate(reader.decoder.blocks) for part, m in _parts(block)}
        examples = (content_example(row, start=0) for row, _ in encoded_texts(reader.encoder, texts_in(texts), "mean"))
        sums = Sums(len(sites), transform=_unit_and_its_square)
        stream_activations(reader.packer, examples, list(sites.values()), sums)
        reader.encoder.report_cut("text")
    if (count := int(sums.counts.sum())) < 2:
        raise SteeringError("The data is empty: anisotropy needs two or more tokens.")
    # Over unit vectors, the sum of all pairs' cosines is |Σu|² − Σ|u|².
    cosines = (sums.totals[0, :, :-1].square().sum(1) - sums.totals[0, :, -1]) / (count * (count - 1))
    curves: dict[str, dict[int, float]] = {}
    for (part, layer), cosine in zip(sites, cosines.tolist(), strict=True):
        curves.setdefault(part, {})[layer] = cosine
    return Curves("mean pairwise cosine", curves)


def similarity(vectors: Mapping[str, SteeringVector]) -> Curves:
    """The cosine between each two of the named vectors, as "a / b", on the layers that they share."""
    if not isinstance(vectors, Mapping) or len(vectors) < 2:
        raise SteeringError("similarity takes two or more vectors by name: {'a': a, 'b': b}.")
    curves = {}
    for (first, a), (second, b) in combinations(vectors.items(), 2):
        shared = [layer for layer in a.layers if layer in b.directions]
        if a.width != b.width or not shared:
            raise SteeringError(f"{first!r} and {second!r} can't be compared: they need one width and a shared layer.")
        sign = -1 if a.strength * b.strength < 0 else 1
        cosines = torch.cosine_similarity(a.select(shared).directions.stacked(), b.select(shared).directions.stacked())
        curves[f"{first} / {second}"] = dict(zip(shared, (sign * cosines).tolist(), strict=True))
    return Curves("cosine similarity", curves)


def strongest_dimensions(vector: SteeringVector, *, top: int = 10, bins: int = 64) -> DimensionMap:
    """Each layer's `top` dimensions by magnitude, and a map of all of them max-pooled into `bins`."""
    shares = normalize(vector.directions.stacked(), dim=1).abs()
    strongest = shares.topk(min(whole_number(top, "top", minimum=1), vector.width)).indices.tolist()
    pooled = adaptive_max_pool1d(shares, min(whole_number(bins, "bins", minimum=1), vector.width))
    return DimensionMap(dict(zip(vector.layers, strongest, strict=True)), pooled, vector.width)


def relative_size(model: nn.Module, tokenizer: Tokenizer, vector: SteeringVector) -> Curves:
    """Under "size": |strength · v| over the median norm of the residual stream on neutral text."""
    with Reader.of(model, tokenizer) as reader:
        reader.decoder.check_vector(vector)
        states = reader.runner.states(vector.layers, torch.tensor(neutral_texts(reader, 8, 16, seed=0)))
    norms = {layer: state[:, 1:].float().norm(dim=-1).median().item() for layer, state in states.items()}
    sizes = {layer: abs(vector.strength) * v.norm().item() / norms[layer] for layer, v in vector.directions.items()}
    return Curves("vector's norm / residual stream's", {"size": sizes})


def _parts(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield "residual", block
    for part, pattern in _PARTS.items():
        if found := [child for child in block.children() if re.search(pattern, type(child).__name__)]:
            yield part, found[0]


def _unit_and_its_square(states: Tensor) -> Tensor:
    units = normalize(states, dim=1)
    return torch.cat([units, units.square().sum(1, keepdim=True)], 1)  # 1, or 0 for a state of all zeros
