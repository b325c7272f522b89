"""Trains shifts under which the model writes some example replies. `from_prompt` and `fit` on chats both use it."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.data.texts import Text
from steerwrap.data.tokens import chunks
from steerwrap.evaluation.replies import Predictions, predict_replies, reply_states
from steerwrap.extraction.reader import Reader
from steerwrap.methods.config import IMITATION
from steerwrap.methods.training import Loss, Shifts, train_shifts


class Demonstration(NamedTuple):
    """A reply to imitate. At each of its tokens, the target is a distribution over a few candidates."""

    prompt: list[int]
    reply: list[int]
    sign: int  # -1 for a reply that the negated vector should write
    candidates: Tensor  # [tokens, candidates]
    weights: Tensor  # [tokens, candidates]
    plain_loss: float  # the unsteered model's, a token

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], sign: int, plain: Predictions, style: Tensor) -> Demonstration:
        """`style` says, in nats, how much each token shows what is wanted.

        Such tokens count for more. At the others, the target is mostly what the unsteered model would write, which
        keeps its knowledge, and stops the vector from learning the examples' accidents.
        """
        plain_share = IMITATION.plain_share * (style < IMITATION.least_style)[:, None]
        emphasis = 1 + IMITATION.style_weight * style.clamp(0, IMITATION.most_style)[:, None]
        candidates = torch.cat([torch.tensor(reply)[:, None], plain.likeliest], 1)
        weights = emphasis * torch.cat([1 - plain_share, plain_share * plain.shares], 1)
        return cls(prompt, reply, sign, candidates, weights, -plain.logprobs.mean().item())


def given_examples(reader: Reader, wanted: Sequence[Text], unwanted: Sequence[Text]) -> list[Demonstration]:
    """Examples from chats that end in a reply. `unwanted` is empty, or has the other side of each one's pair.

    A token shows the style if it surprises the model, recurs in other replies, and isn't on the other side.
    """
    encoder, context = reader.encoder, reader.decoder.context
    rows = encoder.encode_cut([encoder.render(chat) for chat in wanted])
    ending = [] if encoder.end_of_turn is None else [encoder.end_of_turn]
    prompts = [row.tokens[: row.start] for row in rows]
    replies = [(row.tokens + ending)[:context][row.start :][: IMITATION.reply_tokens] for row in rows]
    others = [set(row.tokens[row.start :]) for row in encoder.encode_cut([encoder.render(chat) for chat in unwanted])]
    uses = Counter(token for reply in replies for token in set(reply))
    examples = []
    for index, plain in enumerate(predict_replies(reader, prompts, replies, top_k=IMITATION.plain_candidates)):
        other = others[index] if others else set()
        is_typical = torch.tensor([uses[token] > 1 and token not in other for token in replies[index]])
        examples.append(Demonstration.of(prompts[index], replies[index], 1, plain, -plain.logprobs * is_typical))
    return examples


def imitate(
    reader: Reader,
    examples: Sequence[Demonstration],
    layers: list[int],
    *,
    steps: int,
    from_reply: bool,
    seed: int,
    more_examples: Callable[[Shifts], list[Demonstration]] | None = None,
) -> dict[int, Tensor]:
    """The shifts, which act on every token or, with `from_reply`, as positions="response" does.

    `more_examples` is given the shifts halfway through, and what it returns is learnt from too.
    """
    rng, step = random.Random(seed), count()
    batches = chunks(_epochs(examples, rng), IMITATION.batch_size)

    def next_loss(current: Shifts) -> Loss:
        nonlocal batches
        if next(step) == (steps + 1) // 2 and more_examples:
            batches = chunks(_epochs([*examples, *more_examples(current)], rng), IMITATION.batch_size)
        return partial(_loss, reader, next(batches), from_reply)

    width = reader.runner.states(layers[:1], torch.tensor([examples[0].prompt]))[layers[0]].shape[-1]
    start = dict.fromkeys(layers, torch.zeros(width))
    *_, shifts = train_shifts(reader, start, next_loss, steps=steps, learning_rate=IMITATION.learning_rate)
    return shifts


def _epochs(examples: Sequence[Demonstration], rng: random.Random) -> Iterator[Demonstration]:
    while True:
        yield from rng.sample(examples, len(examples))


def _loss(reader: Reader, batch: list[Demonstration], from_reply: bool, shifts: Shifts) -> Tensor:
    last = reader.decoder.depth - 1
    prompts, replies, signs, *_ = zip(*batch, strict=True)
    passes = list(reply_states(reader, prompts, replies, [last], shifts=shifts, signs=signs, from_reply=from_reply))
    examples = [batch[index] for each in passes for index in each.indices]
    logprobs = reader.runner.unembed(torch.cat([each.states[last] for each in passes])).log_softmax(1)
    candidates = torch.cat([example.candidates for example in examples])
    repeats = torch.cat([_repeats(example.reply) for example in examples])
    # One gather for both, since each one's gradient is as large as the logits.
    gathered = logprobs.gather(1, torch.cat([candidates, repeats.clamp_min(0)], 1).to(logprobs.device)).cpu()
    wanted, repeated = gathered.split([candidates.shape[1], repeats.shape[1]], 1)
    weights = torch.cat([example.weights for example in examples])
    repetition = IMITATION.repetition_weight * (repeated.exp() * (repeats >= 0)).sum()
    loss: Tensor = (repetition - (weights * wanted).sum()) / weights.sum()
    return loss


def _repeats(reply: list[int]) -> Tensor:
    """At each token, those that would begin a loop there, padded with -1: recent ones, and ones that repeat a pair."""
    repeats = torch.full((len(reply), IMITATION.repeats_a_token), -1)
    for index in range(1, len(reply)):
        after_the_same = [reply[n + 1] for n in range(index - 1) if reply[n] == reply[index - 1]]
        tokens = [
            token for token in dict.fromkeys(reply[max(0, index - 3) : index] + after_the_same) if token != reply[index]
        ]
        kept = tokens[: IMITATION.repeats_a_token]
        repeats[index, : len(kept)] = torch.tensor(kept, dtype=torch.long)
    return repeats
