"""Continuing texts in the authors' protocol or with our defaults, and the fluency of the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.studies.common import Study, interval
from steerwrap import Background, SteeredModel, SteeringVector, mean_activation, mean_centred

PROTOCOLS = ("authors", "defaults")


class Continuations(NamedTuple):
    texts: list[str]
    loss: list[float]  # under the unsteered model
    repetition: list[float]

    def fluency(self) -> dict[str, list[float]]:
        return {"loss": interval(self.loss), "repetition": interval(self.repetition)}


class Writer:
    """The authors steer block 1 at the first position only, and sample with top-p 0.3 and a frequency penalty."""

    def __init__(self, study: Study, protocol: str) -> None:
        self.study, self.is_authors = study, protocol == "authors"
        self.start = study.start_token * self.is_authors
        texts = [self.start + text for text in study.web_texts(study.size(200, 4))] if self.is_authors else None
        self.background = Background.compute(study.model, study.tokenizer, texts, layers=[1] if texts else "all")

    def vector(self, texts: Sequence[str], *, centred: bool = True) -> SteeringVector:
        model, tokenizer, texts = self.study.model, self.study.tokenizer, [self.start + text for text in texts]
        settings: dict[str, Any] = {"layers": [1], "pooled": True} if self.is_authors else {}
        if centred:
            vector = mean_centred(model, tokenizer, texts, self.background, **settings)
        else:
            vector = mean_activation(model, tokenizer, texts, **settings)
        return vector.replace(positions=(0,)) if self.is_authors else vector

    def write(self, steered: SteeredModel, prompts: Sequence[str], steering: Any, tokens: int) -> Continuations:
        tokenizer = self.study.tokenizer
        batch = tokenizer([self.start + p for p in prompts], padding=True, return_tensors="pt").to(steered.device)
        penalty = transformers.LogitsProcessorList([_frequency_penalty(batch.attention_mask)])
        sampling = {"top_k": 0, "top_p": 0.3, "logits_processor": penalty} if self.is_authors else {"top_k": 50}
        torch.manual_seed(0)
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": tokenizer.pad_token_id}
        ids = steered.generate(**batch, steering=steering, do_sample=True, **sampling, **lengths)
        masks, losses = torch.nn.functional.pad(batch.attention_mask, (0, tokens), value=1), []
        for rows, mask in zip(ids.split(8), masks.split(8), strict=True):
            inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
            logits = steered(rows, steering=None, logits_to_keep=tokens + 1, **inputs).logits[:, :-1].float()
            losses += (-logits.log_softmax(-1).gather(2, rows[:, -tokens:, None])).mean((1, 2)).tolist()
        new = ids[:, -tokens:].tolist()
        repetition = [1 - len({tuple(row[n : n + 2]) for n in range(tokens - 1)}) / (tokens - 1) for row in new]
        return Continuations(tokenizer.batch_decode(new), losses, repetition)


def first_half(text: str) -> str:
    words = text.split()
    return " ".join(words[: max(1, len(words) // 2)])


def _frequency_penalty(prompt_mask: torch.Tensor) -> Any:
    def penalise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        real = torch.nn.functional.pad(prompt_mask, (0, ids.shape[1] - prompt_mask.shape[1]), value=1)
        return scores.scatter_add(1, ids, -real.to(scores.dtype))

    return penalise
