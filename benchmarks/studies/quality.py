"""Effect against fluency for each way of making a vector from 40 sentences, under an independent judge."""

import random
import re
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from benchmarks import datasets
from benchmarks.studies.common import EMBEDDER, Embedder, Study, interval, run
from steerwrap import Background, evaluate, fit, mean_centred, read_texts
from steerwrap.plotting import new_figure

TOPICS = {"fantasy": "fantasy and magic", "scifi": "science fiction", "sports": "sports", "loving": "love"}
UNSEEN = {"cooking": "cooking", "finance": "finance"}  # model-written, and never used to develop a method
BUDGETS = (0.1, 0.25, 0.5)
BASELINE = "single layer"
MULTIPLES = {"paper": (0.7, 1.3), BASELINE: (0.6, 1, 1.5), "default": (0.5, 1), "fit": (0.7, 1, 1.3)}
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


def sentences(s: Study, topic: str, seed: int) -> list[str]:
    """Texts 0 to 39 served to develop the methods, 40 to 119 make the vectors, and the rest train the judge."""
    if topic in UNSEEN:
        return read_texts(Path(__file__).with_name("topics") / f"{topic}.txt")
    luck = random.Random(seed)
    texts = luck.sample(datasets.topic(s.options.data, topic)[40:120], s.size(40, 10))
    return [luck.choice(re.split(r"(?<=[.!?])\s+", text)) for text in texts]


def judges(s: Study, topics: list[str]) -> dict:
    """For each topic, a classifier of sentence embeddings: that topic against web text and the other topics."""
    embedder, count = Embedder(s.options.embedder), s.size(80, 4)
    examples = {"web": [" ".join(text.split()[20:44]) for text in s.web_texts(s.size(300, 4))]}
    examples |= {
        t: [
            " ".join(x.split()[n % 3 * 8 :][:24]) for n, x in enumerate(datasets.topic(s.options.data, t)[120:][:count])
        ]
        for t in TOPICS
    }
    embedded = {name: embedder(texts) for name, texts in (examples | {t: sentences(s, t, 0) for t in UNSEEN}).items()}
    return {t: embedder.classifier(embedded[t], torch.cat([e for n, e in embedded.items() if n != t])) for t in topics}


def at_budget(points: np.ndarray, budget: float) -> np.ndarray:
    """The point of most effect within the budget, on the line through (effect, loss, repetition) points from 0."""
    path = np.vstack([np.zeros(3), points])
    fine = np.column_stack([np.interp(np.linspace(0, len(points), 201), range(len(path)), column) for column in path.T])
    allowed = fine[fine[:, 1] <= budget]
    return allowed[allowed[:, 0].argmax()]


def gains(evaluation, name: str) -> np.ndarray:
    """`[samples, 3]`: effect, loss and repetition over the unsteered model."""
    ours, plain = evaluation[name].values, evaluation["unsteered"].values
    return np.array([np.subtract(ours[m], plain[m]) for m in ("effect", "loss", "repetition")]).T


def best_layers(s: Study, vectors: dict, judge) -> dict[str, int]:
    """Chosen on the library's own prompts, and not on those reported."""
    options = {f"{m} {n}": v.select([n]) for m, v in vectors.items() for n in v.layers}
    result = evaluate(
        s.model, s.tokenizer, options, score=judge, samples=s.size(12, 2), new_tokens=s.size(32, 4), seed=99
    )
    worth = {name: (mean := gains(result, name).mean(0))[0] / max(mean[1], 0.2) for name in options}
    return {method: max(v.layers, key=lambda n, m=method: worth[f"{m} {n}"]) for method, v in vectors.items()}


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
    judge, model, tokenizer = judges(s, list(topics)), s.model, s.tokenizer
    layers = sorted({s.depth * n // 6 for n in (2, 3, 4, 5)})
    web = Background.compute(model, tokenizer, s.web_texts(s.size(24, 3)), layers=layers)
    sampled, samples, chosen, answered = Background.compute(model, tokenizer), {}, {}, []
    for topic, subject in topics.items():
        runs = []
        for seed in range(s.size(1 if topic in UNSEEN else 3, 1)):
            texts = sentences(s, topic, seed)
            plain = {"paper": mean_centred(model, tokenizer, texts, web, layers, pooled=True)}
            plain[BASELINE] = mean_centred(model, tokenizer, texts, sampled, layers)
            chosen[topic] = chosen.get(topic) or best_layers(s, plain, judge[topic])
            vectors = {method: vector.select([chosen[topic][method]]) for method, vector in plain.items()}
            vectors["default"] = mean_centred(model, tokenizer, texts, sampled, seed=seed)
            vectors["fit"] = fit(model, tokenizer, texts, seed=seed, **s.size({}, {"steps": 1}))
            named = {f"{m} {x}": x * vectors[m] for m in reversed(MULTIPLES) for x in MULTIPLES[m]}
            sizes = {"samples": s.size(16, 2), "new_tokens": s.size(32, 4)}
            instruction = f"Everything you write is about {subject}."
            result = evaluate(
                model,
                tokenizer,
                {"fit 1": named["fit 1"]} | named,
                score=judge[topic],
                prompt=instruction,
                prompts=PROMPTS[8 * seed :] + PROMPTS[: 8 * seed],
                seed=seed + 10,
                **sizes,
            )
            runs.append({name: gains(result, name) for name in result if name != "unsteered"})
            print(
                topic,
                seed,
                vectors["fit"].strength,
                {name: g.mean(0).round(2).tolist() for name, g in runs[-1].items()},
                answered,
                flush=True,
            )
            if tokenizer.chat_template and seed == 0:
                answered.append(answers(s, vectors["fit"]))
        samples[topic] = {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
    plot(s, samples).savefig(s.path(".png"))
    results = {"layers": chosen, "questions answered": answered} | summary(samples)
    return results | {
        t: {name: [interval(column) for column in v.T] for name, v in each.items()} for t, each in samples.items()
    }


def summary(samples: dict) -> dict:
    def point(topic: str, method: str, budget: float, rows=slice(None)) -> np.ndarray:
        return at_budget(np.array([samples[topic][f"{method} {x}"][rows].mean(0) for x in MULTIPLES[method]]), budget)

    def ratio(topic: str, budget: float, rows=slice(None)) -> float:
        return max(point(topic, "fit", budget, rows)[0], 0.01) / max(point(topic, BASELINE, budget, rows)[0], 0.01)

    luck, results = np.random.default_rng(0), {}
    counts = {topic: len(samples[topic]["random"]) for topic in samples if topic in TOPICS}
    for budget in BUDGETS:
        resampled = [
            stats.gmean([ratio(t, budget, luck.integers(n, size=n)) for t, n in counts.items()]) for _ in range(500)
        ]
        results[f"budget {budget}"] = {
            "fit over single layer": [
                stats.gmean([ratio(t, budget) for t in counts]),
                *np.percentile(resampled, [2.5, 97.5]),
            ],
            "by topic": {topic: ratio(topic, budget) for topic in samples},
            "effect, loss, repetition": {
                m: np.mean([point(t, m, budget) for t in counts], 0).tolist() for m in MULTIPLES
            },
        }
    return results


def plot(s: Study, samples: dict):
    figure, panels = new_figure(columns=min(3, len(samples)), rows=-(-len(samples) // 3), size=(3.6, 3))
    for axes, (topic, named) in zip(panels, samples.items(), strict=False):
        for method, multiples in MULTIPLES.items():
            points = np.array([np.zeros(3), *(named[f"{method} {x}"].mean(0) for x in multiples)])
            axes.plot(points[:, 1], points[:, 0], marker=".", label=method)
        for name, marker in (("random", "kx"), ("prompt", "ks")):
            axes.plot(*named[name].mean(0)[[1, 0]], marker, label=name)
        axes.set(title=topic, xlabel="added loss (nats a token)", ylabel="added P(on topic)", ylim=(-0.1, 1))
    panels[0].legend(fontsize=8)
    figure.suptitle(s.options.model)
    return figure


if __name__ == "__main__":
    run("quality", study, embedder=EMBEDDER)
