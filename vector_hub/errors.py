"""The errors that users see."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class SteeringError(ValueError):
    """A bad value. The message names the cause and the remedy."""


class VectorFileError(SteeringError):
    """A file that can't be read as a steering vector."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever its parser raises: damaged input makes parsers raise almost anything."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except SteeringError as error:
        raise VectorFileError(f"Can't load {path}: {error}") from error
    except Exception as error:
        raise VectorFileError(f"Can't load {path}: it is damaged or truncated ({error}).") from error


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This needs {module}, from steerwrap's '{extra}' extra. "
            f"Run `pip install '.[{extra}]'` in the steerwrap folder.",
            name=module,
        )
