"""The one style of progress bar: on standard error, and only once work has proved long."""

from collections.abc import Iterable
from itertools import repeat

from tqdm.auto import tqdm


def progress[T](label: str, items: Iterable[T], *, total: int | None = None) -> tqdm[T]:
    """`items`, with a bar."""
    return tqdm(items, label, total, leave=False, delay=1, mininterval=0.5)


def progress_bar(label: str, total: int | None) -> tqdm[None]:
    """A bar to advance with `update`."""
    return progress(label, repeat(None), total=total)
