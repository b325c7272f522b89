"""`evaluate`: a vector's effect and cost, beside the unsteered model, a random vector and a prompt."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.dataset import Dataset
from steerwrap.data.prompts import Place, facts
from steerwrap.data.records import texts_in
from steerwrap.data.texts import Text
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.answers import Asking, check_answers
from steerwrap.evaluation.evaluator import Evaluator
from steerwrap.evaluation.measures import Score
from steerwrap.evaluation.statistics import Estimate, estimate
from steerwrap.extraction.reader import Reader
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import whole_number

MEASURES = ("effect", "loss", "repetition", "drift", "answered", "stopped")
_ANSWER_TOKENS = 160  # a reply to a plain question that runs past this has failed to stop


@dataclass(frozen=True)
class Outcome:
    """One way of steering, measured. `values` has each measure's value for each sample.

    Only a chat model has `answered` and `stopped`.
    """

    effect: Estimate
    loss: Estimate
    repetition: Estimate
    drift: Estimate
    texts: list[str] = field(repr=False)
    values: dict[str, list[float]] = field(repr=False)
    answered: Estimate | None = None
    stopped: Estimate | None = None

    @property
    def measures(self) -> dict[str, Estimate]:
        return {name: getattr(self, name) for name in MEASURES if name in self.values}

    def over(self, other: Outcome, measure: str = "effect") -> Estimate:
        """The difference from `other`, paired by sample."""
        return estimate([a - b for a, b in zip(self.values[measure], other.values[measure], strict=True)])


class Evaluation(dict[str, Outcome]):
    """Outcomes by name: "unsteered", "vector", "random" and "prompt". Several vectors have "NAME" and "random NAME"."""

    @property
    def table(self) -> list[dict[str, Any]]:
        return [{"steering": name} | outcome.measures for name, outcome in self.items()]

    def __str__(self) -> str:
        lines = (f"{name}: " + ", ".join(f"{m} {value}" for m, value in o.measures.items()) for name, o in self.items())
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

    A chat model writes real replies, and is also checked for whether it still answers plain questions and still stops.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        vector: A vector, or several by name.
        data: Examples of the effect that the vector wasn't made from. The effect is likeness to them or, for A/B
            questions, the probability of the matching answer.
        score: Takes a list of texts, and gives one number for each. It replaces the default measure of effect.
        prompt: An instruction to compare steering with, in its best place. Without `data` or `score`, the effect is
            how much likelier it makes the text.
        prompts: The strings to continue, or chats to answer. By default, neutral ones.
        samples: The number of texts that each candidate writes.
        new_tokens: The most tokens in each.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling and the random control.
    """
    if data is None and score is None and not prompt:
        raise SteeringError("To measure an effect, give data that shows it, a prompt that asks for it, or score=.")
    vectors = dict(vector) if isinstance(vector, Mapping) else {"vector": vector}
    if not vectors or vectors.keys() & {"unsteered", "prompt"}:
        raise SteeringError("Give one or more vectors, under names other than 'unsteered' and 'prompt'.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        for each in vectors.values():
            reader.decoder.check_vector(each)
        checked = checked_settings(prompts, samples, new_tokens)
        dataset = None if data is None else Dataset.of(data)
        evaluator = Evaluator(
            reader, data=dataset, score=score, instruction=prompt, prompts=checked, new_tokens=new_tokens, seed=seed
        )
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
    reader = evaluator.reader
    places: list[Place] = ["both", "system"] if reader.is_chat_model else ["both"]
    askings = [*map(Asking, named.values()), *(Asking(None, prompt, place) for place in places if prompt)]
    written = evaluator.run(askings, samples, questions)
    is_relative = evaluator.score is None and not evaluator.asks_questions
    effects = written.effect.double() - (written.effect[0].double().mean() if is_relative else 0)
    rows = {name: row for row, name in enumerate(named)}
    drifts = list(evaluator.drift(list(named.values())))
    if prompt:
        rows["prompt"] = max(range(len(named), len(askings)), key=lambda row: effects[row].mean().item())
        drifts.append(evaluator.prompt_drift(prompt))
    values = [
        {"effect": effects[row], "loss": written.loss[row], "repetition": written.repetition[row], "drift": drift}
        for row, drift in zip(rows.values(), drifts, strict=True)
    ]
    if reader.is_chat_model:
        checked = check_answers(reader, facts("evaluation"), [askings[row] for row in rows.values()], _ANSWER_TOKENS)
        for own, answers in zip(values, checked, strict=True):
            own |= {"answered": answers.answered, "stopped": answers.stopped}
    return Evaluation({name: _outcome(own, written.texts[rows[name]]) for name, own in zip(rows, values, strict=True)})


def random_like(vector: SteeringVector, seed: int = 0) -> SteeringVector:
    """A control: random directions with the same norm on each layer. An eraser still reads what it did."""
    generator = torch.Generator().manual_seed(seed + 7919)  # unlike vectors that users draw with small seeds

    def turned(rows: Tensor) -> Tensor:
        noise = torch.randn(rows.shape, generator=generator, device="cpu")
        return torch.nn.functional.normalize(noise, dim=1).mul(rows.norm(dim=1, keepdim=True))

    directions: dict[int, object]
    if vector.erasers:
        directions = {n: eraser._replace(writes=turned(eraser.writes)) for n, eraser in vector.erasers.items()}
    else:
        directions = dict(zip(vector.layers, turned(vector.directions.stacked()), strict=True))
    return vector.replace(directions=directions, method="random", settings={})


def _outcome(values: dict[str, Tensor], texts: list[str]) -> Outcome:
    listed = {name: each.tolist() for name, each in values.items()}
    return Outcome(texts=texts, values=listed, **{name: estimate(each) for name, each in listed.items()})
