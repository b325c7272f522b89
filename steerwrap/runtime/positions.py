"""Which tokens a vector steers.

A token's position id is its index among its row's real tokens. Padding's is -1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steerwrap.models import internals
from vector_hub import Positions, SteeringError


def position_ids_of(mask: Tensor) -> Tensor:
    real = mask != 0
    return torch.where(real, real.cumsum(-1) - 1, -1)


def covered(positions: Positions, position_ids: Tensor, prompt_lengths: Tensor) -> Tensor:
    """Whether each token is steered. `prompt_lengths` broadcasts against `position_ids`."""
    real = position_ids >= 0
    if isinstance(positions, tuple):
        hits = [position_ids == (index if index >= 0 else prompt_lengths + index) for index in positions]
        return real & torch.stack(hits).any(0)
    if positions == "prompt":
        return real & (position_ids < prompt_lengths)
    if positions == "response":
        return real & (position_ids >= prompt_lengths - 1)
    return real


def tokens_needed(positions: Positions) -> int:
    """The shortest prompt in which these positions exist."""
    if not isinstance(positions, tuple):
        return 0
    return max([index + 1 if index >= 0 else -index for index in positions])


def token_masks(positions: Sequence[Sequence[Positions]], position_ids: Tensor, prompt_lengths: Tensor) -> Tensor:
    """Whether each stage steers each token: `[stages, rows, tokens]`.

    `positions` is by stage and row, `position_ids` is `[rows, tokens]`, and `prompt_lengths` is `[rows, 1]`.
    """
    masks = torch.ones(len(positions), *position_ids.shape, dtype=torch.bool, device=position_ids.device)
    for kind in dict.fromkeys([kind for stage in positions for kind in stage if kind != "all"]):
        chosen = torch.tensor([[[other == kind] for other in stage] for stage in positions], device=position_ids.device)
        if needed := tokens_needed(kind):
            require(
                ~chosen | (prompt_lengths >= needed),
                f"positions {kind} lie outside a row's prompt: they need {needed} tokens, padding not counted.",
            )
        masks = torch.where(chosen, covered(kind, position_ids, prompt_lengths), masks)
    return masks


def require(condition: Tensor | bool, message: str) -> None:
    """Raise unless all of `condition` holds, inside a compiled graph too."""
    if isinstance(condition, Tensor) and torch.compiler.is_dynamo_compiling():
        internals.assert_in_graph(condition.all(), message)
    elif not (condition.all() if isinstance(condition, Tensor) else condition):
        raise SteeringError(message)
