"""Two ways to skip work that no reading depends on. `Packer` checks each on a model before it's used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from steerwrap.models.replica import Replica, hooked


class PrefixCache(DynamicCache):
    """The keys and values of the tokens that every row starts with. Passes read it, and add nothing to it."""

    def __init__(self, replica: Replica, tokens: Sequence[int], last: nn.Module) -> None:
        super().__init__()
        self.length = 0
        replica.read({last: lambda hidden: None}, torch.tensor([tokens]), cache=self, use_cache=True)
        self.length = len(tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.length:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        prefix: Any = self.layers[layer_idx]
        return _prepend(prefix.keys, key_states), _prepend(prefix.values, value_states)


def _prepend(prefix: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([prefix.expand(len(rows), -1, -1, -1), rows], 2)  # [rows, heads, tokens, width]


@contextmanager
def only_at(cells: Tensor, mlp: nn.Module) -> Iterator[None]:
    """Run a replica's `mlp` on these tokens of the flattened batch, and give zeros for the rest."""
    shapes = []

    def narrow(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *others = args
        shapes.append(hidden.shape[:2])
        return hidden.flatten(0, 1)[None, cells.to(hidden.device)], *others

    def widen(output: Tensor) -> Tensor:
        whole = output.new_zeros(*shapes.pop(), output.shape[2])
        whole.flatten(0, 1)[cells.to(output.device)] = output[0]
        return whole

    with mlp.register_forward_pre_hook(narrow), hooked({mlp: widen}):
        yield
