"""Works out which token ids mark a user's turn in a chat template."""

from steerwrap.data.texts import Chat, message
from steerwrap.data.tokens import Encoder, shared_prefix
from vector_hub import SteeringError
from vector_hub.config import Turn

_FIRST = [message("user", "Hello")]
_LATER = [message("user", "Hi"), message("assistant", "Yes"), *_FIRST]


def user_turn(encoder: Encoder) -> Turn:
    if not encoder.has_template:
        return Turn()
    special = set(encoder.tokenizer.get_added_vocab().values())
    (first, _), (later, after) = (_around_content(encoder, chat) for chat in (_FIRST, _LATER))
    before = shared_prefix([first[::-1], later[::-1]])[::-1]
    # White space is left out of both markers, since a tokenizer may merge it with the content.
    gap = _leading_spaces(encoder, before[::-1])
    before, after = before[: len(before) - gap], after[_leading_spaces(encoder, after) :]
    after = after[: len(after) - _leading_spaces(encoder, after[::-1])]
    # The shortest marker that opens with a special token and no other turn, so that plain text can't pass for it.
    suffixes = [before[index:] for index in reversed(range(len(before))) if before[index] in special] + [before]
    start = next((each for each in suffixes if each and _count(each, later + after) == 2), None)
    end = next((after[: index + 1] for index, token in enumerate(after) if token in special), after)
    if start is None or not end:
        raise SteeringError("This chat template has no tokens that mark a user's turn, so a probe can't find it.")
    return Turn(tuple(start), gap, tuple(end))


def _around_content(encoder: Encoder, chat: Chat) -> tuple[list[int], list[int]]:
    """The prompt's tokens before its final message's content, and after it."""
    content, whole = encoder.encode([encoder.render(chat), encoder.render_prompt(chat)])
    return whole.tokens[: content.start], whole.tokens[len(content.tokens) :]


def _leading_spaces(encoder: Encoder, tokens: list[int]) -> int:
    pieces = (str(encoder.tokenizer.decode([token])) for token in tokens)
    return next((index for index, piece in enumerate(pieces) if piece.strip()), len(tokens))


def _count(marker: list[int], tokens: list[int]) -> int:
    return sum(tokens[index : index + len(marker)] == marker for index in range(len(tokens)))
