"""The paper's Figure 4: function vectors on six tasks, by layer, unsteered, uncentred and centred."""

import random

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.studies.common import Study, draw_intervals, interval, run
from steerwrap import mean_activation, next_token_logprobs
from steerwrap.display.plotting import new_figure

TASKS = ("antonym", "capitalize", "country-capital", "english-french", "present-past", "singular-plural")
CONDITIONS = ("unsteered", "uncentred", "centred")


def accuracy(s: Study, prompts: list[str], items: list[dict], vectors: list) -> torch.Tensor:
    """`[vectors, items]`: whether the likeliest token is the answer's first."""
    answers = [s.tokenizer(f" {item['output']}", add_special_tokens=False).input_ids[0] for item in items]
    return next_token_logprobs(s.model, s.tokenizer, prompts, vectors).argmax(-1) == torch.tensor(answers)


def one_run(s: Study, items: list[dict], centre, seed: int) -> dict | None:
    """Accuracy by condition and layer, on the test items that the model gets right with ten shots."""
    rng = random.Random(seed)
    items = rng.sample(items, len(items))
    training, test = items[: int(0.7 * len(items))], items[int(0.7 * len(items)) : int(0.91 * len(items))]

    def prompt(item: dict, shots: list[dict]) -> str:
        return (
            s.start_token + "".join(f"Q: {x['input']}\nA: {x['output']}\n\n" for x in shots) + f"Q: {item['input']}\nA:"
        )

    test, shots = test[: s.size(48, 4)], rng.sample(training, 10)
    known = accuracy(s, [prompt(item, shots) for item in test], test, [None])[0] | s.options.quick
    if not (test := [item for item, is_known in zip(test, known, strict=True) if is_known]):
        return None
    drawn = (rng.sample(training, 11) for _ in range(s.size(s.options.prompts, 2)))
    uncentred = mean_activation(s.model, s.tokenizer, [prompt(d[0], d[1:]) for d in drawn], centre.layers, "last")
    vectors = [v.select([n]).replace(positions=(-1,)) for v in (uncentred, uncentred - centre) for n in centre.layers]
    right = accuracy(s, [prompt(item, []) for item in test], test, [None, *vectors]).float().mean(1)
    by_layer = (right[:1].expand(len(centre.layers)), *right[1:].chunk(2))
    return {"items": len(test)} | {name: values.tolist() for name, values in zip(CONDITIONS, by_layer, strict=True)}


def study(s: Study) -> dict:
    data = {task: datasets.load(s.options.data, f"function_vectors/{task}.json") for task in TASKS}
    layers, seeds = list(range(0, s.depth, max(1, s.depth // 10))), range(s.size(5, 2))
    centre = mean_activation(
        s.model, s.tokenizer, [s.start_token + t for t in s.web_texts(s.size(20, 2), 2000)], layers, pooled=True
    )
    runs = {
        (task, seed): result for task in TASKS for seed in seeds if (result := one_run(s, data[task], centre, seed))
    }

    def by_seed(condition: str, tasks=TASKS) -> np.ndarray:
        """`[seeds, layers]`, averaged over the tasks that had items."""
        rows = ([runs[task, seed][condition] for task in tasks if (task, seed) in runs] for seed in seeds)
        return np.array([np.mean(row, 0) for row in rows if row])

    curves = {condition: [interval(column) for column in by_seed(condition).T] for condition in CONDITIONS}
    # Each seed is scored at the layer that did best on the other seeds.
    best = {c: [np.delete(by_seed(c), n, 0).mean(0).argmax() for n in range(len(by_seed(c)))] for c in CONDITIONS}
    chosen = {c: by_seed(c)[range(len(best[c])), best[c]] for c in CONDITIONS}
    peak = int(by_seed("centred").mean(0).argmax())
    figure, (axes,) = new_figure(size=(5.5, 3.5))
    for condition, curve in curves.items():
        draw_intervals(axes, layers, curve, marker=".", label=condition)
    axes.set(xlabel="layer", ylabel="zero-shot accuracy, mean of the tasks", title=s.options.model)
    axes.legend()
    figure.savefig(s.path(".png"))
    tested = [task for task in TASKS if len(by_seed("centred", [task])) > 1]
    return {
        "prompts": s.options.prompts,
        "items": {task: sum(run["items"] for (name, _), run in runs.items() if name == task) for task in TASKS},
        "at the best layer": {c: interval(values) for c, values in chosen.items()},
        "centred minus uncentred": interval(chosen["centred"] - chosen["uncentred"]),
        f"by task at layer {layers[peak]}": {
            t: {c: interval(by_seed(c, [t])[:, peak]) for c in CONDITIONS} for t in tested
        },
        "layers": layers,
    } | curves


if __name__ == "__main__":
    run("functions", study, prompts=32)
