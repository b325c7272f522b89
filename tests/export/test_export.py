import peft
import pytest
import torch

from steerwrap import SteeredModel
from tests import reference, tiny

A, B = tiny.vector(1, strength=0.5), tiny.vector(2, [0, 2])
PROMPT = tiny.PROMPTS[0]


def steered(kind, dtype=torch.float32):
    model = SteeredModel(tiny.model(kind).to(dtype), A)
    model.add_adapter("b", B)
    model.set_adapter({"default": 2, "b": -1})
    return model


def assert_steers(model, kind):
    tiny.close(reference.run(model, PROMPT), reference.logits(tiny.model(kind), PROMPT, [(A, 2), (B, -1)]))


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    "kind", ["gpt2", "gptj", "gpt_neox", "opt", "bloom", "falcon", "llama", "qwen3", "phi3", "t5", "llava"]
)
def test_a_stock_lora_steers_alike(kind, tmp_path):
    model = steered(kind)
    model.export_lora(tmp_path)
    stock = peft.PeftModel.from_pretrained(tiny.model(kind), tmp_path)
    assert_steers(stock.get_base_model(), kind)
    assert_steers(model, kind)


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "gpt_neox", "opt", "bloom", "falcon", "llama", "llava", "mamba"])
def test_a_merged_model_steers_alike_after_a_stock_reload(kind, tmp_path):
    merged = steered(kind).merge_and_unload()
    assert_steers(merged, kind)
    merged.save_pretrained(tmp_path)
    assert_steers(type(merged).from_pretrained(tmp_path), kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "route", "advice"),
    [
        *(
            (kind, route, "save_pretrained")
            for kind in ("gemma2", "mixtral", "qwen2_moe")
            for route in ("merge", "lora")
        ),
        ("mamba", "lora", "PEFT refuses"),
        ("qwen2", "merge", "export_lora"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(kind, route, advice, dtype, tmp_path):
    model = steered(kind, dtype)
    before, config = reference.run(model, PROMPT), model.config.to_dict()
    with pytest.raises(ValueError, match=advice):
        model.merge_and_unload() if route == "merge" else model.export_lora(tmp_path / "lora")
    assert torch.equal(reference.run(model, PROMPT), before) and model.config.to_dict() == config
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", [{"operator": "ablate"}, {"positions": "response"}, {"preserve_norm": True}])
def test_only_plain_addition_can_be_exported(change, tmp_path):
    model = SteeredModel(tiny.model(), A.replace(**change))
    for export in (model.merge_and_unload, lambda: model.export_lora(tmp_path)):
        with pytest.raises(ValueError, match="save_pretrained"):
            export()


def test_bfloat16_merges():
    expected = reference.run(steered("llama", torch.bfloat16), PROMPT)
    tiny.close(reference.run(steered("llama", torch.bfloat16).merge_and_unload(), PROMPT), expected, 0.05)


def test_exports_say_where_they_run(tmp_path):
    steered("llama").export_lora(tmp_path)
    card = tmp_path / "README.md"
    assert "vLLM refuses" in card.read_text() and "library_name: peft" in card.read_text()
    card.write_text("My own words")
    steered("llama").export_lora(tmp_path)
    assert card.read_text() == "My own words"
    with pytest.raises(ValueError, match="never applies"):
        A.replace(model_type="plamo2").to_gguf(tmp_path / "vector.gguf")
