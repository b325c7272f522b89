"""One SmolLM2 vector steers alike in steerwrap, stock PEFT, a merged checkpoint, llama.cpp and repeng."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers

from steerwrap import SteeredModel, SteeringVector, from_prompt, mean_centred
from tests import tiny
from tests.engines.conftest import ENGINES, SMOL, request, serving

STEPS = 16
STOCK = """
import json, sys, peft, torch, transformers
name, lora, prompt, steps = json.loads(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = peft.PeftModel.from_pretrained(model, lora) if lora else model
options = {"max_new_tokens": steps, "return_dict_in_generate": True, "output_logits": True}
output = model.generate(input_ids=torch.tensor([prompt]), **options)
best = torch.cat(output.logits).log_softmax(-1).max(-1)
assert not {"steerwrap", "vector_hub"} & set(sys.modules)
print(json.dumps([best.indices.tolist(), best.values.tolist()]))
"""


def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def vector(tokenizer):
    background = ["The bus was late again today."]
    return 0.15 * mean_centred(smol(), tokenizer, tiny.SENTENCES[:20], background, range(8, 22), calibrated=False)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return tokenizer("Yesterday I walked into town and").input_ids


@pytest.fixture(scope="module")
def assert_as_steerwrap(vector, prompt):
    steered, ids = SteeredModel(smol(), vector), torch.tensor([prompt])
    output = steered.generate(ids, max_new_tokens=STEPS, return_dict_in_generate=True, output_logits=True)
    assert not torch.equal(output.sequences, steered.generate(ids, max_new_tokens=STEPS, steering=None))
    best = torch.cat(output.logits).log_softmax(-1).max(-1)

    def check(tokens, log_probabilities):
        assert tokens == best.indices.tolist()
        print("largest difference:", (torch.tensor(log_probabilities) - best.values).abs().max().item())
        assert log_probabilities == pytest.approx(best.values.tolist(), abs=1e-3)

    return check


@pytest.mark.parametrize("route", ["lora", "merged"])
def test_stock_libraries(route, vector, prompt, assert_as_steerwrap, tmp_path):
    steered = SteeredModel(smol(), vector)
    steered.export_lora(tmp_path) if route == "lora" else steered.merge_and_unload().save_pretrained(tmp_path)
    arguments = [SMOL, str(tmp_path)] if route == "lora" else [str(tmp_path), None]
    output = subprocess.check_output([sys.executable, "-c", STOCK, json.dumps([*arguments, prompt, STEPS])])
    assert_as_steerwrap(*json.loads(output))


def write_gguf_model(model, tokenizer, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, transformers halves
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def in_llama_cpp(vector, prompt, tokenizer, folder):
    """The greedy tokens, and their log-probabilities."""
    write_gguf_model(smol(), tokenizer, folder / "model.gguf")
    vector.to_gguf(folder / "vector.gguf")
    command = [ENGINES / "llama.cpp/bin/llama-server", "-m", folder / "model.gguf"]
    command += ["--control-vector", folder / "vector.gguf"]
    command += ["--offline", "--no-ui", "-t", "1", "-c", "256", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    with serving(command, folder / "log") as url:
        reply = request(f"{url}/completion", {"prompt": prompt, "n_predict": STEPS, "temperature": 0, "n_probs": 1})
    steps = reply["completion_probabilities"]
    return [step["id"] for step in steps], [step["logprob"] for step in steps]


def test_llama_cpp(vector, prompt, tokenizer, assert_as_steerwrap, tmp_path):
    assert_as_steerwrap(*in_llama_cpp(vector, prompt, tokenizer, tmp_path))


def test_a_vector_from_a_prompt_gives_the_same_reply_in_llama_cpp(tokenizer, tmp_path):
    vector = from_prompt(smol(), tokenizer, "Talk like a pirate.", positions="all")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hello!"}], add_generation_prompt=True).input_ids
    steered = SteeredModel(smol(), vector)
    ours, plain = (
        steered.generate(torch.tensor([ids]), max_new_tokens=STEPS, steering=choice)[0, len(ids) :].tolist()
        for choice in ("default", None)
    )
    assert in_llama_cpp(vector, ids, tokenizer, tmp_path)[0] == ours != plain


def test_repeng_reads_our_gguf_and_we_read_its(vector, prompt, tmp_path):
    np.float_ = np.float64  # repeng still uses it
    import repeng

    vector.to_gguf(tmp_path / "ours.gguf")
    theirs = repeng.ControlVector.import_gguf(tmp_path / "ours.gguf")
    theirs.export_gguf(tmp_path / "theirs.gguf")
    controlled, ids = repeng.ControlModel(smol(), vector.layers), torch.tensor([prompt])
    controlled.set_control(theirs)
    for ours in (vector, SteeringVector.from_pretrained(tmp_path / "theirs.gguf")):
        tiny.close(SteeredModel(smol(), ours)(ids).logits, controlled(ids).logits, 1e-5)
