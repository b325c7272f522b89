"""The `steerwrap` command. Each command imports the library only when it runs, so that --help is quick."""

import logging
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from steerwrap.cli import auditing, chatting, making, probing, serving, sharing, using
from steerwrap.cli.groups import Command, with_option_groups

_KEYWORDS = (
    "layer|depth|feature|site|subfolder|filename|columns?|labels?|label_column|key|encoding|background|layers|prompt"
)
# The library's words for what a command's user types in another way.
_CALLS = {
    "read_texts(label=)": "--label",
    "read_texts(column=)": "--column",
    "read_pairs(labels=)": "--pairs FILE --labels A,B",
    "paragraphs=True": "--paragraphs",
    "paragraphs=False": "--lines",
    "chat_template_kwargs": "--chat-template-kwargs",
    "false_alarm_rate is": "--false-alarm-rate is",
    "limit must": "--limit must",
    "budget must": "--budget must",
    "layers and methods set the sweep, so they go with mitigate": "--layers and --methods go with --mitigate",
    "Give a vector to test, or ask for mitigation to find one": "Give --vector to test one, or --mitigate to find one",
    "opposite is": "--opposite is",
    "requests is empty": "--texts is empty",
    "and new_tokens": "and --new-tokens",
    "Load it in bfloat16 or float32": "Use --dtype bfloat16 or float32",
    "Load the model in bfloat16 or float32": "Use --dtype bfloat16 or float32",
    "A vector's factor": "--weight",
    "Saving takes a folder; only to_gguf writes a file": "--out takes a folder, or a file that ends in .gguf",
    "Use save_pretrained, and steer with SteeredModel": "Save it to a folder, and steer with steerwrap itself",
    "Use save_pretrained": "Save it to a folder",
    " A gated one has its probe in `vector.gate.probe`.": "",
    "Leave that layer out with vector.select(...)": "Leave that layer out with --layers",
    "Try fit": "Try --method fit",
    "use fit on": "use --method fit on",
    "Load that with Probe.from_pretrained": "Give it as --probe",
    "Load that with SteeringVector.from_pretrained": "Give it as --vector",
}
_CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXAMPLES: dict[Callable[..., None], str] = {
    making.extract: f'--model {_CHAT} --prompt "Talk like a pirate." --out out/pirate',
    using.generate: '--vector out/pirate "Why is the sky blue?"',
    chatting.chat: "--vector out/pirate --vector terse=you/smol-terse",
    serving.serve: "--vector out/pirate --vector terse=you/smol-terse --port 8000",
    using.evaluate: '--vector out/pirate --prompt "Talk like a pirate."',
    making.tune: "--model openai-community/gpt2 --texts fantasy.txt --out out/fantasy",
    probing.probe: f"--model {_CHAT} --texts cooking.txt --out out/cooking",
    using.inspect: '--vector out/pirate --text "Ahoy, my friend"',
    sharing.convert: "--vector out/fantasy --out fantasy.gguf",
    sharing.push: "--vector out/pirate you/smol-pirate",
    auditing.bias: f"--model {_CHAT} --attributes race --mitigate --out audit",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, example in EXAMPLES.items():
    kind = auditing.ListOptions if command is auditing.bias else Command
    app.command(cls=kind, epilog=f"Example: steerwrap {command.__name__} {example}")(with_option_groups(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"steerwrap {version('steerwrap')}")
        raise typer.Exit


@app.callback(epilog=f"Example: steerwrap extract {EXAMPLES[making.extract]}")
def steerwrap(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make, use and share steering vectors for Hugging Face models."""


class _FlagFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return as_flags(record.message) if record.name.startswith("steerwrap") else record.message


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    logging.basicConfig(handlers=[handler])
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
