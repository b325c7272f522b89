"""Finds the tokens that a probe reads, from token ids alone. Fitting, scoring, gates and vLLM all find them here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vector_hub import SteeringError
from vector_hub.config import Turn

NO_TURN = (
    "A probe can't find the user's turn in a prompt. The prompt must hold that turn, whole and not empty, in the chat "
    "template that the probe was fitted with. Tokenise it with apply_chat_template."
)


def find_turn(turn: Turn, ids: Tensor, position_ids: Tensor, prompt_lengths: Tensor) -> Tensor:
    """Marks each row's latest user turn: `[rows, tokens]`. A row that doesn't hold all of it gets no mark.

    `ids` and `position_ids` are `[rows, tokens]`, and `prompt_lengths` is `[rows, 1]`.
    """
    in_prompt = (position_ids >= 0) & (position_ids < prompt_lengths)
    if not turn.start:
        # The first token is an attention sink, so it's read only if there is no other.
        first = (prompt_lengths - turn.last).clamp_min(1).minimum(prompt_lengths - 1)
        marks = in_prompt & (position_ids >= first)
        return marks & (marks.sum(1, keepdim=True) == prompt_lengths - first)
    ids = ids.masked_fill(~in_prompt, -1)
    count = ids.shape[1]
    columns = torch.arange(count, device=ids.device)
    opening = torch.where(_occurrences(turn.start, ids), columns, -1).amax(1, keepdim=True)
    after = opening + len(turn.start)
    closing = torch.where(_occurrences(turn.end, ids) & (columns >= after), columns, count).amin(1, keepdim=True)
    return in_prompt & (opening >= 0) & (closing < count) & (columns >= after + turn.gap) & (columns < closing)


def turn_span(turn: Turn, prompt: Sequence[int]) -> range:
    """The positions of one prompt's latest user turn."""
    with torch.device("cpu"):
        (marks,) = find_turn(
            turn, torch.tensor([prompt]), torch.arange(len(prompt))[None], torch.tensor([[len(prompt)]])
        )
    if not (positions := marks.nonzero()[:, 0].tolist()):
        raise SteeringError(NO_TURN)
    return range(positions[0], positions[-1] + 1)


def _occurrences(marker: tuple[int, ...], ids: Tensor) -> Tensor:
    """Whether the marker begins at each column."""
    padded = torch.nn.functional.pad(ids, (0, len(marker)), value=-1)
    return torch.stack([padded[:, n : n + ids.shape[1]] == token for n, token in enumerate(marker)]).all(0)
