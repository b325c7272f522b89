"""Seeing what a vector means. Every result has `.plot()`, which returns a matplotlib figure."""

from steerwrap.analysis.classes import consistency, principal_components, separation
from steerwrap.analysis.geometry import anisotropy, relative_size, similarity, strongest_dimensions
from steerwrap.analysis.lens import logit_lens
from steerwrap.analysis.monitoring import token_scores

__all__ = [
    "anisotropy",
    "consistency",
    "logit_lens",
    "principal_components",
    "relative_size",
    "separation",
    "similarity",
    "strongest_dimensions",
    "token_scores",
]
