"""Commands that make a vector."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from steerwrap.cli import options, vectors

_PROMPT = "From a prompt"
# The options that only some methods take.
_TAKEN_BY = {
    "background": ["mean_centred"],
    "read": ["mean_centred", "contrastive"],
    "direction": ["contrastive"],
    "steps": ["fit"],
    "budget": ["fit"],
    "opposite": ["from_prompt"],
    "positions": ["from_prompt"],
}


def extract(
    loading: options.ModelOptions,
    out: options.Out,
    source: options.DataOptions,
    prompt: Annotated[
        str | None,
        Option(
            help="What you want, as an instruction. --texts then gives requests to train on.", rich_help_panel=_PROMPT
        ),
    ] = None,
    opposite: Annotated[
        str | None, Option(help="An instruction for the negated vector.", rich_help_panel=_PROMPT)
    ] = None,
    positions: Annotated[
        Literal["response", "all"] | None,
        Option(help="By default response. Exports need all.", rich_help_panel=_PROMPT),
    ] = None,
    method: Annotated[
        Literal["mean_centred", "mean-centred", "contrastive", "fit", "erase"] | None,
        Option(help="By default mean_centred for --texts, and contrastive for --pairs."),
    ] = None,
    layers: options.Layers = None,
    background: Annotated[Path | None, Option(help="Ordinary texts to centre on. By default, sampled.")] = None,
    read: Annotated[Literal["mean", "last"] | None, Option(help="Which tokens of each text to read.")] = None,
    direction: Annotated[Literal["mean", "pca"] | None, Option(help="How contrastive sums the pairs up.")] = None,
    steps: Annotated[int | None, Option(min=1, help="The most training steps of fit. By default 24.")] = None,
    budget: Annotated[float | None, Option(help="The loss that fit may add, in nats a token. By default 0.25.")] = None,
    description: Annotated[str | None, Option(help="Text for the vector's card.")] = None,
    sample: Annotated[
        list[str] | None, Option(help="A prompt whose reply the card shows, before and after. It may be repeated.")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Make a vector from one sentence, from texts or from pairs."""
    import steerwrap

    name = _method(method, prompt, source)
    given: dict[str, object] = {
        "background": background,
        "read": read,
        "direction": direction,
        "steps": steps,
        "budget": budget,
    }
    given |= {"opposite": opposite, "positions": positions}
    settings: dict[str, Any] = {option: value for option, value in given.items() if value is not None}
    for option in settings:
        if name not in _TAKEN_BY[option]:
            needed = (
                "--prompt" if _TAKEN_BY[option] == ["from_prompt"] else f"--method {' or '.join(_TAKEN_BY[option])}"
            )
            raise ValueError(f"--{option} goes with {needed}.")
    if background:
        settings["background"] = steerwrap.read_texts(background, encoding=source.encoding)
    if prompt is not None and source.texts:
        settings["requests"] = source.load()
    data = source.load() if prompt is None else prompt
    settings["layers"] = options.parse_layers(layers)
    if name != "erase":  # which samples nothing
        settings["seed"] = seed
    template = loading.template_variables
    options.check_out(out)
    with options.launched() as is_writer:
        model, tokenizer = loading.load()
        vector = getattr(steerwrap, name)(model, tokenizer, data, chat_template_kwargs=template, **settings)
    if is_writer:
        vector = vector.replace(description=description)
        vector.save_pretrained(out)  # first, so that a bad --sample loses nothing
        print(f"Saved {out}: {len(vector.layers)} layers, strength {vector.strength:g}, from {vector.data_size} items.")
        if sample:
            vector = steerwrap.with_samples(model, tokenizer, vector, sample, chat_template_kwargs=template)
            vector.save_pretrained(out)
            options.print_samples(vector.samples)


def _method(method: str | None, prompt: str | None, source: options.DataOptions) -> str:
    if prompt is not None:
        if method or source.pairs:
            raise ValueError("--prompt takes neither --method nor --pairs.")
        return "from_prompt"
    if bool(source.texts) == bool(source.pairs):
        raise ValueError("Give exactly one of --prompt, --texts and --pairs.")
    name = (method or ("mean_centred" if source.texts else "contrastive")).replace("-", "_")
    if name in (("contrastive", "erase") if source.texts else ("mean_centred",)):
        raise ValueError(f"--method {method} needs {'--pairs' if source.texts else '--texts'}.")
    return name


def tune(
    loading: options.ModelOptions,
    out: options.Out,
    source: options.DataOptions,
    vector: Annotated[str | None, Option(metavar=vectors.FORM, help="Tune this vector, and make no new one.")] = None,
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
    given = vectors.load_vector(vector, loading.model, subfolder=subfolder) if vector else None
    if vector and chosen:
        options.check_not_the_source(vectors.Named.of(vector).source, subfolder, out)
    options.check_out(out)
    if plot:
        require_extra("matplotlib", "plot")
        options.check_out(plot.parent)
    result = steerwrap.tune(
        *vectors.with_recorded_model(loading, given).load(),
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
