"""The steering state of the running thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Current(threading.local):
    """A thread-local, since torch.compile traces those and not context variables.

    Calls never await, so asyncio tasks can't interleave inside one.
    """

    def __init__(self) -> None:
        self.call: Any = None  # the runtime's `Call`, while one is running
        self.suspended = False


current = _Current()


@contextmanager
def holding(call: Any) -> Iterator[None]:
    outer, current.call = current.call, call
    try:
        yield
    finally:
        current.call = outer


@contextmanager
def unsteered() -> Iterator[None]:
    """Switch all steering off, for this thread alone."""
    before, current.suspended = current.suspended, True
    try:
        yield
    finally:
        current.suspended = before
