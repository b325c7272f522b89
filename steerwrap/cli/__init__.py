"""The `steerwrap` command. Each command imports the library only when it runs, so that --help is quick."""

import logging
import re
import sys

import typer

from steerwrap.cli import auditing, making, probing, sharing, using
from steerwrap.cli.groups import with_option_groups

_KEYWORDS = "layer|depth|feature|site|subfolder|filename|columns?|labels?|label_column|key|encoding"
_CALLS = {
    "read_texts(label=)": "--label",
    "read_texts(column=)": "--column",
    "read_pairs(labels=)": "--pairs FILE --labels A,B",
    "paragraphs=True": "--paragraphs",
    "paragraphs=False": "--lines",
}

app = typer.Typer(
    help="Make, use and share steering vectors for Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    making.extract,
    making.tune,
    probing.probe,
    using.generate,
    using.evaluate,
    using.inspect,
    sharing.convert,
    sharing.push,
    auditing.bias,
):
    app.command(cls=auditing.ListOptions if command is auditing.bias else None)(with_option_groups(command))


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="steerwrap")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        from vector_hub.errors import printable

        sys.exit(f"Error: {printable(as_flags(str(error)))}")


def as_flags(message: str) -> str:
    """Speak of the library's keywords as this command's options."""
    for call, flags in _CALLS.items():
        message = message.replace(call, flags)
    return re.sub(rf"\b({_KEYWORDS})=(?:'(\w+)'|(?!\w))", _as_flag, message)


def _as_flag(match: re.Match[str]) -> str:
    return f"--{match[1].replace('_', '-')} {match[2] or ''}".strip()
