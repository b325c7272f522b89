"""The places where the plugin joins vLLM. They are private, which is why the version is checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

from steerwrap.models.blocks import Placement
from steerwrap.models.decoder import Decoder, outermost_stack
from steerwrap.models.patching import Patch
from steerwrap.serving.choices import ARGUMENT
from steerwrap.serving.vllm import support
from steerwrap.serving.vllm.buffers import Buffers, Request
from steerwrap.serving.vllm.catalogue import Catalogue
from vector_hub import SteeringError

_KEY = "steerwrap"


@cache
def install(setting: str) -> None:
    support.check_front_end()
    import vllm

    support.check_version(vllm.__version__)
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.gpu_worker import Worker

    catalogue = Catalogue(setting)
    _around(EngineArgs, "create_engine_config", partial(_create_config, catalogue))
    _around(InputProcessor, "process_inputs", partial(_process_inputs, catalogue))
    _around(Worker, "load_model", partial(_load_model, catalogue))
    for request_class in (CompletionRequest, ChatCompletionRequest):
        _around(request_class, "to_sampling_params", partial(_to_sampling_params, catalogue))
        _around(request_class, "to_beam_search_params", _to_beam_search_params)


def _around(cls: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(cls, name)

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, partial(original, self, *args, **kwargs))

    setattr(cls, name, method)


@contextmanager
def _as_bad_request() -> Iterator[None]:
    from vllm.exceptions import VLLMValidationError

    try:
        yield
    except SteeringError as error:
        raise VLLMValidationError(str(error), parameter=ARGUMENT) from error


def _create_config(catalogue: Catalogue, arguments: Any, create: Callable[[], Any]) -> Any:
    # vLLM hashes this into the compile cache's key, which doesn't otherwise see patched blocks.
    arguments.additional_config = {**(arguments.additional_config or {}), _KEY: catalogue.fingerprint}
    config = create()
    support.check_config(config)
    return config


def _to_sampling_params(catalogue: Catalogue, request: Any, convert: Callable[[], Any]) -> Any:
    with _as_bad_request():  # before a stream's 200 has been sent
        catalogue.terms(request.vllm_xargs)
    return convert()


def _to_beam_search_params(request: Any, convert: Callable[[], Any]) -> Any:
    with _as_bad_request():
        if (request.vllm_xargs or {}).get(ARGUMENT):
            raise SteeringError("vLLM's beam search drops vllm_xargs, so it can't be steered.")
    return convert()


def _process_inputs(catalogue: Catalogue, processor: Any, process: Callable[[], Any]) -> Any:
    request = process()
    arguments, dtype = getattr(request.sampling_params, "extra_args", None), processor.model_config.dtype
    with _as_bad_request():
        terms = catalogue.terms(arguments)
        if catalogue.turns(terms, request.prompt_token_ids):
            request.sampling_params.skip_reading_prefix_cache = True  # a cached turn would never pass the probe
        if request.resumable and terms:
            raise SteeringError("Streamed input changes the prompt as it runs, so it can't be steered.")
        request.cache_salt = catalogue.admit(arguments, _prompt_length(request), request.cache_salt, dtype)
    return request


def _load_model(catalogue: Catalogue, worker: Any, load: Callable[[], Any]) -> None:
    config, runner = worker.vllm_config, worker.model_runner
    if config.additional_config.get(_KEY) != catalogue.fingerprint:
        raise SteeringError("This worker's vectors differ from the server's. Give every process the same files.")
    load()
    decoder = Decoder(runner.get_model(), outermost_stack(runner.get_model()))
    for vector in catalogue.vectors.values():
        decoder.check_vector(vector)
    scheduler = config.scheduler_config
    tokens = max(scheduler.max_num_batched_tokens, config.compilation_config.max_cudagraph_capture_size or 0)
    buffers = Buffers(catalogue, scheduler.max_num_seqs, tokens, Placement(worker.device, config.model_config.dtype))
    for index, layer in enumerate(catalogue.layers):
        Patch.apply(decoder.blocks[layer], "forward", partial(buffers.run_block, index))
    (_follow_v2 if hasattr(runner, "req_states") else _follow_v1)(runner, buffers)


def _follow_v2(runner: Any, buffers: Buffers) -> None:
    requests: dict[str, Request] = {}

    def finish_requests(finish: Callable[..., None], scheduled: Any) -> None:
        finish(scheduled)
        for name in scheduled.finished_req_ids:
            requests.pop(name, None)

    def add_requests(add: Callable[..., None], scheduled: Any) -> None:
        add(scheduled)
        for new in scheduled.scheduled_new_reqs:
            if new.req_id not in requests:  # a preempted request comes again, and keeps what its gates have read
                requests[new.req_id] = _request(buffers.catalogue, new)

    def prepare_inputs(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        running = [requests[name] for name in batch.req_ids]
        buffers.fill(running, batch.num_computed_tokens_np, batch.num_scheduled_tokens)
        return batch

    Patch.apply(runner, "finish_requests", finish_requests)
    Patch.apply(runner, "add_requests", add_requests)
    Patch.apply(runner, "prepare_inputs", prepare_inputs)


def _follow_v1(runner: Any, buffers: Buffers) -> None:
    def request_of(state: Any) -> Request:
        if _KEY not in vars(state):  # kept on the state, since a finished request's id may come again
            vars(state)[_KEY] = _request(buffers.catalogue, state)
        request: Request = vars(state)[_KEY]
        return request

    def prepare_inputs(prepare: Callable[..., Any], scheduled: Any, counts: Any) -> Any:
        batch = runner.input_batch
        running = [request_of(runner.requests[name]) for name in batch.req_ids]
        buffers.fill(running, batch.num_computed_tokens_cpu[: len(running)], counts)
        return prepare(scheduled, counts)

    Patch.apply(runner, "_prepare_inputs", prepare_inputs)


def _request(catalogue: Catalogue, request: Any) -> Request:
    terms = catalogue.terms(getattr(request.sampling_params, "extra_args", None))
    return Request.of(catalogue, terms, request.prompt_token_ids, _prompt_length(request))


def _prompt_length(request: Any) -> int:
    return len(request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids)
