"""What typer lacks: groups of options that several commands share, and a check for repeated ones."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Refuses a second vector or probe where only one is taken. By default, the first would be dropped in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = {flag for parameter in self.params if not parameter.multiple for flag in parameter.opts}
        for flag in single & {"--vector", "--probe", "--weight"}:
            if sum(argument.partition("=")[0] == flag for argument in args) > 1:
                raise ValueError(f"{self.name} takes just one {flag}.")
        return super().parse_args(ctx, args)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as options, and hand the command the filled dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat_command(**values: Any) -> None:
        filled = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **filled)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(flat_command)["__signature__"] = inspect.Signature(keywords)
    flat_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return flat_command
