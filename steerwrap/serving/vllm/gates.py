"""Gates for a flat batch of tokens. Their tensors never move, and a decision never leaves the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vector_hub import Probe
from vector_hub.probe import Gate


@dataclass(eq=False)
class Reading:
    """What one request's probes have read. It outlives a preemption, after which the reply is run again."""

    turns: dict[int, range]  # by the probe's index
    sums: Tensor | None = None  # [probes]
    read_until: int = 0  # a position


class GateBuffers:
    def __init__(self, probes: list[Probe], stages: int, requests: int, tokens: int, device: torch.device) -> None:
        self.probes = probes
        self.weights = [probe.weight.to(device) for probe in probes]
        self.offsets = torch.tensor([probe.offset for probe in probes], device=device)
        self.sums = torch.zeros(len(probes), requests, device=device)
        self.owners = torch.zeros(tokens, dtype=torch.long, device=device)  # each token's request
        self.shares = torch.zeros(len(probes), tokens, device=device)  # each token's, in its turn's mean
        # The slots that last prompt tokens take above each probe's layer: if it finds a negative, and if a positive.
        self.late_slots = torch.zeros(len(probes), 2, stages, tokens, dtype=torch.long, device=device)
        self._reading: list[tuple[int, Reading]] = []  # in the step that ran last

    def read(self, probe: int, stream: Tensor, token_slots: Tensor) -> None:
        """In the compiled graph, at the probe's layer. `stream` is `[tokens, width]`."""
        tokens = torch.arange(stream.shape[0], device=stream.device)  # a slice would fix their number in the graph
        owners, shares, late = self.owners[tokens], self.shares[probe, tokens], self.late_slots[probe][..., tokens]
        products = (stream * self.weights[probe]).sum(1)
        self.sums[probe].index_add_(0, owners, torch.where(shares > 0, products * shares, 0))
        is_positive = self.sums[probe][owners] + self.offsets[probe] >= 0
        opened = torch.where(is_positive, late[1], late[0])
        token_slots.index_copy_(1, tokens, token_slots[:, tokens].maximum(opened))

    def fill(
        self,
        token_slots: Tensor,
        owners: Tensor,
        position_ids: Tensor,
        prompt_lengths: Tensor,
        readings: Sequence[Reading],
        gates: Sequence[Sequence[Gate | None]],
    ) -> Tensor:
        """Prepare a step, and return its tokens' slots `[stages, tokens]` as they stand below every probe.

        `token_slots` is what they would be with no gates. `gates` has each request's, for each stage.
        """
        device, count = self.sums.device, len(owners)
        self._restore_sums(readings)
        self._set_shares(owners, position_ids, readings)
        self.owners[:count].copy_(owners, non_blocking=True)

        probes = torch.tensor([[self.probes.index(gate.probe) if gate else -1 for gate in each] for each in gates])[
            owners
        ].T
        opens_on = torch.tensor([[not (gate and gate.negated) for gate in each] for each in gates])[owners].T
        stages, tokens = ((probes >= 0) & (position_ids == prompt_lengths - 1)).nonzero(as_tuple=True)
        late = torch.zeros(*self.late_slots.shape[:3], count, dtype=torch.long)
        late[probes[stages, tokens], opens_on[stages, tokens].long(), stages, tokens] = token_slots[stages, tokens]
        self.late_slots[..., :count].copy_(late, non_blocking=True)

        slots = token_slots.masked_fill((probes >= 0) & (position_ids < prompt_lengths), 0)
        slots, probes, opens_on = (each.to(device, non_blocking=True) for each in (slots, probes, opens_on))
        is_positive = (self.sums + self.offsets[:, None] >= 0)[probes, self.owners[:count]]
        return slots.masked_fill((probes >= 0) & (is_positive != opens_on), 0)

    def _restore_sums(self, readings: Sequence[Reading]) -> None:
        """Requests change places from step to step, so each one carries its own sums."""
        for index, reading in self._reading:
            reading.sums = self.sums[:, index].clone()
        zeros = torch.zeros_like(self.offsets)
        self.sums[:, : len(readings)] = torch.stack([zeros if each.sums is None else each.sums for each in readings], 1)

    def _set_shares(self, owners: Tensor, position_ids: Tensor, readings: Sequence[Reading]) -> None:
        shares = torch.zeros(self.shares.shape)  # whole, since a graph also runs the padding past the last token
        self._reading = []
        for index, reading in enumerate(readings):
            if any(reading.read_until < turn.stop for turn in reading.turns.values()):
                is_new = (owners == index) & (position_ids >= reading.read_until)
                for probe, turn in reading.turns.items():
                    is_read = is_new & (position_ids >= turn.start) & (position_ids < turn.stop)
                    shares[probe, : len(owners)] += is_read / len(turn)
                reading.read_until += int(is_new.sum())
                self._reading.append((index, reading))
        self.shares.copy_(shares, non_blocking=True)
