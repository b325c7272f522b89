"""Calibration on a chat model's replies. A tiny random model answers nothing, so its replies are scripted."""

import pytest
import torch

from steerwrap import contrastive
from steerwrap.evaluation.answers import Answers
from tests import tiny
from tests.methods.test_calibration import confident_model
from tests.templates import chat

PAIRS = [("I love it", "I hate them")]


@pytest.fixture
def multiple(monkeypatch):
    """The strength chosen, over the one at the stated drift, when a measure fails as `harm` of that multiple says."""
    both = confident_model(), tiny.tokenizer(chat=True)
    visible = contrastive(*both, PAIRS).strength

    def multiple(measure, harm):
        def scripted(reader, facts, askings, tokens):
            sound = Answers(answered=torch.ones(1), stopped=torch.ones(1), looped=torch.zeros(1))
            harms = [harm(each.vector.strength / visible) if each.vector else 0 for each in askings]
            return [sound._replace(**{measure: (getattr(sound, measure) - each).abs()}) for each in harms]

        monkeypatch.setattr("steerwrap.methods.calibration.check_answers", scripted)
        return contrastive(*both, PAIRS).strength / visible

    return multiple


@pytest.mark.parametrize(("measure", "budget"), [("answered", 0.1), ("stopped", 0.12), ("looped", 0.06)])
def test_the_strength_stops_where_replies_use_up_a_budget(multiple, measure, budget, caplog):
    assert multiple(measure, lambda x: budget * x / 1.5) == pytest.approx(1.5, rel=0.02)
    assert "No strength" not in caplog.text


def test_when_no_strength_will_do_it_stays_visible_and_warns_with_the_figures(multiple, caplog):
    assert multiple("answered", lambda x: 0.3 if x < 1 else 0.9) == pytest.approx(0.9, rel=0.02)
    assert "answers 70% of plain questions" in caplog.text and "unsteered it answers 100%" in caplog.text


def test_replies_are_read_whole_and_scaled_by_their_own_size(multiple):
    multiple("answered", lambda x: 0)  # from here on, no strength does harm
    both = confident_model(), tiny.tokenizer(chat=True)
    pairs = [(chat("Hi", "The dragon roars."), chat("Hi", "Good day."))]
    vector = contrastive(*both, iter(pairs))
    assert vector.directions == contrastive(*both, pairs, vector.layers, "mean").directions
    assert vector.directions != contrastive(*both, pairs, vector.layers).directions
    assert vector.strength * len(vector.layers) == pytest.approx(2.6)
