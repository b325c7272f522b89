"""The steering state of the running thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steerwrap.runtime.layer import Call


class _Current(threading.local):
    """A thread-local, since torch.compile traces those and not context variables.

    Calls never await, so asyncio tasks can't interleave inside one.
    """

    def __init__(self) -> None:
        self.call: Call | None = None
        self.suspended = False


current = _Current()


@contextmanager
def holding[AnyCall: Call | None](call: AnyCall) -> Iterator[AnyCall]:
    """Make `call` the thread's current one."""
    outer, current.call = current.call, call
    try:
        yield call
    finally:
        current.call = outer


@contextmanager
def unsteered() -> Iterator[None]:
    """Switch every wrapper's adapters off, for this thread alone."""
    before, current.suspended = current.suspended, True
    try:
        with holding(None):
            yield
    finally:
        current.suspended = before
