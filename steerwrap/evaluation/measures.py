"""Measures of steered text and of steered predictions."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vector_hub import SteeringError

Score = Callable[[list[str]], object]  # gives one number for each text

REPETITION_BUDGET = 0.03  # over the unsteered model's share of repeated token pairs


def kl_divergence(plain: Tensor, steered: Tensor) -> Tensor:
    """KL(plain ‖ steered) for each token, from logits."""
    plain, steered = plain.float().log_softmax(-1), steered.float().log_softmax(-1)
    return (plain.exp() * (plain - steered)).nansum(-1)


def entropy(logits: Tensor) -> Tensor:
    result: Tensor = torch.special.entr(logits.float().softmax(-1)).sum(-1)
    return result


def repetition(tokens: Sequence[int]) -> float:
    """The share of a text's token pairs that it has already used."""
    pairs = list(pairwise(tokens))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def loops(tokens: Sequence[int]) -> bool:
    """Whether some four tokens in a row come three times."""
    phrases = Counter(tuple(tokens[start : start + 4]) for start in range(len(tokens) - 3))
    return max(phrases.values(), default=0) >= 3


def checked_scores(score: Score, texts: list[str]) -> Tensor:
    """A user's `score` of each text."""
    given = score(texts)
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).cpu()
    except TypeError, ValueError, RuntimeError:
        scores = torch.empty(0)
    if scores.shape != (len(texts),) or not scores.isfinite().all():
        raise SteeringError(f"score must take a list of texts and give one finite number each, not {given!r:.80}.")
    return scores
