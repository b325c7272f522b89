"""Which tokens a vector steers. A token's rank is its index among its row's real tokens; padding's is -1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vector_hub import Positions, SteeringError


def ranks_of(mask: Tensor) -> Tensor:
    real = mask != 0
    return torch.where(real, real.cumsum(-1) - 1, -1)


def covered(positions: Positions, ranks: Tensor, prompt_lengths: Tensor) -> Tensor:
    """Whether each token is steered. `prompt_lengths` broadcasts against `ranks`."""
    real = ranks >= 0
    if isinstance(positions, tuple):
        hits = [ranks == (index if index >= 0 else prompt_lengths + index) for index in positions]
        return real & torch.stack(hits).any(0)
    if positions == "prompt":
        return real & (ranks < prompt_lengths)
    if positions == "response":
        return real & (ranks >= prompt_lengths - 1)
    return real


def tokens_needed(positions: Positions) -> int:
    """The shortest prompt in which these positions exist."""
    return max([i + 1 if i >= 0 else -i for i in positions]) if isinstance(positions, tuple) else 0


def gates_for(positions: Sequence[Sequence[Positions]], ranks: Tensor, prompt_lengths: Tensor) -> Tensor:
    """`[stages, rows, tokens]`, from positions by stage and row, ranks `[rows, tokens]` and lengths `[rows, 1]`."""
    gates = torch.ones(len(positions), *ranks.shape, dtype=torch.bool, device=ranks.device)
    for kind in dict.fromkeys([kind for stage in positions for kind in stage if kind != "all"]):
        chosen = torch.tensor([[[other == kind] for other in stage] for stage in positions], device=ranks.device)
        if needed := tokens_needed(kind):
            require(
                ~chosen | (prompt_lengths >= needed),
                f"positions {kind} lie outside a row's prompt: they need {needed} tokens, padding not counted.",
            )
        gates = torch.where(chosen, covered(kind, ranks, prompt_lengths), gates)
    return gates


def require(condition: Tensor | bool, message: str) -> None:
    """Raise unless all of `condition` holds, inside a compiled graph too."""
    if isinstance(condition, Tensor) and torch.compiler.is_dynamo_compiling():
        torch._assert_async(condition.all(), message)
    elif not (condition.all() if isinstance(condition, Tensor) else condition):
        raise SteeringError(message)
