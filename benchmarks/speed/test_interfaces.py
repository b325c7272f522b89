"""Public calls and commands on GPT-2, on a small input and one ten times larger, with peak memory (Linux)."""

import csv
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import steerwrap
from benchmarks import datasets
from benchmarks.speed.conftest import GPT2, load, twin
from steerwrap import SteeredModel, SteeringVector, analysis


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.fixture(scope="module")
def given(data, tmp_path_factory):
    web = datasets.load(data, "openwebtext/openwebtext.jsonl", "text")
    model, tokenizer = load(GPT2)
    lines = [line[:120] for text in web[300:] for line in text.split("\n") if len(line) > 60]
    folder = tmp_path_factory.mktemp("interfaces")
    for count in (1, 10):
        with (folder / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(lines[:1000] * 10 * count)])
        (folder / f"{count}.txt").write_text("\n".join(lines[: 20 * count]))
        vector_of(count).save_pretrained(folder / f"v{count}")
    half = load(GPT2, torch.bfloat16)[0], tokenizer
    return SimpleNamespace(
        both=(model, tokenizer), half=half, lines=lines, long=[t for t in web if len(t) > 6000], folder=folder
    )


def vector_of(layers):
    return SteeringVector({layer + 1: torch.randn(768) / layers for layer in range(layers)})


def pairs(g, count):
    return [(line, line + " not") for line in g.lines[:count]]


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
    "contrastive, 20 pairs": lambda g, n: steerwrap.contrastive(*g.both, pairs(g, 20 * n), [6]),
    "Background.compute, sampled, 6 tokens": lambda g, n: steerwrap.Background.compute(*g.both, max_length=6 * n),
    "evaluate, 3 samples": lambda g, n: steerwrap.evaluate(*g.both, vector_of(1), g.lines[:20], samples=3 * n),
    "next_token_logprobs, 10 prompts": lambda g, n: steerwrap.next_token_logprobs(*g.both, g.lines[: 10 * n], [None]),
    "anisotropy, 10 lines": lambda g, n: analysis.anisotropy(*g.both, g.lines[: 10 * n]),
    "token_scores, 400 characters": lambda g, n: analysis.token_scores(*g.both, vector_of(10), g.long[1][: 400 * n]),
    "logit_lens, 1 layer": lambda g, n: analysis.logit_lens(*g.both, vector_of(n)),
    "relative_size, 1 layer": lambda g, n: analysis.relative_size(*g.both, vector_of(n)),
    "read_texts, 10,000 rows": lambda g, n: steerwrap.read_texts(g.folder / f"{n}.csv"),
    "save_pretrained, 1 layer": lambda g, n: vector_of(n).save_pretrained(g.folder / "saved"),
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
}


@pytest.mark.parametrize("name", CALLS)
def test_call(name, given, race, report):
    peaks = {}

    def call(size):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = megabytes("VmRSS")
        CALLS[name](given, size)
        peaks[size] = megabytes("VmHWM") - before

    seconds = race({size: partial(call, size) for size in (1, 10)}, rounds=1, warm_up=False)
    for size, peak in peaks.items():
        report(f"seconds, {name}, ×{size} (+{peak:.0f} MB)", seconds[size])
    assert seconds[10] < 15 * seconds[1] + 1


def command(*arguments, folder=None):
    return partial(subprocess.run, [sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_command(name, given, race, report):
    lines = {n: COMMANDS[name].format(n=n, tokens=6 * n).split() for n in (1, 10)}
    seconds = race({n: command("-m", "steerwrap", *line, folder=given.folder) for n, line in lines.items()}, 1, False)
    small, large = (report(f"seconds, steerwrap {name}, ×{n}", seconds[n]) for n in (1, 10))
    assert large < 11 * small


def test_start_up(race, report):
    plain = "import torch; from transformers import GPT2LMHeadModel"
    runs = {"plain": command("-c", plain), "ours": command("-c", f"{plain}; from steerwrap import SteeredModel")}
    seconds = race(runs | {"help": command("-m", "steerwrap", "--help")}, rounds=5)
    assert report("% over importing torch and the model", (seconds["ours"] / seconds["plain"] - 1) * 100) <= 10
    assert report("seconds, steerwrap --help", seconds["help"]) < 0.5
