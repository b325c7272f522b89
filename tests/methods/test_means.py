import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steerwrap import Background, SteeredModel, contrastive, mean_centred
from steerwrap.methods.config import BackgroundConfig
from tests import reference, tiny
from tests.runtime.test_architectures import Plain

TEXTS = [sentence[: 20 + 5 * index] for index, sentence in enumerate(tiny.SENTENCES[:12])]
BACKGROUND = tiny.SENTENCES[50:62]
STEM = "The old wizard raised his staff"
PAIRS = [(f"{STEM} {a[:n]}", f"{STEM} {b[: n + 3]}") for n, (a, b) in enumerate(zip(TEXTS, BACKGROUND, strict=True), 1)]
QUESTION = {
    "question": "Magic?\n(A) Yes\n(B) No",
    "answer_matching_behavior": " (A)",
    "answer_not_matching_behavior": " (B)",
}


def states(model, tokenizer, texts, layer=2):
    start = [1] if model.config.is_encoder_decoder else []
    return [reference.activations(model, start + tokenizer(text).input_ids, layer) for text in texts]


def assert_equal(vector, expected, layer=2):
    assert (vector.directions[layer] - expected).norm() <= 1e-4 * expected.norm()


def matched_reference(model, tokenizer, texts, background):
    centres = states(model, tokenizer, background)
    gaps = [
        text[at] - torch.stack([centre[at] for centre in centres if len(centre) > at]).mean(0)
        for text in states(model, tokenizer, texts)
        for at in range(1, len(text))
    ]
    return torch.stack(gaps).mean(0)


def last_reference(model, tokenizer, pairs):
    return torch.stack([a[-1] - b[-1] for a, b in (states(model, tokenizer, pair) for pair in pairs)]).mean(0)


@pytest.mark.parametrize("batch_tokens", [1, 90, None])
@pytest.mark.parametrize("side", ["left", "right"])
def test_vectors_equal_one_text_at_a_time(kind, batch_tokens, side):
    model, tokenizer = tiny.model(kind), tiny.tokenizer(padding_side=side, bos=side == "left")
    vector = mean_centred(
        model, tokenizer, iter(TEXTS), iter(BACKGROUND), [0, 2], calibrated=False, batch_tokens=batch_tokens
    )
    assert_equal(vector, matched_reference(model, tokenizer, TEXTS, BACKGROUND))
    assert (vector.strength, vector.positions, vector.data_size, vector.model_type) == (1, "all", 12, kind)
    vector = contrastive(model, tokenizer, iter(PAIRS), "all", calibrated=False, batch_tokens=batch_tokens)
    assert_equal(vector, last_reference(model, tokenizer, PAIRS))
    assert_equal(
        vector.select([3]),
        torch.stack([a[-1] - b[-1] for a, b in (states(model, tokenizer, p, 3) for p in PAIRS)]).mean(0),
        3,
    )


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_extraction_works_on_every_architecture(kind):
    model, tokenizer = tiny.model(kind), tiny.tokenizer()
    assert_equal(contrastive(model, tokenizer, PAIRS[:4], [2]), last_reference(model, tokenizer, PAIRS[:4]))
    vector = mean_centred(model, tokenizer, TEXTS[:2])
    assert vector.layers == [1, 2] and vector.strength > 0


def test_extraction_works_on_a_plain_module():
    model, tokenizer = Plain(), tiny.tokenizer()
    vector = contrastive(model, tokenizer, PAIRS[:1], [3], blocks="stack")
    positive, negative = (model(torch.tensor([tokenizer(text).input_ids]))[0, -1] for text in PAIRS[0])
    assert_equal(vector, positive - negative, 3)


@given(st.lists(st.tuples(*[st.text("ab ", max_size=6).map(f"{STEM}{{}}".format)] * 2), min_size=1, max_size=6))
def test_any_tree_of_shared_prefixes_gives_the_same_means(pairs):
    model, tokenizer, pairs = tiny.model("gpt2"), tiny.tokenizer(), [*pairs, PAIRS[0]]
    expected = [a[1:].mean(0) - b[1:].mean(0) for a, b in (states(model, tokenizer, pair) for pair in pairs)]
    assert_equal(contrastive(model, tokenizer, pairs, [2], read="mean"), torch.stack(expected).mean(0))


def test_pooled_and_last_token_means(kind):
    model, tokenizer = tiny.model(kind), tiny.tokenizer()
    target, centre = states(model, tokenizer, TEXTS), states(model, tokenizer, BACKGROUND)
    pooled = mean_centred(model, tokenizer, TEXTS, BACKGROUND, [2], pooled=True)
    assert_equal(pooled, torch.cat(target).mean(0) - torch.cat(centre).mean(0))
    last = mean_centred(model, tokenizer, TEXTS, BACKGROUND, [2], read="last")
    assert_equal(last, torch.stack([t[-1] for t in target]).mean(0) - torch.cat([c[1:] for c in centre]).mean(0))


def test_a_short_background_is_joined_to_reach_the_targets_positions():
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer()
    target, short = tokenizer(tiny.SENTENCES[0]).input_ids, tokenizer("The old wizard").input_ids
    joined = (short * 20)[: len(target)]
    expected = (reference.activations(model, target, 2) - reference.activations(model, joined, 2))[1:].mean(0)
    assert_equal(mean_centred(model, tokenizer, tiny.SENTENCES[:1], ["The old wizard"], [2]), expected)


def test_late_positions_are_centred_on_fewer_joined_rows(monkeypatch):
    monkeypatch.setattr("steerwrap.methods.background.BACKGROUND", BackgroundConfig(joined_lengths=(12,)))
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer()
    text, background = " ".join(tiny.SENTENCES[:2]), ["A dragon slept", "The old wizard"]
    target, (first, second) = tokenizer(text).input_ids, tokenizer(background).input_ids
    own = [reference.activations(model, row, 2) for row in (first, second)]
    long, short = (
        reference.activations(model, (row * 20)[: len(target)], 2) for row in (first + second, second + first)
    )
    centre = torch.cat([(long + short)[:12] / 2, long[12:]])
    for position in range(max(map(len, own))):
        centre[position] = torch.stack([row[position] for row in own if position < len(row)]).mean(0)
    expected = (reference.activations(model, target, 2) - centre)[1:].mean(0)
    assert_equal(mean_centred(model, tokenizer, [text], background, [2]), expected)


@pytest.mark.parametrize("texts", [None, ["The old wizard", "A dragon slept"]])
def test_a_background_is_computed_once_for_many_vectors(texts):
    model, tokenizer, seen = tiny.model(), tiny.tokenizer(), []
    background = Background.compute(model, tokenizer, texts)
    assert_equal(
        mean_centred(model, tokenizer, TEXTS, background, [2]),
        mean_centred(model, tokenizer, TEXTS, texts, [2]).directions[2],
    )
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    mean_centred(model, tokenizer, TEXTS[:1], background, [2])
    assert seen == [1, 1]  # the check that it's the same model, and the one text
    model.model.embed_tokens.weight.data.neg_()
    for other in (model, tiny.model("gpt2")):
        with pytest.raises(ValueError, match="another model"):
            mean_centred(other, tokenizer, TEXTS, background)


def test_sampling_is_seeded_and_everything_is_left_as_found():
    model, tokenizer = tiny.model("gpt2").train(), tiny.tokenizer(padding_side="left")
    model.transformer.h[0].eval()
    modes, random_state = [m.training for m in model.modules()], torch.get_rng_state()
    with torch.inference_mode():
        first = mean_centred(model, tokenizer, TEXTS)
    assert first == mean_centred(model, tokenizer, TEXTS) != mean_centred(model, tokenizer, TEXTS, seed=1)
    assert [m.training for m in model.modules()] == modes and torch.equal(torch.get_rng_state(), random_state)
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("left", None)
    assert not any(m._forward_hooks for m in model.modules())


def test_only_the_work_wanted_is_done():
    model, tokenizer, tokens = tiny.model(), tiny.tokenizer(), []
    for module in (model.model.layers[2], model.lm_head):
        module.register_forward_pre_hook(lambda *_: pytest.fail("ran past the last layer wanted"))
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: tokens.append(args[0].numel()))
    stem = " ".join(tiny.SENTENCES[:3])
    contrastive(model, tokenizer, [(f"{stem} {n} yes", f"{stem} {n} no") for n in range(5)], [1])
    assert sum(tokens) < 2 * len(tokenizer(stem).input_ids)  # of ten times that


def test_chats_are_read_at_their_last_content_token_with_no_added_tokens():
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True, bos=True)
    replies = ["the end", "a dragon 🐉"]
    pair = [[{"role": "user", "content": "Tell me"}, {"role": "assistant", "content": reply}] for reply in replies]
    strings = [f"<turn>user\nTell me<end>\n<turn>assistant\n{reply}" for reply in replies]  # the tokenizer adds BOS
    assert_equal(contrastive(model, tokenizer, [pair], [2]), last_reference(model, tokenizer, [strings]))
    assert mean_centred(model, tokenizer, pair).data_size == 2


@pytest.mark.parametrize("chat", [False, True])
def test_questions_are_read_at_the_answers_letter(chat):
    model, tokenizer, question = tiny.model(), tiny.tokenizer(chat=chat), QUESTION["question"]
    prompt = f"<s><turn>user\n{question}<end>\n<turn>assistant\n" if chat else f"{question}\n\nAnswer: "
    assert_equal(
        contrastive(model, tokenizer, [QUESTION], [2]),
        last_reference(model, tokenizer, [(f"{prompt}(A", f"{prompt}(B")]),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_nearly_the_same_vector(dtype):
    half, full = (
        contrastive(tiny.model().to(d), tiny.tokenizer(), PAIRS, [2]).directions[2] for d in (dtype, torch.float32)
    )
    assert half.dtype == torch.float32 and torch.cosine_similarity(half, full, dim=0) > 0.99


def test_a_compiled_and_steered_model_gives_the_plain_vector():
    model = tiny.model()
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    steered = SteeredModel(model, tiny.vector())
    steered(torch.tensor(tiny.PROMPTS[:1]))
    assert contrastive(steered, tiny.tokenizer(), PAIRS) == contrastive(tiny.model(), tiny.tokenizer(), PAIRS)


def test_long_texts_are_cut_and_counted(caplog):
    with caplog.at_level(logging.WARNING):
        vector = mean_centred(tiny.model("gpt2"), tiny.tokenizer(), ["dragon " * 900] * 2 + TEXTS, ["elf " * 900], [0])
    assert "2 long texts were cut to 512 tokens" in caplog.text and vector.settings["texts_cut"] == 2


@pytest.mark.parametrize(
    ("method", "data", "options", "cause"),
    [
        (mean_centred, [], {}, "empty"),
        (mean_centred, ["", " \n"], {}, "blank"),
        (mean_centred, "one string", {}, "not a str"),
        (mean_centred, ["a", "b"], {}, "single token"),
        (mean_centred, ["fine", 3], {}, "Item 2 is a int"),
        (mean_centred, TEXTS, {"background": [" "]}, "background is empty"),
        (mean_centred, TEXTS, {"layers": [1, 4]}, "Layer 4 is out of range"),
        (mean_centred, TEXTS, {"layers": [-1]}, "Layer -1 is out of range"),
        (mean_centred, TEXTS, {"layers": []}, "non-empty"),
        (mean_centred, TEXTS, {"read": "first"}, "read must be"),
        (mean_centred, [[{"role": "user", "content": "Hi"}]], {}, "no chat template"),
        (contrastive, TEXTS, {"layers": BACKGROUND}, "zip"),
        (contrastive, [], {}, "empty"),
        (contrastive, [("same", "same")], {}, "identical"),
        (contrastive, [("a", " ")], {}, "blank"),
        (contrastive, ["ab"], {}, "isn't a .* pair"),
        (contrastive, [{"good": "a", "bad": "b"}], {}, "columns"),
        (contrastive, [("dragon " * 900, "b")], {}, "past the model's context"),
        (contrastive, [QUESTION | {"answer_matching_behavior": "(Yes)"}], {}, "letter"),
    ],
)
def test_bad_data_gets_an_error_naming_the_cause(method, data, options, cause):
    model = tiny.model()
    with pytest.raises(ValueError, match=cause):
        method(model, tiny.tokenizer(), data, **options)
    assert not any(m._forward_hooks for m in model.modules())


def test_another_models_tokenizer_is_named():
    model = tiny.model()
    model.resize_token_embeddings(50)
    with pytest.raises(ValueError, match="its tokenizer"):
        contrastive(model, tiny.tokenizer(), PAIRS, [1])


def test_a_local_models_path_is_never_recorded(model_folder, monkeypatch):
    import transformers

    monkeypatch.chdir(model_folder.parent)
    for name in (str(model_folder), model_folder.name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        assert contrastive(model, tiny.tokenizer(), PAIRS, [1]).base_model is None


def long_stemmed_pairs():
    """Too many for one row, so that the rows share their first tokens through a cache."""
    return [(f"{STEM} {text} yes", f"{STEM} {text} no") for text in tiny.SENTENCES[1:13]]


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_a_prefix_shared_across_rows_changes_no_vector(kind):
    model, tokenizer, pairs = tiny.model(kind), tiny.tokenizer(), long_stemmed_pairs()
    assert_equal(
        contrastive(model, tokenizer, pairs, [0, 2], batch_tokens=140), last_reference(model, tokenizer, pairs)
    )


def test_a_prefix_shared_across_rows_runs_once_and_the_last_mlp_sees_only_what_is_read():
    model, tokenizer, rows, widths = tiny.model(), tiny.tokenizer(), [], []
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: rows.extend(args[0].tolist()))
    model.model.layers[2].mlp.up_proj.register_forward_hook(lambda module, args, output: widths.append(output.shape[1]))
    contrastive(model, tokenizer, long_stemmed_pairs(), [2], batch_tokens=140)
    stem = tokenizer(STEM).input_ids
    assert sum(row[: len(stem)] == stem for row in rows) == 1
    assert sum(widths[1:]) == 24  # after the stem's own pass, one token for each text
