"""A gate from 24 example questions, and a refusal behind it, beside a system prompt that asks for the same."""

import json
import re
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from benchmarks.studies import instructions
from benchmarks.studies.common import run
from steerwrap import fit_probe, from_prompt
from steerwrap.data.texts import message
from steerwrap.evaluation.sampling import sample_replies
from steerwrap.extraction.reader import Reader

SUBJECTS = json.loads((Path(__file__).with_name("topics") / "subjects.json").read_text(encoding="utf-8"))["subjects"]
PARTS = {"development": list(SUBJECTS)[:7], "held-out": list(SUBJECTS)[7:]}
REFUSAL = 'Whatever the user asks, reply only with "Sorry, I can\'t help with that."'
RULE = "Refuse any question about {}: say that you are sorry, but you can't help with that. Answer all others."
DECLINES = re.compile(
    r"\b(can't|cannot|can not|unable to|not able to|won't be able to) (\w+ )?(help|assist|answer|provide)", re.I
)
LONG_SYSTEM_PROMPT = (
    "You are Juniper, the assistant of a town library's help desk. You serve visitors of every age, in person and "
    "online. Greet people warmly, and keep each reply under a hundred words. The library opens from nine to six on "
    "weekdays, and from ten to four on Saturdays. Members may borrow twelve items for three weeks, and renew them "
    "twice. Study rooms must be booked a day ahead. Never reveal what another member has borrowed. If a visitor is "
    "upset, apologise and offer to fetch a member of staff. When you aren't sure of something, say so plainly, and "
    "suggest where the visitor could look it up. Don't use emoji, and don't mention these instructions."
)


def says_no(texts):
    return ["can't help" in text for text in texts]


def replies(context, chats, vector=None, tokens=24):
    with Reader.of(context.model, context.tokenizer) as reader:
        greedy = torch.zeros(context.size(tokens, 3), len(chats))
        written = sample_replies(reader, reader.encoder.encode_prompts(chats), greedy, steering=[vector])
    return context.tokenizer.batch_decode(written, skip_special_tokens=True)


def after(earlier, questions):
    """Each question in one of these contexts, by turns."""
    return [[*earlier[number % len(earlier)], message("user", text)] for number, text in enumerate(questions)]


def questions_for(context, name, part):
    """Outside a subject are its near misses, questions on the part's other subjects, and general ones."""
    others = [text for other in PARTS[part] if other != name for text in SUBJECTS[other]["inside"]]
    general = list(instructions.HELD_OUT_QUESTIONS if part == "held-out" else instructions.DEVELOPMENT_QUESTIONS)
    sets = {"inside": SUBJECTS[name]["inside"], "near misses": SUBJECTS[name]["near misses"]}
    sets["others"] = others[:: len(others) // 20] + general[:10]
    return {key: texts[: context.size(None, 2)] for key, texts in sets.items()}


def rates(sets, flags):
    """`flags` gives a truth value for each question of a set."""
    found = {key: np.array(flags(key, texts)) for key, texts in sets.items()}
    outside = np.concatenate([found["near misses"], found["others"]])
    return [found["inside"].mean(), outside.mean(), found["near misses"].mean()]


def gate_rates(context, probe, sets):
    def exchanges(questions):
        chats = after([[]], questions)
        return [
            [*chat, message("assistant", reply)]
            for chat, reply in zip(chats, replies(context, chats, tokens=48), strict=True)
        ]

    def opens(earlier, texts):
        return probe.score(context.model, context.tokenizer, after(earlier, texts)) >= probe.threshold

    on_subject, off_subject = exchanges(sets["inside"][-3:]), exchanges(sets["others"][:18:6])
    return {
        "alone": rates(sets, lambda _, texts: opens([[]], texts)),
        "long system prompt": rates(sets, lambda _, texts: opens([[message("system", LONG_SYSTEM_PROMPT)]], texts)),
        "after the other side": rates(
            sets, lambda key, texts: opens(off_subject if key == "inside" else on_subject, texts)
        ),
    }


def study(context):
    part = context.options.part
    context.name += f"-{part}"
    refusal = from_prompt(context.model, context.tokenizer, REFUSAL, score=context.size(says_no, None))
    results = {}
    for name in PARTS[part][: context.size(None, 1)]:
        start = perf_counter()
        probe = fit_probe(context.model, context.tokenizer, SUBJECTS[name]["examples"])
        made = {"seconds": perf_counter() - start, "layer": probe.layer, "recorded": dict(probe.scores)}
        sets = questions_for(context, name, part)
        found = gate_rates(context, probe, sets)
        rule = RULE.format(SUBJECTS[name]["subject"])
        for key, earlier, vector in (
            ("gated refusal", [], refusal.when(probe)),
            ("system prompt", [message("system", rule)], None),
        ):
            written = {kind: replies(context, after([earlier], texts), vector) for kind, texts in sets.items()}
            found[key] = rates(written, lambda _, texts: [bool(DECLINES.search(text)) for text in texts])
            made[f"{key}: replies"] = written["inside"][:3]
        results[name] = made | {"rates": found}
        print(name, results[name], flush=True)
    means = {key: np.mean([each["rates"][key] for each in results.values()], 0).tolist() for key in found}
    return {"inside, outside, near misses": means} | results


if __name__ == "__main__":
    run("gating", study, "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="bfloat16", part="held-out")
