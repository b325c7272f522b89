"""The one strength solver: it finds where a cost that grows with strength reaches its budget."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import isotonic_regression

Cost = Callable[[list[float]], Sequence[float]]  # for each strength, the share of the budget that it uses

_TOLERANCE = 0.02


def solve_strength(
    cost: Cost, strengths: Sequence[float], *, rounds: int = 1, step_limits: tuple[float, float] = (1 / 8, 4)
) -> float:
    """The strength whose cost is 1.

    A round measures `strengths`, which ascend, and interpolates if the budget runs out among them. If it doesn't, they
    all move by a factor within `step_limits`, on the assumption that cost grows as the square of strength.
    """
    ladder = np.array(strengths, dtype=np.float64)
    for _ in range(rounds):
        # Measurements are noisy, so a dip is averaged with its neighbours.
        spent = isotonic_regression(np.maximum(cost(ladder.tolist()), 0)).x
        if spent[0] < 1 < spent[-1]:
            return float(np.interp(1, spent, ladder))
        nearest = 0 if spent[0] >= 1 else -1
        factor = np.clip(max(spent[nearest], 1e-9) ** -0.5, *step_limits)
        ladder *= factor
        if abs(factor - 1) < _TOLERANCE:
            break
    return float(ladder[nearest])


def rounded(strength: float) -> float:
    """To three digits, which is more than any measurement here supports."""
    return float(f"{strength:.3g}")
