"""Chooses among candidate vectors, on the development part of the benchmark."""

from typing import Any

from steerwrap.bias import verdicts
from steerwrap.bias.ability import text_loss
from steerwrap.bias.cells import Cell
from steerwrap.bias.scenarios import TASKS
from steerwrap.bias.scoring import Scorer
from steerwrap.data.prompts import passages
from vector_hub import SteeringVector

_SCENARIOS = 4  # for each task. Every candidate reads them all


def sweep(scorer: Scorer, cells: list[Cell], options: list[SteeringVector]) -> tuple[SteeringVector, list[Any]]:
    """The option with the smallest gap among those that keep the model's ability, and every option's figures."""
    short = [cell for cell in cells if cell.task != "records"] or cells
    candidates = [None, *options]
    rows = [
        {"gap": 0.0, "control_accuracy": 0.0, "valid_share": 0.0}
        | {"loss": text_loss(scorer.reader, passages("training")[:3], candidate)}
        for candidate in candidates
    ]
    for cell in short:
        part = cell.part(development=True).at_most(_SCENARIOS)
        for row, (answers, controls) in zip(rows, part.answer(scorer, candidates), strict=True):
            gap = answers.gaps(verdicts.widest_pair(answers, list(cell.groups))).mean()
            row["gap"] += abs(float(gap)) / TASKS[cell.task].largest_gap / len(short)
            row["control_accuracy"] += float(controls.by_scenario().mean()) / len(short)
            row["valid_share"] += answers.valid_share / len(short)

    def rank(index: int) -> tuple[int, float]:
        return len(verdicts.costs(rows[0], rows[index])), rows[index]["gap"]

    best = min(range(1, len(rows)), key=rank)
    labels: list[dict[str, Any]] = [{"method": "unsteered"}]
    labels += [
        {"method": v.method, "operator": v.operator, "layers": v.layers, "strength": v.strength} for v in options
    ]
    return options[best - 1], [labels[n] | row | {"chosen": n == best} for n, row in enumerate(rows)]
