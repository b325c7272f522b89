"""The one style of progress bar: on standard error, and only once work has proved long."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import repeat
from operator import length_hint

from tqdm.auto import tqdm

# Told a job's label, its steps done and its steps in all, before each step. It may raise, to cancel the job.
observer: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("observer", default=None)


def progress[T](label: str, items: Iterable[T], *, total: int | None = None) -> tqdm[T]:
    """`items`, with a bar."""
    total = total or length_hint(items) or None
    return tqdm(_observed(label, items, total or 0), label, total, leave=False, delay=1, mininterval=0.5)


def progress_bar(label: str, total: int | None) -> tqdm[None]:
    """A bar to advance with `update`."""
    return progress(label, repeat(None), total=total)


def _observed[T](label: str, items: Iterable[T], total: int) -> Iterator[T]:
    for done, item in enumerate(items):
        if notify := observer.get():
            notify(label, done, total)
        yield item
