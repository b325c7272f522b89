"""What a model writes before and after steering."""

from collections.abc import Sequence

import torch
from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.texts import message
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.sampling import sample_replies, uniform_draws
from steerwrap.extraction.reader import Reader
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import Sample, whole_number


def with_samples(
    model: nn.Module,
    tokenizer: Tokenizer,
    vector: SteeringVector,
    prompts: Sequence[str],
    *,
    new_tokens: int = 60,
    chat_template_kwargs: TemplateOptions | None = None,
) -> SteeringVector:
    """A copy of the vector whose card shows greedy replies, before and after steering.

    The prompts and the replies are stored in its file, and dropped when its steering changes.

    Args:
        model: A language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        vector: The vector to show.
        prompts: Users' messages for a chat model, or else texts to continue.
        new_tokens: The most tokens in each reply.
        chat_template_kwargs: Variables for the chat template.
    """
    whole_number(new_tokens, "new_tokens", minimum=1)
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        return vector.replace(samples=before_and_after(reader, (vector,), prompts, new_tokens=new_tokens))


def before_and_after(
    reader: Reader,
    vectors: tuple[SteeringVector, ...],
    prompts: Sequence[str],
    *,
    new_tokens: int,
    temperature: float = 0,
    chat: bool = True,
    seed: int = 0,
) -> list[Sample]:
    """Every row has the same random draws, so that the two sides differ only by their steering."""
    encoder, decoder = reader.encoder, reader.decoder
    for vector in vectors:
        decoder.check_vector(vector)
    if isinstance(prompts, str) or not prompts or not all(isinstance(each, str) and each.strip() for each in prompts):
        raise SteeringError(
            "A prompt is empty, or they aren't a list of strings. Give the model some words to continue."
        )
    is_chat = chat and encoder.has_template
    rows = encoder.encode_prompts([[message("user", prompt)] if is_chat else prompt for prompt in prompts])
    if decoder.context and max(map(len, rows)) + new_tokens > decoder.context:
        raise SteeringError(f"A prompt and its {new_tokens} new tokens exceed the context of {decoder.context} tokens.")
    draws = uniform_draws(new_tokens, 1, seed) if temperature else torch.zeros(new_tokens, 1)
    steering = [None] * len(rows) + [vectors] * len(rows)
    written = sample_replies(
        reader, rows * 2, draws.expand(-1, len(steering)), steering=steering, temperature=temperature or 1
    )
    texts = [text.strip() for text in encoder.tokenizer.batch_decode(written, skip_special_tokens=True)]
    return list(map(Sample, prompts, texts[: len(rows)], texts[len(rows) :], strict=True))
