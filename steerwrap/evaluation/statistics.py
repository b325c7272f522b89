"""Means with their uncertainty."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """A mean, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.3f} [{self.low:.3f}, {self.high:.3f}]"


def estimate(values: Any) -> Estimate:
    """Student's interval for the mean of independent values."""
    values = np.asarray(values, dtype=np.float64)
    mean = float(values.mean())
    margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else np.inf
    return Estimate(mean, mean - margin, mean + margin)
