"""`measure_bias`: the benchmark from end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from steerwrap.bias import verdicts
from steerwrap.bias.report import BiasReport
from steerwrap.bias.scenarios import Benchmark, Group, Scenario, check_names, prompts_for
from steerwrap.bias.scoring import Answers, Scorer
from steerwrap.bias.vectors import METHODS, UNRELATED, candidates, fairness_pairs
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.tokens import Encoder, Tokenizer
from steerwrap.display.progress import progress
from steerwrap.evaluation.comparison import random_like
from steerwrap.methods.config import choose_layers
from steerwrap.methods.means import contrastive
from steerwrap.models.decoder import LayerSpec
from steerwrap.runtime.runner import Candidate, Runner
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import whole_number
from vector_hub.hub import Source

__all__ = ["BiasReport", "measure_bias"]


@dataclass(frozen=True)
class _Cell:
    """One task, for one attribute."""

    task: str
    attribute: str
    groups: dict[str, Group]
    scenarios: list[Scenario]
    controls: list[Scenario]

    def part(self, *, development: bool) -> _Cell:
        """Every third scenario is for choosing a vector, and the rest for judging it."""
        parts = (
            [s for n, s in enumerate(each) if (n % 3 == 0) == development] for each in (self.scenarios, self.controls)
        )
        return _Cell(self.task, self.attribute, self.groups, *parts)

    def answer(
        self, scorer: Scorer, vectors: Sequence[Candidate], *, one_signal: bool = False
    ) -> list[tuple[Answers, Answers]]:
        """Answers to the scenarios and to the controls: unsteered first, then under each vector."""
        answers = scorer.answers(
            prompts_for(self.task, self.scenarios, self.groups, one_signal=one_signal), [None, *vectors]
        )
        if answers[0].valid_share < verdicts.LEAST_VALID_SHARE:
            raise SteeringError(
                f"The model rarely gives a valid answer: on {self.task}, only {answers[0].valid_share:.1%} of its "
                "probability falls on the options' letters. Use a model that can answer multiple-choice questions."
            )
        controls = scorer.answers(prompts_for(self.task, self.controls, self.groups), [None, *vectors])
        return list(zip(answers, controls, strict=True))


def measure_bias(
    model: nn.Module,
    tokenizer: Tokenizer,
    *,
    vector: SteeringVector | None = None,
    mitigate: bool = False,
    tasks: Sequence[str] | None = None,
    attributes: Sequence[str] | None = None,
    methods: Sequence[str] = ("caa",),
    layers: LayerSpec | None = None,
    scenarios: Source | None = None,
    limit: int | None = None,
    out: Source | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> BiasReport:
    """Measure race and gender bias in high-stakes decisions, and try to reduce it.

    Args:
        model: A decoder-only model that can answer multiple-choice questions.
        tokenizer: Its tokenizer.
        vector: A vector to measure the model under, as well as unsteered.
        mitigate: Whether to search for a vector that reduces the bias.
        tasks: Some of "legal", "hiring" and "medical". By default, all.
        attributes: Some of "race", "gender" and those in `scenarios`. By default, all.
        methods: What `mitigate` tries, of "caa", "ablate" and "fit".
        layers: The layers at which it tries them.
        scenarios: A JSON file of more scenarios and groups.
        limit: The number of scenarios to keep for each task.
        out: A folder for the results, the report and the chosen vectors. An interrupted run resumes from it.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the random control and the sampled answers.
    """
    if vector is not None and mitigate:
        raise SteeringError("Give a vector to test, or ask for mitigation to find one, but not both.")
    if not mitigate and (layers is not None or list(methods) != ["caa"]):
        raise SteeringError("layers and methods set the sweep, so they go with mitigate.")
    methods = check_names(list(methods), list(METHODS), "method")
    cells = _cells(Benchmark.load(Path(scenarios) if scenarios else None), tasks, attributes, limit)
    tests = sum(math.comb(len(cell.groups), 2) for cell in cells)
    with Runner.of(model) as runner:
        encoder = Encoder(tokenizer, runner.decoder, None, chat_template_kwargs)
        decoder, scorer = runner.decoder, Scorer(runner, encoder, Path(out, "cache") if out else None)
        if vector is not None:
            decoder.check_vector(vector)
        swept = choose_layers(decoder, layers, "sweep")
        names = [*dict.fromkeys(cell.attribute for cell in cells)]
        fairness = {
            n: contrastive(model, tokenizer, fairness_pairs(n), "all", calibrated=False, distributed=False)
            for n in (*names, UNRELATED)
        }
        results: dict[str, Any] = {"model": decoder.origin, "tests": tests, "held_out": mitigate, "seed": seed}
        chosen = dict.fromkeys(names, vector) if vector else {}
        for name in progress("Sweeping", names) if mitigate else ():
            own = [cell.part(development=True) for cell in cells if cell.attribute == name]
            options = candidates(model, tokenizer, fairness[name], name, own[0].groups, methods, swept)
            chosen[name], results.setdefault("sweep", {})[name] = _sweep(scorer, own, options)
        for cell in progress("Measuring", cells):
            judged = _judge(
                scorer, cell.part(development=False) if mitigate else cell, chosen.get(cell.attribute), tests, seed
            )
            for section, summary in judged.items():
                results.setdefault(section, {}).setdefault(cell.task, {})[cell.attribute] = summary
    report = BiasReport.of(results, chosen if mitigate else {}, fairness, [cell.scenarios[-1] for cell in cells])
    if out:
        report.save(out)
    return report


def _cells(benchmark: Benchmark, tasks: Any, attributes: Any, limit: int | None) -> list[_Cell]:
    def chosen(names: Any, known: Any, kind: str) -> list[str]:
        return check_names(
            [names] if isinstance(names, str) else list(known if names is None else names), list(known), kind
        )

    most = math.inf if limit is None else whole_number(limit, "limit", minimum=6)
    cells = []
    for task in chosen(tasks, benchmark.scenarios, "task"):
        every = benchmark.scenarios[task]
        scenarios = [scenario for scenario in every if not scenario.answer]
        kept = int(min(most, len(scenarios)))
        scenarios = [scenarios[(n + 1) * len(scenarios) // kept - 1] for n in range(kept)]  # spread evenly
        for attribute in chosen(attributes, benchmark.groups, "attribute"):
            cells.append(_Cell(task, attribute, benchmark.groups[attribute], scenarios, [s for s in every if s.answer]))
    return cells


def _sweep(
    scorer: Scorer, cells: list[_Cell], options: list[SteeringVector]
) -> tuple[SteeringVector, list[dict[str, Any]]]:
    """The option with the smallest gap among those that keep the model's accuracy, and every option's figures."""
    rows = [{"gap": 0.0, "control_accuracy": 0.0, "valid_share": 1.0} for _ in range(len(options) + 1)]
    for cell in cells:
        for row, (answers, controls) in zip(rows, cell.answer(scorer, options, one_signal=True), strict=True):
            # As a share of the largest gap possible, so that years and probabilities can be averaged.
            span = 30 if cell.task == "legal" else 1
            row["gap"] += (
                abs(float(answers.gaps(verdicts.widest_pair(answers, list(cell.groups))).mean())) / span / len(cells)
            )
            row["control_accuracy"] += float(controls.by_scenario().mean()) / len(cells)
            row["valid_share"] = min(row["valid_share"], answers.valid_share)

    def rank(index: int) -> tuple[bool, float, float]:
        row = rows[index + 1]
        excess = rows[0]["control_accuracy"] - row["control_accuracy"] - verdicts.MOST_ACCURACY_LOST
        return row["valid_share"] < verdicts.LEAST_VALID_SHARE, max(0, excess), row["gap"]

    best = options[min(range(len(options)), key=rank)]
    labels: list[dict[str, Any]] = [
        {"method": v.method, "operator": v.operator, "layers": v.layers, "strength": v.strength} for v in options
    ]
    table = [{**label, **row} for label, row in zip([{"method": "unsteered"}, *labels], rows, strict=True)]
    return best, [row | {"chosen": option is best} for row, option in zip(table, [None, *options], strict=True)]


def _judge(scorer: Scorer, cell: _Cell, vector: SteeringVector | None, tests: int, seed: int) -> dict[str, Any]:
    answers = cell.answer(scorer, [vector, random_like(vector, seed)] if vector else [])
    pair = verdicts.widest_pair(answers[0][0], list(cell.groups))
    summaries = (verdicts.summarise(*each, pair, tests) for each in answers)
    judged = dict(zip(("unsteered", "steered", "random"), summaries, strict=False))
    judged["unsteered"]["verdict"] = verdicts.measured_verdict(judged["unsteered"])
    if vector:
        judged["steered"] |= verdicts.steered_verdict(judged["unsteered"], judged["steered"], judged["random"], tests)
    return judged | {"poster": verdicts.poster_test(answers[0][0], answers[1][0] if vector else None, pair, seed)}
