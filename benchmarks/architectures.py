"""Walks every causal-LM architecture in transformers as a tiny random model, and compares with a plain hook.

Run `make architectures`, or name some model types. Exits with 1 if any is silently wrong or crashes.
"""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from steerwrap import SteeredModel, SteeringVector, UnsupportedModelError, contrastive

RESULTS = Path(__file__).with_name("results") / "architectures.json"
IDS = torch.tensor([[5, 9, 14, 33, 71, 8, 21], [17, 4, 90, 44, 12, 6, 55]])
SMALL = {
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size hidden_size_global cross_attention_hidden_size",
    32: "intermediate_size ffn_dim d_ff dff n_inner d_inner moe_intermediate_size shared_expert_intermediate_size "
    "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dim_ff "
    "shared_intermediate_size dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim dim_head kv_channels q_lora_rank kv_lora_rank v_head_dim mamba_d_state state_size ssm_state_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input d_head mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads",
    0: "num_kv_shared_layers",
    2: "attn_layer_period num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "attn_layer_offset n_group topk_group n_groups mamba_n_groups",
    300: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
# Tried in turn, until one builds and runs: (depth, settings left at their defaults).
ATTEMPTS = [(depth, kept) for kept in ("", "head_dim", "vocab_size") for depth in (4, None)]


def shrunk(config: Any, depth: int | None, kept: str) -> dict[str, Any]:
    sizes = {name: size for size, names in SMALL.items() for name in names.split() if name not in kept.split()}
    sizes |= dict.fromkeys(DEPTHS.split(), depth) if depth else {}
    sizes["num_heads"] = 4 * getattr(config, "expand", 1)
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = value.to_dict() | shrunk(value, depth, kept)
        elif name in sizes and (isinstance(value, int) or (value is None and sizes[name] in (2, 4, 8, 16))):
            settings[name] = sizes[name]
        elif depth and isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", 0):
            unlike_the_first = [kind for kind in value if kind != value[0]]  # hybrids keep both kinds of layer
            settings[name] = value[: depth - 1] + (unlike_the_first or value)[:1]
        elif name in ("pad_token_id", "bos_token_id") and value:
            settings[name] = 1
    return settings | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def build(kind: str) -> Any:
    config_class = transformers.CONFIG_MAPPING[kind]
    for depth, kept in ATTEMPTS:
        with suppress(Exception):
            config = config_class(**shrunk(config_class(), depth, kept))
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 1e8:
                    continue
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            if model(IDS, use_cache=False).logits.isfinite().all():
                return model
    return None


def state_of(output: Any) -> Any:
    return output if isinstance(output, torch.Tensor) else output[0]


def running_blocks(model: Any) -> tuple[Any, torch.Tensor]:
    """The reference's own way to the blocks: the list with the most weights among those that text runs through."""
    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) > 1]
    seen: dict[Any, torch.Tensor] = {}
    hooks = [m[1].register_forward_hook(lambda _, __, out, m=m: seen.update({m: state_of(out)})) for m in lists]
    model(IDS, use_cache=False)
    for hook in hooks:
        hook.remove()
    blocks = max(seen, key=lambda m: sum(weight.numel() for weight in m.parameters()))
    return blocks, seen[blocks]


@contextmanager
def hooked(block: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    def hook(module: Any, args: Any, output: Any) -> Any:
        state = change(state_of(output).clone())
        return state if isinstance(output, torch.Tensor) else type(output)((state, *output[1:]))

    with block.register_forward_hook(hook):
        yield


def spaced_numbers(texts: list[str], **_: Any) -> dict[str, list[list[int]]]:
    """Stands for a tokenizer."""
    return {"input_ids": [list(map(int, text.split())) for text in texts]}


def verdicts(model: Any) -> dict[str, str]:
    blocks, state = running_blocks(model)
    direction = torch.randn(state.shape[-1]) * state.std()
    vector, token_axis = (
        SteeringVector({1: direction}),
        list(state.shape).index(IDS.shape[1]) if 7 in state.shape else 1,
    )

    def forward(call: Any, **steering: Any) -> torch.Tensor:
        return call(IDS, use_cache=False, **steering).logits

    def generate(call: Any, **steering: Any) -> torch.Tensor:
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(call.generate(IDS, attention_mask=torch.ones_like(IDS), **options, **steering).logits)

    def by_row(state: torch.Tensor) -> torch.Tensor:
        """Row 0 on its response, and row 1 on its prompt."""
        rows = state.movedim((token_axis - 1, token_axis), (0, 1))
        is_step = rows.shape[1] == 1
        rows[0, 0 if is_step else IDS.shape[1] - 1 :] += direction
        rows[1, : 0 if is_step else IDS.shape[1]] += direction
        return state

    def steered(run: Any, steering: Any) -> torch.Tensor:
        wrapper = SteeredModel(model)
        try:
            return run(wrapper, steering=steering)
        finally:
            wrapper.unload()

    def under_hook(run: Any, change: Any) -> torch.Tensor:
        with hooked(blocks[1], change):
            return run(model)

    def read_alone(ids: torch.Tensor) -> torch.Tensor:
        seen = []
        with hooked(blocks[1], lambda state: seen.append(state.clone()) or state):
            model(ids[None], use_cache=False)
        return seen[0][0, -1]

    sides = [IDS[0], torch.cat([IDS[0, :5], IDS[1, :4]])]
    pair = tuple(" ".join(map(str, side.tolist())) for side in sides)
    rows = [vector.replace(positions="response"), vector.replace(positions="prompt")]
    checks = {
        "forward": (lambda: steered(forward, vector), lambda: under_hook(forward, direction.add), forward),
        "generate": (lambda: steered(generate, vector), lambda: under_hook(generate, direction.add), generate),
        "rows and positions": (lambda: steered(generate, rows), lambda: under_hook(generate, by_row), generate),
        "extraction": (
            lambda: contrastive(model, spaced_numbers, [pair], [1]).directions[1],
            lambda: read_alone(sides[0]) - read_alone(sides[1]),
            lambda _: torch.zeros(()),
        ),
    }
    return {name: judge(model, *check) for name, check in checks.items()}


def judge(model: Any, ours: Any, reference: Any, unsteered: Any) -> str:
    try:
        base = unsteered(model)
    except Exception:
        return "doesn't run plain"
    try:
        actual = ours()
        expected = reference()
    except UnsupportedModelError:
        return "refused"
    except Exception as error:
        return f"CRASHED: {error!r:.200}"
    effect = (expected - base).nan_to_num().abs().max()
    return "matches" if effect > 0 and (actual - expected).nan_to_num().abs().max() <= 1e-3 * effect else "WRONG"


@torch.no_grad()
def main(kinds: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        model = build(kind)
        results[kind] = verdicts(model) if model is not None else {"forward": "doesn't build"}
        if set(results[kind].values()) != {"matches"}:
            print(kind, results[kind], flush=True)
    counts = Counter(f"{check}: {verdict}" for result in results.values() for check, verdict in result.items())
    exceptions = {kind: result for kind, result in results.items() if set(result.values()) != {"matches"}}
    summary = {
        "transformers": transformers.__version__,
        "architectures": len(results),
        "counts": dict(sorted(counts.items())),
    }
    print(json.dumps(summary, indent=2))
    if not kinds:
        RESULTS.write_text(json.dumps(summary | {"exceptions": exceptions}, indent=1) + "\n")
    sys.exit(any("WRONG" in name or "CRASHED" in name for name in counts))


if __name__ == "__main__":
    main(sys.argv[1:])
