"""Passes over replies that are already written."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.data.tokens import chunks
from steerwrap.display.progress import progress
from steerwrap.extraction.reader import Reader

Tokens = Sequence[int]

_REPLIES_AT_ONCE = 12  # each of their tokens becomes a whole vocabulary of logits


class ReplyStates(NamedTuple):
    """The states from which some replies' tokens are predicted, one reply after another."""

    indices: list[int]  # of those replies
    states: dict[int, Tensor]  # by layer: [tokens, width]


def reply_states(
    reader: Reader,
    prompts: Sequence[Tokens],
    replies: Sequence[Tokens],
    layers: list[int],
    *,
    shifts: Mapping[int, Tensor] | None = None,
    signs: Sequence[int] | None = None,
    from_reply: bool = False,
) -> Iterator[ReplyStates]:
    """`shifts` are added with each reply's sign: to every token or, with `from_reply`, as positions="response" is."""
    runner = reader.runner
    sequences = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
    unsteered = min(map(len, prompts)) - 1 if from_reply or not shifts else 0
    for batch in reader.packer.batches_read_from(unsteered, sequences, reader.decoder.blocks[max(layers)], signs):
        cells = torch.tensor([cell for n, path in batch.paths.items() for cell in path[len(prompts[n]) - 1 :]])
        scale = torch.tensor(batch.groups if signs else [1] * len(batch.ids))[:, None].expand(batch.ids.shape)
        if from_reply:
            scale = scale * torch.zeros(scale.numel()).index_fill(0, cells, 1).view(scale.shape)
        with runner.adding({layer: scale[..., None].to(shift) * shift for layer, shift in (shifts or {}).items()}):
            states = runner.states(layers, batch.ids, **batch.inputs)
        yield ReplyStates(
            list(batch.paths), {n: each.flatten(0, 1)[cells.to(each.device)] for n, each in states.items()}
        )


class Predictions(NamedTuple):
    """The unsteered model's, at each token of one reply."""

    logprobs: Tensor  # [tokens]: of the reply's own tokens
    likeliest: Tensor  # [tokens, top_k]
    shares: Tensor  # [tokens, top_k]: the probabilities of `likeliest`, which sum to 1


def predict_replies(
    reader: Reader, prompts: Sequence[Tokens], replies: Sequence[Tokens], *, top_k: int = 1
) -> list[Predictions]:
    last = reader.decoder.depth - 1
    found: dict[int, Predictions] = {}
    for indices, states in progress("Reading replies", reply_states(reader, prompts, replies, [last])):
        by_reply = states[last].split([len(replies[index]) for index in indices])
        for chunk in chunks(zip(indices, by_reply, strict=True), _REPLIES_AT_ONCE):
            numbers, own_states = zip(*chunk, strict=True)
            predictions = _predictions(reader, torch.cat(own_states), [replies[n] for n in numbers], top_k)
            found.update(zip(numbers, predictions, strict=True))
    return [found[index] for index in range(len(replies))]


def _predictions(reader: Reader, states: Tensor, replies: Sequence[Tokens], top_k: int) -> list[Predictions]:
    logits = reader.runner.unembed(states)
    tokens = torch.tensor([token for reply in replies for token in reply], device=logits.device)
    best, likeliest = logits.topk(min(top_k, logits.shape[1]))
    own = logits.gather(1, tokens[:, None])[:, 0]
    logprobs = own - best[:, 0] - logits.sub_(best[:, :1]).exp_().sum(1).log()  # in place, since logits are large
    parts = (part.cpu().split(list(map(len, replies))) for part in (logprobs, likeliest, best.softmax(1)))
    return list(map(Predictions, *parts, strict=True))
