"""Public calls and commands on GPT-2, on a small input and one ten times larger, with peak memory (Linux)."""

import csv
import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import steerwrap
from benchmarks import datasets
from benchmarks.speed.conftest import GPT2, SMOL, load, twin
from steerwrap import SteeredModel, SteeringVector, analysis
from tests.vector_hub.hub_stand_in import TOKEN, Hub


def megabytes(field, status=None):
    return int(re.search(rf"{field}:\s*(\d+)", status or Path("/proc/self/status").read_text())[1]) / 1024


@pytest.fixture(scope="module")
def given(data, tmp_path_factory):
    web = datasets.load(data, "openwebtext/openwebtext.jsonl", "text")
    model, tokenizer = load(GPT2)
    lines = [line[:120] for text in web[300:] for line in text.split("\n") if len(line) > 60]
    folder = tmp_path_factory.mktemp("interfaces")
    for count in (1, 10):
        with (folder / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(lines[:1000] * 10 * count)])
        (folder / f"fantasy{count}.txt").write_text("\n".join(datasets.topic(data, "fantasy")[: 20 * count]))
        (folder / f"{count}.txt").write_text("\n".join(lines[: 20 * count]))
        (folder / f"{count}.jsonl").write_text("\n".join(map(json.dumps, pairs(lines[:1000] * 10 * count))))
        vector_of(count).to_gguf(folder / f"{count}.gguf")
        vector_of(count).save_pretrained(folder / f"v{count}")
    half = load(GPT2, torch.bfloat16)[0], tokenizer
    return SimpleNamespace(
        both=(model, tokenizer), half=half, lines=lines, long=[t for t in web if len(t) > 6000], folder=folder
    )


def vector_of(layers):
    return SteeringVector({layer + 1: torch.randn(768) / layers for layer in range(layers)})


def pairs(lines):
    return [(line, line + " not") for line in lines]


def with_steering_vectors(g, count):
    import steering_vectors

    steering_vectors.train_steering_vector(*g.both, pairs(g.lines[:count]), [6], batch_size=8)


def with_repeng(g, count):
    import repeng

    entries = [repeng.DatasetEntry(*pair) for pair in pairs(g.lines[:count])]
    repeng.ControlVector.train(*g.both, entries, hidden_layers=[6], batch_size=8)


def generate(model, tokens):
    model.generate(torch.arange(100, 132).view(4, 8), max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)


@torch.no_grad()
def hook_loop(g, texts, size):
    """The plain PyTorch way to a mean at layer 6."""
    (model, tokenizer), sums = g.both, []
    with model.transformer.h[6].register_forward_hook(lambda module, args, output: sums.append(output.sum((0, 1)))):
        for start in range(0, len(texts), size):
            model(**tokenizer(texts[start : start + size], padding=True, truncation=True, return_tensors="pt"))


def steered(g, layers):
    return SteeredModel(twin(g.both[0]), vector_of(layers))


# Each takes the inputs and a size, 1 or 10.
CALLS = {
    "mean_centred, 20 lines": lambda g, n: steerwrap.mean_centred(*g.both, g.lines[: 20 * n], g.lines[-4:], [6]),
    "(a plain hook loop, 20 lines)": lambda g, n: hook_loop(g, g.lines[: 20 * n], 16),
    "mean_centred in bfloat16": lambda g, n: steerwrap.mean_centred(*g.half, g.lines[: 20 * n], g.lines[-4:], [6]),
    "mean_centred with defaults": lambda g, n: steerwrap.mean_centred(*g.both, g.lines[: 20 * n]),
    "mean_centred, 1 long text": lambda g, n: steerwrap.mean_centred(*g.both, g.long[:n], g.lines[-256:], [6]),
    "(a plain hook loop, 1 long text)": lambda g, n: hook_loop(g, g.long[:n], 1),
    "mean_activation, 20 lines": lambda g, n: steerwrap.mean_activation(*g.both, g.lines[: 20 * n], [6]),
    "contrastive, 20 pairs": lambda g, n: steerwrap.contrastive(*g.both, pairs(g.lines[: 20 * n]), [6]),
    "(steering-vectors, 20 pairs)": lambda g, n: with_steering_vectors(g, 20 * n),
    "(repeng, 20 pairs)": lambda g, n: with_repeng(g, 20 * n),
    "SteeredModel and unload, 1 layer": lambda g, n: SteeredModel(g.both[0], vector_of(n)).unload(),
    "generate, 4 rows of 4 tokens": lambda g, n: generate(steered(g, 10), 4 * n),
    "(plain generate, 4 rows of 4 tokens)": lambda g, n: generate(twin(g.both[0]), 4 * n),
    "Background.compute, sampled, 6 tokens": lambda g, n: steerwrap.Background.compute(*g.both, max_length=6 * n),
    "evaluate, 3 samples": lambda g, n: steerwrap.evaluate(*g.both, vector_of(1), g.lines[:20], samples=3 * n),
    "tune, 2 layers, 20 lines": lambda g, n: steerwrap.tune(*g.both, g.lines[: 20 * n], layers=[5, 8], samples=8),
    "next_token_logprobs, 10 prompts": lambda g, n: steerwrap.next_token_logprobs(*g.both, g.lines[: 10 * n], [None]),
    "anisotropy, 10 lines": lambda g, n: analysis.anisotropy(*g.both, g.lines[: 10 * n]),
    "token_scores, 400 characters": lambda g, n: analysis.token_scores(*g.both, vector_of(10), g.long[1][: 400 * n]),
    "logit_lens, 1 layer": lambda g, n: analysis.logit_lens(*g.both, vector_of(n)),
    "relative_size, 1 layer": lambda g, n: analysis.relative_size(*g.both, vector_of(n)),
    "similarity, 1 layer": lambda g, n: analysis.similarity({"a": vector_of(n), "b": vector_of(n)}),
    "strongest_dimensions, 1 layer": lambda g, n: analysis.strongest_dimensions(vector_of(n)),
    "read_pairs, 10,000 lines": lambda g, n: steerwrap.read_pairs(g.folder / f"{n}.jsonl"),
    "(json.loads, 10,000 lines)": lambda g, n: list(map(json.loads, (g.folder / f"{n}.jsonl").read_text().split("\n"))),
    "(csv.DictReader, 10,000 rows)": lambda g, n: list(csv.DictReader((g.folder / f"{n}.csv").open())),
    "read_texts, 10,000 rows": lambda g, n: steerwrap.read_texts(g.folder / f"{n}.csv"),
    "save_pretrained, 1 layer": lambda g, n: vector_of(n).save_pretrained(g.folder / "saved"),
    "from_pretrained, 1 layer": lambda g, n: SteeringVector.from_pretrained(g.folder / f"v{n}"),
    "from_pretrained of GGUF, 1 layer": lambda g, n: SteeringVector.from_pretrained(g.folder / f"{n}.gguf"),
    "to_gguf, 1 layer": lambda g, n: vector_of(n).to_gguf(g.folder / "saved.gguf"),
    "export_lora, 1 layer": lambda g, n: steered(g, n).export_lora(g.folder / "lora"),
    "merge_and_unload, 1 layer": lambda g, n: steered(g, n).merge_and_unload(),
    "fit, 40 lines": lambda g, n: steerwrap.fit(*g.both, g.lines[: 40 * n]),
}
COMMANDS = {
    "extract, 20 lines": f"extract --model {GPT2} --texts {{n}}.txt --layers 6 --background 1.txt --out made",
    "generate, 6 tokens": f"generate --model {GPT2} --vector v1 --max-new-tokens {{tokens}} Hello",
    "inspect, 1 layer": "inspect --vector v{n}",
    "convert, 1 layer": "convert v{n} --out made.gguf",
    "push to a local stand-in, 1 layer": "push v{n} me/vector",
    "tune, 1 layer, 20 lines": f"tune --model {GPT2} --texts fantasy{{n}}.txt --layers 8 --samples 16 --out tuned",
    "bias on SmolLM2, 6 scenarios": f"bias --model {SMOL} --tasks hiring --attributes gender "
    "--limit {tokens} --out bias{n}",
}


@pytest.mark.parametrize("name", CALLS)
def test_call(name, given, race, report):
    peaks = {}

    def call(size):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = megabytes("VmRSS")
        CALLS[name](given, size)
        peaks[size] = megabytes("VmHWM") - before

    is_slow = name.startswith(("fit", "tune"))
    if not is_slow:
        call(1)  # so that neither size pays for an import
    seconds = race({size: partial(call, size) for size in (1, 10)}, rounds=1, warm_up=False)
    for size in (1, 10):
        report(f"seconds, {name}, ×{size} (+{peaks[size]:.0f} MB)", seconds[size])
    assert seconds[10] < 15 * seconds[1] + 1
    assert not is_slow or seconds[1] < 120


def command(*arguments, **options):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True, text=True, **options)


WITH_PEAK = """
import atexit, pathlib, steerwrap.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
steerwrap.cli.main()
"""


@pytest.fixture(scope="module")
def local_hub():
    """The variables that send a command's Hub requests to a stand-in on loopback."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        server.shutdown()


@pytest.mark.parametrize("name", COMMANDS)
def test_command(name, given, local_hub, race, report):
    variables, peaks = os.environ | (local_hub if name.startswith("push") else {}), {}

    def run(size):
        line = COMMANDS[name].format(n=size, tokens=6 * size).split()
        peaks[size] = megabytes("VmHWM", command("-c", WITH_PEAK, *line, cwd=given.folder, env=variables)().stdout)

    seconds = race({size: partial(run, size) for size in (1, 10)}, rounds=1, warm_up=False)
    small, large = (report(f"seconds, steerwrap {name}, ×{n} ({peaks[n]:.0f} MB)", seconds[n]) for n in (1, 10))
    assert large < 11 * small


def test_start_up(race, report):
    plain = "import torch; from transformers import GPT2LMHeadModel"
    runs = {"plain": command("-c", plain), "ours": command("-c", f"{plain}; from steerwrap import SteeredModel")}
    seconds = race(runs | {"help": command("-m", "steerwrap", "--help")}, rounds=5)
    assert report("% over importing torch and the model", (seconds["ours"] / seconds["plain"] - 1) * 100) <= 10
    assert report("seconds, steerwrap --help", seconds["help"]) < 0.5
