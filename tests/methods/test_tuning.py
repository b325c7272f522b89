from itertools import pairwise

import pytest
import torch

from steerwrap import SteeredModel, SteeringVector, evaluate, fit, tune
from steerwrap.evaluation.evaluator import Evaluator, Samples
from tests import reference, tiny
from tests.methods.test_calibration import confident_model
from tests.methods.test_means import PAIRS

QUESTIONS = [
    {"question": f"{text}\n(A) Yes\n(B) No", "answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}
    for text in tiny.SENTENCES[:12]
]
DRAGONS = [f"{n} " + "dragon " * 12 for n in range(12)]
QUICK = {"samples": 16, "new_tokens": 8}


def dragons(texts):
    return [text.count("dragon") for text in texts]


def dragon_vector(model, tokenizer, layers=(3,)):
    """Also makes the token's row of the head long enough to win outright."""
    direction = model.get_output_embeddings().weight.data[tokenizer(" dragon").input_ids[0]].mul_(4)
    return SteeringVector(dict.fromkeys(layers, direction / direction.norm()))


@pytest.mark.parametrize("positions", ["all", "response", (0,)])
def test_measures_equal_a_reference(kind, positions, monkeypatch):
    monkeypatch.setattr(
        "steerwrap.evaluation.evaluator.TOP_K", 1
    )  # greedy, so that the reference can write the same text
    model, tokenizer, vector = tiny.model(kind), tiny.tokenizer(), tiny.vector(positions=positions)
    model.get_output_embeddings().weight.data[:4] = 0  # special tokens never win
    prompts = ["The old wizard raised", "A dragon"]
    result = evaluate(
        model, tokenizer, vector, score=lambda texts: [*map(len, texts)], prompts=prompts, samples=2, new_tokens=6
    )
    for name, terms in (("unsteered", []), ("vector", [(vector, 1)])):
        for row, prompt in enumerate(tokenizer(prompts).input_ids):
            new = reference.greedy(model, prompt, terms, 6)
            loss = torch.nn.functional.cross_entropy(reference.logits(model, prompt + new)[-7:-1], torch.tensor(new))
            expected = [len(tokenizer.decode(new)), loss.item(), 1 - len(set(pairwise(new))) / 5]
            assert result[name].texts[row] == tokenizer.decode(new)
            assert [result[name].values[m][row] for m in ("effect", "loss", "repetition")] == pytest.approx(
                expected, abs=1e-4
            )
    assert result["unsteered"].drift.mean == 0 < result["vector"].drift.low


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mamba", "bloom"])
@pytest.mark.parametrize("positions", ["all", "response"])
def test_ab_data_reports_the_matching_answers_probability(kind, positions):
    model, tokenizer, vector = tiny.model(kind), tiny.tokenizer(), tiny.vector(positions=positions)
    result = evaluate(model, tokenizer, vector, QUESTIONS[:4], samples=2, new_tokens=3)
    letters = tokenizer.convert_tokens_to_ids(["A", "B"])
    prompts = tokenizer([f"{record['question']}\n\nAnswer: (" for record in QUESTIONS[:4]]).input_ids
    expected = [reference.logits(model, prompt, [(vector, 1)])[-1, letters].softmax(0)[0].item() for prompt in prompts]
    assert result["vector"].values["effect"] == pytest.approx(expected, abs=1e-4)


def test_the_default_effect_sees_the_data_and_not_a_random_vector():
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    result = evaluate(model, tokenizer, 20 * dragon_vector(model, tokenizer), DRAGONS, prompt="Say dragon.", **QUICK)
    assert list(result) == ["unsteered", "vector", "random", "prompt"]
    assert all(result["vector"].over(result[control]).low > 0 for control in ("random", "unsteered"))
    assert result["prompt"].texts != result["unsteered"].texts and result["prompt"].drift.low > 0


def test_each_of_several_vectors_has_its_own_control():
    model, tokenizer, strong = tiny.model(), tiny.tokenizer(), tiny.vector()
    result = evaluate(model, tokenizer, {"none": 0 * strong, "strong": strong}, score=dragons, **QUICK)
    assert result["random none"].texts == result["unsteered"].texts != result["random strong"].texts
    assert result["random strong"].texts == evaluate(model, tokenizer, strong, score=dragons, **QUICK)["random"].texts


def test_tune_finds_the_layer_that_works_and_records_it(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    works = dragon_vector(model, tokenizer)
    vector = works + 0 * tiny.vector(layers=[0, 1, 2])
    result = tune(
        model,
        tokenizer,
        DRAGONS,
        vector=vector,
        layers="all",
        strengths=[0.1, 0.25, 0.4, 50],
        score=dragons,
        budget=2,
        **QUICK,
    )
    assert result.vector.layers == [3] and result.vector.strength < 50  # which only repeats itself
    assert len(result.table) == 16 and sum(row["samples"] for row in result.table) < 16 * 16 * 0.7
    low, high = result.vector.usable_range
    assert low <= result.vector.strength <= high and result.vector.scores["gain_low"] > 0
    result.vector.save_pretrained(tmp_path)
    assert "usable_range" in (tmp_path / "README.md").read_text()
    assert len(result.plot().axes[0].collections[0].get_offsets()) == 16


@pytest.mark.parametrize("data", [tiny.SENTENCES[:12], PAIRS, QUESTIONS], ids=["texts", "pairs", "questions"])
def test_tune_presents_no_winner_when_nothing_beats_random(data, caplog):
    result = tune(tiny.model(), tiny.tokenizer(), data, score=lambda texts: [0] * len(texts), samples=4, new_tokens=4)
    assert result.vector is None and "No winner" in result.verdict and "No winner" in caplog.text


def test_tune_keeps_a_strong_candidate_at_the_budgets_edge_over_safe_ones_that_cant_win(monkeypatch):
    noise = torch.tensor([0.5, -0.5] * 32)
    edge = torch.tensor([0.62] * 16 + [0.3] * 48)  # over the budget at first, and inside it by the end

    def scripted(evaluator, askings, samples, *_):
        candidates = [asking.vector for asking in askings]
        strengths = torch.tensor([[0 if c is None or c.method == "random" else c.strength] for c in candidates])
        effect, loss = strengths * (1 + noise / 5), (strengths == 1) * edge + (strengths > 0) * noise
        return Samples(effect[:, samples], loss[:, samples], 0 * loss[:, samples], [[""]] * len(candidates))

    monkeypatch.setattr(Evaluator, "run", scripted)
    strengths = [0.3, 0.32, 0.34, 0.36, 0.38, 0.4, 0.42, 1]
    result = tune(tiny.model(), tiny.tokenizer(), DRAGONS, vector=tiny.vector(), strengths=strengths)
    assert result.vector.strength == 1


def test_tune_on_questions_raises_the_matching_probability():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    matching, other = model.lm_head.weight[tokenizer.convert_tokens_to_ids(["A", "B"])]
    vector = SteeringVector({3: matching - other})
    result = tune(model, tokenizer, QUESTIONS, vector=vector, strengths=[-2, 0.5, 2], budget=5, samples=4, new_tokens=4)
    assert result.vector.strength == 2 and len(result.evaluation["vector"].values["effect"]) == len(QUESTIONS) // 2


def test_fit_learns_texts_and_leaves_the_model_as_found():
    model, tokenizer = tiny.model().train(), tiny.tokenizer()
    model.lm_head.requires_grad_(False)
    steered, before = SteeredModel(model, tiny.vector()), [weight.requires_grad for weight in model.parameters()]
    with torch.no_grad():
        vector = fit(steered, tokenizer, tiny.SENTENCES[:40], steps=8)
    assert vector == fit(tiny.model(), tokenizer, tiny.SENTENCES[:40], steps=8)
    assert vector.layers == [1, 2, 3] and vector.is_plain_add and vector.positions == "all" and vector.strength > 0
    assert model.training and [weight.requires_grad for weight in model.parameters()] == before
    assert all(weight.grad is None for weight in model.parameters())
    tiny.close(model.state_dict(), tiny.model().state_dict(), 0)
    ids = torch.tensor([tokenizer(" ".join(tiny.SENTENCES[60:66])).input_ids])
    assert (
        steered(ids, labels=ids, steering=vector.replace(strength=1)).loss
        < steered(ids, labels=ids, steering=None).loss
    )


@torch.no_grad()
def added_loss(model, vector):
    """The unsteered model's extra loss on steered text, from transformers' own sampler."""
    losses = []
    for steering in ([(vector, 1)], []):
        with torch.random.fork_rng(), reference.hooked(reference.blocks_of(model), steering):
            torch.manual_seed(0)
            prompts = torch.arange(40, 232).view(64, 3)
            ids = model.generate(prompts, do_sample=True, top_k=50, max_new_tokens=32, suppress_tokens=[0, 1, 2, 3])
        losses.append(torch.nn.functional.cross_entropy(model(ids).logits[:, 2:-1].mT, ids[:, 3:]).item())
    return losses[0] - losses[1]


@pytest.mark.parametrize("budget", [0.1, 0.4])
def test_fit_spends_its_budget_of_loss(budget):
    model = confident_model()
    vector = fit(model, tiny.tokenizer(), tiny.SENTENCES[:40], steps=8, budget=budget)
    assert added_loss(model, vector) == pytest.approx(budget, abs=0.1)


def test_fit_stops_when_held_out_data_gets_worse():
    flipped = {"answer_matching_behavior": "(B)", "answer_not_matching_behavior": "(A)"}
    contradictory = [question | flipped if n % 2 else question for n, question in enumerate(QUESTIONS)]
    vector = fit(tiny.model(), tiny.tokenizer(), contradictory, steps=40, seed=1)
    assert 20 <= vector.settings["steps"] < 40


def test_fit_on_questions_works_at_both_signs():
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    vector = fit(model, tokenizer, QUESTIONS[:9], steps=12).replace(strength=1)
    result = evaluate(model, tokenizer, {"plus": vector, "minus": -vector}, QUESTIONS[9:], samples=2, new_tokens=3)
    assert result["minus"].effect.high < result["unsteered"].effect.mean < result["plus"].effect.low


@pytest.mark.parametrize("as_chats", [False, True])
def test_fit_on_pairs_prefers_the_positive_side(as_chats):
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)

    def side(text, reply):
        return (
            [{"role": "user", "content": text}, {"role": "assistant", "content": reply}] if as_chats else text + reply
        )

    vector = fit(model, tokenizer, [(side(t, " dragon"), side(t, " the")) for t in tiny.SENTENCES[:12]], steps=8)
    wanted, other = (tokenizer(word).input_ids[0] for word in (" dragon", " the"))
    change = reference.logits(model, tiny.PROMPTS[0], [(vector, 1)]) - reference.logits(model, tiny.PROMPTS[0])
    assert (change[:, wanted] - change[:, other]).mean() > 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, t: fit(m, t, []), "empty"),
        (lambda m, t: fit(m, t, ["the same text"] * 20), "4 or more different"),
        (lambda m, t: fit(m, t, [(text, text) for text in DRAGONS]), "identical"),
        (lambda m, t: fit(m, t, DRAGONS, layers=[9]), "out of range"),
        (lambda m, t: fit(m, t, [*PAIRS, *QUESTIONS]), "mixes"),
        (lambda m, t: tune(m, t, DRAGONS, budget=0), "budget"),
        (lambda m, t: evaluate(m, t, tiny.vector()), "score="),
        (lambda m, t: evaluate(m, t, tiny.vector(width=8), DRAGONS), "width"),
        (lambda m, t: evaluate(m, t, tiny.vector(), score=lambda texts: 1.0, **QUICK), "one finite number each"),
        (lambda m, t: evaluate(m, t, tiny.vector(), DRAGONS, new_tokens=600), "context"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(tiny.model(), tiny.tokenizer())
