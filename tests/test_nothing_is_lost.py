import copy
import gc
import itertools
import sys
import weakref
from contextlib import suppress

import gguf
import peft
import pytest
import torch

import steerwrap
from steerwrap import SteeredModel, SteeringVector, mean_centred
from tests import reference, tiny
from tests.cli.test_commands import error_of, exit_code  # noqa: F401

IDS = torch.tensor(tiny.PROMPTS[:1])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_lora_export_replaces_only_an_earlier_export(tmp_path):
    steered = SteeredModel(tiny.model(), tiny.vector())
    steered.export_lora(tmp_path)
    steered.export_lora(tmp_path)
    peft.PeftModel.from_pretrained(tiny.model(), tmp_path, is_trainable=True).save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another adapter"):
        steered.export_lora(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("architecture", ["llama", "controlvector", None])
def test_a_gguf_export_replaces_only_an_earlier_export(tmp_path, architecture):
    for _ in range(2):
        tiny.vector().to_gguf(path := tmp_path / "model.gguf")
    path.write_text("notes")
    if architecture:
        writer = gguf.GGUFWriter(path, architecture)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="isn't an earlier export"):
        tiny.vector().to_gguf(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "line",
    [
        "convert vector --layers 1 --out vector",
        "convert vector/steering_vector.safetensors --layer 1 --out ./vector/",
        "convert v.gguf --layers 1 --out v.gguf",
        "tune --model MODEL --texts texts.txt --vector vector --layers 1 --out vector",
    ],
)
def test_no_command_writes_a_part_of_a_vector_over_the_whole(error_of, tmp_path, line):  # noqa: F811
    tiny.vector().to_gguf("v.gguf")
    before = contents(tmp_path)
    assert "the source itself" in error_of(line) and contents(tmp_path) == before


def test_weights_that_were_trained_are_saved_and_others_are_not(tmp_path):
    steered = SteeredModel(tiny.model(), tiny.vector())
    steered(IDS, labels=IDS).loss.backward()
    steered.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    torch.optim.SGD(steered.parameters(), lr=0.1).step()
    steered.save_pretrained(tmp_path)
    tiny.close(type(tiny.model()).from_pretrained(tmp_path).state_dict(), steered.state_dict(), 0)
    assert SteeringVector.from_pretrained(tmp_path) == tiny.vector()
    with pytest.raises(ValueError, match="have been trained"):
        steered.push_to_hub("you/model")


def assert_steered(model):
    tiny.close(model(IDS).logits[0], reference.logits(tiny.model(), tiny.PROMPTS[0], [(tiny.vector(), 1)]))


def test_a_copy_made_while_disabled_is_steered():
    steered = SteeredModel(tiny.model(), tiny.vector())
    with steered.disable_adapter():
        twin = copy.deepcopy(steered)
    assert_steered(twin)


def test_ctrl_c_at_any_line_of_disabling_leaves_the_model_steered():
    steered = SteeredModel(tiny.model(), tiny.vector())
    for interrupted_line in itertools.count():
        lines = itertools.count()

        def trace(frame, event, arg, lines=lines, interrupted_line=interrupted_line):
            if event == "line" and "steerwrap" in frame.f_code.co_filename and next(lines) == interrupted_line:
                raise KeyboardInterrupt
            return trace

        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            with steered.disable_adapter():
                pass
        sys.settrace(None)
        assert_steered(steered)
        if next(lines) <= interrupted_line:
            break
    assert interrupted_line > 3


@pytest.mark.parametrize("unload", [SteeredModel.unload, steerwrap.unload])
def test_deleting_an_unloaded_model_frees_its_weights_at_once(unload):
    model = SteeredModel(tiny.model(), tiny.vector(operator="clamp"))
    model.generate(IDS, max_new_tokens=2)
    mean_centred(model, tiny.tokenizer(), tiny.SENTENCES[:2])
    weight = weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    gc.disable()
    try:
        model = unload(model)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_extraction_leaves_a_model_that_is_training_in_training_mode():
    model, modes = tiny.model("gpt2").train(), []
    model.transformer.wte.register_forward_hook(lambda *_: modes.extend(part.training for part in model.modules()))
    arguments = tiny.tokenizer(), tiny.SENTENCES[:4], tiny.SENTENCES[4:8], [2]
    assert mean_centred(model, *arguments) == mean_centred(tiny.model("gpt2"), *arguments)
    assert modes and all(modes)
