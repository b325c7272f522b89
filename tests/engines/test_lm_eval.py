"""The docs' recipe for lm-eval, on a local task."""

import shutil

import pytest

from tests import reference, tiny
from tests.test_docs import ROOT, blocks


def test_lm_eval_scores_the_steered_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / ".engines/lm-eval")
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    tiny.vector().save_pretrained("out/fantasy")
    tokenizer = tiny.tokenizer(pad_token="<pad>", eos_token="<end>")
    names = {"model": tiny.model(), "tokenizer": tokenizer}
    (recipe,) = blocks(ROOT / "docs/production.md", "py")
    exec(recipe, names)
    for steering, results in (([(tiny.vector(), 1)], names["steered"]), ([], names["unsteered"])):
        for sample in results["samples"]["capitals"]:
            for (question, answer), (found, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
                tokens, start = tokenizer(question + answer).input_ids, len(tokenizer(question).input_ids)
                logprobs = reference.logits(tiny.model(), tokens, steering).log_softmax(-1)
                expected = sum(logprobs[n - 1, tokens[n]].item() for n in range(start, len(tokens)))
                assert found == pytest.approx(expected, abs=1e-3)
        assert len(results["samples"]["capitals"]) == 4
