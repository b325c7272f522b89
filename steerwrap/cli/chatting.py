"""The command that chats with a steered model in a terminal."""

from typing import Annotated

from typer import Option

from steerwrap.cli import options, vectors


def chat(
    loading: options.ModelOptions,
    named: vectors.VectorOptions,
    weights: vectors.Weights = None,
    system: Annotated[str, Option(help="A system prompt.")] = "",
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="By default 512, or what the context has room for.")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.6,
    seed: options.Seed = 0,
) -> None:
    """Chat with a steered model, and change the vectors' weights as you go. Type /help there."""
    from steerwrap.serving.local.engine import Engine
    from steerwrap.serving.local.rows import Sampling
    from steerwrap.serving.terminal import TerminalChat

    loaded = named.load(loading.model)
    mix = vectors.weights_for(list(loaded), weights)
    loading = vectors.with_recorded_model(loading, *loaded.values())
    sampling = Sampling(max_tokens=max_new_tokens, temperature=temperature, top_k=50, seed=seed)
    with Engine(*loading.load(), loaded, chat_template_kwargs=loading.template_variables) as engine:
        TerminalChat(engine, mix, system, sampling).run()
