"""Every private or unstable name of torch, transformers and accelerate that steerwrap relies on.

tests/models/test_internals.py has a test for each, which fails when that name moves.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from steerwrap.models.errors import UnsupportedModelError

# torch.compile and autograd


def never_trace(function: Callable[..., Any]) -> None:
    """When torch.compile starts at this function, it runs eagerly and the graph begins in what it calls.

    When compilation starts further up, the function is traced like any other.
    """
    skip_code(function.__code__)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Check a one-element tensor without breaking the compiled graph."""
    torch._assert_async(condition, message)


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile(module)` wrapped, or None if `module` is no such wrapper."""
    return module._modules.get("_orig_mod")


# nn.Module


def set_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Add a child, or remove it with None. Unlike `add_module`, this is safe while other threads iterate."""
    children = dict(module._modules)
    if child is None:
        children.pop(name, None)
    else:
        children[name] = child
    module._modules = children


def shallow_copy(module: nn.Module, copy_child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """An uncompiled module on the same parameters, with attributes, buffers and hooks of its own."""
    state = dict(vars(module))
    for name, value in state.items():
        if type(value) is OrderedDict and name != "_parameters":  # the tables of hooks
            state[name] = value.copy()
    state["_buffers"] = dict(module._buffers)
    state["_modules"] = {name: None if child is None else copy_child(child) for name, child in module._modules.items()}
    state.pop("_compiled_call_impl", None)
    copy = object.__new__(type(module))
    vars(copy).update(state)
    return copy


CONVERSION_METHOD = "_apply"  # behind `.to()`, `.cuda()` and `.half()`


class ConversionObserver(nn.Module):
    """A module that is told when `.to()`, `.cuda()` or `.half()` reaches it."""

    def converted(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.converted(fn)
        return self


# oneDNN

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` by the operator that torch.compile uses. It has no gradient."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return output


def onednn_pack(weight: Tensor) -> Tensor:
    """A copy of a weight in the layout that `onednn_linear` multiplies by."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
    return packed


# Models that are offloaded or sharded


def execution_device(module: nn.Module) -> torch.device | None:
    """Where accelerate runs a module whose weights are offloaded."""
    for part in module.modules():
        hook = getattr(part, "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if (device := getattr(each, "execution_device", None)) is not None:
                return torch.device(device)
    return None


def is_sharded(model: nn.Module) -> bool:
    """Whether processes hold parts of one model, as under tensor parallelism, FSDP or DeepSpeed."""
    marks = ("device_mesh", "ds_id", "_fsdp_flattened")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks) or bool(
        getattr(model, "tp_size", None)
    )


# transformers


def attention_implementation(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


ATTENTION_CACHE_KEYWORDS = ("cache", "past_key_values")
RECURRENT_CACHE_KEYWORDS = ("cache_params", "state", "mems", "past_buckets_states")


def cache_keyword(forward: Callable[..., Any]) -> str | None:
    """The keyword under which `forward` takes a key-value cache, or None if the model has no such cache."""
    parameters = inspect.signature(forward).parameters
    for name in ATTENTION_CACHE_KEYWORDS:
        if name in parameters:
            return name
    for name, parameter in parameters.items():
        if "Cache" in str(parameter.annotation) and name not in RECURRENT_CACHE_KEYWORDS:
            raise UnsupportedModelError(
                f"This model takes its cache as {name}=, which steerwrap doesn't know. Upgrade steerwrap."
            )
    return None


def first_attention_layer(cache: object) -> int | None:
    """The first of a cache's layers that holds keys. A purely recurrent model's cache has none."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if getattr(layer, "keys", None) is not None:
            return index
    return None


def is_paged_cache(cache: object) -> bool:
    """Whether a cache is continuous batching's."""
    from transformers.generation.continuous_batching import PagedAttentionCache

    return isinstance(cache, PagedAttentionCache)


def shares_blocks(paged_cache: object) -> bool:
    """Whether requests with the same tokens reuse one another's cache blocks."""
    return bool(_required(paged_cache, "allow_block_sharing"))


def run_batching_thread_in(manager: object, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Make a continuous batching manager's own thread do all its work inside `context()`."""
    loop = _required(type(manager), "_run_generation_loop")

    def loop_in_context(*args: Any, **kwargs: Any) -> None:
        with context():
            loop(manager, *args, **kwargs)

    vars(manager)["_run_generation_loop"] = loop_in_context


def _required(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnsupportedModelError(
            f"This version of transformers has no {name}, so continuous batching can't be steered safely. "
            "Upgrade steerwrap, or use generate."
        )
    return getattr(owner, name)
