"""What `fit` minimises. Each objective turns items into examples, and a batch of them into a loss."""

import random
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from steerwrap.extraction.calibration import added
from steerwrap.extraction.records import Text
from steerwrap.extraction.tokens import Encoder
from steerwrap.probing import Probe
from steerwrap.sampling import leading_tokens, masked, pad
from steerwrap.tuning.data import Data, answer_tokens
from steerwrap.tuning.prompts import answered_questions
from vector_hub import SteeringError

Shifts = Mapping[int, Tensor]
Loss = Callable[[Shifts], Tensor]

FLUENCY_WEIGHT, REPETITION_WEIGHT = 0.8, 3.5
ANSWER_SHARE = 0.5
_SPAN = 32  # tokens scored in each text
_CONTEXT = 192  # tokens kept before them


class _Span(NamedTuple):
    tokens: list[int]
    start: int  # the first token that is scored


def batch_loss(probe: Probe, encoder: Encoder, data: Data, luck: random.Random) -> Loss:
    """The loss on these items, as a function of the shifts."""
    if data.kind == "questions":
        return _choice_loss(probe, *answer_tokens(encoder, data.items))
    if data.kind == "texts":
        if encoder.has_template and isinstance(data.items[0], str):
            return _chat_model_loss(probe, encoder, data.items, luck)
        writing = _writing_loss(probe, [_text_span(encoder, text, luck) for text in data.items])
        return lambda shifts: writing(shifts)[0]
    positives, negatives = zip(*(_pair_spans(encoder, pair) for pair in data.items), strict=True)
    positive, negative = _writing_loss(probe, positives), _writing_loss(probe, negatives)

    def loss(shifts: Shifts) -> Tensor:
        (total, gain), (_, negative_gain) = positive(shifts), negative(shifts)
        return total + softplus(negative_gain - gain).mean()

    return loss


def _chat_model_loss(probe: Probe, encoder: Encoder, texts: list[Text], luck: random.Random) -> Loss:
    """Trained on bare texts alone, a chat model writes them whatever it is asked. So some follow an answer."""
    count = max(1, len(texts) // 4)
    answers = luck.sample(answered_questions(held_out=False), count)
    chats = [[q, a | {"content": f"{a['content']} {text[:60]}"}] for (q, a), text in zip(answers, texts, strict=False)]
    bare, answered = (
        _writing_loss(probe, [_text_span(encoder, t, luck) for t in part]) for part in (texts[count:], chats)
    )
    return lambda shifts: (1 - ANSWER_SHARE) * bare(shifts)[0] + ANSWER_SHARE * answered(shifts)[0]


def _writing_loss(probe: Probe, spans: Sequence[_Span]) -> Callable[[Shifts], tuple[Tensor, Tensor]]:
    """Gives the loss, and each text's gain in log-probability a token over the unsteered model.

    The texts' likelihood alone buys the topic at a steep price in fluency. So the loss also counts the
    expected surprise of the unsteered model at the steered one's next token, and the chance of a repeat.
    """
    ids, mask = (part.to(probe.device) for part in pad([span.tokens for span in spans], left=True))
    lengths = torch.tensor([len(span.tokens) - span.start for span in spans], device=probe.device)
    count = max(1, int(lengths.max()))
    scored = torch.arange(count, 0, -1, device=probe.device) <= lengths[:, None]  # [rows, count]
    if not scored.any():
        raise SteeringError("The texts are too short to train on: they need two or more tokens.")
    inputs = masked(mask[:, :-1])
    targets = ids[:, -count:][scored][:, None]
    earlier = ids[:, None, -count - 1 : -1].expand(-1, count, -1)[scored]  # [scored tokens, count]
    is_earlier = (mask[:, None, -count - 1 : -1] * mask.new_ones(count, count).tril())[scored]

    def logprobs() -> Tensor:
        logits = probe.logits_of(probe.forward(ids[:, :-1], logits_to_keep=count, **inputs))
        return logits[:, -count:].to(probe.device)[scored].log_softmax(-1, dtype=torch.float32).clamp_min(-1e4)

    with torch.no_grad():
        plain = logprobs()

    def loss(shifts: Shifts) -> tuple[Tensor, Tensor]:
        with added(probe, shifts):
            steered = logprobs()
        chances, wanted = steered.exp(), steered.gather(1, targets)[:, 0]
        surprise, repeats = -(chances * plain).sum(1), (chances.gather(1, earlier) * is_earlier).sum(1)
        gains = wanted.new_zeros(scored.shape).masked_scatter(scored, wanted - plain.gather(1, targets)[:, 0])
        total = -wanted + FLUENCY_WEIGHT * surprise + REPETITION_WEIGHT * repeats
        return total.mean(), gains.sum(1) / lengths.clamp_min(1)

    return loss


def _choice_loss(probe: Probe, prompts: list[list[int]], letters: list[list[int]]) -> Loss:
    """Even rows add the vector and want the matching letter. Odd rows subtract it and want the other."""
    ids, mask = pad(prompts, left=True)
    inputs = masked(mask)
    signs = 1 - 2 * (torch.arange(len(prompts)) % 2)[:, None, None]
    wanted = torch.tensor([pair[row % 2] for row, pair in enumerate(letters)])

    def loss(shifts: Shifts) -> Tensor:
        with added(probe, {layer: signs * shift for layer, shift in shifts.items()}):
            logits = probe.logits_of(probe.forward(ids, logits_to_keep=1, **inputs))[:, -1]
        return cross_entropy(logits.float(), wanted.to(logits.device))

    return loss


def _text_span(encoder: Encoder, text: Text, luck: random.Random) -> _Span:
    """A chat's last message, or a stretch of a string."""
    if not isinstance(text, str):
        whole, before = encoder.encode([encoder.render(text), encoder.render(text, upto=0)])
        return _after_context(encoder, whole, len(before))
    tokens, lead = encoder.encode_cut([encoder.render(text)])[0], len(leading_tokens(encoder.tokenizer))
    skipped = luck.randint(0, max(0, len(tokens) - lead - _SPAN))
    tokens = tokens[:lead] + tokens[lead + skipped :][:_SPAN]
    return _Span(tokens, min(2, max(1, len(tokens) - 1)))  # the first token is a sink, and predicts badly


def _pair_spans(encoder: Encoder, pair: Any) -> list[_Span]:
    """Each side, from where the two part."""
    sides = encoder.encode(encoder.render_pair(pair))
    return [_after_context(encoder, side, min(len(commonprefix(sides)), len(side) - 1)) for side in sides]


def _after_context(encoder: Encoder, tokens: list[int], start: int) -> _Span:
    start = max(1, start)
    dropped = max(0, start - min(_CONTEXT, encoder.max_length - _SPAN))
    return _Span(tokens[:1] + tokens[1 + dropped : start + _SPAN], start - dropped)
