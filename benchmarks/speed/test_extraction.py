import json
import subprocess
import sys
import timeit
from functools import partial

import torch

from benchmarks import datasets
from benchmarks.speed.conftest import GPT2, SMOL, load
from steerwrap import Background, contrastive, mean_centred

MIDDLE = 15


def test_caa_pairs_against_the_fastest_peer(race, report, data, default_kernels):
    import repeng
    import steering_vectors

    model, tokenizer = load(SMOL)
    records = [record for name in datasets.BEHAVIOURS for record in datasets.behaviour(data, name)[:4]]

    def as_chat(record, answer):
        messages = [{"role": "user", "content": record["question"]}]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + record[answer][:2]

    pairs = [(as_chat(r, "answer_matching_behavior"), as_chat(r, "answer_not_matching_behavior")) for r in records]
    entries = [repeng.DatasetEntry(*pair) for pair in pairs]

    def with_steering_vectors(size, layers):
        steering_vectors.train_steering_vector(model, tokenizer, pairs, layers, batch_size=size)

    def with_repeng(size, layers):
        repeng.ControlVector.train(model, tokenizer, entries, hidden_layers=layers, batch_size=size)

    settings = [partial(peer, size) for peer in (with_steering_vectors, with_repeng) for size in (2, 4, 8)]
    best = min(settings, key=lambda peer: timeit.timeit(partial(peer, [MIDDLE]), number=1))
    ours, cases = partial(contrastive, model, tokenizer, records), {"middle": [MIDDLE], "all": list(range(30))}
    runs = {(call, case): partial(call, layers) for call in (best, ours) for case, layers in cases.items()}
    seconds = race(runs, rounds=3, warm_up=False)
    peer = f"{best.func.__name__}, batch size {best.args[0]}"
    speed = {case: report(f"× {peer}, {case}", seconds[best, case] / seconds[ours, case]) for case in cases}
    assert speed["middle"] >= 6 and speed["all"] >= 3


def test_plain_texts_against_a_hook_loop(race, report, data, default_kernels):
    model, tokenizer = load(SMOL)
    texts = datasets.topic(data, "fantasy")[:48]
    background = Background.compute(model, tokenizer, datasets.topic(data, "scifi")[:4], layers=[MIDDLE])

    @torch.no_grad()
    def hook_loop():
        seen, total = [], 0
        with model.model.layers[MIDDLE].register_forward_hook(lambda module, args, output: seen.append(output)):
            for start in range(0, len(texts), 16):
                batch = tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
                model(**batch)
                total += (seen.pop() * batch.attention_mask[..., None]).sum((0, 1))

    ours = partial(mean_centred, model, tokenizer, texts, background, [MIDDLE])
    ours()
    seconds = race({"loop": hook_loop, "ours": ours}, rounds=3, warm_up=False)
    assert report("× a batched hook loop, plain texts", seconds["loop"] / seconds["ours"]) >= 2.5


SCALING = """
import itertools, json, resource, sys, time
from benchmarks.speed.conftest import load
from steerwrap import mean_centred, read_texts
model, tokenizer = load(sys.argv[1])
lines = read_texts("docs/examples/fantasy.txt")
mean_centred(model, tokenizer, lines, lines[:4], [0])
texts = (f"{n} {line}" for n, line in zip(range(int(sys.argv[2])), itertools.cycle(lines)))
start = time.perf_counter()
mean_centred(model, tokenizer, texts, lines[:4], [0])
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""


def test_ten_times_the_data(benchmark, report):
    def measure(count):
        return json.loads(subprocess.check_output([sys.executable, "-c", SCALING, GPT2, str(count)]))

    small, large = benchmark.pedantic(lambda: (measure(600), measure(6000)))
    assert report("× the time for 10× the data", [large[0] / small[0]]) <= 11
    assert report("× the peak memory for 10× the data", [large[1] / small[1]]) <= 1.1
