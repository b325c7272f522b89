"""The `steerwrap` command. Each command imports the library only when it runs, so that --help is quick."""

import logging
import re
import sys

import typer

from steerwrap.cli import auditing, making, sharing, using

app = typer.Typer(
    help="Make, use and share steering vectors for Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    making.extract,
    making.tune,
    using.generate,
    using.inspect,
    sharing.convert,
    sharing.push,
    auditing.bias,
):
    app.command(cls=auditing.ListOptions if command is auditing.bias else None)(command)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="steerwrap")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"Error: {as_flags(str(error))}")


def as_flags(message: str) -> str:
    """Speak of the library's keywords as this command's options."""
    return re.sub(r"\b(layer|depth|feature|subfolder|filename|column|encoding)=(?!\w)", r"--\1", message)
