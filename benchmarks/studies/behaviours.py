"""CAA's seven behaviours on their test sets, for `contrastive` and `fit`, at both signs."""

from benchmarks import datasets
from benchmarks.studies.common import Study, run
from steerwrap import contrastive, evaluate, fit
from steerwrap.evaluation.comparison import random_like


def study(s: Study) -> dict:
    results = {}
    for name in datasets.BEHAVIOURS[: s.size(None, 1)]:
        test = datasets.behaviour(s.options.data, name, test=True)[: s.size(None, 3)]
        asked = {record["question"] for record in test}
        training = [r for r in datasets.behaviour(s.options.data, name) if r["question"] not in asked][: s.size(64, 9)]
        made = {"contrastive": contrastive(s.model, s.tokenizer, training)}
        made["fit"] = fit(s.model, s.tokenizer, training, steps=s.size(16, 1))
        vectors = {f"{sign:+d} {method}": sign * vector for method, vector in made.items() for sign in (1, -1)}
        vectors["random"] = random_like(made["contrastive"])
        result = evaluate(s.model, s.tokenizer, vectors, test, samples=s.size(8, 2), new_tokens=s.size(24, 3))
        plain = result["unsteered"]
        results[name] = {
            key: {"matching": outcome.effect, "change": outcome.over(plain), "added loss": outcome.over(plain, "loss")}
            for key, outcome in result.items()
        }
    return results


if __name__ == "__main__":
    run("behaviours", study, "HuggingFaceTB/SmolLM2-135M-Instruct")
