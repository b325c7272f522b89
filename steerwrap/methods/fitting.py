"""`fit`: trains additive vectors on several layers, with the model's weights untouched."""

import math
import random
from collections.abc import Iterable
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.answers import Asking
from steerwrap.evaluation.evaluator import Evaluator
from steerwrap.evaluation.measures import REPETITION_BUDGET
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.evaluation.statistics import estimate
from steerwrap.extraction.reader import Reader
from steerwrap.methods.calibration import ReplyBudget
from steerwrap.methods.config import FIT, IMITATION, choose_layers
from steerwrap.methods.imitation import given_examples, imitate
from steerwrap.methods.means import mean_difference
from steerwrap.methods.objectives import ChoiceObjective, TextObjective
from steerwrap.methods.teacher import own_answers
from steerwrap.methods.training import Loss, Shifts, train_shifts
from steerwrap.models.decoder import LayerSpec
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import positive_number, whole_number


def fit(
    model: nn.Module,
    tokenizer: Tokenizer,
    data: Iterable[object],
    *,
    layers: LayerSpec | None = None,
    steps: int = 24,
    budget: float = 0.25,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> SteeringVector:
    """Train an additive vector on examples of what you want. A chat model learns best from example replies.

    Args:
        model: A decoder-only language model. Its weights don't change, and its active adapters are ignored.
        tokenizer: Its tokenizer.
        data: Texts, chats, pairs or A/B questions.
        layers: A list of layers, or "all". By default, all but the first and last few.
        steps: The most training steps. Except on example replies, it stops sooner when held-out data gets worse.
        budget: The rise allowed in the unsteered model's loss on steered text, in nats a token, beyond its loss
            on any example replies. It sets the strength.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the split, the batches and the sampling.
    """
    whole_number(steps, "steps", minimum=1)
    positive_number(budget, "budget")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        whole = Dataset.of(data)
        evaluator = Evaluator(reader, seed=seed)
        is_replies = reader.is_chat_model and whole.ends_in_replies
        trained = (_imitate_replies if is_replies else _descend)(evaluator, whole, layers, steps)
        vector = SteeringVector(
            trained.shifts,
            method="fit",
            data_size=len(whole.items),
            settings={"data": whole.kind, "steps": trained.steps, "budget": budget, "seed": seed},
            **reader.decoder.origin,
        )
        strength = _strength(evaluator, vector, budget, trained.own_loss, both_signs=whole.kind == "questions")
        return vector.replace(strength=strength)


class _Trained(NamedTuple):
    shifts: dict[int, Tensor]
    steps: int
    own_loss: float = 0  # the unsteered model's loss on the example replies, which steered ones may match for free


def _imitate_replies(evaluator: Evaluator, data: Dataset, layers: LayerSpec | None, steps: int) -> _Trained:
    reader, seed = evaluator.reader, evaluator.seed
    items = data.distinct().sample(IMITATION.examples, seed).items
    wanted, unwanted = (items, ()) if data.kind == "texts" else zip(*items, strict=True)
    if wanted == unwanted:
        raise SteeringError("The two sides of every pair are identical, so there is nothing to learn.")
    examples = given_examples(reader, wanted, unwanted)
    chosen = choose_layers(reader.decoder, layers, "imitate")
    answers = partial(own_answers, reader, seed=seed)
    shifts = imitate(reader, examples, chosen, steps=steps, from_reply=False, seed=seed, more_examples=answers)
    return _Trained(shifts, steps, own_loss=fmean(example.plain_loss for example in examples))


def _descend(evaluator: Evaluator, data: Dataset, layers: LayerSpec | None, steps: int) -> _Trained:
    """Starts from the mean difference, and keeps the shifts from before the loss on held-out data clearly rose."""
    reader, seed, rng = evaluator.reader, evaluator.seed, random.Random(evaluator.seed)
    chosen = choose_layers(reader.decoder, layers, "train")
    training, held_out = data.split(0.2, 16, seed)
    background = evaluator.tokenizer.batch_decode(evaluator.neutral, skip_special_tokens=True)
    mean = mean_difference(reader, training.sample(32, seed).openings(), chosen, background=background, seed=seed)
    start = {layer: direction / len(chosen) for layer, direction in mean.directions.items()}
    objective = ChoiceObjective(evaluator) if data.kind == "questions" else TextObjective(evaluator, training, rng)

    def next_loss(current: Shifts) -> Loss:
        return objective.loss_on(training.sample(objective.batch_size, rng.getrandbits(32)), current)

    held_out_loss = objective.loss_on(held_out)
    lowest, kept = math.inf, _Trained(start, 0)
    for step, shifts in enumerate(
        train_shifts(reader, start, next_loss, steps=steps, learning_rate=FIT.learning_rate), 1
    ):
        is_settling = 2 * step >= steps  # early steps are too large to judge
        if (is_settling and step % FIT.steps_between_checks == 0) or step == steps:
            found = held_out_loss(shifts).item()
            if found > lowest + FIT.held_out_noise:
                break
            lowest, kept = min(lowest, found), _Trained(shifts, step)
    return kept


def _strength(
    evaluator: Evaluator, vector: SteeringVector, budget: float, own_loss: float, *, both_signs: bool
) -> float:
    """The strength at which the first budget runs out: of loss, of repetition, or of a chat model's replies."""
    signs = (1, -1) if both_signs else (1,)
    candidates = [sign * strength * vector for sign in signs for strength in FIT.strengths]
    written = evaluator.run([Asking(), *map(Asking, candidates)], range(FIT.strength_samples // len(signs)))
    budget += max(0, own_loss - written.loss[0].mean().item())
    shares = []  # of each budget: [strengths, samples]
    for values, limit in ((written.loss, budget), (written.repetition, REPETITION_BUDGET)):
        added = (values[1:] - values[0]).view(len(signs), len(FIT.strengths), -1)
        shares.append(added.transpose(0, 1).flatten(1) / limit)
    spent = torch.stack([share.mean(1) for share in shares]).amax(0)
    # Going below the weakest strength takes clear evidence, or a few unlucky samples would leave a useless vector.
    is_clearly_over = any(estimate(share[0]).low > 1 for share in shares)
    if (replies := ReplyBudget(evaluator.reader)).applies:
        in_replies = replies.spent(candidates[: len(FIT.strengths)])
        spent = spent.maximum(torch.tensor(in_replies))
        replies.warn_if_clearly_over(candidates[0])
    limits = (0 if is_clearly_over else 1, 1)
    return rounded(solve_strength(lambda _: spent.tolist(), FIT.strengths, step_limits=limits))
