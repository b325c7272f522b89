"""Steering and making vectors on a GPU, in bfloat16. The weights are random, so nothing downloads."""

import json
from functools import cache, partial
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import steerwrap
from benchmarks.speed.conftest import twin
from benchmarks.speed.test_injection import PEERS, contenders, decoding, everywhere, with_adapters
from steerwrap import Probe, SteeredModel
from steerwrap.data import prompts
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROOT = Path(__file__).parents[2]
VOCABULARY = 128_256
SHAPES = {  # Llama 3's
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
TEXTS = tiny.SENTENCES
PAIRS = [(f"{text} I loved it.", f"{text} I hated it.") for text in TEXTS]
QUESTIONS = (ROOT / "docs/examples/cooking.txt").read_text().splitlines()
REPLIES = [json.loads(line) for line in (ROOT / "docs/examples/pirate.jsonl").read_text().splitlines()]


@cache
def llama(shape):
    config = transformers.LlamaConfig(
        **SHAPES[shape], num_key_value_heads=8, vocab_size=VOCABULARY, max_position_embeddings=8192
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@cache
def tokenizer():
    """Trained on the texts that it will read, so that they take about as many tokens as with a real one."""
    trained = tokenizers.ByteLevelBPETokenizer()
    corpus = [*TEXTS, *QUESTIONS, *map(str, REPLIES), Path(prompts.__file__).with_suffix(".json").read_text()]
    trained.train_from_iterator(corpus, special_tokens=["<pad>", "<s>", "<end>", "<turn>"], show_progress=False)
    content = json.loads(trained.to_str())
    known = content["model"]["vocab"]
    known |= {f"Ġword{n}": n for n in range(len(known), VOCABULARY)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(content)),
        bos_token="<s>",
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=tiny.CHAT_TEMPLATE,
    )


def waited_for(calls):
    def wait(call):
        call()
        torch.cuda.synchronize()

    return {name: partial(wait, call) for name, call in calls.items()}


def test_injection_beside_a_bare_hook_and_the_peers(race, report):
    seconds = race(waited_for(contenders(llama("8B"), steps=6)), rounds=30)
    plain = seconds.pop("plain")
    share = {name: report(f"% over plain decoding, 8B, {name}", (s / plain - 1) * 100) for name, s in seconds.items()}
    assert share["steerwrap"] < min(share["bare hook"] + 1, *(share[peer] for peer in PEERS))


@pytest.mark.parametrize(("shape", "cache"), [("8B", "dynamic"), ("1B", "static")])
def test_sixteen_rows(race, report, shape, cache):
    """A static cache makes `generate` compile, with CUDA graphs."""
    model = llama(shape)
    probes = [Probe(torch.randn(model.config.hidden_size), layer=8) for _ in range(16)]
    gated = [everywhere(model, seed).when(probe) for seed, probe in enumerate(probes)]
    run = partial(decoding, steps=64, rows=16, cache_implementation=cache, return_dict_in_generate=True)
    calls = {
        "plain": run(twin(model)),
        "a vector each": run(with_adapters(model, 16), steering=list(map(str, range(16)))),
        "a gate each and a monitor": run(SteeredModel(twin(model)), steering=gated, monitor=probes[0]),
    }
    seconds = race(waited_for(calls), rounds=7 if cache == "dynamic" else 25)
    plain = seconds.pop("plain")
    report(f"ms a plain step of 16 rows, {shape}, {cache} cache", plain / 64 * 1e3)
    added = [report(f"% over that, {shape}, {name}", (s / plain - 1) * 100) for name, s in seconds.items()]
    assert max(added) < 2


def test_extraction_beside_the_peers(race, report):
    import repeng
    import steering_vectors

    both, pairs = (llama("8B"), tokenizer()), [(f"{n} {a}", f"{n} {b}") for n in range(5) for a, b in PAIRS]
    entries = [repeng.DatasetEntry(*pair) for pair in pairs]
    calls = {"ours": partial(steerwrap.contrastive, *both, pairs, [15])}
    for size in (32, 128):
        calls[f"steering-vectors {size}"] = partial(
            steering_vectors.train_steering_vector, *both, pairs, [15], batch_size=size
        )
        calls[f"repeng {size}"] = partial(
            repeng.ControlVector.train, *both, entries, hidden_layers=[15], batch_size=size
        )
    seconds = race(waited_for(calls), rounds=1)
    ours = seconds.pop("ours")
    assert report("× the fastest peer, 500 pairs on one layer, 8B", min(seconds.values(), key=sum) / ours) > 1


CALLS = {
    "mean_centred, 100 sentences": lambda *both: steerwrap.mean_centred(*both, TEXTS),
    "contrastive, 100 pairs": lambda *both: steerwrap.contrastive(*both, PAIRS),
    "from_prompt": lambda *both: steerwrap.from_prompt(*both, "Talk like a pirate."),
    "fit, 24 replies": lambda *both: steerwrap.fit(*both, REPLIES),
    "fit, 100 sentences": lambda *both: steerwrap.fit(*both, TEXTS),
    "tune, 100 sentences": lambda *both: steerwrap.tune(*both, TEXTS),
    # Random weights know no subject, so the questions share some words.
    "fit_probe, 24 questions": lambda *both: steerwrap.fit_probe(
        *both, [f"For dinner tonight: {q}" for q in QUESTIONS]
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_time_to_a_vector(race, report, name):
    both = llama("8B"), tokenizer()
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    seconds = race(waited_for({"ours": partial(CALLS[name], *both)}), rounds=1, warm_up=False)
    report(f"GiB beside the weights, 8B, {name}", [(torch.cuda.max_memory_allocated() - weights) / 2**30])
    assert report(f"seconds, 8B, {name}", seconds["ours"]) < 60
