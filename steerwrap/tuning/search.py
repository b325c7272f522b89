"""`tune`: the layer and strength with the most effect inside a fluency budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.extraction.methods import Layers
from steerwrap.extraction.tokens import chunks
from steerwrap.probing import probing
from steerwrap.tuning.data import Data
from steerwrap.tuning.evaluation import checked_settings, compare
from steerwrap.tuning.result import Tuning
from steerwrap.tuning.trial import REPETITION_BUDGET, Score, Trial, checked_budget
from vector_hub import SteeringError, SteeringVector

_MULTIPLES = (0.5, 0.7, 0.9, 1.15, 1.5, 2.0)  # of the strength whose drift on neutral text equals the budget
_FURTHER = (2.6, 3.3, 4.2)  # a trained vector can drift much more and stay fluent
_MOST_LAYERS, _MOST_ITEMS = 12, 256
_ROUNDS = ((1 / 16, 36), (1 / 8, 20), (1 / 4, 12), (1 / 2, 6))  # the share of samples seen, and the candidates kept


@dataclass
class _Entry:
    """A candidate, with its differences from the unsteered model in the samples seen so far."""

    layer: int | None
    vector: SteeringVector
    gains: dict[str, list[float]] = field(default_factory=lambda: {"effect": [], "loss": [], "repetition": []})

    def mean(self, measure: str) -> float:
        return math.fsum(self.gains[measure]) / max(1, len(self.gains[measure]))

    def fits(self, budget: float) -> bool:
        return self.mean("loss") <= budget and self.mean("repetition") <= REPETITION_BUDGET


def tune(
    model: nn.Module,
    tokenizer: Any,
    data: Iterable[Any],
    *,
    vector: SteeringVector | None = None,
    layers: Layers = None,
    strengths: Sequence[float] | None = None,
    budget: float = 0.5,
    score: Score | None = None,
    prompt: str | None = None,
    prompts: Iterable[Any] | None = None,
    samples: int = 32,
    new_tokens: int = 32,
    seed: int = 0,
) -> Tuning:
    """Make a mean-difference vector from part of `data`, and choose its layer and strength on the rest.

    `budget` is the rise allowed in the unsteered model's loss on steered text, in nats a token. Given a
    `vector`, only its strength is searched, unless `layers` names some of its layers to try singly.
    The other options are `evaluate`'s.
    """
    checked_budget(budget)
    if strengths is not None and not len(strengths):
        raise SteeringError("strengths is empty. Leave it out to have them chosen for each layer.")
    prompts = checked_settings(prompts, samples, new_tokens)
    with probing(model) as probe:
        decoder, whole = probe.decoder, Data.of(data)
        evenly = torch.linspace(min(1, decoder.depth - 1), decoder.depth - 1, _MOST_LAYERS).round().long().tolist()
        chosen = decoder.check_layers(evenly if layers is None else layers)
        if vector is None:
            training, held_out = whole.split(0.3, 96, seed)
            source = training.sample(_MOST_ITEMS, seed).mean_difference(model, tokenizer, chosen, None, seed=seed)
        else:
            decoder.check_vector(vector)
            source, held_out = vector, whole.sample(96, seed)
        trial = Trial(probe, tokenizer, held_out, score, prompts, new_tokens, seed)
        options: dict[int | None, SteeringVector] = (
            {None: source} if vector is not None and layers is None else {n: source.select([n]) for n in chosen}
        )
        entries = _grid(trial, options, strengths, budget)
        searched = (len(held_out.items) + 1) // 2  # with A/B data, the other questions are kept for the verdict
        best = _search(trial, entries, samples, searched, budget)
        table = [_row(entry, budget) for entry in entries]
        if best is None:
            return Tuning(table, budget, None, None)
        fresh = compare(trial, {"vector": best.vector}, range(samples, 2 * samples), prompt, slice(searched, None))
        return Tuning.judged(table, budget, best.vector, _usable_range(entries, best, budget), fresh)


def _grid(
    trial: Trial, options: dict[int | None, SteeringVector], strengths: Sequence[float] | None, budget: float
) -> list[_Entry]:
    if strengths is not None:
        return [_Entry(layer, v.replace(strength=s)) for layer, v in options.items() for s in strengths]
    drifts = trial.drift(list(options.values()), texts=4).mean(1)
    scales = (budget / drifts.clamp_min(1e-9)).sqrt().clamp(1 / 32, 32).tolist()  # drift grows as strength²
    return [
        _Entry(layer, v.replace(strength=float(f"{v.strength * scale * multiple:.3g}")))
        for (layer, v), scale in zip(options.items(), scales, strict=True)
        for multiple in _MULTIPLES + _FURTHER * (layer is None)
    ]


def _search(trial: Trial, entries: list[_Entry], samples: int, questions: int, budget: float) -> _Entry | None:
    """Rounds with more samples for fewer candidates. Gives the best that ran to the end inside the budget."""

    def extend(entries: list[_Entry], share: float) -> list[_Entry]:
        start, stop = len(entries[0].gains["loss"]), max(1, int(share * samples))
        if start < stop:
            asked = slice(math.ceil(questions * start / samples), math.ceil(questions * stop / samples))
            written = trial.run([None, *(entry.vector for entry in entries)], range(start, stop), asked)
            for number, entry in enumerate(entries, 1):
                for measure, gains in entry.gains.items():
                    gains += (getattr(written, measure)[number] - getattr(written, measure)[0]).tolist()
        return entries

    for share, kept in _ROUNDS:
        promise = _promise(extend(entries, share), budget)
        ranked = [entries[index] for index in promise.argsort(descending=True, stable=True)]
        entries = ranked[:kept]
    for finalists in chunks(ranked, len(entries)):  # the runners-up go on only if the first all fail
        if fitting := [entry for entry in extend(finalists, 1) if entry.fits(budget)]:
            return max(fitting, key=_effect)
    return None


def _promise(entries: list[_Entry], budget: float) -> Tensor:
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
    return within * error * (lead * torch.special.ndtr(lead) + density)  # type: ignore[no-any-return]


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
