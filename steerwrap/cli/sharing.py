"""Commands that move a vector between formats and places."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerwrap.cli import options, vectors

_SOURCES = "A folder, a Hub id, or a .safetensors, .gguf, .pt, .npy, .npz or .svec file."
Flag = Annotated[str | None, Option(metavar=vectors.FORM, help="Names the source, in place of the argument.")]


def convert(
    out: Annotated[Path, Option(help="A folder, or a file that ends in .gguf.")],
    foreign: options.ForeignOptions,
    source: Annotated[str | None, Argument(help=_SOURCES)] = None,
    vector: Flag = None,
    lora_for: Annotated[str | None, Option(help="Write a stock PEFT LoRA for this model.")] = None,
    layers: options.Layers = None,
    subfolder: options.Subfolder = None,
    filename: Annotated[str | None, Option(help="Which file of a Hub repository.")] = None,
) -> None:
    """Convert another tool's file to a vector, or a vector to GGUF or a LoRA."""
    source = _one_source([source, vector])
    loaded = vectors.load_vector(source, lora_for, subfolder=subfolder, filename=filename, **asdict(foreign))
    if isinstance(kept := options.parse_layers(layers), list):
        loaded = loaded.select(kept)
    if not lora_for and (layers or foreign.layer is not None):
        options.check_not_the_source(source, str(Path(subfolder or "", filename or "")), out)
    if out.suffix.lower() == ".gguf":
        if lora_for:
            raise ValueError("With --lora-for, --out must be a folder.")
        loaded.to_gguf(out)
    elif lora_for:
        from steerwrap import SteeredModel

        SteeredModel(options.ModelOptions(lora_for).load()[0], loaded).export_lora(out)
    else:
        loaded.save_pretrained(out)
    print(f"Saved {out}: layers {loaded.layers}.")
    options.mention_other_adapters(source, subfolder)


def push(
    arguments: Annotated[
        list[str],
        Argument(metavar="[SOURCE] REPO_ID", help=f"{_SOURCES} Then the repository, such as you/gpt2-fantasy."),
    ],
    vector: Flag = None,
    private: Annotated[bool, Option("--private", help="Make a new repository private.")] = False,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
) -> None:
    """Publish a vector, a folder of adapters or a probe on the Hub in one commit. Log in with `hf auth login`."""
    from vector_hub.publishing import push_folder

    *sources, repo_id = arguments
    if not sources and not vector:
        raise ValueError("Give a source and then a repository, as in: steerwrap push out/pirate you/smol-pirate")
    print(push_folder(_one_source([*sources, vector]), repo_id, private=private or None, revision=revision))


def _one_source(given: list[str | None]) -> str:
    if len(named := [each for each in given if each]) != 1:
        raise ValueError("Name one source, either as the first argument or with --vector.")
    return vectors.Named.of(named[0]).source
