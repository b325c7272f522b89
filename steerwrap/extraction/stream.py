"""The one stream of activations: it runs examples through the model, and hands their states to a reducer."""

import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from steerwrap.data.tokens import chunks
from steerwrap.display.progress import progress_bar
from steerwrap.extraction.packing import Batch, Packer
from steerwrap.extraction.processes import Processes
from vector_hub import SteeringError

WINDOW = 1024  # examples that are sorted together; memory doesn't grow past it


class Example(NamedTuple):
    """A sequence whose tokens are read from `start` on."""

    tokens: list[int]
    start: int = 0
    weight: float = 1.0
    origin: int = 0  # the token from which its positions count
    group: int = 0  # for a reducer that keeps several kinds of example apart


class ReadTokens(NamedTuple):
    """Where a batch's states come from. Each tensor has one entry for each token that is read."""

    examples: Tensor  # the example's number in the stream
    positions: Tensor
    groups: Tensor
    weights: Tensor


class Reducer(Protocol):
    """Summarises states as they pass, so that they needn't be kept."""

    def add(self, site: int, states: Tensor, tokens: ReadTokens) -> None:
        """Take one batch's float32 states, `[tokens, width]`, at the site with this index."""

    def finish(self, examples: int, processes: Processes) -> None:
        """End a stream of this many examples, and combine what each process saw."""


def stream_activations(
    packer: Packer,
    examples: Iterable[Example],
    sites: Sequence[nn.Module],
    reducer: Reducer,
    *,
    total: int | None = None,
) -> None:
    """Give `reducer` the outputs of `sites`, which are listed in running order. `total` sizes the progress bar."""

    def reduce(site: int, cells: Tensor, tokens: ReadTokens, hidden: Tensor) -> None:
        reducer.add(site, hidden.flatten(0, 1)[cells.to(hidden.device)].float(), tokens)

    # Every process makes the same batches, and runs its own share of them.
    processes = packer.processes
    examples_seen = batches_seen = fingerprint = 0
    with progress_bar("Reading activations", total) as bar:
        for window in chunks(examples, WINDOW):
            if processes.count > 1:
                fingerprint = zlib.crc32(repr(window).encode(), fingerprint)
            numbered = [(n, each) for n, each in enumerate(window, examples_seen) if each.start < len(each.tokens)]
            examples_seen += len(window)
            start = min((example.start for _, example in numbered), default=0)
            for batch in packer.batches_read_from(start, [example.tokens for _, example in numbered], sites[-1]):
                if batches_seen % processes.count == processes.rank:
                    cells, tokens = _tokens_to_read(batch, numbered)
                    hooks = {module: partial(reduce, site, cells, tokens) for site, module in enumerate(sites)}
                    with packer.reading_only(cells, batch, sites[-1]):
                        packer.replica.read(hooks, batch.ids, **batch.inputs)
                batches_seen += 1
                bar.update(len(batch.paths))
    if len(set(processes.gather((fingerprint, packer.budget, batches_seen, len(sites))))) > 1:
        raise SteeringError(
            "The processes were given different data or settings. Give each the whole data set, in the same "
            "order, and it is shared out; or pass distributed=False."
        )
    reducer.finish(examples_seen, processes)


def _tokens_to_read(batch: Batch, numbered: list[tuple[int, Example]]) -> tuple[Tensor, ReadTokens]:
    """Their indices in the flattened batch, and where they come from."""
    cells: list[int] = []
    numbers: list[int] = []
    positions: list[int] = []
    groups: list[int] = []
    weights: list[float] = []
    for index, path in batch.paths.items():
        number, example = numbered[index]
        count = len(path) - example.start
        cells += path[example.start :]
        numbers += [number] * count
        positions += range(example.start - example.origin, len(path) - example.origin)
        groups += [example.group] * count
        weights += [float(example.weight)] * count
    return torch.tensor(cells), ReadTokens._make(map(torch.tensor, (numbers, positions, groups, weights)))
