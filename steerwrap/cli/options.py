"""What several commands take, and how it is loaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

Model = Annotated[str, Option(help="A Hub id or a folder.")]
Vector = Annotated[str, Option(help="A folder, a Hub id or a vector file.")]
Subfolder = Annotated[str | None, Option(help="Which adapter, in a folder or repository of several.")]
Out = Annotated[Path, Option(help="The folder to save into.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1, or auto to split the model. By default, the best.")]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(help="By default float32 on a CPU, and the checkpoint's own elsewhere."),
]
Seed = Annotated[int, Option(help="Seeds all sampling.")]
Texts = Annotated[Path | None, Option(help="Texts or chats: txt, a folder, JSON, JSONL, CSV, TSV or Parquet.")]
Pairs = Annotated[Path | None, Option(help="Positive and negative pairs, or A/B questions.")]
Column = Annotated[str | None, Option(help="The column of --texts that holds the text.")]
Encoding = Annotated[str | None, Option(help="The data's encoding, if it isn't Unicode or Windows-1252.")]
Layers = Annotated[str | None, Option(help="Such as 6,9 or 4-8 or all. Layer i is the output of block i, from 0.")]
Layer = Annotated[int | None, Option(help="The block whose output it steers, if the file doesn't say.")]
Depth = Annotated[int | None, Option(help="The model's number of blocks, for one row a layer.")]
Feature = Annotated[int | None, Option(help="Which feature of a sparse autoencoder.")]


def load_model(name: str, device: str | None, dtype: str | None) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        best = torch.accelerator.current_accelerator(check_available=True)
        own = best and torch.device(best.type, int(os.environ.get("LOCAL_RANK", 0)))  # under torchrun, one each
        target = torch.empty(0, device=(own if device == "auto" else device) or own or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Can't use the device {device!r}: {str(error).splitlines()[0]}") from error
    try:
        is_seq2seq = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder
    except OSError as error:
        raise OSError(f"Can't load the model {name}: {str(error).splitlines()[0]}") from error
    loader = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    precision = dtype or ("float32" if target.type == "cpu" else "auto")
    model: Any = loader.from_pretrained(
        name, dtype=precision, device_map="auto" if device == "auto" else target, trust_remote_code=False
    )
    return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@contextmanager
def launched() -> Iterator[bool]:
    """Join the other processes of `torchrun` or `accelerate launch`, if any. Gives whether this one writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield True
        return
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        yield dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def load_data(texts: Path | None, pairs: Path | None, column: str | None, encoding: str | None) -> list[Any]:
    from steerwrap import read_pairs, read_texts

    if texts and not pairs:
        return read_texts(texts, column=column, encoding=encoding)
    if not pairs or texts:
        raise ValueError("Give exactly one of --texts and --pairs.")
    if column:
        raise ValueError("--column goes with --texts.")
    return read_pairs(pairs, encoding=encoding)


def mention_other_adapters(source: str, subfolder: str | None) -> None:
    from vector_hub.hub import subfolders_in

    if subfolder is None and (others := subfolders_in(source)[1:]):
        print(f"{source} also holds {others}. Choose one with --subfolder.")


def check_out(folder: Path) -> None:
    """Fail before the work, not after it."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"--out must be a folder, but {nearest} is a file.")


def parse_layers(layers: str | None) -> list[int] | Literal["all"] | None:
    if layers is None:
        return None
    if layers.strip().lower() == "all":
        return "all"
    spans = [part.strip().split("-") for part in layers.split(",")]
    if not all(len(s) <= 2 and all(n.isdecimal() and len(n) < 5 for n in s) and int(s[0]) <= int(s[-1]) for s in spans):
        raise ValueError(f"--layers takes block numbers from 0, such as 6,9 or 4-8, or all. Got {layers!r}.")
    return [layer for span in spans for layer in range(int(span[0]), int(span[-1]) + 1)]
