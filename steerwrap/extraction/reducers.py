"""Summaries of a stream of activations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from steerwrap.extraction.processes import Processes
from steerwrap.extraction.stream import ReadTokens
from vector_hub import SteeringError


class Sums:
    """Weighted sums of states, after an optional `transform`: in one slot for each position, or in one for all."""

    def __init__(
        self, sites: int, *, by_position: bool = False, transform: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.totals = torch.zeros(0, sites, 0, dtype=torch.float64)  # [slots, sites, width]
        self.counts = torch.zeros(0, dtype=torch.long)  # [slots], the tokens read
        self.unsigned = torch.zeros(sites, 0, dtype=torch.float64)  # the total if no weight were negative
        self.examples = 0
        self._by_position = by_position
        self._transform = transform

    def add(self, site: int, states: Tensor, tokens: ReadTokens) -> None:
        if self._transform is not None:
            states = self._transform(states)
        slots = tokens.positions if self._by_position else torch.zeros_like(tokens.positions)
        used = int(slots.max()) + 1
        self._grow(used, states.shape[1])
        weighted = states * tokens.weights[:, None].to(states.device)
        by_slot = states.new_zeros(used, states.shape[1]).index_add_(0, slots.to(states.device), weighted)
        self.totals[:used, site] += by_slot.cpu()
        self.unsigned[site] += (tokens.weights.abs().to(states.device) @ states).cpu()
        if site == 0:
            self.counts[:used] += slots.bincount()

    def finish(self, examples: int, processes: Processes) -> None:
        self.examples = examples
        self._grow(max(processes.gather(len(self.counts))), max(processes.gather(self.totals.shape[2])))
        for summary in (self.totals, self.unsigned, self.counts):
            processes.add_up(summary)
        check_finite(self.totals)

    def mean(self, start: int = 0) -> Tensor:
        """The mean over every token from slot `start` on: `[sites, width]`."""
        return self.totals[start:].sum(0) / self.counts[start:].sum()

    def _grow(self, slots: int, width: int) -> None:
        more_slots = max(0, slots - len(self.counts))
        more_width = max(0, width - self.totals.shape[2])
        if more_slots or more_width:
            self.totals = pad(self.totals, (0, more_width, 0, 0, 0, more_slots))
            self.unsigned = pad(self.unsigned, (0, more_width))
            self.counts = pad(self.counts, (0, more_slots))


class ByExample:
    """Each example's weighted sum of states."""

    def __init__(self, sites: int, examples: int) -> None:
        self.totals = torch.zeros(sites, examples, 0)  # [sites, examples, width]

    def add(self, site: int, states: Tensor, tokens: ReadTokens) -> None:
        self._widen(states.shape[1])
        numbers, slots = tokens.examples.unique(return_inverse=True)
        weighted = states * tokens.weights[:, None].to(states.device)
        sums = states.new_zeros(len(numbers), states.shape[1]).index_add_(0, slots.to(states.device), weighted)
        self.totals[site, numbers] += sums.cpu()

    def finish(self, examples: int, processes: Processes) -> None:
        self._widen(max(processes.gather(self.totals.shape[2])))
        processes.add_up(self.totals)
        check_finite(self.totals)

    def _widen(self, width: int) -> None:
        if width > self.totals.shape[2]:
            self.totals = self.totals.new_zeros(*self.totals.shape[:2], width)


class Projections:
    """Each token's product with one direction for each site."""

    def __init__(self, directions: Tensor) -> None:
        self.directions = directions
        self.values: list[list[Tensor]] = [[] for _ in directions]

    def add(self, site: int, states: Tensor, tokens: ReadTokens) -> None:
        self.values[site].append((states @ self.directions[site].to(states.device)).cpu())

    def finish(self, examples: int, processes: Processes) -> None:
        for values in self.values:
            check_finite(torch.cat(values))


def check_finite(summary: Tensor) -> None:
    if not summary.isfinite().all():
        raise SteeringError("The model's activations hold NaN or infinity. Load it in bfloat16 or float32.")
