import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerwrap import SteeredModel
from tests import reference, tiny
from vector_hub import SteeringError, SteeringVector

A, B = tiny.vector(1, strength=2.0), tiny.vector(2, [0, 2])
IDS = torch.tensor(tiny.PROMPTS[:1])


def test_scaling_changes_only_the_strength():
    assert [v.strength for v in (A * 3, 3 * A, np.float32(3) * A, A / 4, -A)] == [6, 6, 6, 0.5, -2]
    assert (A * 3).replace(strength=2.0) == A


@given(st.floats(-3, 3), st.floats(-3, 3))
def test_a_sum_steers_as_its_parts_do(a, b):
    logits = SteeredModel(tiny.model(), a * A - b * B)(IDS).logits[0]
    tiny.close(logits, reference.logits(tiny.model(), tiny.PROMPTS[0], [(A, a), (B, -b)]))


def test_a_vector_minus_itself_is_the_base_model():
    assert torch.equal(SteeredModel(tiny.model(), sum([A, -A]))(IDS).logits, tiny.model()(IDS).logits)


@pytest.mark.parametrize(
    "change", [{"operator": "ablate"}, {"positions": "response"}, {"preserve_norm": True}, {"model_type": "gpt2"}]
)
def test_what_cannot_be_summed_points_to_set_adapter(change):
    with pytest.raises(SteeringError, match="set_adapter"):
        A.replace(model_type="llama") + B.replace(**change)


def test_without_removes_a_direction_on_shared_layers_only():
    rest, other = A.without(B), B.directions[2]
    assert torch.equal(rest.directions[1], A.directions[1]) and rest.strength == A.strength
    tiny.close(rest.directions[2] @ other, torch.tensor(0.0))
    tiny.close(torch.cosine_similarity(A.directions[2] - rest.directions[2], other, dim=0).abs(), torch.tensor(1.0))


def test_nothing_changes_a_vector():
    source = torch.ones(4)
    vector = SteeringVector({1: source})
    source.zero_(), vector.directions[1].zero_()
    assert torch.equal(vector.directions[1], torch.ones(4))
    with pytest.raises(AttributeError, match="immutable"):
        vector.strength = 2
    with pytest.raises(TypeError):
        vector.directions[2] = source
    assert copy.deepcopy(vector) == pickle.loads(pickle.dumps(vector)) == vector


def test_select_drops_measurements_of_the_whole():
    assert A.replace(scores={"effect": 1.0}).select([2]) == SteeringVector({2: A.directions[2]}, strength=2.0)
    with pytest.raises(SteeringError, match="no layer 3"):
        A.select([3])


@pytest.mark.parametrize(
    ("directions", "config", "cause"),
    [
        ({}, {}, "non-empty"),
        ({1: torch.tensor([1.0, float("nan")])}, {}, "NaN"),
        ({1: torch.ones(2, 2)}, {}, "1-D"),
        ({1: torch.ones(2), 2: torch.ones(3)}, {}, "same width"),
        ({-1: torch.ones(2)}, {}, "0 or more"),
        ({"1": torch.ones(2)}, {}, "integer"),
        ({4: torch.ones(2)}, {"depth": 4}, "out of range"),
        ({1: torch.ones(2)}, {"strength": float("inf")}, "finite"),
        ({1: torch.ones(2)}, {"positions": "last"}, "positions"),
        ({1: torch.ones(2)}, {"operator": "times"}, "operator"),
        ({1: torch.ones(2)}, {"base_model": "/home/me/model"}, "never a path"),
    ],
)
def test_bad_values_are_refused(directions, config, cause):
    with pytest.raises(SteeringError, match=cause):
        SteeringVector(directions, **config)
