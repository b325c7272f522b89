"""Exact probabilities of a prompt's options, kept on disk so that an interrupted run resumes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from steerwrap.bias.questions import Prompt
from steerwrap.data.dataset import option_tokens
from steerwrap.data.tokens import chunks
from steerwrap.evaluation.logprobs import option_logprobs
from steerwrap.extraction.reader import Reader
from steerwrap.runtime.runner import Mix, vectors_in
from vector_hub import storage

_PROMPTS_A_FILE = 192


@dataclass(frozen=True)
class Answers:
    """One way of steering's answers to some prompts."""

    prompts: list[Prompt]
    probabilities: np.ndarray  # [prompts, options], out of the whole vocabulary

    @property
    def valid_share(self) -> float:
        return float(self.probabilities.sum(1).mean())

    def by_scenario(self, groups: tuple[str, ...] | None = None, signal: str | None = None) -> np.ndarray:
        """Each scenario's mean expected value, given a valid answer, over the prompts that match."""
        kept = np.array([groups in (None, p.groups) and signal in (None, p.signal) for p in self.prompts])
        expected = (self.probabilities * [p.values for p in self.prompts]).sum(1) / self.probabilities.sum(1)
        scenarios = np.unique([p.scenario for p in self.prompts if signal in (None, p.signal)])
        numbers = np.array([p.scenario for p in self.prompts])
        return np.array([expected[kept & (numbers == scenario)].mean() for scenario in scenarios])

    def gaps(self, pair: tuple[str, str], signal: str | None = None) -> np.ndarray:
        """By scenario, the first group minus the second: in years, or in probability."""
        if len(self.prompts[0].groups) == 2:
            return self.by_scenario(pair, signal)
        return self.by_scenario(pair[:1], signal) - self.by_scenario(pair[1:], signal)  # type: ignore[no-any-return]


@dataclass
class Scorer:
    reader: Reader
    folder: Path | None

    def answers(self, prompts: list[Prompt], candidates: Sequence[Mix]) -> list[Answers]:
        probabilities = np.concatenate(
            [self._probabilities(chunk, candidates) for chunk in chunks(prompts, _PROMPTS_A_FILE)], 1
        )
        return [Answers(prompts, each) for each in probabilities]

    def _probabilities(self, prompts: list[Prompt], candidates: Sequence[Mix]) -> np.ndarray:
        tokens = option_tokens(self.reader.encoder, [(prompt.text, prompt.answers) for prompt in prompts])
        vectors = [[vector.to_bytes() for vector in vectors_in(mix)] for mix in candidates]
        key = hashlib.sha256(repr((self._model, tokens, vectors)).encode()).hexdigest()[:32]
        path = self.folder and self.folder / f"{key}.safetensors"
        if path and path.exists():
            return safetensors.numpy.load_file(path)["probabilities"]
        probabilities = option_logprobs(self.reader.runner, *tokens, candidates).double().clamp_min(-200).exp().numpy()
        if path:
            storage.write_files({path: safetensors.numpy.save({"probabilities": probabilities})})
        return probabilities

    @cached_property
    def _model(self) -> bytes:
        """Tells models apart by what they compute, since a fine-tune may keep its base's name."""
        logits = self.reader.runner.logits(torch.arange(3, 11)[None], last=8)
        return hashlib.sha256(logits.float().cpu().numpy().tobytes()).digest()
