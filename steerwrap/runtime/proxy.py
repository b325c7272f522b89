"""An `nn.Module` that stands wherever another one stood."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from steerwrap.models import internals
from steerwrap.models.patching import standing_for


class ModuleProxy(nn.Module):
    """Keeps no module state of its own: attributes, children, hooks and `training` are the inner model's."""

    _inner: nn.Module

    def __init__(self, inner: nn.Module, forward: Callable[..., Any]) -> None:
        """Calls go to `forward(inner, ...)`. It mustn't refer to the proxy: a cycle would keep the weights alive."""
        vars(self).update(_inner=inner, forward=standing_for(inner.forward, forward, inner))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`pipeline` and `Trainer` tell what a model can do from its class."""
        return self._inner.__class__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # hooks run once, in the inner model's own call

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self) or name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `model.forward = wrap(model.forward)` would call itself for ever if it were set on the inner model.
        if name in ("forward", "generate"):
            vars(self)[name] = value
        else:
            setattr(self._inner, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._inner, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self._inner)})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _delegated(name: str) -> Callable[..., Any]:
    def method(self: ModuleProxy, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._inner, name)(*args, **kwargs)
        return self if result is self._inner else result

    return method


# The inner model may override any of these, as transformers does with `to` and `train`.
for _name, _member in vars(nn.Module).items():
    _is_wanted = _name == internals.CONVERSION_METHOD or not _name.startswith("_")
    if inspect.isfunction(_member) and _is_wanted and _name != "forward":
        setattr(ModuleProxy, _name, _delegated(_name))

internals.never_trace(ModuleProxy.__call__)
