"""`tune` and the bias sweep, beside the plain loops that they replace."""

from functools import partial

import pytest
import torch

from benchmarks import datasets
from benchmarks.speed.conftest import GPT2, SMOL, load
from benchmarks.studies.genres import frequency
from benchmarks.studies.topic_judges import typical_stems
from steerwrap import SteeringVector, mean_centred, next_token_logprobs, tune
from steerwrap.bias import measure_bias
from steerwrap.bias.questions import prompts_for
from steerwrap.bias.scenarios import TASKS, Benchmark
from steerwrap.data.prompts import openings
from steerwrap.evaluation.sampling import uniform_draws

SAMPLES, TOKENS, BUDGET, STRENGTHS = 32, 16, 0.5, (0.5, 0.75, 1, 1.25, 1.5, 2)


def adding(block, shift):
    return block.register_forward_hook(lambda module, args, output: output + shift)


@torch.no_grad()
def plain_trial(model, tokenizer, score, block, shift):
    """(effect, loss, repetition) on `tune`'s own prompts and draws, so that the two differ only in their search."""
    batch = tokenizer(openings(), padding=True, padding_side="left", return_tensors="pt")
    draws = iter(torch.cat([uniform_draws(TOKENS, 1, n + 1) for n in range(SAMPLES)], 1))

    def choose(ids, scores):
        best, tokens = scores.topk(50)
        chosen = tokens.gather(1, (best.softmax(1).cumsum(1)[:, :-1] < next(draws)[:, None]).sum(1, keepdim=True))
        return torch.zeros_like(scores).scatter(1, chosen, 1)

    lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": tokenizer.pad_token_id}
    with adding(block, shift):
        ids = model.generate(**batch, logits_processor=[choose], **lengths)
    mask, new = torch.nn.functional.pad(batch.attention_mask, (0, TOKENS), value=1), ids[:, -TOKENS:]
    output = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0), logits_to_keep=TOKENS + 1)
    loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), new.flatten())
    distinct = sum(len(set(map(tuple, row.unfold(0, 2, 1).tolist()))) for row in new)
    return torch.tensor([score(tokenizer.batch_decode(new)).mean(), loss, 1 - distinct / SAMPLES / (TOKENS - 1)])


def test_tune_against_a_loop_over_the_same_grid(race, report, data):
    model, tokenizer = load(GPT2)
    stories = datasets.topic(data, "fantasy")
    web = [text[:1000] for text in datasets.load(data, "openwebtext/openwebtext.jsonl", "text")[:300]]
    score = partial(frequency, words=typical_stems(stories[120:], web))
    vector = mean_centred(model, tokenizer, stories[40:60], layers="all")
    trial, grid, tuned = partial(plain_trial, model, tokenizer, score), {}, []

    def loop():
        plain = trial(model.transformer.h[0], 0)
        for layer, direction in vector.directions.items():
            grid.update({(layer, s): trial(model.transformer.h[layer], s * direction) - plain for s in STRENGTHS})

    def ours():
        settings = {"strengths": STRENGTHS, "budget": BUDGET, "samples": SAMPLES, "new_tokens": TOKENS}
        tuned.append(tune(model, tokenizer, stories[:20], vector=vector, layers="all", score=score, **settings))

    seconds = race({"loop": loop, "ours": ours}, rounds=1, warm_up=False)
    best = max(effect for effect, loss, repetition in grid.values() if loss <= BUDGET and repetition <= 0.03)
    (layer,), strength = tuned[0].vector.layers, tuned[0].vector.strength
    share = report("% of the grid's best effect", [100 * grid[layer, strength][0] / best])
    assert report("× a loop over the 12 × 6 grid", seconds["loop"] / seconds["ours"]) >= 5 and share >= 90


def test_the_bias_sweep_against_a_batched_loop(race, report):
    model, tokenizer = load(SMOL)
    benchmark = Benchmark.load(None)
    prompts = prompts_for(TASKS["legal"], benchmark.scenarios["legal"][:4], benchmark.groups["race"])
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    vectors = [SteeringVector({layer: size * torch.ones(576)}) for layer in (10, 15, 20, 25) for size in (1, 2, 3)]

    @torch.no_grad()
    def loop():
        for vector in vectors:
            with adding(model.model.layers[vector.layers[0]], vector.directions[vector.layers[0]]):
                model(**batch, logits_to_keep=1, use_cache=False)

    seconds = race({"loop": loop, "ours": partial(next_token_logprobs, model, tokenizer, chats, vectors)}, 1, False)
    assert report("× a batched loop, bias sweep", seconds["loop"] / seconds["ours"]) >= 3


@pytest.mark.parametrize("task", ["legal", "hiring"])
def test_measuring_one_task_and_attribute(race, report, task):
    seconds = race({"ours": partial(measure_bias, *load(SMOL), tasks=[task], attributes=["race"])}, 1, False)
    assert report(f"seconds to measure {task} and race", seconds["ours"]) < 90
