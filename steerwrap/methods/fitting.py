"""`fit`: trains additive vectors on several layers, with the model's weights untouched."""

import math
import random
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from steerwrap.activations.reader import Reader
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.prompts import answered_questions
from steerwrap.data.tokens import Tokenizer
from steerwrap.display.progress import progress
from steerwrap.evaluation.evaluator import Evaluator
from steerwrap.evaluation.measures import REPETITION_BUDGET
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.evaluation.statistics import estimate
from steerwrap.methods.config import FIT, choose_layers
from steerwrap.methods.means import mean_difference
from steerwrap.methods.objectives import ChoiceObjective, TextObjective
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
    """Train an additive vector, starting from the data's mean difference.

    Args:
        model: A decoder-only language model. Its weights don't change, and its active adapters are ignored.
        tokenizer: Its tokenizer.
        data: Texts, chats, pairs or A/B questions.
        layers: A list of layers, or "all". By default, all but the first and last few.
        steps: The most training steps. It stops sooner when held-out data gets worse.
        budget: The rise allowed in the unsteered model's loss on steered text, in nats a token. It sets the strength.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the split, the batches and the sampling.
    """
    whole_number(steps, "steps", minimum=1)
    positive_number(budget, "budget")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        whole = Dataset.of(data)
        chosen = choose_layers(reader.decoder, layers, "train")
        training, held_out = whole.split(0.2, 16, seed)
        evaluator = Evaluator(reader, seed=seed)
        background = tokenizer.batch_decode(evaluator.neutral, skip_special_tokens=True)
        start = mean_difference(reader, training.sample(32, seed).openings(), chosen, background=background, seed=seed)
        directions, taken = _train(evaluator, start, training, held_out, steps)
        settings = {"data": whole.kind, "steps": taken, "budget": budget, "seed": seed}
        vector = start.replace(directions=directions, method="fit", data_size=len(whole.items), settings=settings)
        return vector.replace(strength=_strength(evaluator, vector, budget, both_signs=whole.kind == "questions"))


def _train(
    evaluator: Evaluator, start: SteeringVector, training: Dataset, held_out: Dataset, steps: int
) -> tuple[dict[int, Tensor], int]:
    """The shifts from before the loss on `held_out` clearly rose, and the step that gave them."""
    layers, rng = start.layers, random.Random(evaluator.seed)
    states = evaluator.runner.states(layers, torch.tensor(evaluator.neutral[:4]))
    units = torch.stack([_typical_coordinate(states[layer]) for layer in layers])[:, None]
    weights = (start.directions.stacked() / len(layers) / units).requires_grad_()
    optimiser = torch.optim.Adam([weights], FIT.learning_rate / len(layers), betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / steps)))

    def shifts() -> dict[int, Tensor]:
        return dict(zip(layers, weights * units, strict=True))

    objective = ChoiceObjective(evaluator) if training.kind == "questions" else TextObjective(evaluator, training, rng)
    held_out_loss = objective.loss_on(held_out)
    lowest, kept = math.inf, (shifts(), 0)
    for step in progress("Fitting", range(1, steps + 1)):
        loss = objective.loss_on(training.sample(objective.batch_size, rng.getrandbits(32)), shifts())
        with torch.enable_grad():  # asking for this gradient alone leaves the model's own untouched
            (weights.grad,) = torch.autograd.grad(loss(shifts()), [weights])
        if not weights.grad.isfinite().all():
            raise SteeringError("The gradient holds NaN or infinity. Load the model in bfloat16 or float32.")
        optimiser.step()
        schedule.step()
        is_settling = 2 * step >= steps  # early steps are too large to judge
        if (is_settling and step % FIT.steps_between_checks == 0) or step == steps:
            found = held_out_loss(shifts()).item()
            if found > lowest + FIT.held_out_noise:
                break
            lowest, kept = min(lowest, found), (shifts(), step)
    return kept


def _typical_coordinate(states: Tensor) -> Tensor:
    return states[:, 1:].float().square().mean(-1).median().sqrt().cpu()


def _strength(evaluator: Evaluator, vector: SteeringVector, budget: float, *, both_signs: bool) -> float:
    """The strength at which the first budget runs out: of loss, of repetition, or of answering."""
    signs = (1, -1) if both_signs else (1,)
    candidates = [sign * strength * vector for sign in signs for strength in FIT.strengths]
    written = evaluator.run([None, *candidates], range(FIT.strength_samples // len(signs)))
    shares = []  # of each budget: [strengths, samples]
    for values, limit in ((written.loss, budget), (written.repetition, REPETITION_BUDGET)):
        added = (values[1:] - values[0]).view(len(signs), len(FIT.strengths), -1)
        shares.append(added.transpose(0, 1).flatten(1) / limit)
    if evaluator.encoder.has_template:
        shares.append(_answers_lost(evaluator, vector) / FIT.answer_budget)
    spent = torch.stack([share.mean(1) for share in shares]).amax(0).tolist()
    # Going below the weakest strength takes clear evidence, or a few unlucky samples would leave a useless vector.
    is_clearly_over = any(estimate(share[0]).low > 1 for share in shares)
    return rounded(solve_strength(lambda _: spent, FIT.strengths, step_limits=(0 if is_clearly_over else 1, 1)))


def _answers_lost(evaluator: Evaluator, vector: SteeringVector) -> Tensor:
    """`[strengths, questions]`: 1 where only the unsteered model's greedy reply holds the answer."""
    chats, encoder = answered_questions(held_out=True), evaluator.encoder
    prompts = encoder.encode_prompts([chat[:1] for chat in chats])
    words = [answer["content"].split()[-1].strip(".").lower() for _, answer in chats]
    greedy = torch.zeros(FIT.reply_tokens, len(prompts))

    def answered(strength: float) -> Tensor:
        replies = evaluator.tokenizer.batch_decode(evaluator.write(prompts, greedy, [strength * vector]))
        return torch.tensor([word in reply.lower() for word, reply in zip(words, replies, strict=True)]).float()

    return answered(0) - torch.stack([answered(strength) for strength in FIT.strengths])
