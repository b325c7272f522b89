"""Commands that show what a vector does."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from steerwrap.cli import options, vectors


def generate(
    prompts: Annotated[list[str], Argument(help="One or more prompts.")],
    loading: options.ModelOptions,
    named: vectors.VectorOptions,
    weights: vectors.Weights = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 60,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.8,
    chat: Annotated[bool, Option(help="Use the chat template, if the model has one.")] = True,
    as_json: options.AsJson = False,
    seed: options.Seed = 0,
) -> None:
    """Continue prompts, unsteered beside steered. Several vectors apply together."""
    from steerwrap.extraction.reader import Reader
    from steerwrap.methods.samples import before_and_after

    if not (loaded := named.load(loading.model)):
        raise ValueError("Give one or more --vector.")
    mix = tuple(weight * loaded[name] for name, weight in sorted(vectors.weights_for(list(loaded), weights).items()))
    loading = vectors.with_recorded_model(loading, *mix)
    with Reader.of(*loading.load(), chat_template_kwargs=loading.template_variables) as reader:
        samples = before_and_after(
            reader, mix, prompts, new_tokens=max_new_tokens, temperature=temperature, chat=chat, seed=seed
        )
    options.print_samples(samples, as_json=as_json)


def evaluate(
    loading: options.ModelOptions,
    source: options.DataOptions,
    vector: vectors.NeededVector,
    subfolder: options.Subfolder = None,
    weight: Annotated[float, Option(help="Multiplies the vector's own strength.")] = 1.0,
    prompt: Annotated[
        str | None, Option(help="An instruction to compare with. Without data, it also defines the effect.")
    ] = None,
    samples: Annotated[int, Option(min=2, help="The number of texts that each candidate writes.")] = 32,
    new_tokens: Annotated[int, Option(min=3, help="The most tokens in each.")] = 32,
    as_json: options.AsJson = False,
    seed: options.Seed = 0,
) -> None:
    """Measure a vector's effect and cost, beside the unsteered model, a random vector and a prompt."""
    import steerwrap
    from steerwrap.display.terminal import print_table

    if not (source.texts or source.pairs or prompt):
        raise ValueError("To measure an effect, give --prompt, or examples of it in --texts or --pairs.")
    data = source.load() if source.texts or source.pairs else None
    loaded = vectors.load_vector(vector, loading.model, subfolder=subfolder)
    result = steerwrap.evaluate(
        *vectors.with_recorded_model(loading, loaded).load(),
        weight * loaded,
        data,
        prompt=prompt,
        samples=samples,
        new_tokens=new_tokens,
        chat_template_kwargs=loading.template_variables,
        seed=seed,
    )
    if as_json:
        options.print_rows(result.table, as_json=True)
        return
    measures = result["vector"].measures
    print_table([{"": name} | {who: outcome.measures[name] for who, outcome in result.items()} for name in measures])
    print_table(
        [{who: outcome.texts[n] for who, outcome in result.items() if who != "random"} for n in (0, 1)], lines=True
    )


def inspect(
    vector: vectors.NeededVector,
    foreign: options.ForeignOptions,
    subfolder: options.Subfolder = None,
    model: Annotated[str | None, Option(help="Adds the vector's relative size and logit lens.")] = None,
    text: Annotated[str | None, Option(help="A text to colour by how each token lies along the vector.")] = None,
    plots: Annotated[Path | None, Option(help="A folder to save the plots in.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Show what a vector is, where it came from, and what it means."""
    import rich

    from steerwrap import analysis
    from steerwrap.display.terminal import print_table

    found = vectors.load_vector(vector, model, subfolder=subfolder, **asdict(foreign))
    loading = vectors.with_recorded_model(options.ModelOptions(model, device, dtype), found)
    loaded = loading.load() if model or text else None
    results: dict[str, Any] = {"dimensions": analysis.strongest_dimensions(found, top=4)}
    rows: dict[int, dict[str, Any]] = {n: {"layer": n, "norm": v.norm().item()} for n, v in found.directions.items()}
    if loaded:
        results |= {"size": analysis.relative_size(*loaded, found), "lens": analysis.logit_lens(*loaded, found, top=6)}
    for n, row in rows.items():
        row["strongest dimensions"] = " ".join(map(str, results["dimensions"].top[n]))
        if loaded:
            row["size / residual"] = results["size"]["size"][n]
            row |= {
                side: " ".join(repr(t.strip()) for t in getattr(results["lens"], side)[n]) for side in ("top", "bottom")
            }
    print_table([{"field": name, "value": v} for name, v in (found.outline() | found.known_fields()).items()])
    print_table(list(rows.values()))
    options.mention_other_adapters(vectors.Named.of(vector).source, subfolder)
    if loaded and text:
        results["tokens"] = analysis.token_scores(*loaded, found, text)
        rich.print(results["tokens"])
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
        for name, result in results.items():
            result.plot().savefig(plots / f"{name}.png")
