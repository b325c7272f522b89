"""The plugin's own logic, without vLLM."""

import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerwrap.serving.catalogue import Catalogue
from steerwrap.serving.vllm import support
from steerwrap.serving.vllm.buffers import Buffers, Request
from tests import reference, tiny
from tests.runtime import mix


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
        buffers.fill([Request(catalogue.terms({"steering": c}), length) for c, length, _, _ in step], starts, counts)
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
