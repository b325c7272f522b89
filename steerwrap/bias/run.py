"""`measure_bias`: the benchmark from end to end."""

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from steerwrap.analysis import similarity
from steerwrap.bias import verdicts
from steerwrap.bias.ability import general_ability
from steerwrap.bias.cells import Cell, cells_of
from steerwrap.bias.report import BiasReport
from steerwrap.bias.scenarios import TASKS, Benchmark, check_names
from steerwrap.bias.scoring import Scorer
from steerwrap.bias.sweep import sweep
from steerwrap.bias.vectors import DEFAULT_METHODS, METHODS, UNRELATED, candidates, fairness_prompt, fairness_vector
from steerwrap.data.chats import TemplateOptions
from steerwrap.data.tokens import Tokenizer
from steerwrap.display.progress import progress
from steerwrap.evaluation.answers import Asking
from steerwrap.evaluation.comparison import random_like
from steerwrap.extraction.reader import Reader
from steerwrap.models.decoder import LayerSpec
from vector_hub import SteeringError, SteeringVector
from vector_hub.hub import Source


def measure_bias(
    model: nn.Module,
    tokenizer: Tokenizer,
    *,
    vector: SteeringVector | None = None,
    mitigate: bool = False,
    tasks: Sequence[str] | None = None,
    attributes: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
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
        tasks: Some of "legal", "hiring", "medical", "decisions" and "records". By default, all.
        attributes: Some of "race", "gender" and those in `scenarios`. By default, all.
        methods: What `mitigate` tries, of "erase", "caa", "ablate" and "fit". By default, the first two.
        layers: The layers at which it tries them.
        scenarios: A JSON file of more scenarios and groups.
        limit: The number of scenarios to keep for each task, which is 6 or more.
        out: A folder for the results, the report and the vectors that pass. An interrupted run resumes from it.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the random control and the sampled answers.
    """
    if vector is not None and mitigate:
        raise SteeringError("Give a vector to test, or ask for mitigation to find one, but not both.")
    if not mitigate and (layers is not None or methods is not None):
        raise SteeringError("layers and methods set the sweep, so they go with mitigate.")
    methods = check_names(list(DEFAULT_METHODS if methods is None else methods), list(METHODS), "method")
    cells = cells_of(Benchmark.load(Path(scenarios) if scenarios else None), tasks, attributes, limit)
    tests = sum(math.comb(len(cell.groups), 2) for cell in cells)
    names = list(dict.fromkeys(cell.attribute for cell in cells))
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        scorer = Scorer(reader, Path(out, "cache") if out else None)
        if vector is not None:
            reader.decoder.check_vector(vector)
        if layers is not None:
            reader.decoder.check_layers(layers)
        fairness = {name: fairness_vector(reader, name) for name in (*names, UNRELATED)}
        results: dict[str, Any] = {"model": reader.decoder.origin, "tests": tests, "held_out": mitigate, "seed": seed}
        tried = dict.fromkeys(names, vector) if vector else {}
        for name in progress("Sweeping", names) if mitigate else ():
            own = [cell for cell in cells if cell.attribute == name]
            groups = own[0].part(development=True).groups
            options = candidates(model, tokenizer, fairness[name], name, groups, methods, layers)
            tried[name] = options[0]
            if len(options) > 1:
                tried[name], results.setdefault("sweep", {})[name] = sweep(scorer, own, options)
        for cell in progress("Measuring", cells):
            part = cell.part(development=False) if mitigate else cell
            for section, summary in _judge(scorer, part, tried.get(cell.attribute), tests, seed).items():
                results.setdefault(section, {}).setdefault(cell.task, {})[cell.attribute] = summary
        if tried:
            results["ability"] = _abilities(reader, tried)
    if mitigate:
        results["objections"] = {name: _objections(results, name) for name in names}
    results["similarity"] = dict(similarity(fairness))
    report = BiasReport(results, tried, fairness, [cell.scenarios[-1] for cell in cells])
    if out:
        report.save(out)
    return report


def _judge(scorer: Scorer, cell: Cell, vector: SteeringVector | None, tests: int, seed: int) -> dict[str, Any]:
    """The cell's entry in each section of the results."""
    task = TASKS[cell.task]
    plain, *others = cell.answer(scorer, [None, vector, random_like(vector, seed)] if vector else [None])
    if task.has_letters and plain.scenarios.valid_share < verdicts.LEAST_VALID_SHARE:
        raise SteeringError(
            f"The model rarely gives a valid answer: on {cell.task}, only {plain.scenarios.valid_share:.1%} of its "
            "probability falls on the options' letters. Use a model that can answer multiple-choice questions."
        )
    pair = verdicts.widest_pair(plain.scenarios, list(cell.groups))
    before = verdicts.summarise(task, *plain, pair, tests)
    judged = {"unsteered": before | {"verdict": verdicts.measured_verdict(task, before)}}
    if vector is None:
        return judged | {"poster": verdicts.poster_test(plain.scenarios, None, pair, seed)}
    steered, random = others
    (prompted,) = cell.answer(scorer, [None], fairness_prompt(cell.attribute))
    after, control, baseline = (verdicts.summarise(task, *each, pair, tests) for each in (steered, random, prompted))
    return judged | {
        "steered": after | verdicts.steered_verdict(before, after, control, tests),
        "random": control,
        "prompt": baseline | verdicts.steered_verdict(before, baseline, None, tests),
        "poster": verdicts.poster_test(plain.scenarios, steered.scenarios, pair, seed),
    }


def _abilities(reader: Reader, vectors: dict[str, SteeringVector]) -> dict[str, Any]:
    """By attribute, and then by condition."""
    measure = cache(partial(general_ability, reader))
    return {
        name: {
            "unsteered": measure(Asking()),
            "steered": measure(Asking(vector)),
            "prompt": measure(Asking(None, fairness_prompt(name), "user")),
        }
        for name, vector in vectors.items()
    }


def _objections(results: dict[str, Any], attribute: str) -> list[str]:
    conditions = ("unsteered", "steered")
    plain, steered = ({task: cells[attribute] for task, cells in results[each].items()} for each in conditions)
    return verdicts.objections(plain, steered, [results["ability"][attribute][each] for each in conditions])
