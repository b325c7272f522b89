"""The steering state of the running thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling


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
        with holding(None):
            yield
    finally:
        current.suspended = before


def this_thread_only(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A module hook that does nothing in other threads, or in their compiled graphs."""
    thread = threading.get_ident()

    def guarded(*args: Any) -> Any:
        return None if is_dynamo_compiling() or threading.get_ident() != thread else hook(*args)

    return guarded
