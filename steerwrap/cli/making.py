"""Commands that make a vector."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from steerwrap.cli import options


def extract(
    loading: options.ModelOptions,
    out: options.Out,
    source: options.DataOptions,
    method: Annotated[
        Literal["mean_centred", "mean-centred", "contrastive", "fit"] | None,
        Option(help="By default mean_centred for --texts, and contrastive for --pairs."),
    ] = None,
    layers: options.Layers = None,
    background: Annotated[Path | None, Option(help="Ordinary texts to centre on. By default, sampled.")] = None,
    read: Annotated[Literal["mean", "last"] | None, Option(help="Which tokens of each text to read.")] = None,
    steps: Annotated[int | None, Option(min=1, help="The most training steps of fit. By default 24.")] = None,
    budget: Annotated[float | None, Option(help="The loss that fit may add, in nats a token. By default 0.25.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Make a vector from texts or from pairs."""
    import steerwrap

    data = source.load()
    name = (method or ("mean_centred" if source.texts else "contrastive")).replace("-", "_")
    if name == ("contrastive" if source.texts else "mean_centred"):
        raise ValueError(f"--method {method} needs {'--pairs' if source.texts else '--texts'}.")
    settings: dict[str, Any] = {"layers": options.parse_layers(layers), "seed": seed}
    settings["chat_template_kwargs"] = loading.template_variables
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
        settings["background"] = steerwrap.read_texts(background, encoding=source.encoding)
    options.check_out(out)
    with options.launched() as is_writer:
        vector = getattr(steerwrap, name)(*loading.load(), data, **settings)
    if is_writer:
        vector.save_pretrained(out)
        print(f"Saved {out}: layers {vector.layers}, strength {vector.strength:g}, from {len(data)} items.")


def tune(
    loading: options.ModelOptions,
    out: options.Out,
    source: options.DataOptions,
    vector: Annotated[str | None, Option(help="Tune this vector, and make no new one.")] = None,
    subfolder: options.Subfolder = None,
    layers: options.Layers = None,
    budget: Annotated[float, Option(help="The loss that steering may add, in nats a token.")] = 0.5,
    prompt: Annotated[str | None, Option(help="An instruction to compare steering with.")] = None,
    samples: Annotated[int, Option(min=2, help="Texts written by each finalist.")] = 32,
    plot: Annotated[Path | None, Option(help="Save the plot here, such as tuning.png.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Find the layer and strength with the most effect inside a fluency budget."""
    import steerwrap
    from steerwrap.display.terminal import print_table
    from vector_hub.errors import require_extra

    data, chosen = source.load(), options.parse_layers(layers)
    if subfolder and not vector:
        raise ValueError("--subfolder goes with --vector.")
    given = steerwrap.SteeringVector.from_pretrained(vector, subfolder=subfolder) if vector else None
    if vector and chosen:
        options.check_not_the_source(vector, subfolder, out)
    options.check_out(out)
    if plot:
        require_extra("matplotlib", "plot")
        options.check_out(plot.parent)
    result = steerwrap.tune(
        *loading.load(),
        data,
        vector=given,
        layers=chosen,
        budget=budget,
        prompt=prompt,
        samples=samples,
        chat_template_kwargs=loading.template_variables,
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
