"""Every way of producing tokens."""

import copy
import threading

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from steerwrap import SteeredModel, UnsupportedModelError
from tests import reference, tiny
from tests.runtime import mix

PROMPT = tiny.PROMPTS[0]
IDS = torch.tensor([PROMPT])
choices = st.none() | st.dictionaries(st.sampled_from(list(mix.VECTORS)), st.sampled_from([-1.5, 0, 0.25, 1]))


@given(st.lists(st.tuples(st.lists(st.integers(2, 99), min_size=2, max_size=8), choices), min_size=1, max_size=4))
def test_any_mix_of_rows_matches_the_reference(rows):
    prompts, steering = map(list, zip(*rows, strict=True))
    output = mix.wrap(tiny.model("gpt2")).generate(**tiny.batch(prompts), steering=steering, **mix.LOGITS)
    mix.assert_generates_as_reference("gpt2", output, steering, prompts)


@pytest.mark.parametrize(
    "options", [{"do_sample": True, "num_return_sequences": 3}, {"prefill_chunk_size": 2}], ids=str
)
def test_sampling_several_and_chunked_prefill(kind, options):
    output = mix.wrap(tiny.model(kind)).generate(**tiny.batch(), steering=mix.ROWS, **mix.LOGITS, **options)
    mix.assert_generates_as_reference(kind, output, mix.ROWS)


@pytest.mark.parametrize("by_config", [False, True])
def test_beams_keep_each_rows_choice(kind, by_config):
    steered, beams = mix.wrap(tiny.model(kind)), {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 4}
    if by_config:
        steered.generation_config.update(**beams)
    output = steered.generate(**tiny.batch(), steering=mix.ROWS, **({} if by_config else beams))
    for row, (prompt, choice) in enumerate(zip(tiny.PROMPTS, mix.ROWS, strict=True)):
        plain = tiny.model(kind)
        with reference.hooked(reference.blocks_of(plain), mix.terms(choice), len(prompt)):
            expected = plain.generate(torch.tensor([prompt]), use_cache=False, **beams)
        assert torch.equal(output[2 * row : 2 * row + 2, -4:], expected[:, -4:])


@pytest.mark.parametrize("name", ["response", "prompt", "indices"])
@pytest.mark.parametrize("mode", ["assistant", "lookup", "embeds", "inner", "unmasked", "custom"])
def test_other_ways_into_generate(kind, name, mode):
    steered = mix.wrap(tiny.model(kind))
    steered.set_adapter(name)

    def custom(model, ids, **_):
        for _ in range(6):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        return ids

    inputs = {
        "assistant": {"inputs": IDS, "assistant_model": SteeredModel(tiny.model(kind), tiny.vector(9))},
        "lookup": {"inputs": IDS, "prompt_lookup_num_tokens": 3},
        "embeds": {"inputs_embeds": steered.get_input_embeddings()(IDS)},
        "inner": {"inputs": IDS},
        "unmasked": {"inputs": torch.tensor([[0, 0, *PROMPT]])},
        "custom": {"inputs": IDS, "custom_generate": custom},
    }[mode]
    output = (steered.get_base_model() if mode == "inner" else steered).generate(**inputs, max_new_tokens=6)
    assert output[0, -6:].tolist() == reference.greedy(tiny.model(kind), PROMPT, mix.terms(name), 6)


def test_a_cache_passed_in_keeps_the_steering_it_was_computed_under(kind):
    steered = mix.wrap(tiny.model(kind))
    cache = steered(IDS[:, :4], steering=None).cache
    output = steered.generate(IDS, cache=cache, steering="prompt", **mix.LOGITS)
    rest = [(mix.VECTORS["prompt"].replace(positions=(4, 5, 6)), 1)]
    expected = reference.logits(tiny.model(kind), output.sequences[0, :-1].tolist(), rest, len(PROMPT))
    tiny.close(torch.cat(output.logits), expected[-4:])


@pytest.mark.parametrize("static", [False, True])
def test_a_users_own_loop_needs_prompt_lengths(kind, static):
    steered = mix.wrap(tiny.model(kind))
    steered.set_adapter(mix.ROWS[0])
    cache = transformers.StaticCache(steered.config, 16) if static else None
    with torch.no_grad():
        cache = steered(IDS, cache=cache).cache
        with pytest.raises(ValueError, match="prompt_lengths"):
            steered.get_base_model()(IDS[:, :1], cache=copy.deepcopy(cache))
        step = steered(IDS[:, :2], cache=cache, prompt_lengths=[len(PROMPT)]).logits
    expected = reference.logits(tiny.model(kind), PROMPT + PROMPT[:2], mix.terms(mix.ROWS[0]), len(PROMPT))
    tiny.close(step[0], expected[-2:])


def test_prompt_lengths_split_a_teacher_forced_batch():
    lengths, inputs = [4, 1, 5], tiny.batch()
    logits = mix.wrap(tiny.model())(**inputs, steering="response", prompt_lengths=torch.tensor(lengths)).logits
    for row, prompt in enumerate(tiny.PROMPTS):
        tiny.close(
            logits[row, -len(prompt) :], reference.logits(tiny.model(), prompt, mix.terms("response"), lengths[row])
        )


def test_a_streaming_thread_is_steered_by_the_active_adapters():
    steered, tokenizer = mix.wrap(tiny.model()), tiny.tokenizer()
    steered.set_adapter("response")
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=20)
    threading.Thread(target=steered.generate, args=(IDS,), kwargs={"streamer": streamer, "max_new_tokens": 5}).start()
    assert "".join(streamer) == tokenizer.decode(reference.greedy(tiny.model(), PROMPT, mix.terms("response"), 5))


def test_guidance_takes_all_positions_and_refuses_the_rest():
    steered, plain = mix.wrap(tiny.model()), tiny.model()
    with reference.hooked(reference.blocks_of(plain), mix.terms("add")):
        expected = plain.generate(IDS, guidance_scale=2.0, max_new_tokens=4)
    assert torch.equal(steered.generate(IDS, guidance_scale=2.0, max_new_tokens=4, steering="add"), expected)
    with pytest.raises(UnsupportedModelError, match="guidance_scale"):
        steered.generate(IDS, guidance_scale=2.0, max_new_tokens=4, steering="response")


def test_steering_is_never_silently_dropped():
    steered = mix.wrap(tiny.model())
    inner = steered.get_base_model()
    tiny.close(inner(IDS, steering="add").logits[0], reference.logits(tiny.model(), PROMPT, mix.terms("add")))
    with pytest.raises(ValueError, match="whole model"):
        inner.model(IDS, steering="add")
    with pytest.raises(ValueError, match="Use steering="):
        steered(IDS, adapter_names=["add"])
    steered.set_adapter("response")
    with pytest.raises(ValueError, match="whole model"):
        inner.model(IDS)
    with pytest.raises(ValueError, match="packed"):
        steered(IDS, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]))


@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize(
    ("steering", "cause"),
    [
        (["add", None], "2 entries.*3 rows"),
        ("addd", "Unknown adapter 'addd'"),
        ({"add": float("nan")}, "finite"),
        ({"add": "1"}, "finite"),
        ({"add": 1e39}, "overflow"),
        (["add", ["add"], None], "not list"),
        (tiny.vector(positions=(3,)), "outside a row's prompt"),
        ([None, tiny.vector(positions=(-4,)), None], "outside a row's prompt"),
        (tiny.vector(width=8), "width"),
    ],
)
def test_a_bad_choice_raises_before_any_forward_pass(call, steering, cause):
    steered = mix.wrap(tiny.model())
    steered.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=cause):
        getattr(steered, call)(**tiny.batch(), steering=steering)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["ablate", "clamp", "keep", "add"])
def test_half_precision_stays_finite_on_huge_states(dtype, name):
    model, seen = tiny.model().to(dtype), []
    model.model.embed_tokens.weight.data.uniform_(10_000, 20_000)  # norms past fp16's largest number
    model.model.layers[2].register_forward_hook(lambda module, args, output: seen.append(output))
    mix.wrap(model)(IDS, steering=name)
    expected = tiny.model()
    expected.load_state_dict(model.state_dict())
    with reference.hooked(reference.blocks_of(expected), mix.terms(name)):
        state = reference.activations(expected, PROMPT, 2)
    assert seen[0].dtype == dtype
    assert (seen[0][0].double() - state).norm() < 0.02 * state.norm()


def batch_tokens(model, prompts, **options):
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=64)
    return [result.generated_tokens for result in model.generate_batch(prompts, config, paging, **options).values()]


@pytest.mark.parametrize("persistent", [False, True])
def test_generate_batch_never_uses_blocks_cached_under_other_steering(persistent):
    model, prompts = tiny.model(), [PROMPT * 3 + [last] for last in (3, 4, 5)]
    batch_tokens(model, prompts, persistent_manager=persistent)
    steered = mix.wrap(model)
    for name in ("add", "other", None):
        steered.set_adapter(name)
        expected = [reference.greedy(tiny.model(), prompt, mix.terms(name), 4) for prompt in prompts]
        assert batch_tokens(steered, prompts, persistent_manager=persistent) == expected
    assert batch_tokens(steered, prompts[:1], steering="add") == [
        reference.greedy(tiny.model(), prompts[0], mix.terms("add"), 4)
    ]
    with pytest.raises(UnsupportedModelError, match="positions='all'"):
        batch_tokens(steered, prompts, steering="response")


def test_a_running_manager_follows_the_active_adapters():
    steered, prompt = mix.wrap(tiny.model()), PROMPT * 3
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=64)
    with steered.continuous_batching_context_manager(config, continuous_batching_config=paging) as manager:
        for name in ("add", "other"):
            steered.set_adapter(name)
            result = manager.get_result(manager.add_request(prompt), timeout=20)
            assert result.generated_tokens == reference.greedy(tiny.model(), prompt, mix.terms(name), 4)
