"""What `fit` minimises. An objective turns a batch of items into a loss, as a function of the shifts."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from steerwrap.extraction.calibration import added
from steerwrap.extraction.tokens import chunks
from steerwrap.sampling import masked, neutral_texts, pad, uniform_draws
from steerwrap.tuning.data import Data, answer_tokens
from steerwrap.tuning.prompts import answered_questions, open_requests
from steerwrap.tuning.spans import SPAN, Span, Spans, pair_spans, text_span
from steerwrap.tuning.trial import Trial

Shifts = Mapping[int, Tensor]
Loss = Callable[[Shifts], Tensor]

# Beside the data's own loss, in nats a token. They were chosen by generated text, on GPT-2 and SmolLM2.
_FLUENCY_WEIGHT, _TOPIC_WEIGHT, _ANSWER_WEIGHT = 1.5, 5.0, 2.0
_REPEATED_TOKEN_COST, _REPEATED_PAIR_COST = 10.0, 40.0
_OWN_SHARE = 0.5  # of the expected cost, taken on the steered model's own text
_OWN_ROWS, _OWN_STEPS, _OWN_TOKENS, _OPENING = 4, 6, 26, 3  # rows a step, for steps at once
_LIKELIEST, _COUNTED_TEXTS, _ANSWERS = 256, 48, 3
_RARE = 2e-5  # a token this rare on both sides says nothing


class Choosing:
    """For A/B questions. Even rows add the vector and want the matching letter; odd rows subtract it."""

    batch_size = 8

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def loss_on(self, data: Data, current: Shifts | None = None) -> Loss:
        probe, (prompts, letters) = self.trial.probe, answer_tokens(self.trial.encoder, data.items)
        ids, mask = pad(prompts, left=True)
        signs = 1 - 2 * (torch.arange(len(prompts)) % 2)[:, None, None]
        wanted = torch.tensor([pair[row % 2] for row, pair in enumerate(letters)])

        def loss(shifts: Shifts) -> Tensor:
            with added(probe, {layer: signs * shift for layer, shift in shifts.items()}):
                logits = probe.logits_of(probe.forward(ids, logits_to_keep=1, **masked(mask)))[:, -1]
            return cross_entropy(logits.float(), wanted.to(logits.device))

        return loss


class Writing:
    """For texts and pairs: their loss, plus the expected cost of the steered model's next token.

    The texts' likelihood alone buys the topic at a steep price in fluency. So a token costs the unsteered
    model's surprise at it, more if it repeats one, and less if it's typical of the data. The cost is also
    taken on text that the steered model writes itself, which is where it would drift and loop.
    """

    def __init__(self, trial: Trial, training: Data, luck: random.Random) -> None:
        self.trial, self.luck = trial, luck
        self.batch_size = 8 if training.kind == "texts" else 5
        wanted, unwanted = self._sides(training.sample(_COUNTED_TEXTS, trial.seed))
        neutral = neutral_texts(trial.probe, trial.tokenizer, _COUNTED_TEXTS, SPAN, seed=trial.seed)
        ordinary = unwanted or [Span(tokens, min(2, len(tokens) - 1)) for tokens in neutral]
        ratio = (self._usage(wanted, 0.3) + _RARE) / (self._usage(ordinary, 0.3 * bool(unwanted)) + _RARE)
        self.bonus = _TOPIC_WEIGHT * (ratio.log() - 1).clamp(0, 2)  # [vocabulary]
        self.prompts = [[tokens[:_OPENING] for tokens in neutral]]  # a list of each kind
        if (encoder := trial.encoder).has_template:
            self.prompts.append(encoder.encode([encoder.render_prompt(r) for r in open_requests(held_out=False)]))
        self._own_text: list[list[Span]] = []

    def loss_on(self, data: Data, current: Shifts | None = None) -> Loss:
        """Given the `current` shifts, the loss also covers text written under them."""
        wanted, unwanted = self._sides(data)
        terms = [self._data_term(wanted, unwanted)]
        if current is not None:
            terms.append(self._own_text_term(current))
            if self.trial.encoder.has_template and data.kind == "texts" and isinstance(data.items[0], str):
                terms.append(self._answers_term(data.items))
        return lambda shifts: torch.stack([term(shifts) for term in terms]).sum()

    def _data_term(self, wanted: list[Span], unwanted: list[Span]) -> Loss:
        measure = self._measure([*wanted, *unwanted])

        def term(shifts: Shifts) -> Tensor:
            (gains, other_gains), (costs, _) = (part.split([len(wanted), len(unwanted)]) for part in measure(shifts))
            preference = softplus(other_gains - gains).mean() if unwanted else 0
            return torch.mean((1 - _OWN_SHARE) * costs - gains) + preference

        return term

    def _own_text_term(self, current: Shifts) -> Loss:
        if not self._own_text:  # decoding costs little more for several steps' rows than for one's
            prompts = [self.luck.choice(kind) for kind in islice(cycle(self.prompts), _OWN_ROWS * _OWN_STEPS)]
            draws = uniform_draws(_OWN_TOKENS, len(prompts), self.luck.getrandbits(32))
            with added(self.trial.probe, current):
                written = self.trial.write(prompts, draws).tolist()
            spans = (Span(prompt + new, len(prompt)) for prompt, new in zip(prompts, written, strict=True))
            self._own_text = list(chunks(spans, _OWN_ROWS))
        measure = self._measure(self._own_text.pop())
        return lambda shifts: _OWN_SHARE * measure(shifts)[1].mean()

    def _answers_term(self, texts: list[str]) -> Loss:
        """Trained on bare texts alone, a chat model writes them whatever it is asked. So some follow an answer."""
        answers = zip(self.luck.sample(answered_questions(held_out=False), _ANSWERS), texts, strict=False)
        chats = [[q, a | {"content": f"{a['content']} {text[:30]}"}] for (q, a), text in answers]
        batch = Spans(self.trial.probe, [text_span(self.trial.encoder, chat, self.luck) for chat in chats])

        def term(shifts: Shifts) -> Tensor:
            with added(batch.probe, shifts):
                return _ANSWER_WEIGHT * cross_entropy(batch.logits().float(), batch.targets[:, 0])

        return term

    def _measure(self, spans: Sequence[Span]) -> Callable[[Shifts], tuple[Tensor, Tensor]]:
        """Gives each span's gain in log-probability over the unsteered model, and its expected cost, a token."""
        batch = Spans(self.trial.probe, spans)
        plain = batch.logits().log_softmax(-1, dtype=torch.float32).clamp_min_(-1e4)

        def measure(shifts: Shifts) -> tuple[Tensor, Tensor]:
            with added(batch.probe, shifts):
                steered = batch.logits().log_softmax(-1, dtype=torch.float32)
            # Sampling cuts the tail off, and a cost on it would only cool the model down.
            tokens = steered.detach().topk(min(_LIKELIEST, steered.shape[1])).indices
            logprobs = steered.gather(1, torch.cat([batch.targets, tokens], 1))
            uses, pair_uses = batch.uses(tokens)
            costs = _REPEATED_TOKEN_COST * uses + _REPEATED_PAIR_COST * pair_uses - self.bonus[tokens] * (1 - uses)
            costs -= _FLUENCY_WEIGHT * plain.gather(1, tokens)
            gains = logprobs[:, 0] - plain.gather(1, batch.targets)[:, 0]
            return batch.means(gains), batch.means((logprobs[:, 1:].softmax(1) * costs).sum(1))

        return measure

    def _sides(self, data: Data) -> tuple[list[Span], list[Span]]:
        if data.kind == "texts":
            return [text_span(self.trial.encoder, text, self.luck) for text in data.items], []
        positives, negatives = zip(*(pair_spans(self.trial.encoder, pair) for pair in data.items), strict=True)
        return list(positives), list(negatives)

    def _usage(self, spans: list[Span], counted: float) -> Tensor:
        """Each token's share of these spans: `counted` by its occurrences, and the rest by the model's expectation.

        A few dozen sentences hold few of a topic's words, but make the model expect the others.
        """
        sums = []
        for batch in (Spans(self.trial.probe, part) for part in chunks(spans, 16)):
            expected = (1 - counted) * batch.logits().softmax(-1, dtype=torch.float32).sum(0)
            sums.append(expected + counted * batch.targets[:, 0].bincount(minlength=len(expected)))
        return torch.nn.functional.normalize(torch.stack(sums).sum(0), p=1, dim=0)
