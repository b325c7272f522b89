"""Commands that show what a vector does."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from steerwrap.cli import options


def generate(
    prompts: Annotated[list[str], Argument(help="One or more prompts.")],
    loading: options.ModelOptions,
    vector: options.Vector,
    subfolder: options.Subfolder = None,
    weight: Annotated[float, Option(help="Multiplies the vector's own strength.")] = 1.0,
    max_new_tokens: Annotated[int, Option(min=1)] = 60,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.8,
    chat: Annotated[bool, Option(help="Use the chat template, if the model has one.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines and no table.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Continue prompts, unsteered beside steered."""
    import torch

    from steerwrap import SteeringVector
    from steerwrap.activations.reader import Reader
    from steerwrap.display.terminal import print_table
    from steerwrap.evaluation.sampling import sample_replies, uniform_draws

    if not all(prompt.strip() for prompt in prompts):
        raise ValueError("A prompt is empty. Give the model some words to continue.")
    base, tokenizer = loading.load()
    rows = []
    with Reader.of(base, tokenizer, chat_template_kwargs=loading.template_variables) as reader:
        encoder, decoder = reader.encoder, reader.decoder
        loaded = SteeringVector.from_pretrained(vector, subfolder=subfolder, depth=decoder.depth)
        decoder.check_vector(loaded)
        draws = uniform_draws(max_new_tokens, 1, seed) if temperature else torch.zeros(max_new_tokens, 1)
        for prompt in prompts:
            is_chat = chat and encoder.has_template
            (ids,) = encoder.encode_prompts([[{"role": "user", "content": prompt}] if is_chat else prompt])
            if decoder.context and len(ids) + max_new_tokens > decoder.context:
                raise ValueError(f"The prompt and --max-new-tokens exceed the context of {decoder.context} tokens.")
            # Both rows have the same draws, so that they differ only by their steering.
            written = sample_replies(
                reader, [ids, ids], draws.expand(-1, 2), steering=[None, weight * loaded], temperature=temperature or 1
            )
            unsteered, steered = tokenizer.batch_decode(written, skip_special_tokens=True)
            rows.append({"prompt": prompt, "unsteered": unsteered.strip(), "steered": steered.strip()})
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print_table(rows, lines=True)


def inspect(
    vector: options.Vector,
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

    from steerwrap import SteeringVector, analysis
    from steerwrap.display.terminal import print_table
    from steerwrap.models.decoder import find_decoder

    if text and not model:
        raise ValueError("--text needs --model.")
    loaded = options.load_model(model, device, dtype) if model else None
    if loaded and foreign.depth is None:
        foreign = replace(foreign, depth=find_decoder(loaded[0]).depth)
    found = SteeringVector.from_pretrained(vector, subfolder=subfolder, **asdict(foreign))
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
    print_table([{"field": name, "value": v} for name, v in found.config_dict().items() if v not in (None, {})])
    print_table(list(rows.values()))
    options.mention_other_adapters(vector, subfolder)
    if loaded and text:
        results["tokens"] = analysis.token_scores(*loaded, found, text)
        rich.print(results["tokens"])
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
        for name, result in results.items():
            result.plot().savefig(plots / f"{name}.png")
