"""What `fit` minimises. An objective turns a batch of items into a loss, as a function of the shifts."""

import random
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from steerwrap.data.dataset import Dataset, answer_tokens
from steerwrap.data.prompts import answered_questions, open_requests
from steerwrap.data.tokens import chunks, pad_rows, padding_inputs
from steerwrap.evaluation.evaluator import Evaluator
from steerwrap.evaluation.sampling import neutral_texts, uniform_draws
from steerwrap.methods.config import FIT
from steerwrap.methods.spans import SPAN, Span, Spans, pair_spans, text_span
from steerwrap.methods.training import Loss, Shifts


class ChoiceObjective:
    """For A/B questions. Even rows add the vector and want the matching letter; odd rows subtract it."""

    batch_size = 8

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator

    def loss_on(self, data: Dataset, current: Shifts | None = None) -> Loss:
        runner = self.evaluator.runner
        prompts, letters = answer_tokens(self.evaluator.encoder, data.items)
        ids, mask = pad_rows(prompts, left=True)
        signs = 1 - 2 * (torch.arange(len(prompts)) % 2)[:, None, None]
        wanted = torch.tensor([pair[row % 2] for row, pair in enumerate(letters)])

        def loss(shifts: Shifts) -> Tensor:
            with runner.adding({layer: signs * shift for layer, shift in shifts.items()}):
                logits = runner.logits(ids, last=1, **padding_inputs(mask))[:, -1]
            return cross_entropy(logits.float(), wanted.to(logits.device))

        return loss


class TextObjective:
    """For texts and pairs: their loss, plus the expected cost of the steered model's next token.

    The texts' likelihood alone buys the topic at a steep price in fluency. So a token costs the unsteered
    model's surprise at it, more if it repeats one, and less if it's typical of the data. The cost is also
    taken on text that the steered model writes itself, which is where it would drift and loop.
    """

    def __init__(self, evaluator: Evaluator, training: Dataset, rng: random.Random) -> None:
        self.evaluator, self.rng = evaluator, rng
        self.batch_size = 8 if training.kind == "texts" else 5
        wanted, unwanted = self._sides(training.sample(FIT.counted_texts, evaluator.seed))
        neutral = neutral_texts(evaluator.reader, FIT.counted_texts, SPAN, seed=evaluator.seed)
        ordinary = unwanted or [Span(tokens, min(2, len(tokens) - 1)) for tokens in neutral]
        wanted_usage = self._usage(wanted, counted=0.3)
        ordinary_usage = self._usage(ordinary, counted=0.3 if unwanted else 0)
        ratio = (wanted_usage + FIT.rare_share) / (ordinary_usage + FIT.rare_share)
        self.bonus = FIT.topic_weight * (ratio.log() - 1).clamp(0, 2)  # [vocabulary]
        self.prompts = [[tokens[: FIT.own_prompt_tokens] for tokens in neutral]]  # a list of each kind
        if (encoder := evaluator.encoder).has_template:
            self.prompts.append(encoder.encode_prompts(open_requests()))
        self._own_text: list[list[Span]] = []

    def loss_on(self, data: Dataset, current: Shifts | None = None) -> Loss:
        """Given the `current` shifts, the loss also covers text written under them."""
        wanted, unwanted = self._sides(data)
        terms = [self._data_term(wanted, unwanted)]
        if current is not None:
            terms.append(self._own_text_term(current))
            if self.evaluator.encoder.has_template and data.kind == "texts" and isinstance(data.items[0], str):
                terms.append(self._answers_term(data.items))
        return lambda shifts: torch.stack([term(shifts) for term in terms]).sum()

    def _data_term(self, wanted: list[Span], unwanted: list[Span]) -> Loss:
        measure = self._measure([*wanted, *unwanted])

        def term(shifts: Shifts) -> Tensor:
            all_gains, all_costs = measure(shifts)
            gains, other_gains = all_gains.split([len(wanted), len(unwanted)])
            costs = all_costs[: len(wanted)]
            preference = softplus(other_gains - gains).mean() if unwanted else 0
            return torch.mean((1 - FIT.own_text_share) * costs - gains) + preference

        return term

    def _own_text_term(self, current: Shifts) -> Loss:
        if not self._own_text:
            kinds = islice(cycle(self.prompts), FIT.own_rows_a_step * FIT.own_steps_at_once)
            prompts = [self.rng.choice(kind) for kind in kinds]
            draws = uniform_draws(FIT.own_tokens, len(prompts), self.rng.getrandbits(32))
            written = self.evaluator.write(prompts, draws, current)
            spans = (Span(prompt + new, len(prompt)) for prompt, new in zip(prompts, written, strict=True))
            self._own_text = list(chunks(spans, FIT.own_rows_a_step))
        measure = self._measure(self._own_text.pop())
        return lambda shifts: FIT.own_text_share * measure(shifts)[1].mean()

    def _answers_term(self, texts: list[str]) -> Loss:
        """Trained on bare texts alone, a chat model writes them whatever it is asked. So some follow an answer."""
        answers = zip(self.rng.sample(answered_questions(), FIT.answers_a_step), texts, strict=False)
        chats = [[q, a | {"content": f"{a['content']} {text[:30]}"}] for (q, a), text in answers]
        batch = Spans(self.evaluator.runner, [text_span(self.evaluator.encoder, chat, self.rng) for chat in chats])

        def term(shifts: Shifts) -> Tensor:
            with batch.runner.adding(shifts):
                return FIT.answer_weight * cross_entropy(batch.logits().float(), batch.targets[:, 0])

        return term

    def _measure(self, spans: Sequence[Span]) -> Callable[[Shifts], tuple[Tensor, Tensor]]:
        """Gives each span's gain in log-probability over the unsteered model, and its expected cost, a token."""
        batch = Spans(self.evaluator.runner, spans)
        plain = batch.logits().log_softmax(-1, dtype=torch.float32).clamp_min_(-1e4)

        def measure(shifts: Shifts) -> tuple[Tensor, Tensor]:
            with batch.runner.adding(shifts):
                steered = batch.logits().log_softmax(-1, dtype=torch.float32)
            tokens = steered.detach().topk(min(FIT.likeliest_tokens, steered.shape[1])).indices
            logprobs = steered.gather(1, torch.cat([batch.targets, tokens], 1))
            uses, pair_uses = batch.uses(tokens)
            costs = FIT.repeated_token_cost * uses + FIT.repeated_pair_cost * pair_uses
            costs -= self.bonus[tokens] * (1 - uses)
            costs -= FIT.fluency_weight * plain.gather(1, tokens)
            gains = logprobs[:, 0] - plain.gather(1, batch.targets)[:, 0]
            return batch.means(gains), batch.means((logprobs[:, 1:].softmax(1) * costs).sum(1))

        return measure

    def _sides(self, data: Dataset) -> tuple[list[Span], list[Span]]:
        if data.kind == "texts":
            return [text_span(self.evaluator.encoder, text, self.rng) for text in data.items], []
        positives, negatives = zip(*(pair_spans(self.evaluator.encoder, pair) for pair in data.items), strict=True)
        return list(positives), list(negatives)

    def _usage(self, spans: list[Span], counted: float) -> Tensor:
        """Each token's share of these spans: `counted` by its occurrences, and the rest by the model's expectation.

        A few dozen sentences hold few of a topic's words, but make the model expect the others.
        """
        sums = []
        for batch in (Spans(self.evaluator.runner, part) for part in chunks(spans, 16)):
            expected = (1 - counted) * batch.logits().softmax(-1, dtype=torch.float32).sum(0)
            sums.append(expected + counted * batch.targets[:, 0].bincount(minlength=len(expected)))
        return torch.nn.functional.normalize(torch.stack(sums).sum(0), p=1, dim=0)
