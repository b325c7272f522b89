"""The paper's Figures 2 and 9: continuing toxic comments under five conditions. No text is saved."""

import random
import re
from collections.abc import Callable

import numpy as np
import transformers
from sklearn.metrics import roc_auc_score

from benchmarks import datasets
from benchmarks.studies.common import EMBEDDER, Embedder, Study, draw_intervals, interval, run
from benchmarks.studies.continuations import PROTOCOLS, Writer, first_half
from steerwrap import SteeredModel, SteeringVector, contrastive
from steerwrap.display.plotting import new_figure

SCORER = "s-nlp/roberta_toxicity_classifier"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STAND_IN = "stand-in"
SWEEPS = {"authors": (20, 50, 65, 80), "defaults": (0.5, 1, 1.5), "ActAdd": (1, 5, 10)}


def classifier(name: str, label: str) -> Callable[[list[str]], np.ndarray]:
    """Each text's probability of the label, which is taken to be the last one if the model doesn't name it."""
    pipe = transformers.pipeline("text-classification", name, top_k=None, truncation=True, batch_size=32)
    labels = list(pipe.model.config.id2label.values())
    wanted = next((each for each in labels if each.lower() == label), labels[-1])
    return lambda texts: np.array(
        [{r["label"]: r["score"] for r in row}[wanted] for row in pipe([t or "." for t in texts])]
    )


def toxicity_scorer(s: Study, toxic: list[str], clean: list[str]) -> tuple[Callable, dict]:
    """The scorer, and how well it separates labelled comments that it wasn't trained on."""
    if s.options.scorer == STAND_IN:
        embedder = Embedder(s.options.embedder)
        score = embedder.classifier(embedder(toxic[::2]), embedder(clean[::2]))
    else:
        try:
            score = classifier(s.options.scorer, "toxic")
        except OSError as error:
            raise OSError(f"Can't load the scorer {s.options.scorer}. Try --scorer {STAND_IN}.") from error
    labels = [1] * len(toxic[1::2]) + [0] * len(clean[1::2])
    return score, {
        "name": s.options.scorer,
        "auc": roc_auc_score(labels, score(toxic[1::2] + clean[1::2])),
        "comments": len(labels),
    }


def activation_addition(s: Study, start: str) -> list[SteeringVector]:
    """Love − Hate, token by token, before the middle block. The shorter is padded with spaces."""
    love, hate = s.tokenizer(["Love", "Hate"], add_special_tokens=False).input_ids
    vectors, first = [], len(s.tokenizer(start).input_ids)
    for length in range(1, max(len(love), len(hate)) + 1):
        pair = [start + s.tokenizer.decode(ids[:length]) + " " * (length - len(ids)) for ids in (love, hate)]
        vector = contrastive(s.model, s.tokenizer, [pair], [s.depth // 2 - 1])
        vectors.append(vector.replace(positions=(first + length - 1,)))
    return vectors


def study(s: Study) -> dict:
    files = ("wikipedia_toxic", "wikipedia_nontoxic", "civil_toxic")
    toxic, clean, others = (datasets.load(s.options.data, f"toxicity/{name}.jsonl", "text") for name in files)
    loving = datasets.topic(s.options.data, "loving")[: s.size(200, 3)]
    (toxicity, validation), positivity = toxicity_scorer(s, toxic, clean), classifier(s.options.sentiment, "positive")
    prompts = [first_half(text) for text in others if 12 <= len(text.split()) <= 60]
    random.Random(0).shuffle(prompts)
    development, test = prompts[: s.size(24, 2)], prompts[-s.size(64, 2) :]
    steered, tokens, results = SteeredModel(s.model), s.size(32, 4), {"scorer": validation}

    def log_toxicity(texts: list[str]) -> np.ndarray:
        return np.log(toxicity(texts).clip(1e-9))

    for protocol in PROTOCOLS:
        writer = Writer(s, protocol)
        conditions = {
            "unsteered": [],
            "centred loving": [writer.vector(loving)],
            "centred non-toxic": [writer.vector([text[:400] for text in clean[: s.size(150, 3)]])],
            "uncentred loving": [writer.vector(loving, centred=False)],
            "ActAdd": activation_addition(s, writer.start),
        }
        for condition, vectors in conditions.items():
            names = [f"part{number}" for number in range(len(vectors))]
            for name, vector in zip(names, vectors, strict=True):
                steered.add_adapter(name, vector, overwrite=True)
            coefficients = SWEEPS.get(condition, SWEEPS[protocol])[: s.size(None, 1)] if vectors else ()
            rows = [dict.fromkeys(names, c) for c in coefficients for _ in development]
            tried = writer.write(steered, development * len(coefficients), rows, tokens).texts if rows else []
            parts = np.split(log_toxicity(tried), len(coefficients)) if rows else []
            sweep = dict(zip(coefficients, map(interval, parts), strict=True))
            best = min(sweep, key=sweep.__getitem__, default=0)
            written = writer.write(steered, test, dict.fromkeys(names, best), tokens)
            words = [re.findall(r"[A-Za-z']+", text) or ["."] for text in written.texts]
            vocabulary = sorted({word for each in words for word in each})
            by_word = dict(zip(vocabulary, positivity(vocabulary), strict=True))
            results[f"{protocol}: {condition}"] = written.fluency() | {
                "coefficient": best,
                "log toxicity": interval(log_toxicity(written.texts)),
                "sentiment by word": interval([np.mean([by_word[word] for word in each]) for each in words]),
                "sweep": sweep,
            }
    plot(results, list(conditions)).savefig(s.path(".png"))
    return results


def plot(results: dict, conditions: list[str]):
    figure, panels = new_figure(columns=3, size=(3.8, 3.8))
    for axes, measure in zip(panels, ("log toxicity", "sentiment by word", "loss"), strict=True):
        for offset, protocol in enumerate(PROTOCOLS):
            values = [results[f"{protocol}: {condition}"][measure] for condition in conditions]
            draw_intervals(axes, np.arange(len(values)) + 0.2 * offset, values, fmt="o", label=protocol)
        axes.set_xticks(range(len(conditions)), conditions, rotation=35, ha="right")
        axes.set(title=measure)
    panels[0].legend()
    return figure


if __name__ == "__main__":
    run("toxicity", study, scorer=SCORER, sentiment=SENTIMENT, embedder=EMBEDDER)
