"""What the plugin has been checked on. Anything else stops the server at start-up."""

import os
from operator import attrgetter
from typing import Any

from steerwrap.models.errors import UnsupportedModelError

VERSIONS = ("0.32", "0.36")
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# Each setting, with the values at which a block sees every scheduled token once, whole and in order.
_FEATURES: dict[str, tuple[str, list[Any]]] = {
    "speculative decoding": ("speculative_config", [None]),
    "pipeline parallelism": ("parallel_config.pipeline_parallel_size", [1]),
    "context parallelism": ("parallel_config.prefill_context_parallel_size", [1]),
    "micro-batching": ("parallel_config.use_ubatching", [False]),
    "fast prefill": ("cache_config.kv_sharing_fast_prefill", [False]),
    "KV transfer, whose connectors may ignore the cache salt": ("kv_transfer_config", [None]),
    "pooling models": ("model_config.runner_type", ["generate"]),
}


def check_front_end() -> None:
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() not in ("", "0"):
        raise UnsupportedModelError(
            "steerwrap can't steer behind vLLM's Rust front end, which bypasses the cache salt and the checks on each "
            "request. Unset VLLM_USE_RUST_FRONTEND."
        )


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in VERSIONS:
        raise UnsupportedModelError(f"steerwrap hooks into vLLM's internals, and supports {VERSIONS}, not {version}.")


def check_config(config: Any) -> None:
    if (model_type := config.model_config.hf_config.model_type) not in MODEL_TYPES:
        raise UnsupportedModelError(f"steerwrap steers {MODEL_TYPES} models in vLLM, not {model_type!r}.")
    for feature, (path, allowed) in _FEATURES.items():
        if attrgetter(path)(config) not in allowed:
            raise UnsupportedModelError(f"steerwrap can't steer in vLLM with {feature}. Turn it off ({path}).")
