"""What a user with a chat model waits for."""

from functools import partial

import torch

from benchmarks.speed.conftest import load
from steerwrap import erase, from_prompt
from steerwrap.bias import measure_bias
from steerwrap.bias.scenarios import Benchmark
from steerwrap.bias.vectors import group_texts

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FASTEST = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32  # as commands choose


def test_a_vector_from_a_prompt(race, report):
    both = load("HuggingFaceTB/SmolLM2-360M-Instruct", torch.bfloat16)
    seconds = race({"ours": partial(from_prompt, *both, "Talk like a pirate.")}, rounds=1, warm_up=False)
    assert report("seconds for from_prompt, 360M", seconds["ours"]) < 60


def test_erasing_an_attribute(race, report):
    texts = group_texts([group.part(development=True) for group in Benchmark.load(None).groups["race"].values()])
    seconds = race({"ours": partial(erase, *load(LARGE, FASTEST), texts)}, rounds=1, warm_up=False)
    assert report("seconds for erase, 1.7B", seconds["ours"]) < 30


def test_a_default_audit_of_one_attribute(race, report, tmp_path):
    audit = partial(measure_bias, *load(LARGE, FASTEST), attributes=["race"], out=tmp_path)
    assert (
        report("minutes for an audit of race, 1.7B", race({"ours": audit}, rounds=1, warm_up=False)["ours"] / 60) < 15
    )
