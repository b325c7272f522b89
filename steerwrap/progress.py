"""The one style of progress bar: on standard error, and only once work has proved long."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(label: str, items: Iterable[Any] | None = None, *, total: int | None = None) -> Any:
    return tqdm(items, label, total, leave=False, delay=1, mininterval=0.5)
