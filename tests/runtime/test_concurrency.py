import asyncio
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from steerwrap import SteeredModel, mean_centred
from tests import reference, tiny
from tests.runtime import mix

IDS = torch.tensor(tiny.PROMPTS[:1])


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


def test_eight_threads_while_adapters_are_swapped():
    steered, plain, done = mix.wrap(tiny.model()), tiny.model(), threading.Event()
    versions = [tiny.vector(20), tiny.vector(21, [0, 3])]
    steered.add_adapter("swapped", versions[0])
    choices = [None, *mix.VECTORS, mix.ROWS[0], "swapped"]
    with torch.no_grad():
        allowed = [[reference.logits(plain, tiny.PROMPTS[0], mix.terms(choice))] for choice in choices[:-1]]
        allowed.append([reference.logits(plain, tiny.PROMPTS[0], [(version, 1)]) for version in versions])

    def swap():
        for turn in itertools.takewhile(lambda _: not done.wait(0.005), itertools.count()):
            steered.add_adapter("swapped", versions[turn % 2], overwrite=True)
            steered.add_adapter("passing", tiny.vector(turn))
            steered.set_adapter("passing")
            steered.delete_adapter("passing")

    @torch.no_grad()
    def wrong_outputs(thread):
        turns = [(thread + call) % len(choices) for call in range(200)]
        outputs = ((turn, steered(IDS, steering=choices[turn]).logits[0]) for turn in turns)
        return sum(not any(torch.allclose(got, want, atol=2e-4) for want in allowed[turn]) for turn, got in outputs)

    def tensors_at_rest():
        steered.set_adapter(mix.ROWS[0])
        return live_tensors()

    wrong_outputs(0)
    before = tensors_at_rest()
    with ThreadPoolExecutor(9) as pool:
        swapping = pool.submit(swap)
        try:
            assert sum(pool.map(wrong_outputs, range(8))) == 0
        finally:
            done.set()
        swapping.result()
    assert tensors_at_rest() <= before


def test_ever_new_weights_use_bounded_memory():
    steered, counts = SteeredModel(tiny.model(), tiny.vector()), []
    for start in (1, 100):
        for weight in range(start, start + 40):
            steered(IDS, steering={"default": weight})
        counts.append(live_tensors())
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("change", ["replace", "delete", "switch"])
def test_a_call_in_flight_ends_as_it_began(change):
    steered = SteeredModel(tiny.model(), tiny.vector())
    changes = {
        "replace": lambda: steered.add_adapter("default", tiny.vector(1, [0, 3]), overwrite=True),
        "delete": lambda: steered.adapters and steered.delete_adapter("default"),
        "switch": lambda: steered.set_adapter(None),
    }
    output = steered.generate(
        IDS, max_new_tokens=6, logits_processor=[lambda _, scores: (changes[change](), scores)[1]]
    )
    assert output[0, -6:].tolist() == reference.greedy(tiny.model(), tiny.PROMPTS[0], [(tiny.vector(), 1)], 6)


def test_unloading_under_a_call_fails_that_call():
    steered = SteeredModel(tiny.model(), tiny.vector())
    with pytest.raises(ValueError, match="unloaded"):
        steered.generate(IDS, max_new_tokens=3, logits_processor=[lambda _, scores: (steered.unload(), scores)[1]])


def test_asyncio_tasks_keep_their_own_choice():
    steered, names = mix.wrap(tiny.model()), ["add", None, "response", "other"] * 2

    async def serve():
        calls = (asyncio.to_thread(steered.generate, IDS, steering=name, max_new_tokens=4) for name in names)
        return [output[0, -4:].tolist() for output in await asyncio.gather(*calls)]

    assert asyncio.run(serve()) == [reference.greedy(tiny.model(), tiny.PROMPTS[0], mix.terms(n), 4) for n in names]


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_an_exception_leaves_nothing_behind(call):
    steered = mix.wrap(tiny.model())
    with pytest.raises(IndexError):
        getattr(steered, call)(IDS + 10_000, steering="add")
    assert torch.equal(steered.get_base_model()(IDS).logits, tiny.model()(IDS).logits)


def test_disabling_may_overlap_and_an_explicit_choice_overrides_it():
    steered, base = SteeredModel(tiny.model(), tiny.vector()), tiny.model()(IDS).logits
    active, first, second = steered(IDS).logits, steered.disable_adapter(), steered.disable_adapter()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(steered, IDS).result().logits, base)
    assert torch.equal(steered(IDS, steering="default").logits, active)
    second.__exit__(None, None, None)
    assert torch.equal(steered(IDS).logits, active)


def test_extraction_ignores_adapters_and_other_threads_ignore_extraction():
    steered, tokenizer, texts = mix.wrap(tiny.model()), tiny.tokenizer(), tiny.SENTENCES
    steered.set_adapter(["add", "response"])
    active, seen = steered(IDS).logits, []

    def interrupt(*_):
        if threading.current_thread() is extracting:
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(steered, IDS).result().logits)

    extracting = threading.current_thread()
    steered.model.layers[0].register_forward_pre_hook(interrupt)
    vector = mean_centred(steered, tokenizer, texts[:8], texts[8:16], [2])
    assert vector == mean_centred(tiny.model(), tokenizer, texts[:8], texts[8:16], [2])
    assert seen and all(torch.equal(logits, active) for logits in seen)
