"""`fit_probe`, and a probe's scores for finished texts."""

import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.markers import user_turn
from steerwrap.data.records import every_text, texts_in
from steerwrap.data.texts import Completion, Text, is_reply
from steerwrap.data.tokens import Encoder, Rendered, Tokenizer
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.states import example_states
from steerwrap.extraction.stream import Example
from steerwrap.extraction.texts import mean_example
from steerwrap.methods.classifier import HeldOut, Linear, check_enough
from steerwrap.methods.config import choose_layers
from steerwrap.methods.probe_data import built_in_negatives, in_contexts
from steerwrap.models.decoder import LayerSpec
from steerwrap.runtime.turns import turn_span
from vector_hub import Probe, SteeringError
from vector_hub.config import Turn, finite_number


def fit_probe(
    model: nn.Module,
    tokenizer: Tokenizer,
    positives: Iterable[object],
    negatives: Iterable[object] | None = None,
    *,
    layers: LayerSpec | None = None,
    false_alarm_rate: float | None = None,
    description: str | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> Probe:
    """Fit a probe that recognises texts like `positives`. Its layer and threshold are chosen on held-out ones.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        positives: A few dozen strings or chats. For a chat model, a string is a user's turn. Of a chat, the final
            message is read.
        negatives: Texts that it mustn't match. By default, built-in ones of the same kind, on many subjects.
        layers: The layers to choose from. By default, three at about a third of the depth.
        false_alarm_rate: Sets the threshold so that this share of held-out negatives passes it. By default, the
            threshold lies midway between the two classes.
        description: Text for the probe's card.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the folds and the contexts.
    """
    if false_alarm_rate is not None and not 0 <= finite_number(false_alarm_rate, "false_alarm_rate") < 1:
        raise SteeringError(f"false_alarm_rate is a share, such as 0.01, and can't be {false_alarm_rate}.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        reader.require_decoder_only("A probe")
        chosen, turn = choose_layers(reader.decoder, layers, "probe"), user_turn(reader.encoder)
        wanted = _distinct(reader.encoder, positives)
        others = _distinct(reader.encoder, built_in_negatives(reader, wanted, seed) if negatives is None else negatives)
        known = set(map(repr, wanted))
        if negatives is not None and (both := [text for text in others if repr(text) in known]):
            raise SteeringError(f"The same texts are on both sides: {len(both)} of them, such as {both[0]!r:.80}.")
        others = [text for text in others if repr(text) not in known]
        check_enough(len(wanted), len(others))
        numbers, texts = zip(*in_contexts(reader.encoder, wanted, others, random.Random(seed)), strict=True)
        states = _turn_states(reader, texts, turn, chosen).numpy()
        origin = reader.decoder.origin
    labels = np.array(numbers) < len(wanted)
    held_out = HeldOut.of(states, labels, np.array(numbers), seed)
    rates = held_out.rates(false_alarm_rate)
    index, limit = held_out.choose(false_alarm_rate)
    weight, bias = Linear.fitted(states[index], labels)
    return Probe(
        weight,
        layer=chosen[index],
        bias=bias,
        threshold=float(expit(limit)),
        turn=turn,
        method="fit_probe",
        data_size=len(wanted),
        description=description,
        settings={"negatives": "built-in" if negatives is None else len(others), "seed": seed},
        scores=rates,
        **origin,
    )


def score_texts(
    model: nn.Module,
    tokenizer: Tokenizer,
    probe: Probe,
    texts: Iterable[object],
    *,
    chat_template_kwargs: TemplateOptions | None = None,
) -> Tensor:
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        reader.require_decoder_only("A probe")
        reader.decoder.check_probe(probe)
        placed = [reader.encoder.as_request(text) for text in every_text(texts)]
        (states,) = _turn_states(reader, placed, probe.turn, [probe.layer])
    return torch.sigmoid(states @ probe.weight + probe.bias)


def _distinct(encoder: Encoder, data: Iterable[object]) -> list[Text]:
    """In an order that doesn't depend on the one given."""
    placed = (encoder.as_request(text) for text in texts_in(data))
    return sorted({repr(text): text for text in placed}.values(), key=repr)


def _turn_states(reader: Reader, texts: Sequence[Text], turn: Turn, layers: list[int]) -> Tensor:
    """The mean over each reply, as a monitor takes it, or over each prompt's latest turn, as a gate does."""
    encoder = reader.encoder
    examples = []
    for text, row in zip(texts, encoder.encode_whole([_rendered(encoder, text) for text in texts]), strict=True):
        examples.append(mean_example(row) if is_reply(text) else _turn_example(row.tokens, turn))
    return example_states(reader, examples, layers)


def _rendered(encoder: Encoder, text: Text) -> Rendered:
    if isinstance(text, Completion) and not encoder.has_template:
        return Rendered(text.joined(), begin=len(text.prompt))
    return encoder.render(text) if is_reply(text) else encoder.render_prompt(text)


def _turn_example(tokens: list[int], turn: Turn) -> Example:
    span = turn_span(turn, tokens)
    return Example(tokens[: span.stop], span.start, weight=1 / len(span))
