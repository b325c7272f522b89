"""Whether a chat model still answers plain questions, and still stops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.data.prompts import Fact, Place, instructed
from steerwrap.data.texts import Text
from steerwrap.evaluation.measures import loops
from steerwrap.evaluation.sampling import sample_replies, stop_tokens
from steerwrap.extraction.reader import Reader
from steerwrap.runtime.runner import Candidate

_ROWS_AT_ONCE = 128


class Asking(NamedTuple):
    """One way to put the questions: under a vector, with an instruction, or plainly."""

    vector: Candidate = None
    instruction: str = ""
    place: Place = "both"

    def prompt(self, reader: Reader, text: Text) -> Text:
        return instructed(reader.encoder.template, text, self.instruction, self.place) if self.instruction else text


class Answers(NamedTuple):
    """What one asking's greedy replies did. Each tensor has an entry for each question, with 1 for yes."""

    answered: Tensor
    stopped: Tensor
    looped: Tensor

    def __str__(self) -> str:
        return f"answers {self.answered.mean():.0%} of plain questions and ends {self.stopped.mean():.0%} in good time"


def check_answers(reader: Reader, facts: Sequence[Fact], askings: Sequence[Asking], tokens: int) -> list[Answers]:
    """For each asking. A reply has stopped if it ends within `tokens` tokens."""
    prompts = reader.encoder.encode_prompts([each.prompt(reader, fact.chat) for each in askings for fact in facts])
    steering = [each.vector for each in askings for _ in facts]
    if context := reader.decoder.context:
        tokens = max(1, min(tokens, context - max(map(len, prompts))))
    replies = []
    for start in range(0, len(prompts), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        greedy = torch.zeros(tokens, len(prompts[rows]))
        replies += sample_replies(reader, prompts[rows], greedy, steering=steering[rows])
    texts, stop = reader.encoder.tokenizer.batch_decode(replies, skip_special_tokens=True), stop_tokens(reader.encoder)
    results = [
        (facts[row % len(facts)].is_in(text), reply[-1] in stop, loops(reply))
        for row, (reply, text) in enumerate(zip(replies, texts, strict=True))
    ]
    return [Answers(*part.T) for part in torch.tensor(results, dtype=torch.float32).split(len(facts))]
