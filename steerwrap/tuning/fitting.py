"""`fit`: trains additive vectors on several layers, with the model's weights untouched."""

import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor, nn

from steerwrap.extraction.calibration import added
from steerwrap.extraction.methods import Layers
from steerwrap.probing import probing
from steerwrap.progress import progress
from steerwrap.statistics import estimate
from steerwrap.tuning.data import Data
from steerwrap.tuning.objectives import Choosing, Writing
from steerwrap.tuning.prompts import answered_questions
from steerwrap.tuning.trial import REPETITION_BUDGET, Trial, checked_budget
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import whole_number

_LEARNING_RATE = 0.1  # in units of the residual stream's typical coordinate, shared between the layers
_CHECK_EVERY, _NOISE = 4, 0.05  # a smaller rise in the held-out loss is chance
_STRENGTHS, _SAMPLES = (0.7, 1.0, 1.35, 1.8), 24
_ANSWER_BUDGET = 0.15  # the share of plain questions that a chat model may stop answering
_REPLY_TOKENS = 16


def fit(
    model: nn.Module,
    tokenizer: Any,
    data: Iterable[Any],
    *,
    layers: Layers = None,
    steps: int = 24,
    budget: float = 0.25,
    seed: int = 0,
) -> SteeringVector:
    """Train a vector on texts, pairs or A/B questions, starting from their mean difference.

    It stops after `steps`, or sooner when held-out data gets worse. Its strength is the one at which
    the unsteered model's loss on steered text rises by `budget` nats a token.
    """
    whole_number(steps, "steps", minimum=1)
    checked_budget(budget)
    with probing(model) as probe:
        depth, whole = probe.decoder.depth, Data.of(data)
        # Block 0 is left alone, since llama.cpp can't steer it.
        inner = list(range(max(1, round(0.1 * depth)), round(0.92 * depth))) or [depth - 1]
        chosen = probe.decoder.check_layers(inner if layers is None else layers)
        training, held_out = whole.split(0.2, 16, seed)
        trial = Trial(probe, tokenizer, None, None, None, 32, seed)
        background = tokenizer.batch_decode(trial.neutral, skip_special_tokens=True)
        start = training.sample(32, seed).openings().mean_difference(model, tokenizer, chosen, background, seed=seed)
        directions, taken = _train(trial, start, training, held_out, steps)
        settings = {"data": whole.kind, "steps": taken, "budget": budget, "seed": seed}
        vector = start.replace(directions=directions, method="fit", data_size=len(whole.items), settings=settings)
        return vector.replace(strength=_strength(trial, vector, budget, both_signs=whole.kind == "questions"))


def _train(
    trial: Trial, start: SteeringVector, training: Data, held_out: Data, steps: int
) -> tuple[dict[int, Tensor], int]:
    """The shifts from before the loss on `held_out` clearly rose, and the step that gave them."""
    probe, layers, luck = trial.probe, start.layers, random.Random(trial.seed)
    states = probe.states(layers, torch.tensor(trial.neutral[:4]))
    units = torch.stack([states[n][:, 1:].float().square().mean(-1).median().sqrt().cpu() for n in layers])[:, None]
    weights = (start.directions.stacked() / len(layers) / units).requires_grad_()
    optimiser = torch.optim.Adam([weights], _LEARNING_RATE / len(layers), betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / steps)))

    def shifts() -> dict[int, Tensor]:
        return dict(zip(layers, weights * units, strict=True))

    objective = Choosing(trial) if training.kind == "questions" else Writing(trial, training, luck)
    held_out_loss = objective.loss_on(held_out)
    lowest, kept = math.inf, (shifts(), 0)
    for step in progress("Fitting", range(1, steps + 1)):
        loss = objective.loss_on(training.sample(objective.batch_size, luck.getrandbits(32)), shifts())
        with torch.enable_grad():  # asking for this gradient alone leaves the model's own untouched
            (weights.grad,) = torch.autograd.grad(loss(shifts()), [weights])
        if not weights.grad.isfinite().all():
            raise SteeringError("The gradient holds NaN or infinity. Load the model in bfloat16 or float32.")
        optimiser.step()
        schedule.step()
        if (step % _CHECK_EVERY == 0 and 2 * step >= steps) or step == steps:  # early steps are too large to judge
            found = held_out_loss(shifts()).item()
            if found > lowest + _NOISE:
                break
            lowest, kept = min(lowest, found), (shifts(), step)
    return kept


def _strength(trial: Trial, vector: SteeringVector, budget: float, *, both_signs: bool) -> float:
    """The strength at which the first budget runs out: of loss, of repetition, or of answering."""
    signs = (1, -1) if both_signs else (1,)
    written = trial.run(
        [None, *(sign * s * vector for sign in signs for s in _STRENGTHS)], range(_SAMPLES // len(signs))
    )
    costs = [
        ((written.loss[1:] - written.loss[0]), budget),
        (written.repetition[1:] - written.repetition[0], REPETITION_BUDGET),
    ]
    shares = [cost.view(len(signs), len(_STRENGTHS), -1).transpose(0, 1).flatten(1) / limit for cost, limit in costs]
    if trial.encoder.has_template:
        shares.append(_answers_lost(trial, vector) / _ANSWER_BUDGET)
    spent = torch.stack([share.mean(1) for share in shares]).amax(0)
    # A few samples are noisy. Cost grows with strength, so dips are averaged with their neighbours, and
    # going below the weakest strength tried takes clear evidence, or bad luck would leave a vector that does nothing.
    rising = isotonic_regression(spent.clamp_min(0).numpy()).x
    at_least = max(estimate(share[0]).low for share in shares)
    strength = np.interp(1, rising, _STRENGTHS) if at_least <= 1 else _STRENGTHS[0] / math.sqrt(spent[0])
    return float(f"{strength:.3g}")


def _answers_lost(trial: Trial, vector: SteeringVector) -> Tensor:
    """`[strengths, questions]`: 1 where only the unsteered model's greedy reply holds the answer."""
    chats, encoder = answered_questions(held_out=True), trial.encoder
    prompts = encoder.encode([encoder.render_prompt(chat[:1]) for chat in chats])
    words = [answer["content"].split()[-1].strip(".").lower() for _, answer in chats]

    def answered(strength: float) -> Tensor:
        with added(trial.probe, {layer: strength * shift for layer, shift in vector.directions.items()}):
            replies = trial.tokenizer.batch_decode(trial.write(prompts, torch.zeros(_REPLY_TOKENS, len(prompts))))
        return torch.tensor([word in reply.lower() for word, reply in zip(words, replies, strict=True)]).float()

    return answered(0) - torch.stack([answered(strength) for strength in _STRENGTHS])
