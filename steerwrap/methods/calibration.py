"""The strength that makes a new vector work as it is."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from steerwrap.data.prompts import facts
from steerwrap.evaluation.answers import Answers, Asking, check_answers
from steerwrap.evaluation.measures import entropy, kl_divergence
from steerwrap.evaluation.sampling import neutral_texts
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.extraction.reader import Reader
from steerwrap.methods.config import CALIBRATION
from vector_hub import SteeringVector

logger = logging.getLogger(__name__)

OF_REPLIES = "of_replies"  # the setting that marks a difference of means over whole replies
_REQUEST = "Write a few sentences about anything."


def calibrate(reader: Reader, vector: SteeringVector, seed: int) -> SteeringVector:
    """A mean difference at a plainly visible strength. On a chat model, that's the most at which it still answers."""
    if not (budget := ReplyBudget(reader)).applies:
        return vector.calibrated(rounded(_strength_at_drift(reader, vector, seed)))
    if vector.settings.get(OF_REPLIES):
        ladder = [total / len(vector.layers) for total in CALIBRATION.totals_for_replies]
    else:
        visible = _strength_at_drift(reader, vector, seed)
        ladder = [visible * multiple for multiple in CALIBRATION.multiples]
    return vector.calibrated(rounded(_strength_in_replies(budget, vector, ladder)))


class ReplyBudget:
    """Holds a steered chat model to the unsteered one, or to a prompted one, in answering, stopping and not looping."""

    def __init__(self, reader: Reader, instruction: str = "") -> None:
        self.reader = reader
        self.instruction = instruction
        self.results: dict[SteeringVector | None, Answers] = {}  # None is the model that the others are held to

    @property
    def applies(self) -> bool:
        if not self.reader.is_chat_model:
            return False
        self.spent([])
        return float(self.results[None].answered.mean()) >= CALIBRATION.least_answered

    def spent(self, vectors: Sequence[SteeringVector]) -> list[float]:
        """For each vector, the largest share of a budget that it uses."""
        if new := [each for each in (None, *vectors) if each not in self.results]:
            askings = [Asking(each) if each else Asking(None, self.instruction, "user") for each in new]
            checked = check_answers(self.reader, facts("calibration"), askings, CALIBRATION.reply_tokens)
            self.results.update(zip(new, checked, strict=True))
        return [self._share(self.results[vector]) for vector in vectors]

    def warn_if_clearly_over(self, weakest: SteeringVector) -> None:
        """For the weakest strength that a trained vector can usefully have."""
        if self.spent([weakest])[0] > CALIBRATION.clear_overspend:
            logger.warning("No strength both shows this vector and keeps replies sound. %s.", self.figures(weakest))

    def figures(self, vector: SteeringVector) -> str:
        """For a vector that has been measured."""
        other = "prompted" if self.instruction else "unsteered"
        return (
            f"At strength {vector.strength:.3g} the model {self.results[vector]}, and {other} it {self.results[None]}"
        )

    def _share(self, steered: Answers) -> float:
        answered, stopped, looped = (torch.stack(steered) - torch.stack(self.results[None])).mean(1).tolist()
        shares = -answered / CALIBRATION.answer_budget, -stopped / CALIBRATION.stop_budget
        return float(max(*shares, looped / CALIBRATION.loop_budget))


def _strength_in_replies(budget: ReplyBudget, vector: SteeringVector, ladder: list[float]) -> float:
    candidates = [vector.replace(strength=strength) for strength in ladder]
    spent = budget.spent(candidates)
    if min(spent) <= 1:
        return solve_strength(lambda _: spent, ladder, step_limits=(1, 1))
    # A vector below the ladder would do nothing, so this is the best that there is.
    best = max(each for each in range(len(ladder)) if spent[each] == min(spent))
    logger.warning(
        "No strength both shows this vector and keeps replies sound. %s. Try fit.", budget.figures(candidates[best])
    )
    return ladder[best]


def _strength_at_drift(reader: Reader, vector: SteeringVector, seed: int) -> float:
    """Where drift or entropy first reaches its limit, in neutral text or in replies."""
    openings: list[list[int]] = [[]]
    if reader.is_chat_model:
        openings += reader.encoder.encode_prompts([[{"role": "user", "content": _REQUEST}]])
    samples = [_NeutralSample(reader, opening, seed) for opening in openings]

    def cost(strength: float) -> float:
        shifts = {layer: strength * direction for layer, direction in vector.directions.items()}
        return max(sample.budget_used(shifts) for sample in samples)

    guess = 2 / len(vector.layers)
    return solve_strength(lambda strengths: list(map(cost, strengths)), [guess], rounds=CALIBRATION.rounds)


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
