"""`evaluate`: a vector's effect and cost, beside the unsteered model, a random vector and a prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from steerwrap.activations.reader import Reader
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.records import texts_in
from steerwrap.data.texts import Text
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.evaluator import Evaluator, Samples
from steerwrap.evaluation.measures import Score
from steerwrap.evaluation.statistics import Estimate, estimate
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import whole_number

MEASURES = ("effect", "loss", "repetition", "drift")


@dataclass(frozen=True)
class Outcome:
    """One way of steering, measured. `values` has each measure's value for each sample."""

    effect: Estimate
    loss: Estimate
    repetition: Estimate
    drift: Estimate
    texts: list[str] = field(repr=False)
    values: dict[str, list[float]] = field(repr=False)

    def over(self, other: "Outcome", measure: str = "effect") -> Estimate:
        """The difference from `other`, paired by sample."""
        return estimate([a - b for a, b in zip(self.values[measure], other.values[measure], strict=True)])


class Evaluation(dict[str, Outcome]):
    """Outcomes by name: "unsteered", "vector", "random" and "prompt". Several vectors have "NAME" and "random NAME"."""

    @property
    def table(self) -> list[dict[str, Any]]:
        return [{"steering": name} | {m: getattr(outcome, m) for m in MEASURES} for name, outcome in self.items()]

    def __str__(self) -> str:
        lines = (f"{name}: " + ", ".join(f"{m} {getattr(o, m)}" for m in MEASURES) for name, o in self.items())
        return "\n".join(lines)


def evaluate(
    model: nn.Module,
    tokenizer: Tokenizer,
    vector: SteeringVector | Mapping[str, SteeringVector],
    data: Iterable[object] | None = None,
    *,
    score: Score | None = None,
    prompt: str | None = None,
    prompts: Iterable[object] | None = None,
    samples: int = 32,
    new_tokens: int = 32,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> Evaluation:
    """Measure a vector's effect and cost in generated text, beside the unsteered model and a random vector.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        vector: A vector, or several by name.
        data: Examples of the effect that the vector wasn't made from. The effect is likeness to them or, for A/B
            questions, the probability of the matching answer.
        score: Takes a list of texts, and gives one number for each. It replaces the default measure of effect.
        prompt: An instruction to compare steering with.
        prompts: The strings to continue, or chats to answer. By default, neutral ones.
        samples: The number of texts that each candidate writes.
        new_tokens: The length of each.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling and the random control.
    """
    if data is None and score is None:
        raise SteeringError("To measure an effect, give data that shows it, or score=.")
    vectors = dict(vector) if isinstance(vector, Mapping) else {"vector": vector}
    if not vectors or vectors.keys() & {"unsteered", "prompt"}:
        raise SteeringError("Give one or more vectors, under names other than 'unsteered' and 'prompt'.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        for each in vectors.values():
            reader.decoder.check_vector(each)
        checked = checked_settings(prompts, samples, new_tokens)
        dataset = None if data is None else Dataset.of(data)
        evaluator = Evaluator(reader, data=dataset, score=score, prompts=checked, new_tokens=new_tokens, seed=seed)
        return compare(evaluator, vectors, range(samples), prompt)


def checked_settings(prompts: Iterable[object] | None, samples: int, new_tokens: int) -> list[Text] | None:
    whole_number(samples, "samples", minimum=2)
    whole_number(new_tokens, "new_tokens", minimum=3)
    checked = None if prompts is None else list(texts_in(prompts))
    if checked == []:
        raise SteeringError("prompts is empty. Leave it out to use the neutral ones.")
    return checked


def compare(
    evaluator: Evaluator,
    vectors: dict[str, SteeringVector],
    samples: range,
    prompt: str | None,
    questions: slice = slice(None),
) -> Evaluation:
    named = {"unsteered": None, **vectors}
    if "random" not in vectors:
        controls = {f"random {name}" if len(vectors) > 1 else "random": v for name, v in vectors.items()}
        named |= {name: random_like(v, evaluator.seed) for name, v in controls.items() if name not in vectors}
    written = evaluator.run(list(named.values()), samples, questions)
    drifts = evaluator.drift(list(named.values()))
    outcomes = Evaluation({name: _outcome(written, n, drifts[n].tolist()) for n, name in enumerate(named)})
    if prompt:
        outcomes["prompt"] = _outcome(
            evaluator.run([None], samples, questions, prompt), 0, evaluator.prompt_drift(prompt).tolist()
        )
    return outcomes


def random_like(vector: SteeringVector, seed: int = 0) -> SteeringVector:
    """A control: random directions with the same norm on each layer."""
    generator = torch.Generator().manual_seed(seed + 7919)  # unlike vectors that users draw with small seeds
    units = torch.nn.functional.normalize(torch.randn(len(vector.layers), vector.width, generator=generator), dim=1)
    directions = {n: unit * v.norm() for (n, v), unit in zip(vector.directions.items(), units, strict=True)}
    return vector.replace(directions=directions, method="random", settings={})


def _outcome(written: Samples, index: int, drifts: Sequence[float]) -> Outcome:
    values = {name: getattr(written, name)[index].tolist() for name in MEASURES[:3]} | {"drift": list(drifts)}
    effect, loss, repetition, drift = map(estimate, values.values())
    return Outcome(effect, loss, repetition, drift, written.texts[index], values)
