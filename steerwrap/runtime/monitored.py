"""Runs one `generate` under a monitor."""

from collections.abc import Callable
from typing import Any

from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.threads import holding
from steerwrap.runtime.adapters import Adapters
from steerwrap.runtime.inputs import Inputs
from steerwrap.runtime.layer import Call
from steerwrap.runtime.monitor import Monitor, Probes
from vector_hub import SteeringError

_UNFOLLOWED = {"num_beams": (None, 1), "guidance_scale": (None, 1), "token_healing": (None, False)}


def generate_monitored(
    generate: Callable[..., Any],
    kwargs: dict[str, Any],
    inputs: Inputs,
    call: Call,
    given: Monitor | Probes,
    adapters: Adapters,
) -> Any:
    from transformers import LogitsProcessorList

    monitor = given if isinstance(given, Monitor) else Monitor(given)
    for probe in monitor.probes:
        adapters.decoder.check_probe(probe)
    returns_dict = inputs.option("return_dict_in_generate")
    if monitor is not given and not returns_dict:
        raise SteeringError("The scores come back as output.probe_scores, so pass return_dict_in_generate=True.")
    inputs.check_one_token_a_pass("A monitor")
    for name, plain_values in _UNFOLLOWED.items():
        if inputs.option(name) not in plain_values:
            raise UnsupportedModelError(f"A monitor follows one reply in each row, so it can't go with {name}.")
    if inputs.option("cache_implementation") == "paged":
        raise UnsupportedModelError("A monitor can't follow continuous batching. Use another cache_implementation.")
    adapters.ensure_layers(set(monitor.layers))
    watch = monitor.begin(inputs.end_tokens(), adapters.layers[monitor.layers[0]].placement.device)
    try:
        processors = LogitsProcessorList([*(kwargs.pop("logits_processor", None) or ()), watch])
        with holding(call._replace(plan=call.plan.reading(monitor.layers), watch=watch)):
            output = generate(logits_processor=processors, **kwargs)
    finally:
        watch.is_running = False
    if not watch.logits:
        raise UnsupportedModelError("This decoding loop doesn't call its logits processors, so it can't be monitored.")
    if returns_dict:
        output["probe_scores"] = monitor.scores
    return output
