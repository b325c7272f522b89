"""The plugin's own logic, without vLLM."""

import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerwrap.serving.vllm import support
from steerwrap.serving.vllm.buffers import Buffers, Request
from steerwrap.serving.vllm.catalogue import Catalogue
from tests import reference, tiny
from tests.runtime import mix, test_gates


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    mix.wrap(tiny.model()).save_pretrained(folder)
    return Catalogue(", ".join(f"{name}={folder / name}" for name in mix.VECTORS))


def admit(catalogue, steering, length=9, salt=None):
    return catalogue.admit({"steering": steering}, length, salt, torch.float16)


def test_it_is_found_by_its_entry_point_and_inert_unless_configured(monkeypatch):
    monkeypatch.delenv("STEERWRAP_VECTORS", raising=False)
    entry_points(group="vllm.general_plugins")["steerwrap"].load()()
    assert "vllm" not in sys.modules


choices = st.dictionaries(st.sampled_from(list(mix.VECTORS)), st.sampled_from([-1.5, 0, 1]), max_size=4)
requests = st.tuples(choices, st.integers(2, 6), st.integers(0, 7), st.integers(1, 5))  # prompt, start, count


@given(steps=st.lists(st.lists(requests, min_size=1, max_size=3), min_size=1, max_size=4), split=st.booleans())
def test_any_chunk_of_any_request_is_steered_as_the_reference_does(catalogue, steps, split):
    buffers, block = Buffers(catalogue, 3, 16, (torch.device("cpu"), torch.float32)), torch.nn.Identity()
    addresses = [tensor.data_ptr() for tensor in (buffers.token_slots, *buffers.tables[0])]
    states = torch.randn(1, 12, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    for step in steps:
        _, _, starts, counts = zip(*step, strict=True)
        buffers.fill(
            [Request.of(catalogue, catalogue.terms({"steering": c}), None, length) for c, length, _, _ in step],
            starts,
            counts,
        )
        expected = []
        for choice, length, start, count in step:
            with reference.hooked(
                {2: block}, [(v.select([2]), w) for v, w in mix.terms(choice) if 2 in v.layers], length
            ):
                expected.append(block(states)[0, start : start + count])
        flat = torch.cat([states[0, start : start + count] for start, count in zip(starts, counts, strict=True)])
        output = buffers.run_block(catalogue.layers.index(2), lambda h: (h / 4, 3 * h / 4) if split else h[None], flat)
        tiny.close(sum(output), torch.cat(expected))
    assert addresses == [tensor.data_ptr() for tensor in (buffers.token_slots, *buffers.tables[0])]


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder, setup = tmp_path_factory.mktemp("gated"), test_gates.Gated("llama")
    setup.steered.save_pretrained(folder)
    return setup, Catalogue(",".join(f"{name}={folder / name}" for name in setup.vectors))


@given(rows=st.lists(test_gates.choices, min_size=4, max_size=4), rng=st.randoms(use_true_random=True))
def test_gates_hold_under_any_chunks_order_and_preemption(gated, rows, rng):
    """The blocks are identities here, so each token's state depends on its own steering alone."""
    _, catalogue = gated
    buffers, prompts = Buffers(catalogue, 4, 128, (torch.device("cpu"), torch.float32)), test_gates.PROMPTS
    states = torch.randn(4, 30, tiny.WIDTH, generator=torch.Generator().manual_seed(rng.getrandbits(20)))
    requests, expected = [], []
    for prompt, choice, own in zip(prompts, rows, states, strict=True):
        requests.append(Request.of(catalogue, catalogue.terms({"steering": choice}), prompt, len(prompt)))
        model, tokens = IdentityModel(own), [*prompt, 70, 71, 72, 73]
        expected.append(reference.logits(model, tokens, gated[0].terms(choice), len(prompt)))
    computed, reached = [0] * 4, [0] * 4
    while waiting := [n for n in range(4) if computed[n] < len(expected[n])]:
        running = rng.sample(waiting, rng.randint(1, len(waiting)))
        starts = [0 if rng.random() < 0.1 else computed[n] for n in running]
        known = [max(len(prompts[n]), reached[n] + 1) for n in running]  # a reply grows by one token a step
        ends = [min(start + rng.choice([1, 5, 30]), most) for start, most in zip(starts, known, strict=True)]
        spans = list(zip(running, starts, ends, strict=True))
        buffers.fill([requests[n] for n in running], starts, [end - start for _, start, end in spans])
        flat = torch.cat([states[n, start:end] for n, start, end in spans])
        for index in range(len(catalogue.layers)):
            flat = sum(buffers.run_block(index, lambda h: (h / 4, 3 * h / 4), flat))
        tiny.close(flat, torch.cat([expected[n][start:end] for n, start, end in spans]))
        for n, _, end in spans:
            computed[n], reached[n] = end, max(reached[n], end)


class IdentityModel(torch.nn.Module):
    def __init__(self, states):
        super().__init__()
        self.model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(*(torch.nn.Identity() for _ in range(4)))})
        self.states, self.device, self.config = states, "cpu", SimpleNamespace(is_encoder_decoder=False)

    def forward(self, ids, use_cache):
        return SimpleNamespace(logits=self.model.layers(self.states[None, : ids.shape[1]]))


def test_a_gated_request_needs_a_turn_and_shares_no_blocks_with_other_lengths(gated):
    _, catalogue = gated
    for prompt, cause in (([1, 60, 61], "can't find the user's turn"), (None, "token ids")):
        with pytest.raises(ValueError, match=cause):
            catalogue.turns(catalogue.terms({"steering": "when"}), prompt)
    assert admit(catalogue, "when", length=9) != admit(catalogue, "when", length=10)


def test_requests_share_a_salt_only_when_they_share_their_steering(catalogue):
    assert admit(catalogue, "add, other:2") == admit(catalogue, {"other": 2, "add": 1.0, "keep": 0}, length=30)
    assert admit(catalogue, None) == admit(catalogue, "") == admit(catalogue, "add:0")
    steered = admit(catalogue, "add")
    salts = [admit(catalogue, choice) for choice in (None, "add", "add:2", "other", "response")]
    salts += [
        admit(catalogue, "response", length=10),
        admit(catalogue, "add", salt="mine"),
        admit(catalogue, None, salt=steered),
    ]
    assert len(set(salts)) == len(salts)


@pytest.mark.parametrize(
    ("steering", "cause"),
    [
        ("someone/repository", "Unknown adapter"),
        ("add:inf", "finite"),
        ("add:much", "finite"),
        ("add:1e6", "overflows"),
        ("add,add", "only once"),
        ("add,other,keep,clamp,ablate", "at most 4"),
        (["add"], "Write steering as"),
        ("indices", "outside this 1-token prompt"),
    ],
)
def test_a_bad_request_names_its_cause(catalogue, steering, cause):
    with pytest.raises(ValueError, match=cause):
        admit(catalogue, steering, length=1)


def test_a_misspelt_argument_and_a_bad_setting_are_refused(catalogue):
    with pytest.raises(ValueError, match="Unknown argument 'steer'"):
        catalogue.terms({"steer": "add"})
    with pytest.raises(ValueError, match="name=folder"):
        Catalogue("just/a-source")


def test_an_unchecked_version_or_architecture_is_refused():
    support.check_version("0.36.1+cpu")
    with pytest.raises(ValueError, match=r"not 0\.37\.0"):
        support.check_version("0.37.0")
    with pytest.raises(ValueError, match="not 'granite'"):
        support.check_config(
            SimpleNamespace(model_config=SimpleNamespace(hf_config=SimpleNamespace(model_type="granite")))
        )


@pytest.mark.parametrize("value", ["1", "auto"])
def test_the_rust_front_end_is_refused_at_start_up(monkeypatch, value):
    monkeypatch.setenv("STEERWRAP_VECTORS", "a=b")
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", value)
    with pytest.raises(ValueError, match="Rust front end"):
        entry_points(group="vllm.general_plugins")["steerwrap"].load()()
