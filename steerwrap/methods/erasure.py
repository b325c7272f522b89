"""`erase`: a vector that takes out of every token what tells some groups apart."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.prompts import passages
from steerwrap.data.records import items_of, pairs_in
from steerwrap.data.texts import Question
from steerwrap.data.tokens import Encoded, Tokenizer, pad_rows, shared_prefix
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import check_finite
from steerwrap.extraction.states import example_states
from steerwrap.extraction.stream import Example
from steerwrap.methods.config import ERASE, choose_layers
from steerwrap.models.decoder import LayerSpec
from vector_hub import Eraser, SteeringError, SteeringVector
from vector_hub.config import whole_number
from vector_hub.erasers import MAX_RANK


def erase(
    model: nn.Module,
    tokenizer: Tokenizer,
    pairs: Iterable[object],
    layers: LayerSpec | None = None,
    *,
    rank: int | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
) -> SteeringVector:
    """A vector that moves every token to the midpoint between the pairs' sides, so the model can't tell them apart.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        pairs: Pairs of strings or chats that differ only in the attribute, in either order. For more groups, give
            tuples with one text for each. Of very many pairs, 1,024 are read.
        layers: A list of layers, or "all". By default, all but the first and last few.
        rank: The number of directions to erase on each layer. By default, those that several pairs agree on.
        chat_template_kwargs: Variables for the chat template.
    """
    if rank is not None and whole_number(rank, "rank", minimum=1) > MAX_RANK:
        raise SteeringError(f"rank must be {MAX_RANK} or less, not {rank}.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        reader.require_decoder_only("erase")
        chosen = choose_layers(reader.decoder, layers, "erase")
        sampled = Dataset("pairs", list(pairs_in(_as_pairs(pairs)))).sample(ERASE.pairs, seed=0).items
        if not sampled:
            raise SteeringError("The data is empty: it has no pairs.")
        rows = reader.encoder.encode_cut([side for pair in sampled for side in reader.encoder.render_pair(pair)])
        reader.encoder.report_cut("text")
        examples = [each for sides in zip(rows[::2], rows[1::2], strict=True) for each in _examples(*sides)]
        if not examples:
            raise SteeringError(
                "The two sides of every pair are identical in the tokens read, so there is nothing to erase."
            )
        if rank is not None and rank > len(examples) // 2:
            raise SteeringError(f"These pairs give only {len(examples) // 2} differences, too few for rank {rank}.")
        states = example_states(reader, examples, chosen)
        ordinary = _ordinary_states(reader, chosen)
        return SteeringVector(
            {layer: _eraser(states[n, ::2], states[n, 1::2], ordinary[n], rank) for n, layer in enumerate(chosen)},
            operator="erase",
            method="erase",
            data_size=len(sampled),
            **reader.decoder.origin,
        )


def _as_pairs(items: Iterable[object]) -> Iterator[object]:
    """Each text of a longer tuple is paired with the next, in a ring, so that every group counts alike."""
    for item in items_of(items):
        if isinstance(item, tuple | list) and len(item) > 2 and not isinstance(item, Question):
            yield from [item] if isinstance(item[0], Mapping) else zip(item, [*item[1:], item[0]], strict=True)
        else:
            yield item


def _examples(one: Encoded, other: Encoded) -> Iterator[Example]:
    """By turns for each side: the mean over the tokens that differ, and then over the first few that follow them.

    The group is written in the first in one way, and carried on in the second in another.
    """
    if one.tokens == other.tokens:
        return
    start = len(shared_prefix([one.tokens, other.tokens]))
    after = len(shared_prefix([one.tokens[start:][::-1], other.tokens[start:][::-1]]))
    start = max(1, start)  # the first token is an attention sink, which is never erased
    ends = [len(row.tokens) - after for row in (one, other)]
    spans = [[range(start, end) for end in ends]] if min(ends) > start else []
    if after:
        spans.append([range(max(1, end), end + min(after, ERASE.following_tokens)) for end in ends])
    elif not spans:  # one side only adds to the other's end
        spans.append([range(max(1, end - 1), end) for end in ends])
    for sides in filter(all, spans):
        for row, span in zip((one, other), sides, strict=True):
            yield Example(row.tokens[: span.stop], span.start, weight=1 / len(span))


def _ordinary_states(reader: Reader, layers: list[int]) -> Tensor:
    """Of the tokens of some ordinary text: `[layers, tokens, width]`."""
    rows = reader.encoder.encode_cut([reader.encoder.render(text) for text in passages("training")])
    ids, mask = pad_rows([row.tokens for row in rows], left=False)
    by_layer = reader.runner.states(layers, ids, attention_mask=mask)
    states = torch.stack([by_layer[layer].cpu()[:, 1:][mask[:, 1:] > 0] for layer in layers]).float()
    check_finite(states)
    return states


def _eraser(ones: Tensor, others: Tensor, ordinary: Tensor, rank: int | None) -> Eraser:
    """LEACE (Belrose et al., arXiv 2306.03819), for the directions in which the two sides' states differ.

    The work is done on standardised states. In raw ones, a few huge dimensions that all text needs would be erased too.
    """
    midpoints = (ones + others) / 2
    background = torch.cat([ordinary, midpoints])
    spread = background.std(0)
    spread = spread.clamp_min(ERASE.least_spread * spread.median() + 1e-12)
    directions = _agreed_directions((ones - others) / spread, rank)
    reads = _whitened(directions, (background - background.mean(0)) / spread)
    reads = (
        torch.linalg.solve(reads @ directions.T, reads) / spread
    )  # so that each reads 1 of its own and 0 of the rest
    return Eraser(reads, directions * spread, reads @ midpoints.mean(0))


def _agreed_directions(differences: Tensor, rank: int | None) -> Tensor:
    """Orthonormal rows, the most agreed on first. Each points towards the first side."""
    floor = ERASE.least_difference * differences.norm(dim=1).max().item() + 1e-12
    _, sizes, directions = torch.linalg.svd(normalize(differences, dim=1, eps=floor), full_matrices=False)
    if rank is None:
        agreeing = sizes.square()  # roughly, the number of examples that point that way
        least = max(min(ERASE.least_agreeing, len(differences) / 8), agreeing[0].item() * ERASE.least_share_of_first)
        rank = min(max(1, int((agreeing >= least).sum())), ERASE.most_rank)
    kept = directions[:rank]
    return torch.where((kept @ differences.mean(0))[:, None] < 0, -kept, kept)


def _whitened(rows: Tensor, states: Tensor) -> Tensor:
    """`rows` times the inverse of the states' covariance plus a ridge, by Woodbury's identity, and up to a factor."""
    gram = states @ states.T + ERASE.ridge * len(states) * torch.eye(len(states))
    solved: Tensor = torch.linalg.solve(gram, states @ rows.T)
    return rows - solved.T @ states
