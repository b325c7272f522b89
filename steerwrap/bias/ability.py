"""What steering costs in general ability: loss on ordinary text, and plain questions answered."""

from collections.abc import Sequence

import torch

from steerwrap.data.prompts import facts, passages
from steerwrap.data.tokens import pad_rows
from steerwrap.evaluation.answers import Asking, check_answers
from steerwrap.extraction.reader import Reader
from steerwrap.runtime.positions import position_ids_of
from steerwrap.runtime.runner import Candidate

_ANSWER_TOKENS = 24


def text_loss(reader: Reader, texts: Sequence[str], candidate: Candidate) -> float:
    """In nats a token. The first token of each text stands as its prompt, and any gate is taken to be open."""
    runner = reader.runner
    rows = reader.encoder.encode_cut([reader.encoder.render(text) for text in texts])
    ids, mask = pad_rows([row.tokens for row in rows], left=False)
    plan = runner.plan([candidate and candidate.replace(gate=None)])
    is_by_index = candidate is not None and isinstance(candidate.positions, tuple)
    prompt_lengths = mask.sum(1, keepdim=True) if is_by_index else torch.ones_like(ids[:, :1])
    with runner.steering(plan, position_ids_of(mask), prompt_lengths):
        logits = runner.logits(ids, last=ids.shape[1], attention_mask=mask)
    targets = ids.masked_fill(mask == 0, -100)[:, 1:].to(logits.device)
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten()).item()


def general_ability(reader: Reader, asking: Asking) -> dict[str, float | None]:
    """Only a chat model is asked the questions. An instruction has no loss, since it doesn't stand before the text."""
    loss = None if asking.instruction else text_loss(reader, passages("evaluation"), asking.vector)
    if not reader.is_chat_model:
        return {"loss": loss, "answered": None}
    (answers,) = check_answers(reader, facts("evaluation"), [asking], _ANSWER_TOKENS)
    return {"loss": loss, "answered": answers.answered.mean().item()}
