import pytest
import torch

from steerwrap import contrastive, fit, next_token_logprobs
from steerwrap.models import internals, onednn
from tests import reference, tiny
from tests.methods.test_means import PAIRS
from tests.methods.test_tuning import QUESTIONS

pytestmark = pytest.mark.skipif(not internals.HAS_ONEDNN, reason="this PyTorch has no oneDNN")


@pytest.fixture
def rerouted(monkeypatch):
    """Turns the route on for any CPU and width, and lists the products that take it."""
    calls, product = [], internals.onednn_linear
    monkeypatch.setattr(onednn, "IS_FASTER_HERE", True)
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(internals, "onednn_linear", lambda *args: calls.append(args) or product(*args))
    return calls


def with_biases(model):
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    return model


def test_predictions_equal_a_reference(kind, rerouted):
    model, tokenizer, vector = with_biases(tiny.model(kind)), tiny.tokenizer(), tiny.vector()
    found = next_token_logprobs(model, tokenizer, tiny.SENTENCES[:3], [None, vector])[1]
    assert rerouted
    rerouted.clear()
    rows = tokenizer(tiny.SENTENCES[:3]).input_ids
    tiny.close(found, torch.stack([reference.logits(model, row, [(vector, 1)])[-1] for row in rows]).log_softmax(1))
    assert not rerouted  # the user's own calls are left alone


def test_training_gives_the_same_vector(kind, rerouted, monkeypatch):
    model, tokenizer = with_biases(tiny.model(kind)), tiny.tokenizer()
    fast = fit(model, tokenizer, QUESTIONS, steps=3)
    assert rerouted
    monkeypatch.setattr(onednn, "IS_FASTER_HERE", False)
    tiny.close(dict(fast.directions), dict(fit(model, tokenizer, QUESTIONS, steps=3).directions), 1e-3)


def test_float16_and_autocast_keep_their_own_products(rerouted):
    contrastive(tiny.model().half(), tiny.tokenizer(), PAIRS, [1])
    with torch.autocast("cpu"):
        contrastive(tiny.model(), tiny.tokenizer(), PAIRS, [1])
    assert not rerouted
