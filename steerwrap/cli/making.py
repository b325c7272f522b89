"""Commands that make a vector."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from steerwrap.cli import options


def extract(
    model: options.Model,
    out: options.Out,
    texts: options.Texts = None,
    pairs: options.Pairs = None,
    method: Annotated[
        Literal["mean_centred", "mean-centred", "contrastive"] | None,
        Option(help="By default mean_centred for --texts, and contrastive for --pairs."),
    ] = None,
    layers: options.Layers = None,
    background: Annotated[Path | None, Option(help="Ordinary texts to centre on. By default, sampled.")] = None,
    read: Annotated[Literal["mean", "last"] | None, Option(help="Which tokens of each text to read.")] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
) -> None:
    """Make a vector from texts or from pairs."""
    import steerwrap

    data = options.load_data(texts, pairs, column, encoding)
    name = (method or ("mean_centred" if texts else "contrastive")).replace("-", "_")
    if name == ("contrastive" if texts else "mean_centred"):
        raise ValueError(f"--method {method} needs {'--pairs' if texts else '--texts'}.")
    settings: dict[str, Any] = {"layers": options.parse_layers(layers), "seed": seed}
    if background:
        if name != "mean_centred":
            raise ValueError("--background goes with --method mean_centred.")
        settings["background"] = steerwrap.read_texts(background, encoding=encoding)
    if read:
        settings["read"] = read
    options.check_out(out)
    vector = getattr(steerwrap, name)(*options.load_model(model, device, dtype), data, **settings)
    vector.save_pretrained(out)
    print(f"Saved {out}: layers {vector.layers}, strength {vector.strength:g}, from {len(data)} items.")
