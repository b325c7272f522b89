"""transformers' continuous batching, which runs in a thread of its own and shares cache blocks by token ids."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from steerwrap.models import internals
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.threads import current, holding
from steerwrap.runtime.adapters import Adapters, Default
from steerwrap.runtime.layer import Call
from steerwrap.runtime.plan import Plan

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig, GenerationMixin

_CONFIG = "continuous_batching_config"


class ContinuousBatching:
    """Stands in for a wrapped model's two ways to start continuous batching."""

    def __init__(self, adapters: Adapters) -> None:
        self.adapters = adapters
        self._may_have_stale_manager = True  # one that was kept, with its cache, from before the model was wrapped

    def entry_points(self) -> dict[str, Callable[..., Any]]:
        return {"generate_batch": self.generate_batch, "init_continuous_batching": self.init_manager}

    def generate_batch(
        self,
        generate_batch: Callable[..., Any],
        /,
        inputs: list[list[int]],
        generation_config: object = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        adapters, config = self.adapters, continuous_batching_config
        if not adapters.attached:
            return generate_batch(inputs, generation_config, config, *args, **kwargs)
        outer, steering = current.call, kwargs.pop("steering", Default.ACTIVE)
        if outer is not None and outer.owner is adapters:  # generate(cache_implementation="paged")
            plan = outer.plan
        else:
            plan = adapters.plan_for(steering, len(inputs) if isinstance(steering, list | tuple) else 1)
        _check_plan(plan)
        is_persistent = args[2] if len(args) > 2 else kwargs.get("persistent_manager")
        if is_persistent:
            config = _for_changing_steering(config)
        with holding(Call(adapters, adapters.plan_of(plan.rows[:1]), generating=True)):
            return generate_batch(inputs, generation_config, config, *args, **kwargs)

    def init_manager(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        adapters = self.adapters
        if not adapters.attached:
            return init(*args, **kwargs)
        kwargs |= dict(zip(("generation_config", _CONFIG, "workload_hints"), args, strict=False))
        call = current.call if current.call is not None and current.call.owner is adapters else None
        if call is None:
            _check_plan(adapters.default_plan)
            kwargs[_CONFIG] = _for_changing_steering(kwargs.get(_CONFIG))
        if self._may_have_stale_manager:
            cast("GenerationMixin", adapters.decoder.root).destroy_cached_continuous_batching_manager()
            self._may_have_stale_manager = False
        manager = init(**kwargs)
        internals.run_batching_thread_in(manager, partial(holding, call))
        return manager


def check_forward(cache: object, plan: Plan) -> None:
    """Check a pass of a long-lived manager, which follows the active adapters."""
    if cache is not None and internals.is_paged_cache(cache):
        _check_plan(plan)
        if internals.shares_blocks(cache):
            raise UnsupportedModelError(
                "This continuous batching manager was made before the model was wrapped, so its cache would "
                "mix differently steered blocks. Make a new one."
            )


def _check_plan(plan: Plan) -> None:
    if plan.is_positional or len(set(plan.rows)) > 1:
        raise UnsupportedModelError(
            "Continuous batching packs requests into one row, so it takes one choice with positions='all' and no gate. "
            "Use generate, or the vLLM plugin."
        )


def _for_changing_steering(config: ContinuousBatchingConfig | None) -> ContinuousBatchingConfig:
    """Shared blocks and captured CUDA graphs would both outlive a change of steering."""
    from transformers import ContinuousBatchingConfig

    return dataclasses.replace(config or ContinuousBatchingConfig(), allow_block_sharing=False, use_cuda_graph=False)
