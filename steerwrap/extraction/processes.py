"""Sharing one extraction between the processes of `torchrun` or `accelerate launch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from steerwrap.models import internals
from vector_hub import SteeringError

_TIME_TO_MEET = timedelta(minutes=5)


@dataclass(frozen=True)
class Processes:
    """This process's place among those that work together."""

    rank: int = 0
    count: int = 1
    group: Any = None

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def add_up(self, totals: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(totals, group=self.group)


ALONE = Processes()


@contextmanager
def process_group(model: nn.Module, wanted: bool) -> Iterator[Processes]:
    """All processes, if there is a process group and each has a whole model to run on its own."""
    has_others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not wanted or not has_others or internals.is_sharded(model):  # a sharded model runs every batch everywhere
        yield ALONE
        return
    group: Any = dist.new_group(backend="gloo")  # the sums are on the CPU, whatever runs the model
    try:
        try:
            dist.monitored_barrier(group, _TIME_TO_MEET)
        except RuntimeError as error:
            raise SteeringError(
                "The other processes didn't join this extraction. Call it in all of them, or pass distributed=False."
            ) from error
        yield Processes(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)
