"""Real transformers architectures, small and random, with a tokenizer and vectors to match."""

import copy
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from steerwrap import Eraser, Probe, SteeringVector

WIDTH, DEPTH, VOCABULARY = 32, 4, 400
SENTENCES = (Path(__file__).parents[1] / "docs/examples/fantasy.txt").read_text().splitlines()
PROMPTS = [[5, 9, 14, 33, 71, 8, 21], [17, 4, 90], [44, 12, 6, 55, 30]]

_COMMON = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "gpt2": {"n_positions": 512},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "init_std": 0.1},
    "bloom": {},
    "falcon": {},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 6},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen2": _LLAMA,
    "qwen2_moe": _LLAMA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA | _EXPERTS,
    "gemma2": _LLAMA | {"sliding_window": 6},
    "gemma3_text": _LLAMA,
    "phi3": _LLAMA,
    "mamba": {"state_size": 4},
    "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": DEPTH, "decoder_start_token_id": 1},
    "llava": {},
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def _config(kind):
    if kind == "llava":  # its vision tower has the text decoder's depth and width, to be mistaken for it
        vision = transformers.CLIPVisionConfig(**_COMMON, intermediate_size=48, image_size=8, patch_size=4)
        return transformers.LlavaConfig(vision_config=vision, text_config=_config("llama"), image_token_id=399)
    return transformers.AutoConfig.for_model(kind, **_COMMON, **_TOKENS, **ARCHITECTURES[kind], initializer_range=0.1)


@cache
def _built(kind):
    loaders = {"t5": transformers.AutoModelForSeq2SeqLM, "llava": transformers.AutoModelForImageTextToText}
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.manual_seed(0)
        return loaders.get(kind, transformers.AutoModelForCausalLM).from_config(_config(kind)).eval()


def model(kind="llama"):
    return copy.deepcopy(_built(kind))


def vector(seed=0, layers=(1, 2), width=WIDTH, **config):
    generator = torch.Generator().manual_seed(seed)
    return SteeringVector({layer: torch.randn(width, generator=generator) for layer in layers}, **config)


def eraser(seed=0, ranks=None, width=WIDTH, **config):
    generator = torch.Generator().manual_seed(200 + seed)
    erasers = {}
    for layer, rank in (ranks or {1: 1, 2: 3}).items():
        writes, other = torch.randn(2, rank, width, generator=generator)
        reads = torch.linalg.solve((writes + other) @ writes.T, writes + other)  # an oblique projection
        erasers[layer] = Eraser(reads, writes, torch.randn(rank, generator=generator))
    return SteeringVector(erasers, operator="erase", **config)


def probe(seed=0, layer=1, width=WIDTH, **config):
    return Probe(torch.randn(width, generator=torch.Generator().manual_seed(100 + seed)), layer=layer, **config)


@cache
def _trained_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "<turn>", "<end>"]
    trained.train_from_iterator(SENTENCES, VOCABULARY - 1, special_tokens=special, show_progress=False)
    return trained.to_str()


def tokenizer(*, chat=False, bos=False, **options):
    core = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    if bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = CHAT_TEMPLATE if chat else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", chat_template=template, **options
    )


def batch(rows=PROMPTS, side="left"):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(r)) + r if side == "left" else r + [0] * (width - len(r)) for r in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
