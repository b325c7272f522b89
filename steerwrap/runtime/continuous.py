"""transformers' continuous batching, which runs in a thread of its own and shares cache blocks by token ids."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from steerwrap.blocks import UnsupportedModelError
from steerwrap.runtime.adapters import Adapters, Default
from steerwrap.runtime.layer import Call
from steerwrap.runtime.plan import Plan
from steerwrap.threads import current, holding

_CONFIG = "continuous_batching_config"


def entry_points(adapters: Adapters) -> dict[str, Callable[..., Any]]:
    return {
        "generate_batch": partial(_generate_batch, adapters),
        "init_continuous_batching": partial(_init_manager, adapters),
    }


def check_forward(cache: Any, plan: Plan) -> None:
    """Check a pass of a long-lived manager, which follows the active adapters."""
    if hasattr(cache, "allow_block_sharing"):
        _check_plan(plan)
        if cache.allow_block_sharing:
            raise UnsupportedModelError(
                "This continuous batching manager was made before the model was wrapped, so its cache would "
                "mix differently steered blocks. Make a new one."
            )


def _check_plan(plan: Plan) -> None:
    if plan.is_positional or len(set(plan.rows)) > 1:
        raise UnsupportedModelError(
            "Continuous batching packs requests into one row, so it takes one choice with positions='all'. "
            "Use generate, or the vLLM plugin."
        )


def _generate_batch(
    adapters: Adapters,
    generate_batch: Callable[..., Any],
    /,
    inputs: list[list[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not adapters.attached:
        return generate_batch(inputs, generation_config, continuous_batching_config, *args, **kwargs)
    outer, steering = current.call, kwargs.pop("steering", Default.ACTIVE)
    if outer is not None and outer.owner is adapters:  # generate(cache_implementation="paged")
        plan = outer.plan
    else:
        plan = adapters.plan_for(steering, len(inputs) if isinstance(steering, list | tuple) else 1)
    _check_plan(plan)
    if kwargs.get("persistent_manager") or any(args[2:3]):
        continuous_batching_config = _for_changing_steering(continuous_batching_config)
    with holding(Call(adapters, adapters.plan_of(plan.rows[:1]), generating=True)):
        return generate_batch(inputs, generation_config, continuous_batching_config, *args, **kwargs)


def _init_manager(adapters: Adapters, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not adapters.attached:
        return init(*args, **kwargs)
    kwargs |= dict(zip(("generation_config", _CONFIG, "workload_hints"), args, strict=False))
    call = current.call if current.call is not None and current.call.owner is adapters else None
    if call is None:
        _check_plan(adapters.active_plan)
        kwargs[_CONFIG] = _for_changing_steering(kwargs.get(_CONFIG))
    kept = getattr(adapters.decoder.root, "_cached_continuous_batching_manager", None)
    if kept is not None and "_run_generation_loop" not in vars(kept):  # filled before the model was wrapped
        adapters.decoder.root.destroy_cached_continuous_batching_manager()
    manager = init(**kwargs)
    manager._run_generation_loop = holding(call)(partial(type(manager)._run_generation_loop, manager))
    return manager


def _for_changing_steering(config: Any) -> Any:
    """Shared blocks and captured CUDA graphs would both outlive a change of steering."""
    from transformers import ContinuousBatchingConfig

    return dataclasses.replace(config or ContinuousBatchingConfig(), allow_block_sharing=False, use_cuda_graph=False)
