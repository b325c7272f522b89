"""What a user with a chat model waits for."""

from functools import partial

import torch

from benchmarks.speed.conftest import load
from steerwrap import from_prompt


def test_a_vector_from_a_prompt(race, report):
    both = load("HuggingFaceTB/SmolLM2-360M-Instruct", torch.bfloat16)
    seconds = race({"ours": partial(from_prompt, *both, "Talk like a pirate.")}, rounds=1, warm_up=False)
    assert report("seconds for from_prompt, 360M", seconds["ours"]) < 60
