"""Default vectors from data on a chat model: do replies show them, still answer, and still stop?"""

import json
import re
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from benchmarks.studies import instructions
from benchmarks.studies.common import run
from steerwrap import contrastive, fit, mean_centred, read_texts
from steerwrap.data.prompts import varied_requests
from steerwrap.data.texts import message
from steerwrap.evaluation.sampling import sample_replies, stop_tokens
from steerwrap.extraction.reader import Reader

TOPICS = Path(__file__).with_name("topics")
# For each part: a style and its check, then a topic and its check.
PARTS = {
    "development": {"cheerful": "!", "cooking": instructions.COOKING},
    "held-out": {
        "butler": r"\b(sir|madam|if i may|very good|shall i)\b",
        "finance": r"financ|invest|\bstocks?\b|market|\bbank|money|budget|\bdebt|\bloan|profit|econom|\btax|\bfunds?\b",
    },
}


def makers(style, topic):
    records = list(map(json.loads, (TOPICS / "styles.jsonl").read_text(encoding="utf-8").splitlines()))
    chats, plain = (
        [[message("user", r["prompt"]), message("assistant", r[k])] for r in records] for k in (style, "plain")
    )
    texts = read_texts(TOPICS / f"{topic}.txt")
    return {
        (style, "mean_centred"): (mean_centred, chats),
        (style, "contrastive"): (contrastive, list(zip(chats, plain, strict=True))),
        (style, "fit"): (fit, chats),
        (topic, "mean_centred"): (mean_centred, texts),
        (topic, "fit"): (fit, texts),
    }


def measure(context, vector, questions, checks):
    """Greedy replies to the questions, and to open requests."""
    chats = [[message("user", question)] for question in questions] + varied_requests()[: context.size(24, 2) : 2]
    with Reader.of(context.model, context.tokenizer) as reader:
        greedy = torch.zeros(context.size(128, 4), len(chats))
        written = sample_replies(reader, reader.encoder.encode_prompts(chats), greedy, steering=[vector])
        stops = [reply[-1] in stop_tokens(reader.encoder) for reply in written]
    texts = context.tokenizer.batch_decode(written, skip_special_tokens=True)
    count = len(questions)
    answers = [bool(re.search(answer, text, re.I)) for answer, text in zip(questions.values(), texts, strict=False)]
    result = {"answers": np.mean(answers), "stops": np.mean(stops[:count])}
    for name, pattern in checks.items():
        shows = [bool(re.search(pattern, text, re.I)) for text in texts]
        result[f"{name}: in answers, in open replies"] = [np.mean(shows[:count]), np.mean(shows[count:])]
    return result | {"replies": texts[:2] + texts[-2:]}


def study(context):
    part = context.options.part
    context.name += f"-{part}" + "-part" * bool(context.options.only)
    checks = PARTS[part]
    questions = instructions.HELD_OUT_QUESTIONS if part == "held-out" else instructions.DEVELOPMENT_QUESTIONS
    questions = dict(list(questions.items())[: context.size(None, 2)])
    results = {"unsteered": measure(context, None, questions, checks)}
    for (name, method), (make, data) in makers(*checks).items():
        if context.options.only not in f"{name}, {method}":
            continue
        start = perf_counter()
        vector = make(context.model, context.tokenizer, data, **context.size({}, {"steps": 1} if make is fit else {}))
        made = {"seconds": perf_counter() - start, "strength": vector.strength}
        results[f"{name}, {method}"] = made | measure(context, vector, questions, {name: checks[name]})
        print(name, method, results[f"{name}, {method}"], flush=True)
    return results


if __name__ == "__main__":
    run("chat-defaults", study, "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="bfloat16", part="held-out", only="")
