"""Each candidate writes from the same prompts and random draws, and the unsteered model reads the result."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.data.dataset import Dataset, answer_tokens
from steerwrap.data.prompts import instructed, openings, varied_requests
from steerwrap.data.texts import Text
from steerwrap.data.tokens import chunks
from steerwrap.display.progress import progress
from steerwrap.evaluation.answers import Asking
from steerwrap.evaluation.decoding import Steering
from steerwrap.evaluation.likeness import Likeness
from steerwrap.evaluation.logprobs import option_logprobs
from steerwrap.evaluation.measures import Score, checked_scores, kl_divergence, repetition
from steerwrap.evaluation.replies import predict_replies
from steerwrap.evaluation.sampling import TOP_K, neutral_texts, sample, sample_replies, uniform_draws
from steerwrap.extraction.reader import Reader
from steerwrap.runtime.runner import Candidate
from vector_hub import SteeringError

_ROWS_WRITTEN_AT_ONCE = 96
_NEUTRAL_TEXTS, _NEUTRAL_LENGTH = 16, 32

Rows = list[list[int]]


class Samples(NamedTuple):
    """For each candidate, one value a sample. With A/B data, `effect` has one a question."""

    effect: Tensor
    loss: Tensor
    repetition: Tensor
    texts: list[list[str]]


@dataclass
class Evaluator:
    """The effect is measured by the first that is given of `score`, `data` and `instruction`."""

    reader: Reader
    _: KW_ONLY
    seed: int
    data: Dataset | None = None
    score: Score | None = None
    instruction: str | None = None
    prompts: Sequence[Text] | None = None
    new_tokens: int = 32

    def __post_init__(self) -> None:
        self.reader.require_decoder_only("Evaluation")
        self.runner, self.encoder = self.reader.runner, self.reader.encoder
        self.tokenizer = self.encoder.tokenizer
        self._prompts: Sequence[Text] = self.prompts or (varied_requests() if self.encoder.has_template else openings())

    @property
    def asks_questions(self) -> bool:
        return self.score is None and self.data is not None and self.data.kind == "questions"

    @cached_property
    def neutral(self) -> Rows:
        return neutral_texts(self.reader, _NEUTRAL_TEXTS, _NEUTRAL_LENGTH, seed=self.seed)

    @cached_property
    def _likeness(self) -> Likeness | None:
        if self.score is not None or self.data is None or self.asks_questions:
            return None
        return Likeness.of(self.reader, self.data.sample(64, self.seed), self.neutral)

    def run(self, askings: Sequence[Asking], samples: range, questions: slice = slice(None)) -> Samples:
        """Sample n has the same prompt and the same random draws for every asking."""
        texts = [self._prompts[n % len(self._prompts)] for n in samples]
        draws = torch.cat([uniform_draws(self.new_tokens, 1, self.seed * 2**20 + n + 1) for n in samples], 1)
        written = self._write_all(askings, texts, draws)
        shape, prompts = (len(askings), len(samples)), self._encode(texts) * len(askings)
        logprobs = self._mean_logprobs(prompts, written)
        decoded = self.tokenizer.batch_decode(written, skip_special_tokens=True)
        if self.score is not None:
            effect = checked_scores(self.score, decoded).view(shape)
        elif self.asks_questions:
            effect = self._matching_probability(askings, questions)
        elif self._likeness is not None:
            effect = self._likeness.of_replies(self.reader, prompts, written).view(shape)
        elif self.instruction:
            prompted = [instructed(self.encoder.template, text, self.instruction, "both") for text in texts]
            effect = (self._mean_logprobs(self._encode(prompted) * len(askings), written) - logprobs).view(shape)
        else:
            effect = torch.zeros(shape)
        repetitions = torch.tensor(list(map(repetition, written))).view(shape)
        return Samples(effect, -logprobs.view(shape), repetitions, list(chunks(decoded, len(samples))))

    def write(self, prompts: Rows, draws: Tensor, steering: Steering) -> Rows:
        """Continuations of the full length, since none of their tokens is a special one."""
        banned = self.tokenizer.all_special_ids
        return sample(self.reader, prompts, draws, top_k=TOP_K, banned=banned, steering=steering)

    def _write_all(self, askings: Sequence[Asking], texts: list[Text], draws: Tensor) -> Rows:
        """One asking's samples after another's. A reply to a chat is free to end."""
        given = [self._encode([asking.prompt(self.reader, text) for text in texts]) for asking in askings]
        cells = list(product(range(len(askings)), range(len(texts))))
        written: dict[tuple[int, int], list[int]] = {}
        for is_chat in {not isinstance(text, str) for text in texts}:
            rows = [(who, which) for who, which in cells if isinstance(texts[which], str) != is_chat]
            rows.sort(key=lambda row: len(given[row[0]][row[1]]))  # short prompts would be padded to the longest
            batches = math.ceil(len(rows) / _ROWS_WRITTEN_AT_ONCE)
            for chunk in progress("Writing samples", chunks(rows, math.ceil(len(rows) / batches)), total=batches):
                prompts = [given[who][which] for who, which in chunk]
                own_draws = draws[:, [which for _, which in chunk]]
                steering = [askings[who].vector for who, _ in chunk]
                if is_chat:
                    new = sample_replies(self.reader, prompts, own_draws, steering=steering)
                else:
                    new = self.write(prompts, own_draws, steering)
                written.update(zip(chunk, new, strict=True))
        return [written[cell] for cell in cells]

    def drift(self, candidates: Sequence[Candidate], texts: int = 8) -> Tensor:
        """`[candidates, texts]`: the mean KL(unsteered ‖ steered) over the second half of each neutral text."""
        ids = torch.tensor(self.neutral[:texts])
        length, half = ids.shape[1], ids.shape[1] // 2
        position_ids = torch.arange(length).expand_as(ids)
        prompt_lengths = torch.full((len(ids), 1), length - half)

        def logits(candidate: Candidate) -> Tensor:
            opened = candidate and candidate.replace(gate=None)  # neutral text has no turn for a gate to read
            with self.runner.steering(self.runner.plan([opened]), position_ids, prompt_lengths):
                return self.runner.logits(ids, last=half)

        plain = logits(None)
        steered = (plain if candidate is None else logits(candidate) for candidate in candidates)
        return torch.stack([kl_divergence(plain, each).mean(1).cpu() for each in steered])

    def prompt_drift(self, instruction: str, texts: int = 8) -> Tensor:
        """As `drift`, for an instruction that stands before each neutral text."""
        ids = torch.tensor(self.neutral[:texts])
        (prefix,) = self.encoder.encode_prompts([instructed(self.encoder.template, "", instruction, "user")])
        prompted = torch.cat([torch.tensor(prefix).expand(len(ids), -1), ids[:, len(self.encoder.leading_tokens) :]], 1)
        plain, steered = (self.runner.logits(each, last=ids.shape[1] // 2) for each in (ids, prompted))
        return kl_divergence(plain, steered).mean(1).cpu()

    def _encode(self, prompts: list[Text]) -> Rows:
        rows = self.encoder.encode_prompts(prompts)
        if max(map(len, rows)) + self.new_tokens > (self.runner.decoder.context or torch.inf):
            raise SteeringError("A prompt and new_tokens come to more than the model's context. Shorten one.")
        return rows

    def _mean_logprobs(self, prompts: Rows, written: Rows) -> Tensor:
        return torch.stack([each.logprobs.mean() for each in predict_replies(self.reader, prompts, written)])

    def _matching_probability(self, askings: Sequence[Asking], which: slice) -> Tensor:
        questions = self.data.items[which] if self.data else []
        if not questions:
            return torch.empty(len(askings), 0)
        found: dict[Asking, Tensor] = {}
        for wording in {asking._replace(vector=None) for asking in askings}:
            alike = [asking for asking in askings if asking._replace(vector=None) == wording]
            asked = [each._replace(question=wording.prompt(self.reader, each.question)) for each in questions]
            logprobs = option_logprobs(
                self.runner, *answer_tokens(self.encoder, asked), [each.vector for each in alike]
            )
            found.update(zip(alike, logprobs.softmax(-1)[..., 0], strict=True))
        return torch.stack([found[asking] for asking in askings])
