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
        Literal["mean_centred", "mean-centred", "contrastive", "fit"] | None,
        Option(help="By default mean_centred for --texts, and contrastive for --pairs."),
    ] = None,
    layers: options.Layers = None,
    background: Annotated[Path | None, Option(help="Ordinary texts to centre on. By default, sampled.")] = None,
    read: Annotated[Literal["mean", "last"] | None, Option(help="Which tokens of each text to read.")] = None,
    steps: Annotated[int | None, Option(min=1, help="The most training steps of fit. By default 24.")] = None,
    budget: Annotated[float | None, Option(help="The loss that fit may add, in nats a token. By default 0.25.")] = None,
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
    if name != "fit":  # at strength 1, one layer steers well and several break the text
        settings["calibrated"] = not isinstance(settings["layers"], list) or len(settings["layers"]) > 1
    for option, value, methods in (
        ("background", background, ["mean_centred"]),
        ("read", read, ["mean_centred", "contrastive"]),
        ("steps", steps, ["fit"]),
        ("budget", budget, ["fit"]),
    ):
        if value is not None:
            if name not in methods:
                raise ValueError(f"--{option} goes with --method {' or '.join(methods)}.")
            settings[option] = value
    if background:
        settings["background"] = steerwrap.read_texts(background, encoding=encoding)
    options.check_out(out)
    with options.launched() as is_writer:
        vector = getattr(steerwrap, name)(*options.load_model(model, device, dtype), data, **settings)
    if is_writer:
        vector.save_pretrained(out)
        print(f"Saved {out}: layers {vector.layers}, strength {vector.strength:g}, from {len(data)} items.")


def tune(
    model: options.Model,
    out: options.Out,
    texts: options.Texts = None,
    pairs: options.Pairs = None,
    vector: Annotated[str | None, Option(help="Tune this vector, and make no new one.")] = None,
    subfolder: options.Subfolder = None,
    layers: options.Layers = None,
    budget: Annotated[float, Option(help="The loss that steering may add, in nats a token.")] = 0.5,
    prompt: Annotated[str | None, Option(help="An instruction to compare steering with.")] = None,
    samples: Annotated[int, Option(min=2, help="Texts written by each finalist.")] = 32,
    plot: Annotated[Path | None, Option(help="Save the plot here, such as tuning.png.")] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
) -> None:
    """Find the layer and strength with the most effect inside a fluency budget."""
    import steerwrap
    from steerwrap.display.terminal import print_table
    from vector_hub.errors import require_extra

    data, chosen = options.load_data(texts, pairs, column, encoding), options.parse_layers(layers)
    if subfolder and not vector:
        raise ValueError("--subfolder goes with --vector.")
    given = steerwrap.SteeringVector.from_pretrained(vector, subfolder=subfolder) if vector else None
    options.check_out(out)
    if plot:
        require_extra("matplotlib", "plot")
        options.check_out(plot.parent)
    result = steerwrap.tune(
        *options.load_model(model, device, dtype),
        data,
        vector=given,
        layers=chosen,
        budget=budget,
        prompt=prompt,
        samples=samples,
        seed=seed,
    )
    print_table([row for row in result.table if row["samples"] == samples])
    if result.evaluation:
        print_table(result.evaluation.table)
    if result.vector:
        result.vector.save_pretrained(out)
        print(f"{result.verdict} Saved {out}.")
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        result.plot().savefig(plot)
    if not result.vector:
        raise ValueError("No candidate won, so nothing was saved.")
