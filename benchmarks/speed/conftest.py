"""Contenders run in turn, in shuffled order, so that each ratio compares runs made at the same moment."""

import copy
import gc
import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
np.float_ = np.float64  # repeng still uses it
_figures = {}  # by label: the median and the quartiles


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, default=Path("data"), help="The folder of public data sets.")
    parser.addoption("--figures", type=Path, help="A JSON file to write the figures to.")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("median [quartiles]")
    for label, (median, low, high) in _figures.items():
        terminalreporter.line(f"{label}: {median:g} [{low:g}, {high:g}]")
    if _figures and (path := config.getoption("--figures")):
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        setting = {"device": device, "torch": torch.__version__, "transformers": transformers.__version__}
        path.write_text(json.dumps(setting | {"median and quartiles": _figures}, indent=1, ensure_ascii=False) + "\n")


@pytest.fixture(scope="session")
def data(request):
    return request.config.getoption("--data")


@pytest.fixture
def race(benchmark):
    """Times each contender once a round, and gives their seconds by name."""

    def race(contenders, rounds, warm_up=True):
        seconds, order = {name: [] for name in contenders}, random.Random(0)

        def one_round():
            for name in order.sample(list(contenders), len(contenders)):
                start = time.perf_counter()
                contenders[name]()
                seconds[name].append(time.perf_counter() - start)

        gc.collect()
        gc.freeze()  # or a full collection of the models lands on whichever contender is running
        benchmark.pedantic(one_round, rounds=rounds, warmup_rounds=warm_up)
        gc.unfreeze()
        return {name: np.array(times[-rounds:]) for name, times in seconds.items()}

    return race


@pytest.fixture
def report(benchmark):
    """Records a figure's median and quartiles, and returns the median."""

    def report(label, values):
        low, median, high = np.percentile(values, [25, 50, 75])
        benchmark.extra_info[label] = [low, median, high]
        _figures[label] = [float(f"{value:.4g}") for value in (median, low, high)]
        return median

    return report


def load(name, dtype=torch.float32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), tokenizer


def twin(model):
    """A copy to patch, on the same weights, so that no contender has its own place in memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


@pytest.fixture
def default_kernels(monkeypatch):
    """Turns the oneDNN route off, so that every contender multiplies matrices in the same way."""
    monkeypatch.setattr("steerwrap.models.onednn.IS_FASTER_HERE", False)
