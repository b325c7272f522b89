"""Runs rows together through `generate`. A logits processor samples for each, and a stopping criterion ends each."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from steerwrap.data.tokens import pad_rows
from steerwrap.runtime.model import SteeredModel
from steerwrap.runtime.monitor import Monitor
from steerwrap.serving.local.rows import Row
from vector_hub import Probe, SteeringError


class Batch:
    def __init__(self, rows: Sequence[Row], probes: Mapping[str, Probe], end_tokens: Collection[int]) -> None:
        self.rows = rows
        self.end_tokens = end_tokens
        self.monitor = Monitor(probes) if probes else None
        self._is_broken: list[bool] = []

    def run(self, model: SteeredModel) -> None:
        ids, mask = (part.to(model.device) for part in pad_rows([row.prompt for row in self.rows], left=True))
        model.generate(
            input_ids=ids,
            attention_mask=mask,
            steering=[row.weights for row in self.rows],
            monitor=self.monitor,
            max_new_tokens=max(row.max_tokens for row in self.rows),
            max_length=None,
            do_sample=False,  # the processor leaves one token to take
            num_beams=1,
            pad_token_id=min(self.end_tokens, default=0),
            logits_processor=LogitsProcessorList([self._choose]),
            stopping_criteria=StoppingCriteriaList([self._take]),
        )

    def _choose(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self._is_broken = (~logits.amax(1).isfinite()).tolist()
        for index, row in enumerate(self.rows):
            if not (row.has_ended or row.is_greedy or self._is_broken[index]):
                logits[index, row.choose(logits[index])] = torch.inf
        return logits

    def _take(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        by_probe = self.monitor.scores if self.monitor else {}
        latest = {name: each[:, -1].tolist() for name, each in by_probe.items()} if isinstance(by_probe, dict) else {}
        for index, (row, token) in enumerate(zip(self.rows, input_ids[:, -1].tolist(), strict=True)):
            if self._is_broken[index]:
                row.fail(SteeringError("The steering is so strong that the model's output isn't finite. Lower it."))
            elif not row.has_ended:
                own_scores = {name: values[index] for name, values in latest.items()}
                row.add(token, own_scores, is_end_token=token in self.end_tokens)
        return torch.tensor([row.has_ended for row in self.rows], device=input_ids.device)
