"""What the page shows. Whatever a visitor or the model wrote is escaped."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

import jinja2
from markupsafe import Markup

from steerwrap.serving.playground.visitor import Visitor

_TRANSCRIPT: jinja2.Template = jinja2.Template(
    Path(__file__).with_name("transcript.html").read_text("utf-8"), autoescape=True
)
_EXAMPLE = "Why is the sky blue?"


def title(model_name: str) -> str:
    return Markup("<h1>steerwrap</h1><p>{}</p>").format(model_name)


def transcript(visitor: Visitor, probe: str | None) -> str:
    return _TRANSCRIPT.render(exchanges=list(zip(visitor.unsteered, visitor.steered, strict=True)), probe=probe)


def status(text: str, done: int = 0, total: int | None = None) -> str:
    """With a `total`, it has a progress bar. A total of 0 is one that isn't known."""
    bar = Markup('<progress value="{}" max="{}"></progress>').format(done, total) if total else Markup("<progress/>")
    return Markup('<p role="status">{}</p>{}').format(text, "" if total is None else bar)


def python_for(model_name: str, weights: Mapping[str, float], sources: Mapping[str, str]) -> str:
    lines = [
        "from transformers import AutoModelForCausalLM",
        "from steerwrap import SteeredModel",
        "",
        f"model = SteeredModel(AutoModelForCausalLM.from_pretrained({model_name!r}))",
        *(f"model.load_adapter({sources[name]!r}, {name!r})" for name in weights),
        f"model.set_adapter({dict(weights) or None!r})",
    ]
    return "\n".join(lines)


def request_for(
    url: str, model_name: str, weights: Mapping[str, float], sources: Mapping[str, str], *, is_chat: bool
) -> str:
    """`sources` has the vectors in `weights` that the server doesn't offer yet."""
    asked = {"messages": [{"role": "user", "content": _EXAMPLE}]} if is_chat else {"prompt": _EXAMPLE}
    body = json.dumps({"model": model_name, **asked, "steering": dict(weights)})
    notes = [f"# First serve the download: --vector {name}={source}" for name, source in sources.items()]
    command = [
        f"curl {shlex.quote(url + ('/v1/chat/completions' if is_chat else '/v1/completions'))}",
        '-H "Content-Type: application/json" -H "Authorization: Bearer $STEERWRAP_API_KEY"',
        f"-d {shlex.quote(body)}",
    ]
    return "\n".join([*notes, " \\\n  ".join(command)])
