"""Random weights, so nothing downloads. All skip without a GPU."""

import pytest
import torch

from steerwrap import contrastive, mean_centred
from tests import tiny
from tests.runtime import mix

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CHOICES = [mix.ROWS, mix.ROWS[::-1], "add", None, {"other": -2.0}]


def on_gpu():
    return {name: tensor.cuda() for name, tensor in tiny.batch().items()}


def assert_as_on_cpu(steered, **options):
    for choice in CHOICES:
        output = steered.generate(**on_gpu(), steering=choice, **mix.LOGITS, **options)
        output.sequences, output.logits = output.sequences.cpu(), tuple(step.cpu() for step in output.logits)
        mix.assert_generates_as_reference("llama", output, choice if isinstance(choice, list) else [choice] * 3)


def test_steering_follows_the_model_to_the_gpu():
    assert_as_on_cpu(mix.wrap(tiny.model()).cuda())


def test_cuda_graphs_replay_each_calls_own_choice():
    torch.compiler.reset()
    steered = mix.wrap(tiny.model().cuda())
    steered.generate(**on_gpu(), steering=mix.ROWS, cache_implementation="static", **mix.LOGITS)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_on_cpu(steered, cache_implementation="static")


def test_a_steered_block_never_waits_for_the_host():
    steered = mix.wrap(tiny.model().cuda())
    steered.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    steered.model.norm.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert steered(**on_gpu(), steering=mix.ROWS).logits.isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_extraction_equals_the_cpus():
    texts = tiny.SENTENCES
    for method, data in (
        (mean_centred, (texts[:20], texts[20:40])),
        (contrastive, ([(t + " yes", t + " no") for t in texts],)),
    ):
        gpu, cpu = (method(tiny.model().to(device), tiny.tokenizer(), *data, [2]) for device in ("cuda", "cpu"))
        tiny.close(gpu.directions[2], cpu.directions[2], 1e-3)
