"""The one evaluation: each candidate writes from the same prompts, and the unsteered model reads the result."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerwrap.blocks import UnsupportedModelError
from steerwrap.extraction.calibration import drift
from steerwrap.extraction.records import Text
from steerwrap.extraction.tokens import Encoder, chunks
from steerwrap.probing import Probe, tapped
from steerwrap.progress import progress
from steerwrap.sampling import decode, masked, neutral_texts, pad, uniform_draws
from steerwrap.tuning.data import Data, answer_tokens
from steerwrap.tuning.likeness import Likeness
from steerwrap.tuning.prompts import instructed, neutral_prompts
from steerwrap.tuning.steered_passes import Candidate, RowSteering, option_logprobs
from vector_hub import SteeringError
from vector_hub.config import finite_number

Score = Callable[[list[str]], Any]  # one number for each text

TOP_K = 50
REPETITION_BUDGET = 0.03  # over the unsteered model's share of repeated token pairs
_ROWS_WRITTEN, _TOKENS_READ = 96, 512  # at once
_NEUTRAL_TEXTS, _NEUTRAL_LENGTH = 16, 32


class Samples(NamedTuple):
    """For each candidate, one value a sample. With A/B data, `effect` has one a question."""

    effect: Tensor
    loss: Tensor
    repetition: Tensor
    texts: list[list[str]]


@dataclass
class Trial:
    probe: Probe
    tokenizer: Any
    data: Data | None
    score: Score | None
    prompts: Sequence[Text] | None
    new_tokens: int
    seed: int

    def __post_init__(self) -> None:
        if self.probe.decoder.is_encoder_decoder:
            raise UnsupportedModelError(f"Evaluation needs a decoder-only model, not {self.probe.decoder.name}.")
        self.encoder = Encoder(self.tokenizer, self.probe.decoder)
        self.openings = neutral_prompts(self.tokenizer) if self.prompts is None else self.prompts

    @property
    def asks_questions(self) -> bool:
        return self.score is None and self.data is not None and self.data.kind == "questions"

    @cached_property
    def neutral(self) -> list[list[int]]:
        return neutral_texts(self.probe, self.tokenizer, _NEUTRAL_TEXTS, _NEUTRAL_LENGTH, seed=self.seed)

    @cached_property
    def _likeness(self) -> Likeness | None:
        if self.score is not None or self.data is None or self.asks_questions:
            return None
        return Likeness.of(self.probe, self.encoder, self.data.sample(64, self.seed), self.neutral)

    def run(
        self, candidates: Sequence[Candidate], samples: range, questions: slice = slice(None), instruction: str = ""
    ) -> Samples:
        """Sample n has the same prompt and the same luck for every candidate."""
        plain = [self.openings[n % len(self.openings)] for n in samples]
        prompts = self._encode(plain)
        given = self._encode([instructed(prompt, instruction) for prompt in plain]) if instruction else prompts
        draws = torch.cat([uniform_draws(self.new_tokens, 1, self.seed * 2**20 + n + 1) for n in samples], 1)
        # Rows of like length go together, since short prompts would be padded to the longest.
        rows = sorted(
            ((c, n) for c in range(len(candidates)) for n in range(len(samples))), key=lambda r: len(given[r[1]])
        )
        shape = (len(candidates), len(samples))
        written, loss, effect = (
            torch.empty(*shape, self.new_tokens, dtype=torch.long),
            torch.empty(shape),
            torch.zeros(shape),
        )
        with progress("Writing samples", total=len(rows)) as bar:
            for chunk in chunks(rows, -(-len(rows) // -(-len(rows) // _ROWS_WRITTEN))):
                who, which = map(list, zip(*chunk, strict=True))
                new = self._write_steered([candidates[c] for c in who], [given[n] for n in which], draws[:, which])
                written[who, which] = new
                loss[who, which], effect[who, which] = self._read([prompts[n] for n in which], new)
                bar.update(len(chunk))
        texts = [self.tokenizer.batch_decode(tokens) for tokens in written]
        if self.score is not None:
            effect = _checked_scores(self.score, [text for each in texts for text in each]).view(shape)
        elif self.asks_questions:
            effect = self._matching_probability(candidates, questions, instruction)
        return Samples(effect, loss, _repetition(written), texts)

    def write(self, prompts: list[list[int]], draws: Tensor, around: Callable[..., Any] = nullcontext) -> Tensor:
        """`[prompts, draws]` new tokens. None is a special one, so every sample has the same length."""
        banned = self.tokenizer.all_special_ids
        return torch.stack(list(decode(self.probe, prompts, draws, top_k=TOP_K, banned=banned, around=around)), 1)

    def drift(self, candidates: Sequence[Candidate], texts: int = 8) -> Tensor:
        """`[candidates, texts]`: the mean KL(unsteered ‖ steered) over the second half of each neutral text."""
        ids, half = torch.tensor(self.neutral[:texts]), len(self.neutral[0]) // 2

        def logits(candidate: Candidate) -> Tensor:
            with RowSteering(self.probe, [candidate]).over(torch.ones_like(ids), half):
                return self.probe.logits_of(self.probe.forward(ids, logits_to_keep=half))[:, -half:]

        plain = logits(None)
        return torch.stack([drift(plain, plain if c is None else logits(c)).mean(1).cpu() for c in candidates])

    def _encode(self, prompts: list[Text]) -> list[list[int]]:
        rows = self.encoder.encode([self.encoder.render_prompt(prompt) for prompt in prompts])
        if max(map(len, rows)) + self.new_tokens > (self.probe.decoder.context or torch.inf):
            raise SteeringError("A prompt and new_tokens come to more than the model's context. Shorten one.")
        return rows

    def _write_steered(self, candidates: list[Candidate], prompts: list[list[int]], draws: Tensor) -> Tensor:
        steering, width = RowSteering(self.probe, candidates), max(map(len, prompts))
        return self.write(prompts, draws, lambda mask: steering.over(mask, mask.shape[1] - width))

    def _read(self, prompts: list[list[int]], written: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's loss under the unsteered model, and its likeness to the data."""
        count, likeness, losses, effects = written.shape[1], self._likeness, [], []
        taps = (
            {self.probe.decoder.blocks[likeness.layer]: lambda h: effects.append(likeness(h[:, -count:]))}
            if likeness
            else {}
        )
        for chunk in chunks(zip(prompts, written.tolist(), strict=True), max(1, _TOKENS_READ // count)):
            ids, mask = pad([prompt + new for prompt, new in chunk], left=True)
            inputs = masked(mask[:, :-1])
            with tapped(taps):
                output = self.probe.forward(ids[:, :-1], logits_to_keep=count, **inputs)
            logprobs = self.probe.logits_of(output)[:, -count:].log_softmax(-1, dtype=torch.float32)
            losses.append(-logprobs.gather(2, ids[:, -count:, None].to(logprobs.device)).mean((1, 2)).cpu())
        return torch.cat(losses), torch.cat(effects).cpu() if effects else torch.zeros(len(prompts))

    def _matching_probability(self, candidates: Sequence[Candidate], which: slice, instruction: str) -> Tensor:
        questions = self.data.items[which] if self.data else []
        if not questions:
            return torch.empty(len(candidates), 0)
        if instruction:
            questions = [q._replace(question=instructed(q.question, instruction)) for q in questions]
        return option_logprobs(self.probe, *answer_tokens(self.encoder, questions), candidates).softmax(-1)[..., 0]


def checked_budget(budget: float) -> None:
    if finite_number(budget, "budget") <= 0:
        raise SteeringError(f"budget must be above 0, not {budget}.")


def _repetition(written: Tensor) -> Tensor:
    """The share of each sample's token pairs that it has already used."""
    pairs = (written[..., :-1] * 2**31 + written[..., 1:]).sort(-1).values
    return (pairs.diff(dim=-1) == 0).sum(-1) / pairs.shape[-1]


def _checked_scores(score: Score, texts: list[str]) -> Tensor:
    given = score(texts)
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).cpu()
    except (TypeError, ValueError, RuntimeError):
        scores = torch.empty(0)
    if scores.shape != (len(texts),) or not scores.isfinite().all():
        raise SteeringError(f"score must take a list of texts and give one finite number each, not {given!r:.80}.")
    return scores
