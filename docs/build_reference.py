"""Writes api.md from the public calls' docstrings: `python -m docs.build_reference`."""

import inspect
import re
from annotationlib import Format
from functools import reduce
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Everything is imported from `steerwrap`, unless another module is named. This page is built from the docstrings, so
`help()` gives the same text. For the commands, run `steerwrap COMMAND --help`.

A bad value or file raises `SteeringError`, which is a `ValueError`. A model or a call that can't be steered raises its
subclass `UnsupportedModelError`. A missing file or a failed transfer raises `OSError`.
"""
_METHODS = "from_prompt mean_centred contrastive fit tune erase fit_cap mean_activation Background.compute"
_VECTOR = "replace select without when unless from_pretrained save_pretrained push_to_hub to_gguf"
_MODEL = (
    "from_pretrained forward generate add_adapter load_adapter add_weighted_adapter set_adapter disable_adapter "
    "delete_adapter adapters active_adapters save_pretrained push_to_hub export_lora merge_and_unload get_base_model "
    "unload"
)
_ANALYSES = (
    "logit_lens token_scores similarity strongest_dimensions relative_size anisotropy separation consistency "
    "principal_components"
)
_PROBE = "score replace from_pretrained save_pretrained push_to_hub"
SECTIONS = {
    "Making a vector": _METHODS.split(),
    "Probes": [
        "fit_probe",
        "Probe",
        *(f"Probe.{name}" for name in _PROBE.split()),
        *"Monitor Monitor.scores Monitor.stopping_criterion".split(),
    ],
    "Reading data": "read_texts read_pairs".split(),
    "Measuring": "evaluate with_samples activations next_token_logprobs bias.measure_bias".split(),
    "Vectors": [
        "SteeringVector",
        *(f"SteeringVector.{name}" for name in _VECTOR.split()),
        "Eraser",
        "vector_hub.list_vectors",
    ],
    "Steering a model": ["SteeredModel", *(f"SteeredModel.{name}" for name in _MODEL.split()), "unload"],
    "Analysis": [f"analysis.{name}" for name in _ANALYSES.split()],
}


def find(name):
    package, _, path = name.partition(".") if name.startswith("vector_hub") else ("steerwrap", "", name)
    return reduce(getattr, path.split("."), import_module(package))


def signature(member):
    """The parameters with their defaults, and without their types."""
    if isinstance(member, property):
        return ""
    parameters = inspect.signature(member, annotation_format=Format.STRING).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def entry(name):
    member = find(name)
    description, _, rest = inspect.getdoc(member).partition("\n\nArgs:\n")
    arguments, _, returns = rest.partition("\n\nReturns:\n")
    parts = [f"### {name}", f"`{name}{signature(member)}`", description]
    if arguments:
        rows = re.findall(r"^    (\S+): (.*)", re.sub(r"\n {8}", " ", arguments), re.MULTILINE)
        parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *(f"| `{n}` | {text} |" for n, text in rows)]))
    if returns:
        text = " ".join(returns.split())
        parts.append(f"It returns {text[0].lower()}{text[1:]}")
    return "\n\n".join(parts)


def page():
    sections = (f"## {title}\n\n" + "\n\n".join(map(entry, names)) for title, names in SECTIONS.items())
    return INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
