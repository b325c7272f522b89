"""How sets of texts, or the two sides of pairs, lie apart in the model's layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from steerwrap.analysis.results import Curves
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.records import texts_in
from steerwrap.data.tokens import Tokenizer
from steerwrap.display.plotting import literal, new_figure
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.states import activations
from steerwrap.extraction.texts import Read, check_read
from steerwrap.methods.pairs import pair_states
from steerwrap.models.decoder import LayerSpec
from vector_hub import SteeringError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 4


def separation(
    model: nn.Module,
    tokenizer: Tokenizer,
    positives: Iterable[object],
    negatives: Iterable[object],
    layers: LayerSpec = "all",
    read: Read = "mean",
    *,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> Curves:
    """How well a linear classifier tells two sets of texts apart, on texts that it wasn't fitted to.

    The arguments are those of `activations`, and `seed` seeds the folds.

    Returns:
        The area under the ROC curve as `["separation"][layer]`, where 0.5 is chance and 1 is perfect.
    """
    from steerwrap.methods.classifier import HeldOut  # scikit-learn is slow to import

    wanted = list(texts_in(positives))
    texts = wanted + list(texts_in(negatives))
    states = activations(model, tokenizer, texts, layers, read, chat_template_kwargs=chat_template_kwargs)
    numbers = np.unique(list(map(repr, texts)), return_inverse=True)[1]  # a repeated text stays in one fold
    held_out = HeldOut.of(
        torch.stack(list(states.values())).numpy(), np.arange(len(texts)) < len(wanted), numbers, seed
    )
    return Curves("held-out area under the ROC curve", {"separation": dict(zip(states, held_out.areas(), strict=True))})


def consistency(
    model: nn.Module,
    tokenizer: Tokenizer,
    pairs: Iterable[object],
    layers: LayerSpec = "all",
    read: Read = "last",
    *,
    chat_template_kwargs: TemplateOptions | None = None,
) -> Curves:
    """How well pairs agree on one direction. The arguments are those of `contrastive`.

    Returns:
        The mean cosine between a pair's difference and the other pairs' mean, as `["consistency"][layer]`.
    """
    check_read(read)
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        chosen = reader.decoder.check_layers(layers)
        differences = torch.sub(*pair_states(reader, pairs, chosen, read))
    if differences.shape[1] < 2:
        raise SteeringError("It takes two or more pairs to measure how well they agree.")
    others = differences.sum(1, keepdim=True) - differences
    cosines = torch.cosine_similarity(differences, others, dim=2).mean(1).tolist()
    return Curves("cosine with the other pairs' mean", {"consistency": dict(zip(chosen, cosines, strict=True))})


@dataclass(frozen=True)
class Components:
    """`points[layer][name]` is `[texts, 2]`, and `explained[layer]` is the share of the variance that they show."""

    points: dict[int, dict[str, Tensor]]
    explained: dict[int, float]

    def plot(self) -> Figure:
        """Up to four of the layers, evenly spaced."""
        layers = list(self.points)
        shown = [layers[round(index)] for index in np.linspace(0, len(layers) - 1, min(_MOST_PANELS, len(layers)))]
        figure, panels = new_figure(len(shown), size=(3.4, 3.4))
        for layer, axes in zip(shown, panels, strict=True):
            dots = [axes.scatter(*points.T, s=14, alpha=0.7) for points in self.points[layer].values()]
            axes.set(title=f"layer {layer}: {self.explained[layer]:.0%} of the variance", xticks=[], yticks=[])
        axes.legend(dots, [literal(name) for name in self.points[layer]])
        return figure


def principal_components(
    model: nn.Module,
    tokenizer: Tokenizer,
    sets: Mapping[str, Iterable[object]],
    layers: LayerSpec = "all",
    read: Read = "mean",
    *,
    chat_template_kwargs: TemplateOptions | None = None,
) -> Components:
    """Each text's place on the first two principal components of all of them.

    `sets` maps names to texts, and the other arguments are those of `activations`.

    Returns:
        An object whose `points[layer][name]` has shape `[texts, 2]`.
    """
    from sklearn.decomposition import PCA

    if not isinstance(sets, Mapping):
        raise SteeringError("sets must map names to texts, as in {'cooking': [...], 'other': [...]}.")
    listed = {name: list(texts_in(texts)) for name, texts in sets.items()}
    texts = [text for each in listed.values() for text in each]
    if len(texts) < 3:
        raise SteeringError(f"Two principal components take three or more texts, not {len(texts)}.")
    result = Components({}, {})
    by_layer = activations(model, tokenizer, texts, layers, read, chat_template_kwargs=chat_template_kwargs)
    for layer, states in by_layer.items():
        pca = PCA(2, random_state=0)
        points = torch.from_numpy(pca.fit_transform(states.numpy())).split(list(map(len, listed.values())))
        result.points[layer] = dict(zip(listed, points, strict=True))
        result.explained[layer] = float(pca.explained_variance_ratio_.sum())
    return result
