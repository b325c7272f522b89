"""The capture engine: streams examples through the model, and keeps only running sums."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steerwrap.extraction.batches import Batch, Packer
from steerwrap.extraction.tokens import chunks
from steerwrap.progress import progress
from vector_hub import SteeringError

WINDOW = 1024  # examples sorted together; memory doesn't grow past it


class Example(NamedTuple):
    """Adds `weight` times the activations of `tokens[start:]` to the sums."""

    tokens: list[int]
    start: int = 0
    weight: float = 1.0


@dataclass
class Sums:
    totals: Tensor  # [slots, sites, width], float64. A slot is a position, or there is one for all
    counts: Tensor  # [slots], the tokens read
    examples: int = 0

    def grow(self, slots: int, width: int) -> None:
        more_slots, more_width = max(0, slots - len(self.counts)), max(0, width - self.totals.shape[2])
        if more_slots or more_width:
            self.totals = nn.functional.pad(self.totals, (0, more_width, 0, 0, 0, more_slots))
            self.counts = nn.functional.pad(self.counts, (0, more_slots))

    def mean(self, start: int = 0) -> Tensor:
        """The mean over every token from slot `start` on: `[sites, width]`."""
        return self.totals[start:].sum(0) / self.counts[start:].sum()


def capture(
    packer: Packer,
    examples: Iterable[Example],
    sites: Sequence[nn.Module],
    *,
    by_position: bool = False,
    transform: Callable[[Tensor], Tensor] | None = None,
    total: int | None = None,
) -> Sums:
    """Sum the outputs of `sites`, given in running order, after `transform` of each `[tokens, width]`."""
    sums = Sums(torch.zeros(0, len(sites), 0, dtype=torch.float64), torch.zeros(0, dtype=torch.long))

    def add(site: int, cells: Tensor, slots: Tensor, weights: Tensor, hidden: Tensor) -> None:
        read = hidden.flatten(0, 1)[cells.to(hidden.device)].float()
        read = (transform(read) if transform else read) * weights.to(hidden.device)
        sums.grow(0, read.shape[1])
        by_slot = read.new_zeros(int(slots.max()) + 1, read.shape[1]).index_add_(0, slots.to(read.device), read)
        sums.totals[: len(by_slot), site] += by_slot.cpu()

    # Every process makes the same batches, and runs its own turn of them.
    processes, turns, fingerprint = packer.processes, count(), 0
    with progress("Reading activations", total=total) as bar:
        for window in chunks(examples, WINDOW):
            sums.examples += len(window)
            fingerprint = zlib.crc32(repr(window).encode(), fingerprint) if processes.count > 1 else 0
            window = [example for example in window if example.start < len(example.tokens)]
            start = min((example.start for example in window), default=0)
            for batch in packer.batches_read_from(start, [example.tokens for example in window], sites[-1]):
                cells, slots, weights = _readings(batch, window, by_position)
                sums.grow(int(slots.max()) + 1, 0)
                sums.counts += slots.bincount(minlength=len(sums.counts))
                taps = {module: partial(add, site, cells, slots, weights) for site, module in enumerate(sites)}
                if next(turns) % processes.count == processes.rank:
                    with packer.reading_only(cells, batch, sites[-1]):
                        packer.probe.read(taps, batch.ids, **batch.inputs)
                bar.update(len(batch.paths))
    if len(set(processes.gather((fingerprint, packer.budget, next(turns), len(sites))))) > 1:
        raise SteeringError(
            "The processes were given different data or settings. Give each the whole data set, in the same "
            "order, and it is shared out; or pass distributed=False."
        )
    sums.grow(0, max(processes.gather(sums.totals.shape[2])))
    processes.add_up(sums.totals)
    if not sums.totals.isfinite().all():
        raise SteeringError("The model's activations hold NaN or infinity. Load it in bfloat16 or float32.")
    return sums


def _readings(batch: Batch, examples: list[Example], by_position: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each token to read: its index in the flattened batch, its slot, and its weight."""
    cells: list[int] = []
    slots: list[int] = []
    weights: list[float] = []
    for index, path in batch.paths.items():
        _, start, weight = examples[index]
        cells += path[start:]
        slots += range(start, len(path)) if by_position else [0] * (len(path) - start)
        weights += [weight] * (len(path) - start)
    return torch.tensor(cells), torch.tensor(slots), torch.tensor(weights)[:, None]
