"""The wrapper stands wherever the model stood."""

import copy
import inspect
import logging
import pickle
from functools import partial

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from steerwrap import SteeredModel, SteeringVector, mean_centred
from tests import reference, tiny
from tests.runtime import mix

PROMPT = tiny.PROMPTS[0]
IDS = torch.tensor([PROMPT])
VECTOR = tiny.vector()


def expected(model=None):
    return reference.logits(model or tiny.model(), PROMPT, [(VECTOR, 1)])


def test_attributes_names_and_signature_are_the_inner_models(tmp_path):
    model, plain = tiny.model(), tiny.model()
    steered = SteeredModel(model, VECTOR)
    steered.generation_config = config = transformers.GenerationConfig(max_new_tokens=2)
    assert model.generation_config is config
    assert steered.train() is steered and model.training and steered.training
    assert isinstance(steered, SteeredModel) and isinstance(steered, torch.nn.Module)
    assert inspect.signature(steered.forward) == inspect.signature(plain.forward)
    assert list(steered.state_dict()) == list(plain.state_dict())
    assert dict(steered.named_modules()).keys() - dict(plain.named_modules()).keys() == {
        "model.layers.1.steering",
        "model.layers.2.steering",
    }
    model.save_pretrained(tmp_path)
    assert torch.equal(type(plain).from_pretrained(tmp_path)(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_steered_and_independent(duplicate):
    steered = SteeredModel(tiny.model(), VECTOR)
    twin = duplicate(steered)
    steered.unload().model.layers[1].mlp.down_proj.weight.data.zero_()
    assert type(twin) is SteeredModel
    tiny.close(twin(IDS).logits[0], expected())
    assert torch.equal(twin.unload()(IDS).logits, tiny.model()(IDS).logits)


def test_steering_follows_the_model_through_to():
    steered = SteeredModel(tiny.model().bfloat16(), VECTOR)
    steered(IDS)
    assert steered.to(torch.float64) is steered
    tiny.close(steered(IDS).logits[0], expected(tiny.model().bfloat16().double()), 1e-6)


def test_output_hidden_states_show_the_steering():
    states = SteeredModel(tiny.model(), VECTOR)(IDS, output_hidden_states=True).hidden_states
    plain = tiny.model()(IDS, output_hidden_states=True).hidden_states
    tiny.close(states[2], plain[2] + VECTOR.directions[1])


def test_pipeline_takes_one_choice_a_call_and_logs_no_error(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    tokenizer, text = tiny.tokenizer(pad_token="<pad>"), "The old wizard"
    pipe = transformers.pipeline("text-generation", mix.wrap(tiny.model()), tokenizer=tokenizer, device="cpu")
    output = pipe(text, steering="response", max_new_tokens=4, do_sample=False, return_tensors=True)
    assert output[0]["generated_token_ids"][-4:] == reference.greedy(
        tiny.model(), tokenizer(text).input_ids, mix.terms("response"), 4
    )
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    with pytest.raises(ValueError, match="one steering choice a call"):
        pipe([text] * 4, steering=["add", None], batch_size=2)


def with_lora(model, how=peft.get_peft_model):
    torch.manual_seed(0)
    return how(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"))


@pytest.mark.parametrize("order", ["lora below", "lora above", "lora loaded into the inner model"])
def test_lora_and_steering_combine(order, tmp_path):
    lora = with_lora(tiny.model())
    if order == "lora below":
        model = mix.wrap(with_lora(tiny.model()))
    elif order == "lora above":
        model = with_lora(mix.wrap(tiny.model()))
    else:
        lora.save_pretrained(tmp_path)
        model = mix.wrap(tiny.model())
        model.get_base_model().load_adapter(tmp_path)
    terms, plain = mix.terms("response"), lora.get_base_model()
    tiny.close(model(input_ids=IDS, steering="response").logits[0], reference.logits(plain, PROMPT, terms))
    output = model.generate(input_ids=IDS, steering="response", max_new_tokens=4)
    assert output[0, -4:].tolist() == reference.greedy(plain, PROMPT, terms, 4)


def test_prompt_tuning_refuses_positions_that_it_would_shift():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    steered = mix.wrap(peft.get_peft_model(tiny.model(), config))
    for call in (steered, steered.generate, peft.get_peft_model(mix.wrap(tiny.model()), config).generate):
        with pytest.raises(ValueError, match="positions='all'"):
            call(input_ids=IDS, steering="response")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_trains_with_steering_on_and_saves_the_weights(tmp_path, checkpointing):
    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=0.1, optim="sgd", use_cpu=True, gradient_checkpointing=checkpointing
        )
        data = datasets.Dataset.from_dict({"input_ids": [PROMPT] * 8, "labels": [PROMPT] * 8, "note": ["x"] * 8})
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return trainer

    plain, vector = tiny.model(), mix.VECTORS["clamp"]
    with reference.hooked(reference.blocks_of(plain), [(vector, 1)]):
        train(plain)
    train(SteeredModel(tiny.model(), vector)).save_model(tmp_path / "final")
    tiny.close(type(plain).from_pretrained(tmp_path / "final").state_dict(), plain.state_dict(), 1e-5)
    assert SteeringVector.from_pretrained(tmp_path / "final") == vector


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_replayed_by_checkpointing_keep_their_own_calls_steering(reentrant):
    def gradient(checkpointed):
        steered = mix.wrap(tiny.model())
        for block in steered.model.layers if checkpointed else ():
            block.forward = lambda h, inner=block.forward, **k: checkpoint(
                partial(inner, **k), h, use_reentrant=reentrant
            )
        sum(steered(IDS, labels=IDS, use_cache=False, steering=name).loss for name in ("ablate", "clamp")).backward()
        return steered.model.embed_tokens.weight.grad

    tiny.close(gradient(True), gradient(False), 1e-6)


@pytest.mark.parametrize("wrap_first", [False, True])
def test_offloaded_blocks_are_steered_and_read(tmp_path, wrap_first):
    model = tiny.model()
    places = {f"model.layers.{n}": "disk" if n in (1, 2) else "cpu" for n in range(tiny.DEPTH)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    steered = SteeredModel(model, VECTOR) if wrap_first else None
    accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    steered = steered or SteeredModel(model, VECTOR)
    assert model.model.layers[1].mlp.down_proj.weight.is_meta
    tiny.close(steered(IDS).logits[0], expected())
    data = (tiny.tokenizer(), tiny.SENTENCES[:5], tiny.SENTENCES[5:9], [2])
    tiny.close(mean_centred(model, *data).directions[2], mean_centred(tiny.model(), *data).directions[2])
    tiny.close(steered(IDS).logits[0], expected())
    tiny.close(steered.unload()(IDS).logits, tiny.model()(IDS).logits)


def test_a_quantised_model_is_steered(model_folder):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, quantization_config=config, device_map="cpu"
    )
    assert model.model.layers[1].mlp.down_proj.weight.dtype == torch.int8
    with torch.no_grad():
        wanted = expected(model)
        tiny.close(SteeredModel(model, VECTOR)(IDS).logits[0], wanted)
