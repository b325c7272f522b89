"""What several commands take, and how it is loaded."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Subfolder = Annotated[str | None, Option(help="Which adapter, in a folder or repository of several.")]
Out = Annotated[Path, Option(help="The folder to save into.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1, or auto to split the model. By default, the best.")]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(help="By default the checkpoint's own. On a CPU that has no instructions for that, it's float32."),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds all sampling.")]
Layers = Annotated[str | None, Option(help="Such as 6,9 or 4-8 or all. Layer i is the output of block i, from 0.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON Lines and no table.")]

_DATA = "Data"


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None, Option(help="A Hub id or a folder. It can be left out if a given vector or probe records it.")
    ] = None
    device: Device = None
    dtype: Dtype = None
    load_in_4bit: Annotated[bool, Option("--load-in-4bit", help="Quantise the model, with bitsandbytes.")] = False
    chat_template_kwargs: Annotated[
        str | None, Option(help="""Variables for the chat template, as JSON: '{"enable_thinking": false}'.""")
    ] = None

    @property
    def name(self) -> str:
        if not self.model:
            raise ValueError("Give --model. It can be left out only where a vector or a probe records its model.")
        return self.model

    def load(self) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        config, target = load_config(self.name), _usable_device(self.device)
        loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        is_native = config.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16", False)
        settings: dict[str, Any] = {
            "dtype": self.dtype or ("float32" if target.type == "cpu" and not is_native else "auto"),
            "device_map": "auto" if self.device == "auto" else target,
        }
        if self.load_in_4bit:
            from vector_hub.errors import require_extra

            require_extra("bitsandbytes", "4bit")
            precision = config.dtype or torch.float32 if settings["dtype"] == "auto" else settings["dtype"]
            settings["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision
            )
        model: Any = loader.from_pretrained(self.name, trust_remote_code=False, **settings)
        return model, transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    @property
    def template_variables(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.chat_template_kwargs)) if self.chat_template_kwargs else None
        except (ValueError, TypeError) as error:
            raise ValueError(f"--chat-template-kwargs must be a JSON object: {error}") from error


@dataclass(frozen=True)
class DataOptions:
    texts: Annotated[
        Path | None,
        Option(help="Texts or chats: txt, a folder, JSON, JSONL, CSV, TSV or Parquet.", rich_help_panel=_DATA),
    ] = None
    pairs: Annotated[Path | None, Option(help="Pairs, preference records or A/B questions.", rich_help_panel=_DATA)] = (
        None
    )
    column: Annotated[str | None, Option(help="The column that holds the text.", rich_help_panel=_DATA)] = None
    columns: Annotated[
        str | None, Option(help="The two columns of --pairs, such as good,bad.", rich_help_panel=_DATA)
    ] = None
    label: Annotated[str | None, Option(help="Keep only this class of --texts.", rich_help_panel=_DATA)] = None
    labels: Annotated[
        str | None, Option(help="Two classes of --pairs to contrast, such as pos,neg.", rich_help_panel=_DATA)
    ] = None
    label_column: Annotated[str | None, Option(help="The column that holds the classes.", rich_help_panel=_DATA)] = None
    key: Annotated[str | None, Option(help="Which list of a JSON object to read.", rich_help_panel=_DATA)] = None
    paragraphs: Annotated[
        bool | None, Option("--paragraphs/--lines", help="What one text is, in a text file.", rich_help_panel=_DATA)
    ] = None
    encoding: Annotated[
        str | None, Option(help="The data's encoding. By default, it's detected.", rich_help_panel=_DATA)
    ] = None

    def load(self) -> list[Any]:
        from steerwrap import read_pairs, read_texts

        shared: dict[str, Any] = {name: getattr(self, name) for name in ("column", "label_column", "key", "encoding")}
        if self.texts and not self.pairs:
            if self.columns or self.labels:
                raise ValueError("--columns and --labels go with --pairs.")
            return read_texts(self.texts, label=self.label, paragraphs=self.paragraphs, **shared)
        if not self.pairs or self.texts:
            raise ValueError("Give exactly one of --texts and --pairs.")
        if self.label or self.paragraphs is not None:
            raise ValueError("--label and --paragraphs go with --texts.")
        return read_pairs(self.pairs, columns=split_names(self.columns), labels=split_names(self.labels), **shared)


@dataclass(frozen=True)
class ForeignOptions:
    """What another tool's file may not say itself."""

    layer: Annotated[int | None, Option(help="The block whose output it steers, if the file doesn't say.")] = None
    depth: Annotated[int | None, Option(help="The model's number of blocks, for one row a layer.")] = None
    feature: Annotated[int | None, Option(help="Which feature of a sparse autoencoder.")] = None
    site: Annotated[Literal["input", "output"] | None, Option(help="Which side of block n its index n means.")] = None


def split_names(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def load_config(model: str) -> PreTrainedConfig:
    import transformers

    from vector_hub.config import HUB_ID
    from vector_hub.hub import not_found

    is_folder = Path(model).exists()
    if not is_folder and not HUB_ID.fullmatch(model):
        raise FileNotFoundError(f"Can't load the model: there is no folder {model}.")
    try:
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except OSError as error:
        cause = str(error).splitlines()[0] if is_folder else not_found(model, error)
        raise OSError(f"Can't load the model {model}: {cause}") from error
    return config


def _usable_device(device: str | None) -> torch.device:
    import torch

    try:
        best = torch.accelerator.current_accelerator(check_available=True)
        own = best and torch.device(best.type, int(os.environ.get("LOCAL_RANK", 0)))  # under torchrun, one each
        return torch.empty(0, device=(own if device == "auto" else device) or own or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Can't use the device {device!r}: {str(error).splitlines()[0]}") from error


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


def print_rows(rows: Sequence[Mapping[str, Any]], *, as_json: bool, lines: bool = False) -> None:
    from steerwrap.display.terminal import print_table

    if as_json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print_table(rows, lines=lines)


def print_samples(samples: Sequence[tuple[str, str, str]], *, as_json: bool = False) -> None:
    rows = [dict(zip(("prompt", "unsteered", "steered"), sample, strict=True)) for sample in samples]
    print_rows(rows, as_json=as_json, lines=True)


def mention_other_adapters(source: str, subfolder: str | None) -> None:
    from vector_hub.hub import subfolders_in

    if subfolder is None and (others := subfolders_in(source)[1:]):
        print(f"{source} also holds {others}. Choose one with --subfolder.")


def check_not_the_source(source: str, subfolder: str | None, out: Path) -> None:
    """Writing a part of a vector over the whole would lose the rest."""
    from vector_hub.storage import VECTOR_FILE

    def file_of(path: Path) -> Path:
        return (path / VECTOR_FILE if path.is_dir() else path).resolve()

    if file_of(Path(source, subfolder or "").expanduser()) == file_of(out.expanduser()):
        raise ValueError(f"--out is the source itself, whose other layers would be lost. Choose another than {out}.")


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
