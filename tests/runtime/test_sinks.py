"""Only plain addition acts on a sequence's first real token, however the model is called."""

import peft
import pytest
import torch
import transformers

from steerwrap import SteeredModel, next_token_logprobs
from tests import reference, tiny
from tests.runtime.test_decoding import batch_tokens

PROMPT = tiny.PROMPTS[0]
IDS = torch.tensor([PROMPT])


@pytest.fixture(params=[{"operator": "ablate"}, {"operator": "clamp"}, {"preserve_norm": True}], ids=str)
def vector(request):
    return tiny.vector(**request.param)


def expected(vector, prompt=PROMPT, kind="llama"):
    return reference.logits(tiny.model(kind), prompt, [(vector, 1)])


def test_the_first_token_is_left_alone_unless_a_tuple_names_it(vector):
    base = tiny.model()(IDS).logits[0]
    logits = SteeredModel(tiny.model(), vector)(IDS).logits[0]
    assert torch.equal(logits[0], base[0]) and not torch.allclose(logits[1], base[1])
    named = SteeredModel(tiny.model(), vector.replace(positions=(0,)))(IDS).logits[0]
    assert not torch.allclose(named[0], base[0])


@pytest.mark.parametrize("static", [False, True])
def test_a_users_own_loop_needs_no_prompt_lengths(vector, kind, static):
    steered = SteeredModel(tiny.model(kind), vector)
    cache = transformers.StaticCache(steered.config, 16) if static else transformers.DynamicCache()
    with torch.no_grad():
        logits = [steered(IDS[:, start:stop], cache=cache).logits[0] for start, stop in ((0, 1), (1, 2), (2, None))]
    tiny.close(torch.cat(logits), expected(vector, kind=kind))


@pytest.mark.parametrize("told_by", ["position_ids", "mask"])
def test_each_packed_sequence_has_its_own(vector, told_by):
    owners = torch.tensor([row for row, prompt in enumerate(tiny.PROMPTS) for _ in prompt])
    inputs = {
        "position_ids": torch.cat([torch.arange(len(prompt)) for prompt in tiny.PROMPTS])[None],
        "mask": (owners[:, None] == owners).tril()[None, None],  # rotary positions are relative
    }
    inputs = {told_by.replace("mask", "attention_mask"): inputs[told_by]}
    packed = torch.tensor([[token for prompt in tiny.PROMPTS for token in prompt]])
    logits = SteeredModel(tiny.model(), vector)(packed, **inputs, use_cache=False).logits[0]
    tiny.close(logits, torch.cat([expected(vector, prompt) for prompt in tiny.PROMPTS]))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "mamba"])
def test_the_bare_decoder_with_padding(vector, kind):
    steered, inputs = SteeredModel(tiny.model(kind), vector), tiny.batch()
    if kind == "gpt2":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp_min(0)
    logits = steered.lm_head(steered.base_model(**inputs).last_hidden_state)
    for row, prompt in enumerate(tiny.PROMPTS):
        tiny.close(logits[row, -len(prompt) :], expected(vector, prompt, kind))


def test_guidance_and_continuous_batching(vector):
    steered, plain = SteeredModel(tiny.model(), vector), tiny.model()
    with reference.hooked(reference.blocks_of(plain), [(vector, 1)]):
        guided = plain.generate(IDS, guidance_scale=2.0, max_new_tokens=4, use_cache=False)
    assert torch.equal(steered.generate(IDS, guidance_scale=2.0, max_new_tokens=4), guided)
    greedy = [reference.greedy(plain, prompt, [(vector, 1)], 4) for prompt in tiny.PROMPTS]
    assert batch_tokens(steered, tiny.PROMPTS) == greedy


def test_under_prompt_tuning_it_is_the_first_virtual_token(vector):
    tuned = peft.get_peft_model(tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with reference.hooked(reference.blocks_of(tuned.base_model), [(vector, 1)]):
        wanted = tuned(input_ids=IDS).logits
    tiny.close(SteeredModel(tuned, vector)(input_ids=IDS).logits, wanted)


def test_the_librarys_own_passes_over_shared_prefixes(vector):
    tokenizer, prompts = tiny.tokenizer(), [f"The old wizard said {text[:20]}" for text in tiny.SENTENCES[:3]]
    wanted = torch.stack([expected(vector, row)[-1] for row in tokenizer(prompts).input_ids]).log_softmax(1)
    tiny.close(next_token_logprobs(tiny.model(), tokenizer, prompts, [vector])[0], wanted)
