"""Replacing a method on one object, in a way that survives copying, pickling and torch.compile.

A forward hook won't do: one added after a compiled model's first call is silently ignored.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def standing_for(original: Callable[..., Any], call: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`call` with `args` bound, showing the signature of `original`."""
    return functools.update_wrapper(functools.partial(call, *args), original, assigned=(), updated=())


@dataclass(frozen=True)
class Patch:
    target: Any
    name: str
    replacement: Callable[..., Any]
    previous: Callable[..., Any] | None  # someone else's patch, such as accelerate's

    @classmethod
    def apply(cls, target: Any, name: str, around: Callable[..., Any]) -> Patch:
        """From now on, `target.name(...)` calls `around(original, ...)`."""
        original = getattr(target, name)
        patch = cls(target, name, standing_for(original, around, original), vars(target).get(name))
        vars(target)[name] = patch.replacement
        return patch

    def undo(self) -> None:
        """Under a later patch of someone else's, ours stays where it is, and must then do nothing."""
        if vars(self.target).get(self.name) is not self.replacement:
            return
        if self.previous is None:
            del vars(self.target)[self.name]
        else:
            vars(self.target)[self.name] = self.previous
