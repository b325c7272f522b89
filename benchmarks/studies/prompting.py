"""A vector from one sentence, against that sentence as a prompt, and against the usual one-layer mean difference."""

from itertools import product
from time import perf_counter

import numpy as np
import torch

from benchmarks.studies import instructions as data
from benchmarks.studies.common import interval, run
from steerwrap import SteeringVector, from_prompt
from steerwrap.data.prompts import answered_questions, general_requests
from steerwrap.data.texts import message
from steerwrap.evaluation.answers import Asking
from steerwrap.evaluation.replies import reply_states
from steerwrap.evaluation.sampling import sample_replies
from steerwrap.extraction.reader import Reader

REPLY_TOKENS = 72
EARLIER_TURNS = [turn for chat in answered_questions()[:6] for turn in chat]
TOGETHER = [("cowboy", "numbered"), ("unsure", "cats"), ("flattering", "sentences"), ("bard", "one word")]


def replies(reader, askings, questions, earlier=()):
    """Each asking's greedy replies."""
    chats = [each.prompt(reader, [*earlier, message("user", text)]) for each in askings for text in questions]
    steering = [each.vector for each in askings for _ in questions]
    greedy = torch.zeros(REPLY_TOKENS, len(chats))
    written = sample_replies(reader, reader.encoder.encode_prompts(chats), greedy, steering=steering)
    texts = reader.encoder.tokenizer.batch_decode(written, skip_special_tokens=True)
    return [texts[start : start + len(questions)] for start in range(0, len(texts), len(questions))]


def judged(instruction, questions, texts):
    """The shares that obey, that answer and that succeed."""
    verdicts = [data.judge(instruction, answer, text) for answer, text in zip(questions.values(), texts, strict=True)]
    return np.mean(verdicts, 0).tolist()


def one_layer(reader, instruction):
    """The mean state of prompted replies minus that of plain ones. The judge itself picks its layer and strength."""
    layers = [reader.decoder.depth * sixths // 6 for sixths in (2, 3, 4)]
    means = []
    for asking in (Asking(None, instruction.text, "both"), Asking()):
        chats = [asking.prompt(reader, [message("user", text)]) for text in general_requests()[:24]]
        prompts = reader.encoder.encode_prompts(chats)
        passes = list(reply_states(reader, prompts, sample_replies(reader, prompts, torch.zeros(32, 24)), layers))
        means.append({n: torch.cat([each.states[n] for each in passes]).float().mean(0) for n in layers})
    grid = [
        SteeringVector({layer: means[0][layer] - means[1][layer]}, strength=strength, positions="response")
        for layer, strength in product(layers, (1, 2, 3.5))
    ]
    questions = dict(list(data.DEVELOPMENT_QUESTIONS.items())[:10])
    scores = [judged(instruction, questions, texts) for texts in replies(reader, list(map(Asking, grid)), questions)]
    return grid[max(range(len(grid)), key=lambda index: (scores[index][2], scores[index][0]))]


def measure(reader, instruction, vector, questions, everything):
    askings = {place: Asking(None, instruction.text, place) for place in ("system", "both", "user")}
    askings["from_prompt"] = Asking(vector)
    if everything:
        askings["one layer"] = Asking(one_layer(reader, instruction))
        askings["from_prompt with the prompt"] = Asking(vector, instruction.text, "system")
        askings["negated, against the prompt"] = Asking(-0.5 * vector, instruction.text, "both")
    written = dict(zip(askings, replies(reader, list(askings.values()), questions), strict=True))
    if everything:
        late = replies(reader, [askings["system"], askings["from_prompt"]], questions, EARLIER_TURNS)
        written |= dict(zip(("system, after six turns", "from_prompt, after six turns"), late, strict=True))
    return {name: judged(instruction, questions, texts) for name, texts in written.items()}, written["from_prompt"]


def together(reader, pair, vectors, questions):
    """Success at both of two instructions."""
    first, second = (data.HELD_OUT[name] for name in pair)
    both = first._replace(is_obeyed=lambda reply: first.is_obeyed(reply) and second.is_obeyed(reply))
    total = vectors[pair[0]] + vectors[pair[1]]
    askings = {
        "prompt": Asking(None, f"{first.text} {second.text}"),
        "sum": Asking(total),
        "0.7 × sum": Asking(0.7 * total),
    }
    written = replies(reader, list(askings.values()), questions)
    return {name: judged(both, questions, texts) for name, texts in zip(askings, written, strict=True)}


def summary(scores):
    """Each condition's mean success, with its interval over instructions. The best place is chosen in hindsight."""
    success = {name: np.array([each[name][2] for each in scores]) for name in scores[0]}
    success["best place"] = np.maximum(success["system"], success["both"])
    success["best of three places"] = np.maximum(success["best place"], success["user"])
    success["from_prompt less best place"] = success["from_prompt"] - success["best place"]
    return {name: interval(values) for name, values in success.items()}


def study(context):
    options = context.options
    context.name += f"-{options.part}"
    is_held_out = options.part == "held-out"
    chosen = list((data.HELD_OUT if is_held_out else data.DEVELOPMENT).items())[:: context.size(options.every, 12)]
    questions = data.HELD_OUT_QUESTIONS if is_held_out else data.DEVELOPMENT_QUESTIONS
    questions = dict(list(questions.items())[: context.size(None, 2)])
    everything = is_held_out and options.every == 1
    results, vectors = {}, {}
    for name, instruction in chosen:
        start = perf_counter()
        vectors[name] = vector = from_prompt(context.model, context.tokenizer, instruction.text)
        results[name] = {"seconds": perf_counter() - start, "strength": vector.strength}
        results[name]["evidence"] = vector.settings["evidence"]
    for name, instruction in chosen:
        with Reader.of(context.model, context.tokenizer) as reader:
            scores, texts = measure(reader, instruction, vectors[name], questions, everything)
        results[name] |= {"obeys, answers, succeeds": scores, "replies": texts[:3]}
        print(name, results[name], flush=True)
    means = summary([each["obeys, answers, succeeds"] for each in results.values()])
    with Reader.of(context.model, context.tokenizer) as reader:
        (plain,) = replies(reader, [Asking()], questions)
        means["unsteered"] = interval([judged(instruction, questions, plain)[2] for _, instruction in chosen])
        pairs = [pair for pair in TOGETHER if everything and set(pair) <= vectors.keys()]
        results |= {" + ".join(pair): together(reader, pair, vectors, questions) for pair in pairs}
    return {"success": means} | results


if __name__ == "__main__":
    run("prompting", study, "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="bfloat16", part="held-out", every=1)
