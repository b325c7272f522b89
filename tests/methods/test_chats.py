from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steerwrap import Background, analysis, contrastive, evaluate, fit, mean_activation, mean_centred, tune
from tests import reference, templates, tiny
from tests.methods.test_means import assert_equal, last_reference
from tests.templates import chat

every_shape = pytest.mark.parametrize("shape", templates.TEMPLATES)
ASKS = [text[: 10 + 3 * n].strip() for n, text in enumerate(tiny.SENTENCES[:6])]
REPLIES = [text[: 30 + 2 * n].strip() for n, text in enumerate(tiny.SENTENCES[10:16])]
OTHERS = [text[:60].strip() for text in tiny.SENTENCES[20:26]]
CHATS = list(map(chat, ASKS, REPLIES, strict=True))


def reply_states(model, shape, ask, reply):
    before, after = tiny.tokenizer()([templates.BEFORE_REPLY[shape].format(ask) + end for end in ("", reply)]).input_ids
    start = next(n for n, (a, b) in enumerate(zip([*before, None], after, strict=False)) if a != b)
    return reference.activations(model, after, 2)[start:]


@every_shape
def test_a_mean_is_over_the_final_message_alone(shape):
    model, tokenizer = tiny.model(), templates.tokenizer(shape)
    states = [reply_states(model, shape, *each) for each in zip(ASKS, REPLIES, strict=True)]
    vector = mean_activation(model, tokenizer, CHATS, [2])
    assert_equal(vector, torch.cat(states).mean(0))
    short = REPLIES[0][:12].strip()
    expected = reply_states(model, shape, "Hi", short).mean(0) - reply_states(model, shape, "Hi", "No").mean(0)
    assert_equal(contrastive(model, tokenizer, [(chat("Hi", short), chat("Hi", "No"))], [2], "mean"), expected)


@every_shape
@pytest.mark.parametrize("given_as", ["strings", "background", "chats"])
def test_the_background_stands_where_the_replies_do(shape, given_as):
    model, tokenizer = tiny.model("gpt2"), templates.tokenizer(shape)
    background = {
        "strings": OTHERS,
        "background": Background.compute(model, tokenizer, OTHERS),
        "chats": [chat(ASKS[3], other) for other in OTHERS],
    }[given_as]
    target = reply_states(model, shape, ASKS[3], REPLIES[0])
    centre = torch.stack([reply_states(model, shape, ASKS[3], other)[: len(target)] for other in OTHERS]).mean(0)
    vector = mean_centred(model, tokenizer, [chat(ASKS[3], REPLIES[0])], background, [2])
    assert_equal(vector, (target - centre).mean(0))


def test_a_sampled_background_is_the_same_whenever_it_is_computed():
    model, tokenizer, chats = tiny.model(), templates.tokenizer("llama3"), CHATS
    once = mean_centred(model, tokenizer, chats, Background.compute(model, tokenizer), [2])
    assert_equal(once, mean_centred(model, tokenizer, chats, None, [2]).directions[2])


def test_reasoning_inside_a_reply_is_not_read():
    model, tokenizer = tiny.model(), templates.tokenizer("qwen3")
    before = "<turn>user\nHi<end>\n<turn>assistant\n<think>Hmm</think>\n\n"
    start, tokens = (tiny.tokenizer()(text).input_ids for text in (before, before + REPLIES[0]))
    vector = mean_activation(model, tokenizer, [chat("Hi", f"<think>Hmm</think>\n{REPLIES[0]}")], [2])
    assert_equal(vector, reference.activations(model, tokens, 2)[len(start) :].mean(0))


@every_shape
@pytest.mark.parametrize("call", [mean_centred, fit, pytest.param(tune, marks=pytest.mark.slow)])
def test_the_librarys_own_samples_are_answers(shape, call):
    model, tokenizer, seen = tiny.model("bloom"), templates.tokenizer(shape), []  # Bloom's prompts aren't packed
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: seen.extend(args[0].tolist()))
    options = {fit: {"steps": 1}, tune: {"samples": 2, "layers": [2]}}.get(call, {})
    call(model, tokenizer, CHATS, **options)
    texts = tokenizer.batch_decode(seen)
    assert any(text.endswith(templates.BEFORE_REPLY[shape].partition("{}<end>")[2]) for text in texts)
    assert not any(text.endswith(("<think>", "<turn>assistant")) for text in texts)


def test_a_far_longer_reply_is_compared_only_as_far_as_the_other_goes():
    model, tokenizer = tiny.model("gpt2"), templates.tokenizer("gemma")
    replies = " ".join(tiny.SENTENCES[:3]), REPLIES[0]
    long, short = (reply_states(model, "gemma", "Hi", reply) for reply in replies)
    vector = contrastive(model, tokenizer, [[chat("Hi", reply) for reply in replies]], [2], "mean")
    assert_equal(vector, (long[: len(short)] - short).mean(0))


def test_a_chat_that_awaits_its_reply_is_read_where_the_reply_would_begin():
    model, tokenizer = tiny.model(), templates.tokenizer("gemma")
    prompts = [templates.BEFORE_REPLY["gemma"].format(ask) for ask in ASKS[:2]]
    expected = last_reference(model, tiny.tokenizer(), [prompts])
    assert_equal(contrastive(model, tokenizer, [(chat(ASKS[0]), chat(ASKS[1]))], [2]), expected)
    assert_equal(mean_centred(model, tokenizer, [chat(ASKS[0])], [ASKS[1]], [2], "last"), expected)


def test_a_string_that_starts_with_bos_gets_no_second_one():
    model, tokenizer = tiny.model(), tiny.tokenizer(bos=True)
    plain, marked = (mean_centred(model, tokenizer, [bos + t for t in REPLIES], OTHERS, [2]) for bos in ("", "<s>"))
    assert plain == marked


@pytest.mark.parametrize("prompt", [{"prompt": "Hi"}, {"instruction": "Hi"}, {"question": "Hi"}])
def test_a_preference_record_is_two_chats_or_without_a_template_two_strings(prompt):
    model, record = tiny.model(), prompt | {"System": "Be kind.", "chosen": "Hi there!", "rejected": "Go away."}
    sides = [chat("Hi", reply, system="Be kind.") for reply in ("Hi there!", "Go away.")]
    tokenizer = templates.tokenizer("llama3")
    assert contrastive(model, tokenizer, [record], [2]) == contrastive(model, tokenizer, [sides], [2])
    strings = ["Be kind.\n\nHi Hi there!", "Be kind.\n\nHi Go away."]
    assert contrastive(model, tiny.tokenizer(), [record], [2]) == contrastive(model, tiny.tokenizer(), [strings], [2])


@pytest.mark.parametrize(
    "call",
    [
        lambda *both, **k: mean_centred(*both, CHATS, layers=[2], **k),
        lambda *both, **k: contrastive(*both, [(chat("A", "B"), chat("A", "C"))], **k),
        lambda *both, **k: fit(*both, CHATS, steps=1, **k),
        lambda *both, **k: tune(*both, CHATS, layers=[2], samples=2, **k),
        lambda *both, **k: evaluate(*both, tiny.vector(), REPLIES, samples=2, **k),
        lambda *both, **k: analysis.anisotropy(*both, CHATS, **k),
        lambda *both, **k: analysis.token_scores(*both, tiny.vector(), chat("A", "B"), **k),
    ],
)
def test_every_call_that_renders_chats_takes_the_templates_variables(call):
    model, tokenizer, seen = tiny.model(), templates.tokenizer("llama3"), []
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: seen.extend(args[0].tolist()))
    call(model, tokenizer, chat_template_kwargs={"today": "Friday"})
    text = "".join(tokenizer.batch_decode(seen))
    assert "Friday" in text and "Monday" not in text


MIXED = [*CHATS, chat("Hi", "Yes", system=OTHERS[0]), chat("A", "B", "C", OTHERS[1]), chat(ASKS[2])]
MIXED += REPLIES[:3]
PAIRS = list(pairwise(MIXED))


@settings(max_examples=8)
@given(st.randoms(use_true_random=False), st.sampled_from([1, 100, None]), st.sampled_from(["left", "right"]))
def test_a_vector_ignores_row_order_batch_size_and_padding(rng, batch_tokens, side):
    model, tokenizer, other = tiny.model("gpt2"), templates.tokenizer("llama3"), templates.tokenizer("llama3")
    other.padding_side = side
    background = ASKS + OTHERS[:2]  # short enough to be joined
    texts, ordinary, pairs = (rng.sample(items, len(items)) for items in (MIXED, background, PAIRS))
    shuffled = mean_centred(model, other, texts, ordinary, [2], batch_tokens=batch_tokens)
    assert_equal(shuffled, mean_centred(model, tokenizer, MIXED, background, [2]).directions[2])
    for read in ("mean", "last"):
        shuffled = contrastive(model, other, pairs, [2], read, batch_tokens=batch_tokens)
        assert_equal(shuffled, contrastive(model, tokenizer, PAIRS, [2], read).directions[2])


def test_sampled_backgrounds_and_training_ignore_row_order():
    model, tokenizer = tiny.model(), templates.tokenizer("llama3")
    forwards, backwards = (mean_centred(model, tokenizer, rows, layers=[2]) for rows in (MIXED, MIXED[::-1]))
    assert_equal(forwards, backwards.directions[2])
    assert fit(model, tokenizer, MIXED[:8], steps=2) == fit(model, tokenizer, MIXED[7::-1], steps=2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, t: contrastive(m, t, [ASKS[:2], ASKS[1::-1]]), "cancel.*rounding noise"),
        (lambda m, t: mean_centred(m, t, REPLIES, REPLIES, pooled=True), "same mean.*rounding noise"),
        (lambda m, t: mean_centred(m, t, [chat("Hi", "Yes", system=OTHERS[0])], max_length=20), "max_length"),
        (lambda m, t: mean_centred(m, t, [chat("Hi", "Yes", system="dragon " * 600)]), "model's context"),
        (lambda m, t: mean_centred(m, t, REPLIES, chat_template_kwargs={"tokenize": True}), "can't set"),
    ],
)
def test_a_vector_that_would_mean_nothing_is_an_error(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(tiny.model(), templates.tokenizer("llama3"))
