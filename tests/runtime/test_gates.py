"""Gates and monitors, against the reference hook."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from steerwrap import Monitor, SteeredModel, evaluate, next_token_logprobs, with_samples
from tests import reference, tiny
from tests.runtime import mix
from tests.runtime.test_compile import backend  # noqa: F401

# A user's turn opens with 2, 50 and one more token, and closes with 3. Replies open with 2, 51.
TURN = ((2, 50), 1, (3,), 32)
PROMPTS = [
    [1, 2, 50, 7, 60, 61, 3, 2, 51, 7, 62, 3, 2, 50, 7, 90, 12, 33, 3, 2, 51],
    [1, 2, 50, 7, 18, 3, 2, 51],
    [1, 2, 52, 7, 80, 3, 2, 50, 7, 44, 71, 8, 21, 3, 2, 51],
    [1, 2, 50, 7, 25, 99, 3, 2, 51],
]


def dividing(model, probe, prompts=PROMPTS):
    """The probe, with a bias that makes half of the prompts positives."""
    scores = [reference.probability(model, probe, prompt, reference.turn_of(probe, prompt)) for prompt in prompts]
    lower, upper = torch.tensor(scores, dtype=torch.float64).logit().sort().values[len(prompts) // 2 - 1 :][:2]
    return probe.replace(bias=-(lower + upper).item() / 2)


def gated_vectors(model):
    """In the order in which they apply."""
    marked, last = dividing(model, tiny.probe(turn=TURN)), dividing(model, tiny.probe(1, 2, turn=((), 0, (), 4)))
    return {
        "cap": tiny.vector(3, [0, 3], operator="cap", targets={0: -1, 3: -1}).when(last),
        "when": tiny.vector(1, range(4)).when(marked),
        "unless": tiny.vector(2, [1, 2], positions="response").unless(marked),
        "plain": tiny.vector(4, [0, 1, 2], strength=0.2),
    }


class Gated:
    def __init__(self, kind):
        self.plain, self.steered = tiny.model(kind), SteeredModel(tiny.model(kind))
        self.vectors = gated_vectors(self.plain)
        for name, vector in self.vectors.items():
            self.steered.add_adapter(name, vector)
        self.steered.set_adapter(None)

    def terms(self, choice):
        weights = {choice: 1} if isinstance(choice, str) else choice or {}
        return [(vector, weights[name]) for name, vector in self.vectors.items() if weights.get(name)]

    def check(self, output, choices, prompts=PROMPTS):
        steps, copies = len(output.logits), len(output.sequences) // len(prompts)
        for row, sequence in enumerate(output.sequences):
            prompt, terms = prompts[row // copies], self.terms(choices[row // copies])
            expected = reference.logits(self.plain, prompt + sequence[-steps:-1].tolist(), terms, len(prompt))
            tiny.close(torch.stack(output.logits)[:, row], expected[-steps:])


ROWS = [{"when": 1, "cap": 1}, "unless", {"when": -1, "unless": 1, "plain": 1}, None]
MODES = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunked": {"prefill_chunk_size": 5},
    "one token a chunk": {"prefill_chunk_size": 1},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
}


@pytest.mark.parametrize("mode", MODES)
def test_each_row_is_gated_as_the_reference_does(kind, mode):
    gated = Gated(kind)
    for rows in (ROWS, ROWS[::-1], ["when"] * 4):
        gated.check(gated.steered.generate(**tiny.batch(PROMPTS), steering=rows, **mix.LOGITS, **MODES[mode]), rows)


@pytest.mark.parametrize("kind", sorted(tiny.ARCHITECTURES.keys() - {"t5", "mamba"}))
def test_a_shut_row_is_bit_identical_and_an_open_one_equals_the_reference(kind):
    gated = Gated(kind)
    output = gated.steered.generate(**tiny.batch(PROMPTS), steering="when", **mix.LOGITS)
    shut = [row for row in range(4) if not reference.without_shut_gates(gated.plain, PROMPTS[row], gated.terms("when"))]
    # An expert's rounding depends on which other tokens it gets, so the open rows are steered on both sides.
    only_open = gated.steered.generate(
        **tiny.batch(PROMPTS), steering=[None if row in shut else "when" for row in range(4)], **mix.LOGITS
    )
    assert len(shut) == 2 and torch.equal(torch.stack(output.logits), torch.stack(only_open.logits))
    inputs = tiny.batch([PROMPTS[row] for row in shut]) | mix.LOGITS
    alone, base = gated.steered.generate(**inputs, steering="when"), gated.plain.generate(**inputs)
    assert torch.equal(torch.stack(alone.logits), torch.stack(base.logits))
    gated.check(output, ["when"] * 4)


contents = st.lists(st.integers(53, 99), min_size=1, max_size=4)
choices = st.dictionaries(st.sampled_from(["cap", "when", "unless", "plain"]), st.sampled_from([-1, 0, 0.5]))


@given(st.lists(st.tuples(st.lists(contents, min_size=1, max_size=2), choices), min_size=1, max_size=3))
def test_any_mix_of_turns_and_gates_matches_the_reference(rows):
    prompts = [[1, *(token for turn in turns for token in (2, 50, 7, *turn, 3, 2, 51))] for turns, _ in rows]
    gated, steering = Gated("gpt2"), [choice for _, choice in rows]
    gated.check(gated.steered.generate(**tiny.batch(prompts), steering=steering, **mix.LOGITS), steering, prompts)


def test_beams_share_their_rows_decision(kind):
    gated, beams = Gated(kind), {"num_beams": 3, "max_new_tokens": 4}
    output = gated.steered.generate(**tiny.batch(PROMPTS), steering=ROWS, **beams)
    for prompt, choice, row in zip(PROMPTS, ROWS, output, strict=True):
        terms = reference.without_shut_gates(gated.plain, prompt, gated.terms(choice))
        with reference.hooked(reference.blocks_of(gated.plain), terms, len(prompt)):
            assert torch.equal(row[-4:], gated.plain.generate(torch.tensor([prompt]), use_cache=False, **beams)[0, -4:])


def test_threads_decide_apart():
    gated = Gated("llama")

    def generate(prompt):
        return gated.steered.generate(torch.tensor([prompt]), steering="when", **mix.LOGITS)

    with ThreadPoolExecutor(4) as pool:
        for prompt, output in zip(PROMPTS * 3, pool.map(generate, PROMPTS * 3), strict=True):
            gated.check(output, ["when"], [prompt])


@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_in_one_graph(side, backend):  # noqa: F811
    gated = Gated("llama")
    gated.steered.get_base_model().compile(backend=backend, fullgraph=True)
    for rows in (ROWS, ROWS[::-1], ROWS[1:] + ROWS[:1]):
        inputs = tiny.batch(PROMPTS, side)
        logits = gated.steered(**inputs, steering=rows).logits
        for prompt, choice, own, mask in zip(PROMPTS, rows, logits, inputs["attention_mask"], strict=True):
            tiny.close(own[mask.bool()], reference.logits(gated.plain, prompt, gated.terms(choice)))
    assert backend.graphs == 1


def test_a_compiled_model_called_directly_follows_a_gated_adapter(backend):  # noqa: F811
    gated = Gated("llama")
    gated.steered.set_adapter("when")
    call = torch.compile(gated.steered.get_base_model(), backend=backend, fullgraph=True)
    for prompt, own in zip(PROMPTS, call(**tiny.batch(PROMPTS)).logits, strict=True):
        tiny.close(own[-len(prompt) :], reference.logits(gated.plain, prompt, gated.terms("when")))


def test_compiled_generate_gates_and_monitors_in_one_graph(backend):  # noqa: F811
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    gated, options = Gated("llama"), tiny.batch(PROMPTS) | mix.LOGITS | {"monitor": tiny.probe(layer=2)}
    for rows in (ROWS, ROWS[::-1]):
        output = gated.steered.generate(**options, steering=rows, cache_implementation="static", compile_config=config)
        gated.check(output, rows)
        tiny.close(output.probe_scores, gated.steered.generate(**options, steering=rows).probe_scores)
    assert backend.graphs == 1


def test_a_cache_may_hold_what_comes_before_the_turn_and_no_more(kind):
    gated, ids = Gated(kind), torch.tensor(PROMPTS[:1])
    with torch.no_grad():
        before, inside = (gated.steered(ids[:, :length]).cache for length in (12, 16))
    for name in ("when", "unless"):
        gated.check(
            gated.steered.generate(ids, cache=copy.deepcopy(before), steering=name, **mix.LOGITS), [name], PROMPTS[:1]
        )
    with pytest.raises(ValueError, match=r"cache.*hides"):
        gated.steered.generate(ids, cache=inside, steering="when", max_new_tokens=2)
    with pytest.raises(ValueError, match=r"cache.*hides"):
        gated.steered(ids[:, 16:], cache=inside, steering="when", prompt_lengths=ids.shape[1])


def test_a_given_reply_is_gated_above_the_probe_even_under_checkpointing():
    gated, gradients = Gated("llama"), []
    late = gated.vectors["when"].select([2, 3])
    rows = [[*prompt, 70, 71] for prompt in PROMPTS]
    inputs = tiny.batch(rows) | {"prompt_lengths": list(map(len, PROMPTS))}
    for prompt, tokens, own in zip(PROMPTS, rows, gated.steered(**inputs, steering=late).logits, strict=True):
        tiny.close(own[-len(tokens) :], reference.logits(gated.plain, tokens, [(late, 1)], len(prompt)))
    with pytest.raises(ValueError, match="below its probe's layer"):
        gated.steered(**inputs, steering="when")
    with pytest.raises(ValueError, match="prompt_lengths"):
        gated.steered(**tiny.batch(rows), labels=inputs["input_ids"], steering=late)
    for _ in range(2):
        gated.steered.train().zero_grad()
        gated.steered(**inputs, steering=late, use_cache=False).logits[:, -1].square().sum().backward()
        gradients.append(gated.steered.get_input_embeddings().weight.grad.clone())
        gated.steered.gradient_checkpointing_enable()
    tiny.close(*gradients)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": torch.tensor([[1, 60, 61, 62]])}, "can't find the user's turn"),
        ({"input_ids": torch.tensor([[1, 2, 50, 7, 61, 62]])}, "can't find the user's turn"),
        ({"input_ids": torch.tensor([[1, 2, 50, 7, 3, 2, 51]])}, "not empty"),
        ({"inputs_embeds": torch.zeros(1, 5, tiny.WIDTH)}, "needs input_ids"),
        ({"input_ids": torch.tensor(PROMPTS[:1]), "prompt_lookup_num_tokens": 2}, "drafted tokens"),
        ({"input_ids": torch.tensor(PROMPTS[:1]), "guidance_scale": 2.0}, "no gate"),
    ],
)
def test_a_gate_that_cant_decide_raises_before_the_model_runs(inputs, cause):
    steered = Gated("llama").steered
    steered.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=cause):
        steered.generate(**inputs, steering="when", max_new_tokens=2)


def test_a_gated_vector_that_could_never_act_says_so(caplog):
    tiny.vector(positions=(0, -1)).when(tiny.probe(layer=1))
    assert not caplog.text
    tiny.vector(positions="prompt").when(tiny.probe(layer=2))
    assert "hardly ever act" in caplog.text


def test_a_probe_for_another_model_is_refused():
    model = tiny.model()
    with pytest.raises(ValueError, match=r"probe is for another architecture.*gpt2"):
        SteeredModel(model, tiny.vector().when(tiny.probe(model_type="gpt2")))
    with pytest.raises(ValueError, match="different models"):
        tiny.vector().when(tiny.probe(width=8))
    model.config.name_or_path = "you/tuned"
    with pytest.raises(ValueError, match="another model: you/base"):
        SteeredModel(model).generate(**tiny.batch(), monitor=tiny.probe(base_model="you/base"), **mix.LOGITS)


def test_exports_refuse_a_gated_vector_by_name(tmp_path):
    steered = Gated("gpt2").steered
    steered.set_adapter("when")
    for export in (lambda: steered.export_lora(tmp_path), steered.merge_and_unload):
        with pytest.raises(ValueError, match="'when' is gated"):
            export()
    with pytest.raises(ValueError, match="gated"):
        steered.adapters["when"].select([1]).to_gguf(tmp_path / "a.gguf")
    with pytest.raises(ValueError, match="same positions and gate"):
        steered.add_weighted_adapter(["when", "plain"], [1, 1], "sum")
    assert not list(tmp_path.iterdir()) and pickle.loads(pickle.dumps(steered)).adapters == steered.adapters


def test_the_librarys_own_passes_keep_to_the_gate():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.lm_head.weight.data[:4] = 0  # special tokens never win
    texts = tiny.SENTENCES[:4]
    prompts = tokenizer(texts).input_ids
    vector = tiny.vector(layers=range(4)).when(dividing(model, tiny.probe(), prompts))
    expected = [tokenizer.decode(reference.greedy(model, prompt, [(vector, 1)], 5)).strip() for prompt in prompts]
    assert [each.after for each in with_samples(model, tokenizer, vector, texts, new_tokens=5).samples] == expected
    expected = torch.stack([reference.logits(model, prompt, [(vector, 1)])[-1].log_softmax(0) for prompt in prompts])
    tiny.close(next_token_logprobs(model, tokenizer, texts, [None, vector])[1], expected)
    result = evaluate(model, tokenizer, vector, texts, prompts=texts, samples=4, new_tokens=5)
    assert sum(a == b for a, b in zip(result["vector"].texts, result["unsteered"].texts, strict=True)) == 2


@pytest.mark.parametrize("mode", MODES)
def test_a_monitor_gives_each_replys_running_score_before_that_layers_steering(kind, mode):
    gated, probes = Gated(kind), {"a": tiny.probe(bias=0.3), "b": tiny.probe(1, layer=3)}
    rows = ["plain"] * 4 if mode == "dynamic" else ROWS  # one plain shift for all rows takes a short cut
    output = gated.steered.generate(**tiny.batch(PROMPTS), steering=rows, monitor=probes, **mix.LOGITS, **MODES[mode])
    copies = len(output.sequences) // 4
    for name, probe in probes.items():
        for row, sequence in enumerate(output.sequences):
            prompt = PROMPTS[row // copies]
            tokens, start = prompt + sequence[-4:].tolist(), len(prompt)
            terms = reference.without_shut_gates(gated.plain, prompt, gated.terms(rows[row // copies]))
            spans = [[start - 1], *(list(range(start, start + n)) for n in (1, 2, 3))]
            expected = [reference.probability(gated.plain, probe, tokens, at, terms, start) for at in spans]
            assert output.probe_scores[name][row].tolist() == pytest.approx(expected, abs=1e-4)


def test_scores_are_live_while_streaming_and_held_after_a_reply_ends():
    steered, monitor, seen = SteeredModel(tiny.model()), Monitor(tiny.probe()), []

    class Streamer:
        def put(self, tokens):
            seen.append(monitor.scores.shape[1])

        def end(self):
            pass

    inputs = tiny.batch(PROMPTS[:2]) | {"max_new_tokens": 6}
    replies = [[60, 399, 0, 0, 0, 0], [60, 0, 62, 63, 64, 65]]  # the second goes on past a pad token
    inputs["prefix_allowed_tokens_fn"] = lambda row, ids: [replies[row][len(ids) - len(PROMPTS[0])]]
    output = steered.generate(**inputs, eos_token_id=399, monitor=monitor, streamer=Streamer())
    assert seen == list(range(7)) and output[0, -4:].tolist() == [0] * 4
    assert len(set(monitor.scores[0, 1:].tolist())) == 1 and len(set(monitor.scores[1, 1:].tolist())) == 4


def test_a_stopping_criterion_ends_just_the_rows_that_cross():
    steered, inputs = SteeredModel(tiny.model()), tiny.batch(PROMPTS) | {"max_new_tokens": 8, "eos_token_id": 399}
    whole = steered.generate(**inputs, monitor=[tiny.probe()], return_dict_in_generate=True)
    (scores,) = whole.probe_scores
    threshold = scores[:, 3:7].amax(1).sort().values[1:3].mean().item()
    monitor = Monitor(tiny.probe(threshold=threshold))
    stopped = steered.generate(**inputs, monitor=monitor, stopping_criteria=[monitor.stopping_criterion(min_tokens=3)])
    for row, tokens in enumerate(stopped[:, -8:].tolist()):
        kept = next((n + 1 for n in range(3, 8) if scores[row, n] >= threshold), 8)
        assert tokens == whole.sequences[row, -8:][:kept].tolist() + [0] * (8 - kept)
    assert (stopped[:, -1] == 0).sum() == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"prompt_lookup_num_tokens": 2}, "drafted"),
        ({"return_dict_in_generate": False}, "return_dict_in_generate"),
        ({"monitor": "cooking"}, "takes a Probe"),
        ({"stopping_criteria": [Monitor(tiny.probe()).stopping_criterion()]}, "same call"),
    ],
)
def test_a_monitor_refuses_what_it_cant_follow(options, cause):
    with pytest.raises(ValueError, match=cause):
        SteeredModel(tiny.model()).generate(
            **tiny.batch(PROMPTS[:1]), **mix.LOGITS | {"monitor": tiny.probe()} | options
        )
