"""A data set as training and evaluation use it: texts, pairs or questions, split into parts that never overlap."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from steerwrap.data.records import is_pair, items_of, pairs_in, texts_in
from steerwrap.data.texts import Question, is_reply, letter_end, shared_length
from steerwrap.data.tokens import Encoder
from vector_hub import SteeringError

LEAST_ITEMS = 4
_OPENING_CHARACTERS = 160


@dataclass(frozen=True)
class Dataset:
    kind: Literal["texts", "pairs", "questions"]
    items: list[Any]

    @classmethod
    def of(cls, data: Iterable[object]) -> Dataset:
        items = list(items_of(data))
        if items and is_pair(items[0]):
            pairs = list(pairs_in(items))
            if len({type(pair) for pair in pairs}) > 1:
                raise SteeringError("The data mixes pairs with A/B questions. Use one kind at a time.")
            return cls("questions" if isinstance(pairs[0], Question) else "pairs", pairs)
        if not (texts := list(texts_in(items))):
            raise SteeringError("The data is empty: it has no texts, or only blank ones.")
        return cls("texts", texts)

    @property
    def ends_in_replies(self) -> bool:
        """Whether every text, or every side of a pair, is a chat that ends with the assistant's turn."""
        texts = self.items if self.kind == "texts" else [side for item in self.items for side in item]
        return all(map(is_reply, texts))

    def distinct(self) -> Dataset:
        """Without repeats, and with enough items left to learn from."""
        items = sorted({repr(item): item for item in self.items}.values(), key=repr)
        if len(items) < LEAST_ITEMS:
            raise SteeringError(f"This takes {LEAST_ITEMS} or more different items, not {len(items)}.")
        return Dataset(self.kind, items)

    def split(self, share: float, most: int, seed: int) -> tuple[Dataset, Dataset]:
        """The rest, and a held-out part of up to `most` items. Repeats are dropped, or they would leak across."""
        items = self.distinct().items
        random.Random(seed).shuffle(items)
        held = min(most, max(2, round(share * len(items))))
        return Dataset(self.kind, items[held:]), Dataset(self.kind, items[:held])

    def sample(self, most: int, seed: int) -> Dataset:
        """Up to `most` items. Like `split`, it doesn't depend on the order in which they were given."""
        items = sorted(self.items, key=repr)
        return Dataset(self.kind, items if len(items) <= most else random.Random(seed).sample(items, most))

    def openings(self) -> Dataset:
        """The same items, with plain texts shortened to their first sentence or two."""
        return Dataset(
            self.kind, [item[:_OPENING_CHARACTERS] if isinstance(item, str) else item for item in self.items]
        )


def option_tokens(
    encoder: Encoder, questions: Sequence[tuple[str, Sequence[str]]], end: Callable[[str], int] = len
) -> tuple[list[list[int]], list[list[int]]]:
    """For each question with its answers: its tokens up to where the answers part, and each one's token there.

    `end` gives the number of an answer's characters that count.
    """
    rendered = [encoder.render_answer(q, a, end(a)) for q, answers in questions for a in answers]
    rows = iter(encoder.encode_whole(rendered))
    prompts, letters = [], []
    for question, answers in questions:
        own = [next(rows).tokens for _ in answers]
        shared = shared_length(own)
        prompts.append(own[0][:shared])
        letters.append([row[shared] for row in own if len(row) > shared])
        if len(set(letters[-1])) < len(answers):
            raise SteeringError(
                f"The tokenizer can't tell the options {list(answers)} apart: they start with identical tokens "
                f"after {question[:60]!r}."
            )
    return prompts, letters


def answer_tokens(encoder: Encoder, questions: Sequence[Question]) -> tuple[list[list[int]], list[list[int]]]:
    return option_tokens(encoder, [(question, answers) for question, *answers in questions], letter_end)
