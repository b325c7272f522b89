"""The strength that makes a new vector work as it is."""

from collections.abc import Mapping

import torch
from torch import Tensor

from steerwrap.activations.reader import Reader
from steerwrap.evaluation.measures import entropy, kl_divergence
from steerwrap.evaluation.sampling import neutral_texts
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.methods.config import CALIBRATION
from vector_hub import SteeringVector

_REQUEST = "Write a few sentences about anything."


def calibrate(reader: Reader, vector: SteeringVector, seed: int) -> SteeringVector:
    """The vector at the strength where drift or entropy first reaches its limit, in neutral text or in replies."""
    encoder = reader.encoder
    openings: list[list[int]] = [[]]
    if encoder.has_template and not reader.decoder.is_encoder_decoder:
        openings += encoder.encode_prompts([[{"role": "user", "content": _REQUEST}]])
    samples = [_NeutralSample(reader, opening, seed) for opening in openings]

    def cost(strength: float) -> float:
        shifts = {layer: strength * direction for layer, direction in vector.directions.items()}
        return max(sample.budget_used(shifts) for sample in samples)

    guess = 2 / len(vector.layers)
    strength = solve_strength(lambda strengths: list(map(cost, strengths)), [guess], rounds=CALIBRATION.rounds)
    return vector.calibrated(rounded(strength))


class _NeutralSample:
    """Texts that the model writes after `opening`, with its unsteered predictions on them."""

    def __init__(self, reader: Reader, opening: list[int], seed: int) -> None:
        self.runner = reader.runner
        length = len(opening) + CALIBRATION.length
        self.ids = torch.tensor(neutral_texts(reader, CALIBRATION.texts, length, seed=seed, opening=opening))
        self.scored = max(1, self.ids.shape[1] - (len(opening) or CALIBRATION.skipped_tokens))
        self.plain = self.runner.logits(self.ids, last=self.scored)
        self.plain_entropy = entropy(self.plain).mean()

    def budget_used(self, shifts: Mapping[int, Tensor]) -> float:
        with self.runner.adding(shifts):
            steered = self.runner.logits(self.ids, last=self.scored)
        drift = kl_divergence(self.plain, steered).mean()
        entropy_rise = entropy(steered).mean() - self.plain_entropy
        return max(float(drift) / CALIBRATION.drift, float(entropy_rise) / CALIBRATION.entropy_rise)
