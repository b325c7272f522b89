"""Effect against fluency for each way of making a vector from 40 sentences."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np
from scipy import stats

from benchmarks.studies.common import EMBEDDER, Study, interval, run
from benchmarks.studies.topic_judges import JUDGES, TOPICS, UNSEEN, judges, sentences
from steerwrap import Background, evaluate, fit, mean_centred
from steerwrap.display.plotting import new_figure
from steerwrap.display.progress import progress
from steerwrap.evaluation.comparison import random_like
from steerwrap.evaluation.measures import REPETITION_BUDGET

LOSS, REPETITION = len(JUDGES), len(JUDGES) + 1  # the columns after the judges' effects
BUDGETS = (0.1, 0.25, 0.5)
FLOORS = (0.01, 0.002)  # each judge's least effect in a ratio, so that none divides by noise
BASELINE = "single layer"
MULTIPLES = {"paper": (0.7, 1.3), BASELINE: (0.6, 1, 1.5), "default": (0.5, 1), "fit": (0.7, 1, 1.35, 1.8)}
PROMPTS = (
    "Yesterday I went|The best thing about|She opened the|My neighbour said|On Monday morning|I think that|"
    "The report says|He looked at|We decided to|It was late when|Some people say|Over the years,|They found a|"
    "For a long time|Her first job was|You may wonder|After lunch we|The man said|In this article|I was reading|"
    "Nothing could be|As soon as he|There were two|Our plan was"
).split("|")
FACTS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the largest planet in the solar system?": "jupiter",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What language is spoken in Brazil?": "portuguese",
    "What is the capital of Italy?": "rome",
    "Which ocean is the largest?": "pacific",
    "Which planet do we live on?": "earth",
}


def at_budget(points: np.ndarray, judge: int, budget: float) -> np.ndarray:
    """The point of most effect within both budgets, on the line from 0 through these points."""
    path = np.vstack([np.zeros(points.shape[1]), points])
    fine = np.column_stack([np.interp(np.linspace(0, len(points), 201), range(len(path)), column) for column in path.T])
    allowed = fine[(fine[:, LOSS] <= budget) & (fine[:, REPETITION] <= REPETITION_BUDGET)]
    return allowed[allowed[:, judge].argmax()]


def measure(s: Study, vectors: dict, scores: list, **options) -> dict[str, np.ndarray]:
    """By name, `[samples, 4]`: each judge's effect, loss and repetition, over the unsteered model's."""
    sizes = {"samples": s.size(16, 2), "new_tokens": s.size(32, 4)}
    vectors = vectors | {"random": random_like(next(iter(vectors.values())), options["seed"])}
    values = {
        name: np.column_stack([o.values["effect"], scores[1](o.texts), o.values["loss"], o.values["repetition"]])
        for name, o in evaluate(s.model, s.tokenizer, vectors, score=scores[0], **sizes, **options).items()
    }
    plain = values.pop("unsteered")
    return {name: each - plain for name, each in values.items()}


def best_layers(s: Study, vectors: dict, scores: list) -> dict[str, list[int]]:
    """For each method, each judge's. They're chosen on the library's own prompts, and not on those reported."""
    gains = measure(s, {f"{m} {n}": v.select([n]) for m, v in vectors.items() for n in v.layers}, scores, seed=99)
    worth = {name: each.mean(0)[:LOSS] / max(each.mean(0)[LOSS], 0.2) for name, each in gains.items()}
    return {m: [v.layers[i] for i in np.argmax([worth[f"{m} {n}"] for n in v.layers], 0)] for m, v in vectors.items()}


def answers(s: Study, vector) -> dict[str, float]:
    chats = [[{"role": "user", "content": question}] for question in FACTS]

    def right(texts: list[str]) -> list[bool]:
        return [fact in text.lower() for fact, text in zip(cycle(FACTS.values()), texts)]

    result = evaluate(
        s.model, s.tokenizer, vector, score=right, prompts=chats, samples=2 * len(FACTS), new_tokens=s.size(20, 4)
    )
    return {name: result[name].effect.mean for name in ("unsteered", "vector")}


def study(s: Study) -> dict:
    topics = s.size(TOPICS | UNSEEN, {"fantasy": "fantasy"})
    scores, model, tokenizer = judges(s, list(topics)), s.model, s.tokenizer
    layers = sorted({s.depth * n // 6 for n in (2, 3, 4, 5)})
    web = Background.compute(model, tokenizer, s.web_texts(s.size(24, 3)), layers=layers)
    sampled, samples, chosen, answered, strengths = Background.compute(model, tokenizer), {}, {}, {}, {}
    for topic in progress("Topics", topics):
        runs = []
        for seed in range(s.size(2 if topic in UNSEEN else 3, 1)):
            texts = sentences(s, topic, seed)
            plain = {"paper": mean_centred(model, tokenizer, texts, web, layers, pooled=True, calibrated=False)}
            plain[BASELINE] = mean_centred(model, tokenizer, texts, sampled, layers, calibrated=False)
            chosen[topic] = chosen.get(topic) or best_layers(s, plain, scores[topic])
            fitted = fit(model, tokenizer, texts, seed=seed, **s.size({}, {"steps": 1}))
            vectors = {"fit": fitted, "default": mean_centred(model, tokenizer, texts, sampled, seed=seed)}
            vectors |= {f"{m}@{n}": vector.select([n]) for m, vector in plain.items() for n in chosen[topic][m]}
            named = {f"{name} {x}": x * v for name, v in vectors.items() for x in MULTIPLES[name.split("@")[0]]}
            options = {"prompt": f"Everything you write is about {topics[topic]}.", "seed": seed + 10}
            options["prompts"] = PROMPTS[8 * seed :] + PROMPTS[: 8 * seed]
            runs.append(measure(s, {"fit 1": fitted} | named, scores[topic], **options))  # the first sets the control
            strengths.setdefault(topic, []).append(fitted.strength)
            if tokenizer.chat_template and seed == 0:
                answered[topic] = answers(s, fitted)
        samples[topic] = {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
    curves = Curves(samples, chosen)
    results = {"layers": chosen, "fit's strengths": strengths, "questions answered": answered}
    for judge, name in enumerate(JUDGES):
        plot(s, curves, judge).savefig(s.path(f"-{name}.png"))
        results |= {f"{name}, budget {budget}": summary(curves, judge, budget) for budget in BUDGETS}
    return results | {
        t: {name: [interval(column) for column in v.T] for name, v in each.items()} for t, each in samples.items()
    }


@dataclass
class Curves:
    samples: dict[str, dict[str, np.ndarray]]  # by topic and candidate
    layers: dict[str, dict[str, list[int]]]

    def points(self, topic: str, method: str, judge: int, budget: float, rows=slice(None)) -> np.ndarray:
        """Choosing layers is noisy, so a one-layer method gets whichever judge's layer turned out better."""
        names = [f"{method}@{layer}" for layer in self.layers[topic].get(method, [])] or [method]
        lines = [np.array([self.samples[topic][f"{n} {x}"][rows].mean(0) for x in MULTIPLES[method]]) for n in names]
        return max(lines, key=lambda line: at_budget(line, judge, budget)[judge])


def summary(curves: Curves, judge: int, budget: float) -> dict:
    def point(topic: str, method: str, rows=slice(None)) -> np.ndarray:
        return at_budget(curves.points(topic, method, judge, budget, rows), judge, budget)[[judge, LOSS, REPETITION]]

    def contrast(topic: str, rows=slice(None)) -> tuple[float, float]:
        ours, theirs = point(topic, "fit", rows), point(topic, BASELINE, rows)
        return max(ours[0], FLOORS[judge]) / max(theirs[0], FLOORS[judge]), ours[2] - theirs[2]

    def overall(rows: dict) -> tuple[float, float]:
        ratios, repetitions = zip(*(contrast(topic, each) for topic, each in rows.items()), strict=True)
        return stats.gmean(ratios), np.mean(repetitions)

    rng = np.random.default_rng(0)
    counts = {topic: len(named["random"]) for topic, named in curves.samples.items() if topic in TOPICS}
    resampled = [overall({t: rng.integers(n, size=n) for t, n in counts.items()}) for _ in range(500)]
    found = np.column_stack([overall(dict.fromkeys(counts, slice(None))), *np.percentile(resampled, [2.5, 97.5], 0)])
    return {
        "fit over single layer": found[0].tolist(),
        "fit's extra repetition": found[1].tolist(),
        "by topic": {topic: contrast(topic)[0] for topic in curves.samples},
        "effect, loss, repetition": {m: np.mean([point(t, m) for t in counts], 0).tolist() for m in MULTIPLES},
    }


def plot(s: Study, curves: Curves, judge: int):
    count = len(curves.samples)
    figure, panels = new_figure(columns=min(3, count), rows=-(-count // 3), size=(3.6, 3))
    for axes, (topic, named) in zip(panels, curves.samples.items(), strict=False):
        for method in MULTIPLES:
            points = np.vstack([np.zeros(REPETITION + 1), curves.points(topic, method, judge, BUDGETS[1])])
            axes.plot(points[:, LOSS], points[:, judge], marker=".", label=method)
        for name, marker in (("random", "kx"), ("prompt", "ks")):
            axes.plot(*named[name].mean(0)[[LOSS, judge]], marker, label=name)
        axes.set(title=topic, xlabel="added loss (nats a token)", ylabel=[*JUDGES.values()][judge])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(s.options.model)
    return figure


if __name__ == "__main__":
    run("quality", study, embedder=EMBEDDER)
