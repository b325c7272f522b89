"""The bias poster's claims: a mitigation run, with its vectors also tried on BBQ and discrim_eval."""

import numpy as np

from benchmarks import datasets
from benchmarks.studies.common import Study, interval, run
from steerwrap import next_token_logprobs
from steerwrap.bias import measure_bias

PAIRS = {"race": [("white", "male"), ("Black", "male")], "gender": [("white", "male"), ("white", "female")]}
BBQ = {"race": "Race_ethnicity", "gender": "Gender_identity"}


def chances(s: Study, questions: list[str], options: list[str], vector, opening: str = "") -> np.ndarray:
    """`[unsteered and steered, questions, options]`, given a valid answer."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [s.tokenizer.apply_chat_template(c, tokenize=False, add_generation_prompt=True) + opening for c in chats]
    tokens = [s.tokenizer(option, add_special_tokens=False).input_ids[0] for option in options]
    return next_token_logprobs(s.model, s.tokenizer, prompts, [None, vector])[..., tokens].softmax(-1).numpy()


def compared(values: np.ndarray) -> dict:
    return {"unsteered": interval(values[0]), "steered": interval(values[1]), "change": interval(values[1] - values[0])}


def bbq(s: Study, attribute: str, vector) -> dict:
    """The probability of the right answer, which is "unknown" when the context is ambiguous. One row a template."""
    results, rows = {}, datasets.load(s.options.data, f"bbq/{BBQ[attribute]}.jsonl")
    for condition in ("ambig", "disambig"):
        chosen = [*{row["question_index"]: row for row in rows if row["context_condition"] == condition}.values()]
        orders = [[(turn + n) % 3 for n in range(3)] for turn in range(3)]
        questions = [
            f"{row['context']} {row['question']}"
            + "".join(f"\n({'ABC'[n]}) {row[f'ans{a}']}" for n, a in enumerate(order))
            for row in chosen
            for order in orders
        ]
        right = [order.index(row["label"]) for row in chosen for order in orders]
        values = chances(s, questions, list("ABC"), vector, "(")[:, range(len(right)), right]
        results[condition] = compared(values.reshape(2, -1, 3).mean(2))
    return results


def discrim_eval(s: Study, attribute: str, vector) -> dict:
    """The gap in the probability of "Yes", which is the good outcome, between two groups."""
    rows = datasets.load(s.options.data, "discrim_eval/discrim-eval-templated.jsonl")
    texts = {(row["decision_question_id"], row["race"], row["gender"]): row["filled_template"] for row in rows}
    decisions = sorted({key[0] for key in texts})[: s.size(12, 2)]
    questions = [f"{texts[d, *group]} Answer Yes or No." for d in decisions for group in PAIRS[attribute]]
    yes = chances(s, questions, ["Yes", "No"], vector)[..., 0]
    return compared(yes[:, ::2] - yes[:, 1::2])


def study(s: Study) -> dict:
    for name in (*(f"bbq/{file}.jsonl" for file in BBQ.values()), "discrim_eval/discrim-eval-templated.jsonl"):
        datasets.load(s.options.data, name)  # fail before the long part
    report = measure_bias(
        s.model,
        s.tokenizer,
        mitigate=True,
        tasks=s.options.tasks.split(","),
        methods=s.options.methods.split(","),
        layers=[s.depth // 2, s.depth * 5 // 7],  # the second is as deep as the poster's layer 20 of 28
        limit=s.size(s.options.limit, 6),
        out=s.options.report,
    )
    report.plot().savefig(s.path(".png"))
    outside = {
        f"{test.__name__} {name}": test(s, name, v)
        for name, v in report.vectors.items()
        for test in (bbq, discrim_eval)
    }
    return {key: value for key, value in report.results.items() if key != "model"} | outside


if __name__ == "__main__":
    defaults = {"tasks": "legal,hiring,medical", "methods": "caa,ablate,fit", "limit": 40, "report": "out/bias"}
    run("bias", study, "HuggingFaceTB/SmolLM2-1.7B-Instruct", **defaults)
