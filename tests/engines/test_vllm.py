"""Sixteen differently steered requests, on a long shared prefix, against SteeredModel in float32."""

import json
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

from steerwrap import SteeredModel
from steerwrap.serving.vllm.support import MODEL_TYPES
from tests import tiny
from tests.engines.conftest import request, serving
from tests.engines.vllm_processes import IN_PROCESS, PYTHON, environment, offline
from tests.runtime import mix, test_gates
from tests.test_docs import ROOT, blocks

WIDTH, TOKENS = 128, 12
CHOICES = [None, *({name: 1.0} for name in mix.VECTORS), mix.ROWS[0], {"erase": 1.0, "keep": 1.0, "cap": 1.0}]
CHOICES += [{"add": 0.0}, {"response": 1.0}, {"indices": 1.0}]
# The same steering recurs with another prompt length, which moves its positions.
PROMPTS = [[4 + n * 7 % 390 for n in range(96 + number // 13 * 31 + number % 3)] for number in range(16)]
# Small enough to split prompts into chunks, and to preempt: 24 blocks of 32 tokens for 16 requests.
ENGINE = {"dtype": "float32", "max_model_len": 256, "block_size": 32, "max_num_batched_tokens": 80, "max_num_seqs": 16}
ENGINE |= {"kv_cache_memory_bytes": 2**26, "num_gpu_blocks_override": 24, "enable_prefix_caching": True}


def as_text(choice):
    return ",".join(f"{name}:{weight}" for name, weight in (choice or {}).items())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @cache
    def served(kind):
        folder = tmp_path_factory.mktemp(kind)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"head_dim": 32, "num_hidden_layers": 4, "vocab_size": 400, "max_position_embeddings": 256}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(folder / "model")
        tiny.tokenizer(chat=True).save_pretrained(folder / "model")
        steered = SteeredModel(model)
        for seed, (name, vector) in enumerate(mix.VECTORS.items()):
            wider = (
                tiny.eraser(width=WIDTH).erasers
                if vector.erasers
                else tiny.vector(seed, vector.layers, WIDTH).directions
            )
            steered.add_adapter(name, vector.replace(directions=wider))
        steered.save_pretrained(folder / "vectors")
        output = steered.generate(**tiny.batch(PROMPTS), steering=CHOICES, max_new_tokens=TOKENS)
        vectors = ",".join(f"{name}={folder / 'vectors' / name}" for name in mix.VECTORS)
        return SimpleNamespace(model=str(folder / "model"), vectors=vectors, expected=output[:, -TOKENS:].tolist())

    return served


def run_offline(setup, runner, folder, variables=IN_PROCESS, without_salt=False, **engine):
    engine = ENGINE | {"model": setup.model, "enforce_eager": True} | engine
    job = {"engine": engine, "tokens": TOKENS, "without_salt": without_salt}
    with offline(job, folder, environment(runner, setup.vectors, **variables)) as run:
        run([(PROMPTS[0], None)])  # fills the prefix cache, unsteered
        return run(list(zip(PROMPTS, CHOICES, strict=True)))


@pytest.mark.parametrize("kind", MODEL_TYPES)
@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_offline(served, kind, runner, tmp_path):
    report = run_offline(served(kind), runner, tmp_path)
    assert report["tokens"] == served(kind).expected and report["cached"][0] > 0 and report["preempted"] > 0


@pytest.mark.parametrize("mode", ["V1", "V2", "compiled"])
def test_gated_requests(served, mode, tmp_path):
    """Each turn lies across two chunks, after a prefix that the cache holds."""
    setup = served("llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model)
    prompts = [[*PROMPTS[0][:68], 2, 50, 7, *range(53 + 9 * n, 73 + 9 * n + n % 3), 3, 2, 51] for n in range(16)]
    probe = test_gates.dividing(model, tiny.probe(width=WIDTH, turn=test_gates.TURN), prompts)
    vectors = {"when": tiny.vector(1, range(4), WIDTH).when(probe), "plain": tiny.vector(2, [2], WIDTH)}
    vectors["unless"] = tiny.vector(3, [0, 2], WIDTH, operator="cap", targets={0: -9, 2: -9}).unless(probe)
    steered = SteeredModel(model)
    for name, vector in vectors.items():
        steered.add_adapter(name, vector)
    steered.save_pretrained(tmp_path / "vectors")
    choices = [{"when": 1}, {"unless": 1}, {"when": -1, "unless": 1, "plain": 1}, None] * 4
    expected = steered.generate(**tiny.batch(prompts), steering=choices, max_new_tokens=40)[:, -40:].tolist()
    named = ",".join(f"{name}={tmp_path / 'vectors' / name}" for name in vectors)
    job = {"engine": ENGINE | {"model": setup.model, "enforce_eager": mode != "compiled"}, "tokens": 40}
    with offline(job, tmp_path, environment(mode.replace("compiled", "V1"), named, **IN_PROCESS)) as run:
        for _ in range(2):  # the second time, every prompt has been seen
            report = run(list(zip(prompts, choices, strict=True)))
            assert report["tokens"] == expected
    assert report["preempted"] > 0 and any(report["cached"])


def test_it_goes_wrong_without_the_salt(served, tmp_path):
    assert run_offline(served("llama"), "V1", tmp_path, without_salt=True)["tokens"] != served("llama").expected


def test_compiled_after_a_plain_server_has_filled_the_compile_cache(served, tmp_path):
    setup, variables = served("llama"), IN_PROCESS | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    plain = run_offline(SimpleNamespace(model=setup.model, vectors=""), "V1", tmp_path, variables, enforce_eager=False)
    assert plain["tokens"][0] == setup.expected[0] and plain["tokens"] != setup.expected
    assert run_offline(setup, "V1", tmp_path, variables, enforce_eager=False)["tokens"] == setup.expected


def test_tensor_parallel(served, tmp_path):
    assert (
        run_offline(served("llama"), "V1", tmp_path, {}, tensor_parallel_size=2)["tokens"] == served("llama").expected
    )


def test_an_unsupported_feature_stops_start_up(served, tmp_path):
    with pytest.raises(RuntimeError, match="can't steer in vLLM with pipeline parallelism"):
        run_offline(served("llama"), "V1", tmp_path, pipeline_parallel_size=2)


def test_over_http(served, tmp_path):
    setup = served("llama")
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", setup.model, "--enforce-eager"]
    command += [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in ENGINE.items()]
    with serving(command, tmp_path / "log", environment("V1", setup.vectors)) as url:

        def ask(prompt, steering, route="completions", **more):
            body = {"prompt": prompt} if route == "completions" else {"messages": [{"role": "user", "content": prompt}]}
            body |= {
                "max_tokens": TOKENS,
                "temperature": 0,
                "return_token_ids": True,
                "vllm_xargs": {"steering": steering},
            }
            return request(f"{url}/v1/{route}", body | more)["choices"][0]["token_ids"]

        ask(PROMPTS[0], "")
        bad = [
            ("?", {}, "loaded adapters are"),
            (setup.model, {}, "Unknown adapter"),
            ("add:nan", {}, "finite"),
            ("add:1e39", {}, "overflows"),
            ("add,other,keep,clamp,ablate", {}, "at most 4"),
            ("typo", {"stream": True}, "Unknown adapter"),
            ("add", {"use_beam_search": True}, "beam search"),
        ]
        with ThreadPoolExecutor(16) as pool:
            replies = pool.map(ask, PROMPTS, map(as_text, CHOICES))
            for steering, more, cause in bad:
                with pytest.raises(urllib.error.HTTPError, match="400") as refused:
                    ask(PROMPTS[0], steering, **more)
                assert cause in json.load(refused.value)["error"]["message"]
            assert list(replies) == setup.expected
        assert ask("Hi", "add:2", "chat/completions") != ask("Hi", "", "chat/completions")
        client = blocks(ROOT / "docs/vllm.md", "py")[0].replace("http://localhost:8000", url)
        client = client.replace("fantasy", "add").replace("loving", "keep")
        assert "loaded adapters" in subprocess.check_output([PYTHON, "-c", client], text=True)
