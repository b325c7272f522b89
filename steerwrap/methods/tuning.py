"""`tune`: the layer and strength with the most effect inside a fluency budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.tokens import Tokenizer, chunks
from steerwrap.evaluation.answers import Asking
from steerwrap.evaluation.comparison import checked_settings, compare
from steerwrap.evaluation.evaluator import Evaluator
from steerwrap.evaluation.measures import REPETITION_BUDGET, Score
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.extraction.reader import Reader
from steerwrap.methods.calibration import ReplyBudget
from steerwrap.methods.config import TUNE, choose_layers
from steerwrap.methods.means import mean_difference
from steerwrap.methods.tuning_result import Tuning
from steerwrap.models.decoder import LayerSpec
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import positive_number


@dataclass
class _Entry:
    """A candidate, with its differences from the unsteered model in the samples seen so far."""

    layer: int | None
    vector: SteeringVector
    gains: dict[str, list[float]] = field(default_factory=lambda: {"effect": [], "loss": [], "repetition": []})
    spoils_replies: bool = False  # a chat model no longer answers or stops. Only finalists are checked

    def mean(self, measure: str) -> float:
        return math.fsum(self.gains[measure]) / max(1, len(self.gains[measure]))

    def fits(self, budget: float) -> bool:
        is_fluent = self.mean("loss") <= budget and self.mean("repetition") <= REPETITION_BUDGET
        return is_fluent and not self.spoils_replies


def tune(
    model: nn.Module,
    tokenizer: Tokenizer,
    data: Iterable[object],
    *,
    vector: SteeringVector | None = None,
    layers: LayerSpec | None = None,
    strengths: Sequence[float] | None = None,
    budget: float = 0.5,
    score: Score | None = None,
    prompt: str | None = None,
    prompts: Iterable[object] | None = None,
    samples: int = 32,
    new_tokens: int = 32,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> Tuning:
    """Make a mean-difference vector from part of `data`, and choose its layer and strength on the rest.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        data: Texts, chats, pairs or A/B questions.
        vector: A vector to tune in place of a new one. Only its strength is searched, unless `layers` is given.
        layers: The layers to try, one at a time. By default, up to 12 that are evenly spaced.
        strengths: The values of `strength` to try. By default, they're chosen for each layer.
        budget: The rise allowed in the unsteered model's loss on steered text, in nats a token.
        score: Takes a list of texts, and gives one number for each. It replaces the default measure of effect.
        prompt: An instruction to compare steering with.
        prompts: The strings to continue, or chats to answer. By default, neutral ones.
        samples: The number of texts that each candidate writes.
        new_tokens: The most tokens in each.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling and the random control.
    """
    positive_number(budget, "budget")
    if strengths is not None and not len(strengths):
        raise SteeringError("strengths is empty. Leave it out to have them chosen for each layer.")
    checked = checked_settings(prompts, samples, new_tokens)
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        whole = Dataset.of(data)
        chosen = choose_layers(reader.decoder, layers, "search")
        if vector is None:
            training, held_out = whole.split(0.3, TUNE.held_out_items, seed)
            source = mean_difference(reader, training.sample(TUNE.training_items, seed), chosen, seed=seed)
        else:
            reader.decoder.check_vector(vector)
            source, held_out = vector, whole.sample(TUNE.held_out_items, seed)
        evaluator = Evaluator(reader, data=held_out, score=score, prompts=checked, new_tokens=new_tokens, seed=seed)
        options: dict[int | None, SteeringVector] = (
            {None: source} if vector is not None and layers is None else {n: source.select([n]) for n in chosen}
        )
        entries = _grid(evaluator, options, strengths, budget)
        searched = (len(held_out.items) + 1) // 2  # with A/B data, the other questions are kept for the verdict
        best = _search(evaluator, entries, samples, searched, budget)
        table = [_row(entry, budget) for entry in entries]
        if best is None:
            return Tuning(table, budget, None, None)
        if vector is None or vector.calibration is not None:  # so that selecting or ablating undoes this choice too
            best.vector = best.vector.calibrated(best.vector.strength)
        fresh = compare(evaluator, {"vector": best.vector}, range(samples, 2 * samples), prompt, slice(searched, None))
        return Tuning.judged(table, budget, best.vector, _usable_range(entries, best, budget), fresh)


def _grid(
    evaluator: Evaluator, options: dict[int | None, SteeringVector], strengths: Sequence[float] | None, budget: float
) -> list[_Entry]:
    if strengths is not None:
        return [_Entry(layer, v.replace(strength=s)) for layer, v in options.items() for s in strengths]
    entries = []
    for layer, vector in options.items():
        centre = _strength_at_drift(evaluator, vector, budget)
        multiples = TUNE.multiples + (TUNE.further_multiples if layer is None else ())
        entries += [_Entry(layer, vector.replace(strength=rounded(centre * multiple))) for multiple in multiples]
    return entries


def _strength_at_drift(evaluator: Evaluator, vector: SteeringVector, drift: float) -> float:
    def cost(factors: list[float]) -> list[float]:
        return (evaluator.drift([factor * vector for factor in factors], texts=4).mean(1) / drift).tolist()

    return vector.strength * solve_strength(cost, [1], step_limits=(1 / 32, 32))


def _search(evaluator: Evaluator, entries: list[_Entry], samples: int, questions: int, budget: float) -> _Entry | None:
    """Rounds with more samples for fewer candidates. Gives the best that ran to the end inside the budget."""

    def extend(entries: list[_Entry], share: float) -> list[_Entry]:
        start, stop = len(entries[0].gains["loss"]), max(1, int(share * samples))
        if start < stop:
            asked = slice(math.ceil(questions * start / samples), math.ceil(questions * stop / samples))
            written = evaluator.run([Asking(), *(Asking(entry.vector) for entry in entries)], range(start, stop), asked)
            for number, entry in enumerate(entries, 1):
                for measure, gains in entry.gains.items():
                    gains += (getattr(written, measure)[number] - getattr(written, measure)[0]).tolist()
        return entries

    for share, kept in TUNE.rounds:
        improvement = _expected_improvement(extend(entries, share), budget)
        ranked = [entries[index] for index in improvement.argsort(descending=True, stable=True)]
        entries = ranked[:kept]
    replies = ReplyBudget(evaluator.reader)
    for finalists in chunks(ranked, len(entries)):  # the runners-up go on only if the first all fail
        fitting = [entry for entry in extend(finalists, 1) if entry.fits(budget)]
        for entry in sorted(fitting, key=_effect, reverse=True):
            entry.spoils_replies = replies.applies and replies.spent([entry.vector])[0] > 1
            if not entry.spoils_replies:
                return entry
    return None


def _expected_improvement(entries: list[_Entry], budget: float) -> Tensor:
    """Each candidate's expected gain over the leader, times the chance that it's within both budgets.

    One at a budget's edge that might win ranks above a safe one that can't.
    """
    within = torch.ones(len(entries), dtype=torch.float64)
    for measure, limit in (("loss", budget), ("repetition", REPETITION_BUDGET)):
        mean, error = _means_and_errors(entries, measure, limit / 2)
        within *= torch.special.ndtr((limit - mean) / error)
    effect, error = _means_and_errors(entries, "effect", 1e-9)
    lead = (effect - (effect * within).max()) / error
    density = (-lead.square() / 2).exp() / math.sqrt(2 * math.pi)
    improvement: Tensor = error * (lead * torch.special.ndtr(lead) + density)
    return within * improvement


def _means_and_errors(entries: list[_Entry], measure: str, least_spread: float) -> tuple[Tensor, Tensor]:
    """A few samples say little about a candidate's spread, so it's pooled with the typical one."""
    gains = torch.tensor([entry.gains[measure] for entry in entries], dtype=torch.float64)
    own = gains.var(1) if gains.shape[1] > 1 else gains.var(correction=0).expand(len(entries))
    return gains.mean(1), ((own + own.median().clamp_min(least_spread**2)) / 2 / gains.shape[1]).sqrt()


def _effect(entry: _Entry) -> float:
    return entry.mean("effect")


def _usable_range(entries: list[_Entry], best: _Entry, budget: float) -> tuple[float, float]:
    """The strengths on the best layer that gave a third of its effect or more, inside the budget."""
    same = (entry for entry in entries if entry.layer == best.layer and entry.fits(budget))
    usable = [best.vector.strength, *(e.vector.strength for e in same if _effect(e) >= _effect(best) / 3)]
    return min(usable), max(usable)


def _row(entry: _Entry, budget: float) -> dict[str, Any]:
    return {
        "layer": "all" if entry.layer is None else entry.layer,
        "strength": entry.vector.strength,
        "samples": len(entry.gains["loss"]),
        **{measure: entry.mean(measure) for measure in entry.gains},
        "within_budget": entry.fits(budget),
    }
