"""Fixes a call's steering when it begins, and holds it for that thread until it ends."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from steerwrap.models import internals
from steerwrap.models.decoder import STEERER, Decoder
from steerwrap.models.patching import Patch
from steerwrap.models.threads import current, holding
from steerwrap.runtime import continuous
from steerwrap.runtime.adapters import Adapters, Default
from steerwrap.runtime.gates import Decision, GatePass, generation_decision
from steerwrap.runtime.inputs import Inputs
from steerwrap.runtime.layer import Call
from steerwrap.runtime.monitor import Watch
from steerwrap.runtime.monitored import generate_monitored
from steerwrap.runtime.plan import Plan
from steerwrap.runtime.positions import token_masks
from steerwrap.runtime.steady import SteadyStep
from steerwrap.runtime.training import TrainingWatch
from vector_hub import SteeringError

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_GENERATE_NAMES = (
    "inputs generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn synced_gpus assistant_model "
    "streamer negative_prompt_ids negative_prompt_attention_mask custom_generate"
).split()


class Steerer(Adapters):
    """The adapters, with the entry points through which the model is called."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.forward_names = list(inspect.signature(decoder.root.forward).parameters)
        self.training_watch = TrainingWatch()

    def attach(self) -> None:
        root = self.decoder.root
        entry_points = {"forward": self.inner_forward, "generate": self.inner_generate}
        for name, around in (entry_points | continuous.ContinuousBatching(self).entry_points()).items():
            if hasattr(root, name):
                self.patches.append(Patch.apply(root, name, around))
        vars(root)[STEERER] = self

    def detach(self) -> None:
        super().detach()
        if vars(self.decoder.root).get(STEERER) is self:
            del vars(self.decoder.root)[STEERER]

    def inner_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The model's own `forward`: part of a call already begun, or else a new one."""
        call = current.call
        if not self.attached or current.suspended:
            return forward(*args, **kwargs)
        if call is None or call.owner is not self or "steering" in kwargs or "prompt_lengths" in kwargs:
            return self.forward(forward, args, kwargs)
        if not self._needs_own_pass(call, args, kwargs):
            return forward(*args, **kwargs)
        step = self._step if is_dynamo_compiling() else self._kept_step_outside_graph
        current.call = step(call, args, kwargs)
        try:
            return forward(*args, **kwargs)
        finally:
            current.call = call

    def _needs_own_pass(self, call: Call, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a pass inside a call needs its shape and its masks worked out."""
        if call.generating:
            return len(call.plan.rows) > 1 or call.plan.shape.has_masks
        if call.masks is None:
            return False
        tokens = self._forward_inputs(args, kwargs).tokens()  # prompt tuning puts its own in front
        return tokens is not None and tuple(tokens.shape[:2]) != call.shape and not call.plan.is_positional

    def forward(self, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        begin = self._begin_forward if is_dynamo_compiling() else self._begin_forward_outside_graph
        outer, call = current.call, begin(args, kwargs)
        current.call = call
        try:
            output = forward(*args, **kwargs)
        finally:
            current.call = outer
        if not is_dynamo_compiling():
            self._end_forward_outside_graph(call, output)
        return output

    def inner_generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = current.call
        if not self.attached or (call is not None and call.owner is self and "steering" not in kwargs):
            return generate(*args, **kwargs)
        return self.generate(generate, args, kwargs)

    def wrapper_forward(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(model, args, kwargs)

    def generate(self, generate: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if len(args) > 2 and "monitor" in kwargs:  # it adds to the logits processors, so they must be a keyword
            args, kwargs = args[:2], dict(zip(_GENERATE_NAMES[2 : len(args)], args[2:], strict=True)) | kwargs
        inputs = Inputs(self.decoder, dict(zip(_GENERATE_NAMES, args, strict=False)) | kwargs)
        plan = self._plan_call(kwargs.pop("steering", Default.ACTIVE), inputs.rows())
        columns = inputs.prompt_columns()
        call = Call(self, plan, generating=True, steady=None if columns is None else SteadyStep(columns))
        if plan.is_positional:
            layout = inputs.generate_layout()
            call = call._replace(prompt_masks=token_masks(plan.positions, *layout))
            if plan.gates is not None:
                call = call._replace(decision=generation_decision(plan.gates, inputs, *layout))
        if (monitor := kwargs.pop("monitor", None)) is None:
            with holding(call):
                output = generate(*args, **kwargs)
        else:
            output = generate_monitored(partial(generate, *args), kwargs, inputs, call, monitor, self)
        self.check_attached()
        return output

    def _plan_call(self, steering: object, rows: int | None) -> Plan:
        if isinstance(steering, list | tuple) and _inside_pipeline():
            raise SteeringError(
                "A pipeline takes one steering choice a call: it would hand this whole list to each of its "
                "batches. Call generate directly for one choice a row."
            )
        return self.plan_for(steering, rows)

    def _forward_inputs(self, args: Arguments, kwargs: Keywords) -> Inputs:
        return Inputs(self.decoder, {**dict(zip(self.forward_names, args, strict=False)), **kwargs})

    def _begin_forward(self, args: Arguments, kwargs: Keywords) -> Call:
        steering, prompt_lengths = kwargs.pop("steering", Default.ACTIVE), kwargs.pop("prompt_lengths", None)
        if "monitor" in kwargs:
            raise SteeringError("monitor= goes to generate. To score a finished text, use probe.score.")
        if "adapter_names" in kwargs and not hasattr(self.decoder.root, "peft_config"):
            raise SteeringError("adapter_names= chooses PEFT's adapters, and this model has none. Use steering=.")
        inputs = self._forward_inputs(args, kwargs)
        if not is_dynamo_compiling():
            plan = self._plan_call(steering, inputs.rows())
            continuous.check_forward(inputs.cache(), plan)
        elif steering is Default.ACTIVE:
            plan = self.default_plan
        else:  # a graph break, or with fullgraph=True an error
            plan = torch.compiler.disable(self._plan_call, reason=_INSIDE_GRAPH)(steering, inputs.rows())
        masks = gate_pass = None
        if plan.is_positional:
            layout = inputs.forward_layout(prompt_lengths)
            masks = token_masks(plan.positions, *layout)
            if plan.gates is not None:
                if prompt_lengths is None and kwargs.get("labels") is not None:
                    raise SteeringError("A gate steers only replies. With labels=, pass prompt_lengths= to mark them.")
                count = masks.shape[2]
                decision = Decision(plan.gates, inputs.prompt_ids(count), *layout, start=0, end=count)
                masks, gate_pass = decision.begin_pass(torch.arange(count, device=masks.device), masks)
        return self._pass(plan, inputs, masks, gate_pass, None)

    def _kept_step(self, call: Call, args: Arguments, kwargs: Keywords) -> Call:
        steady = call.steady
        if steady is None or not steady.covers(self._forward_inputs(args, kwargs)):
            return self._step(call, args, kwargs)
        return steady.call or steady.keep(self._step(call, args, kwargs))

    def _step(self, call: Call, args: Arguments, kwargs: Keywords) -> Call:
        """One forward pass inside a call."""
        inputs, masks, gate_pass = self._forward_inputs(args, kwargs), call.prompt_masks, None
        if masks is not None:
            preparer = getattr(self.decoder.pretrained.prepare_inputs_for_generation, "__self__", None)
            if hasattr(preparer, "prompt_encoder"):  # PEFT swaps that method for its own
                raise inputs.refusal("prompt tuning adds tokens of its own")
            columns = inputs.columns().clamp(max=masks.shape[2] - 1)
            masks = masks.to(columns.device)[:, :, columns]
            masks = masks.repeat_interleave((inputs.rows() or 1) // masks.shape[1], dim=1)  # beams
            if call.decision is not None:
                masks, gate_pass = call.decision.begin_pass(columns, masks)
        return self._pass(call.plan, inputs, masks, gate_pass, call.watch)

    def _pass(
        self, plan: Plan, inputs: Inputs, masks: Tensor | None, gate_pass: GatePass | None, watch: Watch | None
    ) -> Call:
        tokens = inputs.tokens()
        if tokens is None or (tokens.shape[0] % len(plan.rows) and not plan.is_uniform):
            return Call(self, plan, watch=watch)
        if plan.skips_sinks is not None:
            masks = plan.without_sinks(masks, inputs.sinks(tokens))
        return Call(self, plan, (tokens.shape[0], tokens.shape[1]), masks, gate_pass=gate_pass, watch=watch)

    def _end_forward(self, call: Call, output: object) -> None:
        self.check_attached()
        if torch.is_grad_enabled():
            # When backward reaches this output, checkpointed blocks are about to run again as this call.
            for tensor in _tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self._begin_backward(call))

    def _begin_backward(self, call: Call) -> None:
        if self.attached:
            self.replay = call
            self.training_watch.note_backward(self.decoder.root)

    _begin_forward_outside_graph = torch.compiler.disable(_begin_forward)
    _kept_step_outside_graph = torch.compiler.disable(_kept_step)
    _end_forward_outside_graph = torch.compiler.disable(_end_forward)


# So that choices become tensors outside the graph.
internals.never_trace(Steerer.inner_forward)
internals.never_trace(Steerer.forward)
internals.never_trace(Steerer.wrapper_forward)

_INSIDE_GRAPH = "steering= becomes tensors outside the graph. Compile the model, and pass steering= to the wrapper."


def _tensors_in(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(part)


def _inside_pipeline() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("transformers.pipelines") for module in modules)
