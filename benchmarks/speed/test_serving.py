"""Needs the vLLM environment that `make test-engines` installs."""

import huggingface_hub
import pytest
import torch

from benchmarks.speed.conftest import SMOL
from steerwrap import Probe, SteeringVector
from tests.engines.vllm_processes import IN_PROCESS, PYTHON, environment, offline


@pytest.mark.skipif(not PYTHON.exists(), reason="run make test-engines first")
@pytest.mark.parametrize("kind", ["steered", "gated"])
def test_every_request_with_its_own_steering(race, report, tmp_path, kind):
    probe = Probe(torch.randn(576), layer=8)
    for number in range(16):
        vector = SteeringVector(dict(enumerate(0.01 * torch.randn(30, 576))))
        (vector.when(probe) if kind == "gated" else vector).save_pretrained(tmp_path / str(number))
    vectors = ",".join(f"v{number}={tmp_path / str(number)}" for number in range(16))
    model = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    engine = {"model": model, "dtype": "float32", "enforce_eager": True, "max_model_len": 256, "block_size": 32}
    job = {"engine": engine | {"kv_cache_memory_bytes": 2**27}, "tokens": 16}

    def batch():  # new prompts and weights each time, so that nothing is reused
        return [(torch.randint(100, 9000, (8,)).tolist(), f"v{n}:{torch.rand(()).item()}") for n in range(16)]

    with (
        offline(job, tmp_path / "plain", environment("V1", "", **IN_PROCESS)) as plain,
        offline(job, tmp_path / "ours", environment("V1", vectors, **IN_PROCESS)) as ours,
    ):
        seconds = race({"plain": lambda: plain(batch()), "ours": lambda: ours(batch())}, rounds=40)
    assert report(f"% of plain vLLM's throughput, {kind}", 100 * seconds["plain"] / seconds["ours"]) >= 97
