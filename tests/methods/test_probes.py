import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from steerwrap import SteeredModel, activations, analysis, contrastive, fit_cap, fit_probe
from tests import reference, templates, tiny
from tests.methods.test_means import PAIRS
from tests.templates import chat

WORDS = " ".join(tiny.SENTENCES).split()
DRAGONS = [f"dragon {word} dragon dragon" for word in dict.fromkeys(WORDS)][:24]
OTHERS = [" ".join(WORDS[n : n + 4]) for n in range(0, 400, 4) if "dragon" not in " ".join(WORDS[n : n + 4])][:40]


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


@pytest.fixture(scope="module")
def probe():
    return fit_probe(tiny.model(), tiny.tokenizer(chat=True), DRAGONS[:16], OTHERS[:30])


@pytest.mark.parametrize("read", ["mean", "last"])
def test_activations_are_each_texts_own_in_the_order_given(kind, read):
    model, tokenizer, texts = tiny.model(kind), tiny.tokenizer(), [*tiny.SENTENCES[:9], tiny.SENTENCES[0], "A"]
    found = activations(model, tokenizer, iter(texts), [0, 3], read, batch_tokens=64)
    assert list(found) == [0, 3]
    for layer, states in found.items():
        each = [reference.activations(model, tokens, layer) for tokens in tokenizer(texts).input_ids]
        expected = [own[-1] if read == "last" or len(own) == 1 else own[1:].mean(0) for own in each]
        tiny.close(states, torch.stack(expected).float())
    with pytest.raises(ValueError, match="no blank one"):
        activations(model, tokenizer, ["A dragon", " "])
    with pytest.raises(ValueError, match="a list of its own"):
        activations(model, tokenizer, chat("Hi", "Hello"))


def test_pca_is_the_first_component_of_the_centred_pairs():
    both = tiny.model(), tiny.tokenizer()
    positives, negatives = (activations(*both, side, [2], "last")[2].numpy() for side in zip(*PAIRS, strict=True))
    (unit,) = PCA(1).fit(np.vstack([positives - negatives, negatives - positives])).components_
    expected = torch.tensor(unit * ((positives - negatives).mean(0) @ unit))
    tiny.close(contrastive(*both, PAIRS, [2], direction="pca").directions[2], expected)


def test_the_analyses_tell_sets_that_differ_from_sets_that_dont():
    both = tiny.model(), tiny.tokenizer()
    assert min(analysis.separation(*both, DRAGONS, OTHERS)["separation"].values()) > 0.95
    assert max(analysis.separation(*both, OTHERS[::2], OTHERS[1::2])["separation"].values()) < 0.75
    alike = analysis.consistency(*both, [(f"{text} dragon", f"{text} the") for text in OTHERS], [0])
    unlike = analysis.consistency(*both, list(zip(OTHERS[::2], OTHERS[1::2], strict=True)), [0])
    assert alike["consistency"][0] > 0.3 > 0.1 > unlike["consistency"][0]
    components = analysis.principal_components(*both, {"$a$": DRAGONS, "b": OTHERS})
    first, second = (points[:, 0] for points in components.points[0].values())
    assert len(first) == 24 and abs(first.mean() - second.mean()) > 2 * first.std()
    assert [len(axes.collections) for axes in components.plot().axes] == [2] * 4


def test_a_probe_finds_unseen_positives_in_any_context(probe):
    both = tiny.model(), tiny.tokenizer(chat=True)
    assert probe.scores["hit_rate"] > 0.9 and probe.scores["false_alarm_rate"] < 0.1
    for texts, others, expected in ((DRAGONS[16:], OTHERS, True), (OTHERS[30:], DRAGONS, False)):
        chats = [chat(others[0], "Yes", text, system="Be kind") for text in texts]
        assert ((probe.score(*both, texts + chats) >= probe.threshold) == expected).float().mean() > 0.85


def test_a_probe_ignores_row_order_and_active_adapters(probe):
    steered = SteeredModel(tiny.model(), tiny.vector())
    assert fit_probe(steered, tiny.tokenizer(chat=True), DRAGONS[:16][::-1] * 2, OTHERS[:30][::-1]) == probe


def test_a_false_alarm_rate_sets_the_threshold():
    both = tiny.model(), tiny.tokenizer()
    strict, loose = (fit_probe(*both, DRAGONS, OTHERS, false_alarm_rate=rate) for rate in (0, 0.3))
    assert strict.threshold > loose.threshold and loose.scores["false_alarm_rate"] == pytest.approx(0.3, abs=0.1)
    assert strict.scores["false_alarm_rate"] < 0.06


@pytest.mark.parametrize("form", ["text", "turn", "reply"])
def test_the_built_in_negatives_suit_each_kind_of_text(form):
    both = tiny.model(), tiny.tokenizer(chat=form != "text")
    # The built-in replies are the model's own, which here are random tokens.
    noise = both[1].batch_decode(torch.randint(4, 399, (8, 20), generator=torch.Generator().manual_seed(0)))
    texts = [chat("Hi", text) for text in DRAGONS + noise] if form == "reply" else DRAGONS + OTHERS[:8]
    fitted = fit_probe(*both, texts[:16], layers=[0])
    scores = fitted.score(*both, texts[16:])
    assert scores[:8].mean() > fitted.threshold > scores[8:].mean()


@pytest.mark.parametrize("shape", templates.TEMPLATES)
def test_the_latest_turn_is_found_from_token_ids_in_every_template(shape):
    model, tokenizer = tiny.model(), templates.tokenizer(shape)
    fitted = fit_probe(model, tokenizer, DRAGONS[:8], OTHERS[:8], layers=[0])
    messages = chat("Hello there", "Hi", "Is a user a dragon?", system=None if shape == "gemma" else "Be kind")
    prompt = prompt_of(tokenizer, messages)
    at = reference.turn_of(fitted, prompt)
    assert tokenizer.decode([prompt[index] for index in at]) == "Is a user a dragon?"
    assert fitted.score(model, tokenizer, [messages]).item() == pytest.approx(
        reference.probability(model, fitted, prompt, at), abs=1e-5
    )


def test_a_gate_opens_where_the_offline_score_passes(probe):
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    texts = DRAGONS[-2:] + OTHERS[-2:]
    inputs = tiny.batch([prompt_of(tokenizer, chat(text)) for text in texts])
    base = model(**inputs).logits[:, -1]
    steered = SteeredModel(model, tiny.vector(layers=[3]).when(probe))
    assert (steered(**inputs).logits[:, -1] != base).any(1).tolist() == [True, True, False, False]
    assert (probe.score(steered, tokenizer, texts) >= probe.threshold).tolist() == [True, True, False, False]


@pytest.mark.parametrize("has_template", [True, False])
def test_an_unsteered_rows_live_scores_equal_offline_ones(probe, has_template):
    steered, tokenizer = SteeredModel(tiny.model(), tiny.vector()), tiny.tokenizer(chat=has_template)
    prompt = prompt_of(tokenizer, chat("Hello")) if has_template else tokenizer("Hello").input_ids
    reply = tokenizer("The old dragon slept" if has_template else " The old dragon slept").input_ids
    output = steered.generate(
        torch.tensor([prompt] * 2),
        steering=[None, "default"],
        monitor=probe.replace(layer=3),
        prefix_allowed_tokens_fn=lambda row, ids: [[*reply, 9][len(ids) - len(prompt)]],
        max_new_tokens=len(reply) + 1,
        return_dict_in_generate=True,
    )
    offline = probe.replace(layer=3).score(
        steered, tokenizer, [{"prompt": "Hello", "response": "The old dragon slept"}]
    )
    assert output.probe_scores[0, -1].item() == pytest.approx(offline.item(), abs=1e-5)
    assert output.probe_scores[1, -1].item() != pytest.approx(offline.item(), abs=1e-5)


def test_a_cap_stands_at_the_percentile_of_ordinary_tokens():
    model, tokenizer, vector = tiny.model(), tiny.tokenizer(), tiny.vector(strength=-0.3)
    cap = fit_cap(model, tokenizer, vector, tiny.SENTENCES[:10], percentile=80)
    assert (cap.operator, cap.strength) == ("cap", 1)
    for layer, direction in vector.directions.items():
        rows = tokenizer(tiny.SENTENCES[:10]).input_ids
        states = torch.cat([reference.activations(model, tokens, layer)[1:] for tokens in rows]).float()
        assert cap.targets[layer] == pytest.approx(
            (states @ -direction / direction.norm()).quantile(0.8).item(), abs=1e-4
        )
        tiny.close(cap.directions[layer], -direction)
    assert cap.select([2]).targets == {2: cap.targets[2]} and not cap.replace(operator="add").targets
    assert fit_cap(model, tiny.tokenizer(chat=True), vector).targets.keys() == {1, 2}


@pytest.mark.parametrize(
    ("positives", "negatives", "cause"),
    [
        (DRAGONS[:3] * 9, OTHERS, "too few positives"),
        (DRAGONS, OTHERS[:2], "too few negatives"),
        ([], [], "too few positives"),
        (DRAGONS, OTHERS + DRAGONS[:1], "on both sides"),
        (OTHERS[::2], OTHERS[1::2], "don't separate"),
    ],
)
def test_bad_examples_name_their_cause(positives, negatives, cause):
    with pytest.raises(ValueError, match=cause):
        fit_probe(tiny.model(), tiny.tokenizer(chat=True), positives, negatives)
