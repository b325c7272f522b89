"""Every public call on the stand-in device. This needs a process of its own, which `make test` gives it."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import steerwrap
from steerwrap import SteeringVector, analysis
from steerwrap.methods import config
from tests import tiny
from tests.accelerator import stand_in
from tests.accelerator.stand_in import FIRST, SECOND
from tests.runtime import mix
from tests.templates import chat

TEXTS = [text[:30] for text in tiny.SENTENCES[:8]]
OTHERS = ["zq " * count for count in range(2, 10)]
PAIRS = [(f"{text} yes", f"{text} no") for text in TEXTS]
VECTOR, PROBE = tiny.vector(strength=0.2), tiny.probe()
ERASER, BATCH = tiny.eraser(), tiny.batch()
GATED = [tiny.vector(3, [0, 3]).when(PROBE), ERASER.unless(PROBE), None]


def steered_logits(model, tokenizer):
    steered, batch = mix.wrap(model), {name: each.to(model.device) for name, each in BATCH.items()}
    outputs = [steered.generate(**batch, steering=rows, monitor=PROBE, **mix.LOGITS) for rows in (mix.ROWS, GATED)]
    return torch.cat([part.cpu() for output in outputs for part in (*output.logits, output.probe_scores)], 1)


def loaded_and_combined(model, tokenizer):
    loaded = SteeringVector.from_pretrained(Path(__file__).parents[1] / "vector_hub/format_2.safetensors")
    return (2 * VECTOR.without(GATED[0].replace(directions={1: PROBE.weight})) + VECTOR) * loaded.gate.probe.offset


# Each gives something to compare with its result on the CPU.
CALLS = {
    "generate": steered_logits,
    "values": loaded_and_combined,
    "mean_centred": lambda *both: steerwrap.mean_centred(*both, TEXTS, max_length=12),
    "contrastive": lambda *both: steerwrap.contrastive(*both, PAIRS, [2], direction="pca"),
    "erase": lambda *both: steerwrap.erase(*both, PAIRS, rank=1),
    "from_prompt": lambda *both: steerwrap.from_prompt(*both, "Be terse."),
    "fit, texts": lambda *both: steerwrap.fit(*both, TEXTS, steps=1),
    "fit, replies": lambda *both: steerwrap.fit(*both, [chat("Hi", text) for text in TEXTS], steps=2),
    "tune": lambda *both: [
        row["loss"] for row in steerwrap.tune(*both, TEXTS, layers=[2], samples=2, new_tokens=4).table
    ],
    "evaluate": lambda *both: steerwrap.evaluate(*both, VECTOR, TEXTS, samples=2, new_tokens=4)["vector"].loss,
    "fit_probe": lambda *both: steerwrap.fit_probe(*both, TEXTS, OTHERS).score(*both, TEXTS),
    "fit_cap": lambda *both: list(steerwrap.fit_cap(*both, VECTOR, TEXTS).targets.values()),
    "activations": lambda *both: steerwrap.activations(*both, TEXTS)[2],
    "next_token_logprobs": lambda *both: steerwrap.next_token_logprobs(*both, TEXTS, [None, VECTOR, ERASER]),
    "with_samples": lambda *both: [len(steerwrap.with_samples(*both, VECTOR, ["Hi"], new_tokens=4).samples[0].after)],
    "logit_lens": lambda *both: [len("".join(analysis.logit_lens(*both, VECTOR).top[1]))],
    "relative_size": lambda *both: list(analysis.relative_size(*both, VECTOR)["size"].values()),
    "token_scores": lambda *both: analysis.token_scores(*both, VECTOR, TEXTS[0]).scores,
}


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    """Every operation on the stand-in goes through Python."""
    monkeypatch.setattr("steerwrap.methods.teacher.TEACHER", replace(config.TEACHER, reply_tokens=3, own_rows=4))
    monkeypatch.setattr("steerwrap.methods.prompting.TEACHER", replace(config.TEACHER, rows=8, steps=1))
    monkeypatch.setattr("steerwrap.methods.objectives.FIT", replace(config.FIT, own_tokens=3))
    calibration = replace(config.CALIBRATION, reply_tokens=3, length=8, rounds=2)
    monkeypatch.setattr("steerwrap.methods.calibration.CALIBRATION", calibration)
    monkeypatch.setattr("steerwrap.evaluation.evaluator._NEUTRAL_LENGTH", 8)


def on_two_devices(model):
    """As `device_map` splits one, with accelerate's own hooks."""
    body = model.model
    first = [body.embed_tokens, *body.layers[:2]]
    for part in [*first, *body.layers[2:], body.rotary_emb, body.norm, model.lm_head]:
        device = torch.device(FIRST if part in first else SECOND)
        add_hook_to_module(part.to(device), AlignDevicesHook(device))
    return add_hook_to_module(model, AlignDevicesHook(torch.device(FIRST), io_same_device=True))


def numbers(result):
    if isinstance(result, SteeringVector):
        return result.strength * result.directions.stacked()
    return torch.as_tensor(result, dtype=torch.float32, device="cpu")


# By setting: how the model is placed, whether that device is the default one, and the types that it lacks.
SETTINGS = {
    "two devices, as the default, without float64": (on_two_devices, True, {torch.float64}),
    "one device": (lambda model: model.to(FIRST), False, set()),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("setting", [next(iter(SETTINGS)), pytest.param("one device", marks=pytest.mark.slow)])
def test_a_call_gives_what_it_does_on_the_cpu(name, setting, monkeypatch):
    place, is_default, lacking = SETTINGS[setting]
    tokenizer = tiny.tokenizer(chat=name in ("from_prompt", "fit, replies"))
    expected, model = CALLS[name](tiny.model(), tokenizer), place(tiny.model())
    monkeypatch.setattr(stand_in, "refused_dtypes", lacking)
    with torch.device(FIRST) if is_default else nullcontext():
        found = CALLS[name](model, tokenizer)
    tiny.close(numbers(found), numbers(expected), 5e-3)


def added_waits(call, short, long):
    call(short)  # so that neither count has what is done only once
    counts = []
    for tokens in (short, long):
        stand_in.waits.clear()
        call(tokens)
        counts.append(stand_in.waits.total())
    return counts[1] - counts[0]


def test_the_librarys_own_decoding_does_not_wait_at_each_step():
    both = tiny.model().to(FIRST), tiny.tokenizer()
    assert added_waits(lambda tokens: steerwrap.with_samples(*both, VECTOR, ["Hi"], new_tokens=tokens), 2, 12) == 0


def test_gates_and_monitors_add_no_wait_to_a_step():
    plain, steered = tiny.model().to(FIRST), mix.wrap(tiny.model().to(FIRST))
    batch = {name: each.to(FIRST) for name, each in BATCH.items()} | {"return_dict_in_generate": True}
    ours = added_waits(lambda n: steered.generate(**batch, steering=GATED, monitor=PROBE, max_new_tokens=n), 3, 9)
    assert ours == added_waits(lambda n: plain.generate(**batch, max_new_tokens=n), 3, 9)


def test_the_stand_in_refuses_and_counts():
    ones = torch.ones(3, device=FIRST)
    for other in (torch.ones(3), ones.to(SECOND)):
        with pytest.raises(RuntimeError, match="same device"):
            ones + other
    assert added_waits(lambda count: [ones.sum().item() for _ in range(count)], 1, 4) == 3
