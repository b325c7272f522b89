"""The errors that users see."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NOT_THE_FILE = {
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself. Run `git lfs pull`",
    b"<!doctype html": "a web page. Download the file itself, or give its Hub id",
    b"<html": "a web page. Download the file itself, or give its Hub id",
}


class SteeringError(ValueError):
    """A bad value. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # it may quote a file


def printable(text: str) -> str:
    """Text that a terminal shows as it is, with no escape codes."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "�" for c in text)


class VectorFileError(SteeringError):
    """A file that can't be read as a steering vector."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever its parser raises: damaged input makes parsers raise almost anything."""
    try:
        with path.open("rb") as file:
            start = file.read(64).lstrip().lower()
        for signature, what in _NOT_THE_FILE.items():
            if start.startswith(signature):
                raise SteeringError(f"it is {what}.")
        yield
    except FileNotFoundError, PermissionError, ImportError:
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
