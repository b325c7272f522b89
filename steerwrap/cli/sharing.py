"""Commands that move a vector between formats and places."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerwrap.cli import options

Source = Annotated[str, Argument(help="A folder, a Hub id, or a .safetensors, .gguf, .pt, .npy, .npz or .svec file.")]


def convert(
    source: Source,
    out: Annotated[Path, Option(help="A folder, or a file that ends in .gguf.")],
    foreign: options.ForeignOptions,
    lora_for: Annotated[str | None, Option(help="Write a stock PEFT LoRA for this model.")] = None,
    layers: options.Layers = None,
    subfolder: options.Subfolder = None,
    filename: Annotated[str | None, Option(help="Which file of a Hub repository.")] = None,
) -> None:
    """Convert another tool's file to a vector, or a vector to GGUF or a LoRA."""
    from steerwrap import SteeringVector

    vector = SteeringVector.from_pretrained(source, subfolder=subfolder, filename=filename, **asdict(foreign))
    if isinstance(kept := options.parse_layers(layers), list):
        vector = vector.select(kept)
    if not lora_for and (layers or foreign.layer is not None):
        options.check_not_the_source(source, str(Path(subfolder or "", filename or "")), out)
    if out.suffix.lower() == ".gguf":
        if lora_for:
            raise ValueError("With --lora-for, --out must be a folder.")
        vector.to_gguf(out)
    elif lora_for:
        from steerwrap import SteeredModel

        SteeredModel(options.load_model(lora_for, None, None)[0], vector).export_lora(out)
    else:
        vector.save_pretrained(out)
    print(f"Saved {out}: layers {vector.layers}.")
    options.mention_other_adapters(source, subfolder)


def push(
    source: Source,
    repo_id: Annotated[str, Argument(help="Such as you/gpt2-fantasy.")],
    private: Annotated[bool, Option("--private", help="Make a new repository private.")] = False,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
) -> None:
    """Publish a vector, a folder of adapters or a probe on the Hub in one commit. Log in with `hf auth login`."""
    from vector_hub.publishing import push_folder

    print(push_folder(source, repo_id, private=private or None, revision=revision))
