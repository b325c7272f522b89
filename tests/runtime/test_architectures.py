"""One suite over every named architecture, against the reference hook."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from steerwrap import SteeredModel, UnsupportedModelError
from tests import reference, tiny
from tests.runtime import mix

every_kind = pytest.mark.parametrize("kind", tiny.ARCHITECTURES)


def forward(model, inputs, **steering):
    if model.config.is_encoder_decoder:
        inputs = inputs | {f"decoder_{name}": value for name, value in inputs.items()}
    return model(**inputs, **steering).logits


@every_kind
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_each_row_alone(kind, side):
    inputs = tiny.batch(side=side)
    if kind in ("gpt2", "gptj"):  # they need these to be right even unsteered
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp_min(0)
    logits = forward(mix.wrap(tiny.model(kind)), inputs, steering=mix.ROWS)
    for row, (prompt, choice) in enumerate(zip(tiny.PROMPTS, mix.ROWS, strict=True)):
        expected = reference.logits(tiny.model(kind), prompt, mix.terms(choice))
        tiny.close(logits[row, inputs["attention_mask"][row].bool()], expected)


@every_kind
@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_cached_equals_uncached(kind, cache):
    rows = [mix.ROWS[0], None, {"keep": 1.0, "prompt": 1.0}] if kind == "t5" else mix.ROWS  # its prompt is one token
    output = mix.wrap(tiny.model(kind)).generate(**tiny.batch(), steering=rows, **mix.LOGITS, **cache)
    mix.assert_generates_as_reference(kind, output, rows)


@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("mixtral", "t5") else pytest.param(kind, marks=pytest.mark.slow) for kind in tiny.ARCHITECTURES],
)
def test_compiled_equals_eager(kind):
    torch.compiler.reset()
    steered = mix.wrap(tiny.model(kind))
    with torch.no_grad():
        expected = forward(steered, tiny.batch(), steering=mix.ROWS, use_cache=False)
        steered.compile(backend="eager", fullgraph=True)
        tiny.close(forward(steered, tiny.batch(), steering=mix.ROWS, use_cache=False), expected)


@every_kind
def test_threaded_equals_serial(kind):
    steered, choices = mix.wrap(tiny.model(kind)), ["add", None, "response", {"ablate": 1, "other": 2}] * 2

    def generate(choice):
        return torch.stack(steered.generate(**tiny.batch(), steering=choice, **mix.LOGITS).logits)

    with ThreadPoolExecutor(4) as pool:
        tiny.close(list(pool.map(generate, choices)), list(map(generate, choices[:4])) * 2)


@every_kind
def test_disabled_zero_and_unloaded_are_bit_identical_to_base(kind):
    model, inputs = tiny.model(kind), tiny.batch()
    base, attributes = forward(model, inputs), [set(vars(module)) for module in model.modules()]
    steered = mix.wrap(model)
    steered.set_adapter(mix.ROWS[0])
    assert not torch.allclose(forward(steered, inputs), base)
    with steered.disable_adapter():
        assert torch.equal(forward(steered, inputs), base)
    assert torch.equal(forward(steered, inputs, steering=dict.fromkeys(mix.VECTORS, 0)), base)
    assert torch.equal(forward(steered.unload(), inputs), base)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_only_the_text_decoder_of_a_vision_model_is_steered():
    tokens, image = [5, 399, 399, 399, 399, 9], {"pixel_values": torch.ones(1, 3, 8, 8)}
    logits = mix.wrap(tiny.model("llava"))(torch.tensor([tokens]), **image, steering="indices").logits
    tiny.close(logits[0], reference.logits(tiny.model("llava"), tokens, mix.terms("indices"), **image))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(tiny.VOCABULARY, tiny.WIDTH)
        self.stack = nn.ModuleList(nn.Sequential(nn.Linear(tiny.WIDTH, tiny.WIDTH), nn.Tanh()) for _ in range(4))

    def forward(self, tokens):
        state = self.embed(tokens)
        for block in self.stack:
            state = block(state)
        return state


def test_a_plain_module_works_when_told_where_its_blocks_are():
    model, ids = Plain(), torch.tensor(tiny.PROMPTS[:1])
    with reference.hooked(model.stack, mix.terms({"add": 1, "indices": 1})):
        expected = model(ids)
    with pytest.raises(UnsupportedModelError, match=r"Plain.*blocks="):
        SteeredModel(model)
    steered = SteeredModel(model, mix.VECTORS["add"], blocks="stack")
    steered.add_adapter("indices", mix.VECTORS["indices"])
    tiny.close(steered(ids, steering={"default": 1, "indices": 1}), expected)


def test_a_plain_module_keeps_its_states_shape():
    model, ids = Plain(), torch.tensor(tiny.PROMPTS[0])
    steered = SteeredModel(model, tiny.vector(), blocks="stack")
    tiny.close(steered(ids), steered(ids[None])[0])


def test_streams_are_never_mistaken_for_rows():
    model = Plain()
    model.embed.register_forward_hook(lambda module, args, output: output.expand(2, -1, -1, -1))
    with pytest.raises(UnsupportedModelError, match="line up"):
        SteeredModel(model, blocks="stack")(torch.ones(2, 2, dtype=torch.long), steering=[tiny.vector(), None])


def test_a_plain_module_never_broadcasts_a_narrow_vector():
    steered = SteeredModel(Plain(), tiny.vector(width=1), blocks="stack")
    with pytest.raises(ValueError, match="width 1"):
        steered(torch.tensor(tiny.PROMPTS[:1]))


def test_a_model_without_blocks_is_refused_by_name():
    config = transformers.XLMConfig(vocab_size=50, emb_dim=tiny.WIDTH, n_layers=3, n_heads=2)
    with pytest.raises(UnsupportedModelError, match="XLMWithLMHeadModel"):
        SteeredModel(transformers.XLMWithLMHeadModel(config), tiny.vector())
