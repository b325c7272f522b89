import pytest
import torch
import transformers

from steerwrap import SteeredModel
from tests import reference, tiny
from tests.runtime import mix

CHOICES = [mix.ROWS, mix.ROWS[::-1], None, "add", {"other": -3.0}, ["keep", "ablate", None], tiny.vector(11, [0])]
CHOICES += [{"response": weight} for weight in range(9)]


@pytest.fixture
def backend():
    def counting(graph, inputs):
        counting.graphs += 1
        return graph.forward

    torch.compiler.reset()
    counting.graphs = 0
    with torch.no_grad():
        yield counting


def compiled(kind, how, **options):
    model = tiny.model(kind)
    if how == "module before":
        return mix.wrap(torch.compile(model, **options))
    if how == "forward before":
        model.forward = torch.compile(model.forward, **options)
    steered = mix.wrap(model)
    if how == "forward after":
        model.forward = torch.compile(model.forward, **options)
    if how == "in place":
        model.compile(**options)
    return torch.compile(steered, **options) if how == "wrapper" else steered


@pytest.mark.parametrize("how", ["module before", "forward before", "forward after", "in place", "wrapper"])
@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_one_graph_serves_every_choice(kind, how, backend):
    steered, eager = compiled(kind, how, backend=backend, fullgraph=True), mix.wrap(tiny.model(kind))
    for choice in CHOICES:
        tiny.close(steered(**tiny.batch(), steering=choice).logits, eager(**tiny.batch(), steering=choice).logits)
    assert backend.graphs == 1


@pytest.mark.parametrize("whole", ["module", "forward"])
def test_direct_calls_follow_the_active_adapters_without_recompiling(whole, backend):
    model, ids = tiny.model(), torch.tensor(tiny.PROMPTS[:1])
    steered = SteeredModel(model, tiny.vector(positions="response"))
    call = torch.compile(model if whole == "module" else model.forward, backend=backend, fullgraph=True)
    for seed in range(10):
        vector = tiny.vector(seed, positions="response")
        steered.add_adapter("default", vector, overwrite=True)
        steered.set_adapter({"default": seed + 1})
        tiny.close(call(ids).logits[0], reference.logits(tiny.model(), tiny.PROMPTS[0], [(vector, seed + 1)]))
    assert backend.graphs == 1


def test_wrapping_and_unloading_a_model_that_has_already_run_compiled(backend):
    model, ids = torch.compile(tiny.model(), backend=backend, fullgraph=True), torch.tensor(tiny.PROMPTS[:1])
    base = model(ids).logits
    steered = SteeredModel(model, tiny.vector())
    expected = reference.logits(tiny.model(), tiny.PROMPTS[0], [(tiny.vector(), 1)])
    tiny.close(steered(ids).logits[0], expected)
    tiny.close(model(ids).logits[0], expected)
    assert torch.equal(steered.unload()(ids).logits, base)


def test_compiled_generate_with_a_static_cache(kind, backend):
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    steered = mix.wrap(tiny.model(kind))
    for rows in (mix.ROWS, mix.ROWS[::-1], ["add", None, "other"]):
        output = steered.generate(
            **tiny.batch(), steering=rows, cache_implementation="static", compile_config=config, **mix.LOGITS
        )
        mix.assert_generates_as_reference(kind, output, rows)
    assert backend.graphs == 1


def test_threads_share_one_graph(backend):
    from concurrent.futures import ThreadPoolExecutor

    steered = compiled("llama", "in place", backend=backend, fullgraph=True)
    call = torch.no_grad()(lambda choice: steered(**tiny.batch(), steering=choice).logits)
    expected = list(map(call, CHOICES))
    with ThreadPoolExecutor(4) as pool:
        tiny.close(list(pool.map(call, CHOICES * 5)), expected * 5)
    assert backend.graphs == 1


@pytest.mark.slow
def test_inductor_gives_the_eager_result(backend):
    steered, eager = compiled("llama", "in place", fullgraph=True), mix.wrap(tiny.model())
    for choice in CHOICES[:3]:
        tiny.close(steered(**tiny.batch(), steering=choice).logits, eager(**tiny.batch(), steering=choice).logits)
