"""Each candidate writes from the same prompts and random draws, and the unsteered model reads the result."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.activations.reader import Reader
from steerwrap.data.dataset import Dataset, answer_tokens
from steerwrap.data.prompts import instructed, neutral_prompts
from steerwrap.data.texts import Text
from steerwrap.data.tokens import chunks, pad_rows, padding_inputs
from steerwrap.display.progress import progress
from steerwrap.evaluation.decoding import Steering
from steerwrap.evaluation.likeness import Likeness
from steerwrap.evaluation.logprobs import option_logprobs
from steerwrap.evaluation.measures import Score, checked_scores, kl_divergence, repetition
from steerwrap.evaluation.sampling import TOP_K, neutral_texts, sample, uniform_draws
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.replica import hooked
from steerwrap.runtime.runner import Candidate
from vector_hub import SteeringError

_ROWS_WRITTEN_AT_ONCE = 96
_TOKENS_READ_AT_ONCE = 512  # each becomes a whole vocabulary of logits
_NEUTRAL_TEXTS, _NEUTRAL_LENGTH = 16, 32


class Samples(NamedTuple):
    """For each candidate, one value a sample. With A/B data, `effect` has one a question."""

    effect: Tensor
    loss: Tensor
    repetition: Tensor
    texts: list[list[str]]


@dataclass
class Evaluator:
    reader: Reader
    _: KW_ONLY
    seed: int
    data: Dataset | None = None
    score: Score | None = None
    prompts: Sequence[Text] | None = None
    new_tokens: int = 32

    def __post_init__(self) -> None:
        self.runner, self.encoder = self.reader.runner, self.reader.encoder
        self.tokenizer = self.encoder.tokenizer
        if self.runner.decoder.is_encoder_decoder:
            raise UnsupportedModelError(f"Evaluation needs a decoder-only model, not {self.runner.decoder.name}.")
        self._prompts = neutral_prompts(self.encoder.has_template) if self.prompts is None else self.prompts

    @property
    def asks_questions(self) -> bool:
        return self.score is None and self.data is not None and self.data.kind == "questions"

    @cached_property
    def neutral(self) -> list[list[int]]:
        return neutral_texts(self.reader, _NEUTRAL_TEXTS, _NEUTRAL_LENGTH, seed=self.seed)

    @cached_property
    def _likeness(self) -> Likeness | None:
        if self.score is not None or self.data is None or self.asks_questions:
            return None
        return Likeness.of(self.reader, self.data.sample(64, self.seed), self.neutral)

    def run(
        self, candidates: Sequence[Candidate], samples: range, questions: slice = slice(None), instruction: str = ""
    ) -> Samples:
        """Sample n has the same prompt and the same random draws for every candidate."""
        texts = [self._prompts[n % len(self._prompts)] for n in samples]
        prompts = self._encode(texts)
        given = self._encode([instructed(text, instruction) for text in texts]) if instruction else prompts
        draws = torch.cat([uniform_draws(self.new_tokens, 1, self.seed * 2**20 + n + 1) for n in samples], 1)
        shape = (len(candidates), len(samples))
        written = torch.empty(*shape, self.new_tokens, dtype=torch.long)
        loss, effect = torch.empty(shape), torch.zeros(shape)

        # Rows of like length go together, since short prompts would be padded to the longest.
        rows = sorted(product(*map(range, shape)), key=lambda row: len(given[row[1]]))
        batches = math.ceil(len(rows) / _ROWS_WRITTEN_AT_ONCE)
        for chunk in progress("Writing samples", chunks(rows, math.ceil(len(rows) / batches)), total=batches):
            who, which = map(list, zip(*chunk, strict=True))
            new = self.write([given[n] for n in which], draws[:, which], [candidates[n] for n in who])
            written[who, which] = torch.tensor(new)
            loss[who, which], effect[who, which] = self._read([prompts[n] for n in which], new)

        decoded = [self.tokenizer.batch_decode(tokens) for tokens in written]
        if self.score is not None:
            effect = checked_scores(self.score, [text for each in decoded for text in each]).view(shape)
        elif self.asks_questions:
            effect = self._matching_probability(candidates, questions, instruction)
        repetitions = torch.tensor([[repetition(tokens) for tokens in each] for each in written.tolist()])
        return Samples(effect, loss, repetitions, decoded)

    def write(self, prompts: list[list[int]], draws: Tensor, steering: Steering) -> list[list[int]]:
        """Each prompt's new tokens. None is a special one, so every sample has the same length."""
        banned = self.tokenizer.all_special_ids
        return sample(self.reader, prompts, draws, top_k=TOP_K, banned=banned, steering=steering)

    def drift(self, candidates: Sequence[Candidate], texts: int = 8) -> Tensor:
        """`[candidates, texts]`: the mean KL(unsteered ‖ steered) over the second half of each neutral text."""
        ids = torch.tensor(self.neutral[:texts])
        length, half = ids.shape[1], ids.shape[1] // 2
        position_ids = torch.arange(length).expand_as(ids)
        prompt_lengths = torch.full((len(ids), 1), length - half)

        def logits(candidate: Candidate) -> Tensor:
            with self.runner.steering(self.runner.plan([candidate]), position_ids, prompt_lengths):
                return self.runner.logits(ids, last=half)

        plain = logits(None)
        steered = (plain if candidate is None else logits(candidate) for candidate in candidates)
        return torch.stack([kl_divergence(plain, each).mean(1).cpu() for each in steered])

    def prompt_drift(self, instruction: str, texts: int = 8) -> Tensor:
        """As `drift`, for an instruction that stands before each neutral text."""
        ids = torch.tensor(self.neutral[:texts])
        (prefix,) = self.encoder.encode_prompts([instructed("", instruction)])
        prompted = torch.cat([torch.tensor(prefix).expand(len(ids), -1), ids[:, len(self.encoder.leading_tokens) :]], 1)
        plain, steered = (self.runner.logits(each, last=ids.shape[1] // 2) for each in (ids, prompted))
        return kl_divergence(plain, steered).mean(1).cpu()

    def _encode(self, prompts: list[Text]) -> list[list[int]]:
        rows = self.encoder.encode_prompts(prompts)
        if max(map(len, rows)) + self.new_tokens > (self.runner.decoder.context or torch.inf):
            raise SteeringError("A prompt and new_tokens come to more than the model's context. Shorten one.")
        return rows

    def _read(self, prompts: list[list[int]], written: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Each sample's loss under the unsteered model, and its likeness to the data."""
        count, likeness = self.new_tokens, self._likeness
        losses, effects = [], []
        hooks = {}
        if likeness is not None:
            block = self.runner.decoder.blocks[likeness.layer]
            hooks[block] = lambda hidden: effects.append(likeness(hidden[:, -count:]))
        for chunk in chunks(zip(prompts, written, strict=True), max(1, _TOKENS_READ_AT_ONCE // count)):
            ids, mask = pad_rows([prompt + new for prompt, new in chunk], left=True)
            with hooked(hooks):
                logits = self.runner.logits(ids[:, :-1], last=count, **padding_inputs(mask[:, :-1]))
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            losses.append(-logprobs.gather(2, ids[:, -count:, None].to(logprobs.device)).mean((1, 2)).cpu())
        return torch.cat(losses), torch.cat(effects).cpu() if effects else torch.zeros(len(prompts))

    def _matching_probability(self, candidates: Sequence[Candidate], which: slice, instruction: str) -> Tensor:
        questions = self.data.items[which] if self.data else []
        if not questions:
            return torch.empty(len(candidates), 0)
        if instruction:
            questions = [each._replace(question=instructed(each.question, instruction)) for each in questions]
        return option_logprobs(self.runner, *answer_tokens(self.encoder, questions), candidates).softmax(-1)[..., 0]
