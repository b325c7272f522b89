"""What a probe is fitted against, and the contexts that it's fitted in. These decide how well it does."""

import random
from collections.abc import Iterator

from steerwrap.data import prompts
from steerwrap.data.texts import Chat, Completion, Text, message
from steerwrap.data.tokens import Encoder
from steerwrap.evaluation.sampling import neutral_replies, neutral_texts
from steerwrap.extraction.reader import Reader
from steerwrap.methods.config import PROBE


def built_in_negatives(reader: Reader, positives: list[Text], seed: int) -> list[Text]:
    """Of the same kinds as the positives, so that the probe can't go by the kind."""
    places = {"text" if isinstance(text, str) else text[-1]["role"] for text in positives}
    negatives: list[Text] = []
    if places - {"assistant"}:
        negatives += prompts.everyday_requests()
    if "text" in places or (places and not reader.encoder.has_template):
        sampled = neutral_texts(reader, PROBE.sampled_texts, PROBE.sampled_length, seed=seed)
        texts = reader.encoder.tokenizer.batch_decode(sampled, skip_special_tokens=True)
        negatives += [text[: len(text) * (1 + number % 4) // 4] for number, text in enumerate(texts)]  # of all lengths
    elif "assistant" in places:
        replies = neutral_replies(reader, PROBE.sampled_texts, PROBE.sampled_length, seed=seed)
        for request, reply in zip(prompts.general_requests(), replies, strict=False):
            negatives.append(Completion([message("user", request), message("assistant", reply)]))
    return negatives


def in_contexts(
    encoder: Encoder, positives: list[Text], negatives: list[Text], rng: random.Random
) -> Iterator[tuple[int, Text]]:
    """Each text with its number, positives first. A lone user's turn is put after system prompts and earlier turns.

    Otherwise the probe would take any such context for evidence.
    """
    contexts = _contexts(encoder, positives, negatives, rng)
    number = 0
    for side in (positives, negatives):
        copies = max(1, min(PROBE.most_contexts, PROBE.examples_a_side // max(1, len(side))))
        for text in side:
            if _is_lone_turn(text):
                for copy in range(copies):
                    yield number, [*contexts[(number * copies + copy) % len(contexts)], *text]
            else:
                yield number, text
            number += 1


def _is_lone_turn(text: Text) -> bool:
    return not isinstance(text, str) and [each["role"] for each in text] == ["user"]


def _contexts(encoder: Encoder, positives: list[Text], negatives: list[Text], rng: random.Random) -> list[Chat]:
    """By turns: nothing, a system prompt, an exchange on the positives' subject, and two on others."""
    contexts: list[Chat] = []
    for system, exchange in zip(prompts.system_prompts(), prompts.exchanges(), strict=True):
        contexts += [[], [message("system", system)] if encoder.template.has_system_turn else []]
        contexts += [_exchange(side, rng) for side in (positives, negatives)]
        contexts += [exchange]
    return contexts


def _exchange(side: list[Text], rng: random.Random) -> Chat:
    """The reply is more of the side's own texts, which is enough to fill the context with their subject."""
    contents = [text[0]["content"][: PROBE.context_characters] for text in side if _is_lone_turn(text)]  # type: ignore[index]
    if not contents:
        return []
    question, *rest = rng.choices(contents, k=4)
    return [message("user", question), message("assistant", " ".join(rest))]
