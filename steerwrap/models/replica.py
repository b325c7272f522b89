"""A private copy of a model's modules, on the same weights, for the library's own forward passes.

Hooks, steering layers and eval mode go on the replica. So the user's model is never changed, and other threads can
go on serving or training it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerwrap.models import internals
from steerwrap.models.blocks import hidden_of, placement, with_hidden
from steerwrap.models.decoder import STEERER, BlockSpec, Decoder, find_decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.models.onednn import speed_up_linear_layers
from steerwrap.models.patching import Patch
from steerwrap.models.threads import unsteered
from vector_hub import SteeringError

Hook = Callable[[Tensor], Tensor | None]  # sees a module's hidden state, and may return another


class _StopForward(Exception):
    """Ends a forward pass once everything wanted has been seen."""


class Replica:
    """Runs a model on token ids: unsteered, uncompiled and without dropout."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        # The class's own method, since the instance's may be compiled or belong to a `SteeredModel`.
        self._forward = partial(type(decoder.root).forward, decoder.root)
        self.accepts = set(inspect.signature(self._forward).parameters)
        if decoder.config is not None:
            self.accepts.add("use_cache")  # some take it only through **kwargs
        self.cache_keyword = internals.cache_keyword(self._forward)
        has_embeddings = hasattr(decoder.root, "get_input_embeddings")
        embeddings = decoder.pretrained.get_input_embeddings() if has_embeddings else decoder.root
        self.device = placement(embeddings).device
        self._vocabulary_size = getattr(embeddings, "num_embeddings", torch.inf)
        is_split = placement(decoder.blocks[-1]).device != self.device
        self._index_device = "cpu" if is_split else self.device  # the CPU's indices suit any device, but make it wait
        self._outputs: dict[nn.Module, object] = {}

    @classmethod
    @contextmanager
    def of(cls, model: nn.Module, blocks: BlockSpec | None = None) -> Iterator[Self]:
        """A replica of `model`. Gradients are off inside the context, and can be turned on again."""
        original = find_decoder(model, blocks)
        copies = _copy_modules(original.root)
        try:
            with unsteered(), torch.inference_mode(False), torch.no_grad(), _host_by_default():
                speed_up_linear_layers(copies[original.root])
                yield cls(Decoder(copies[original.root], tuple(copies[block] for block in original.blocks)))
        finally:
            for copy in copies.values():
                vars(copy).clear()  # reference cycles would keep the weights until the garbage collector ran
            copies.clear()

    def placed(self, ids: Tensor) -> Tensor:
        """Token ids on the model's device. They are checked only on their way there, so that the host never waits."""
        if ids.is_cpu and int(ids.max()) >= self._vocabulary_size:
            raise SteeringError(f"Token {int(ids.max())} is outside the model's vocabulary. Is this its tokenizer?")
        return ids.to(self.device)

    def forward(
        self, ids: Tensor, *, source: tuple[Tensor, Tensor] | None = None, cache: object = None, **optional: Any
    ) -> Any:
        """The model's output. Each `optional` argument is passed only if the model takes it.

        An encoder-decoder's encoder reads `source`, which is ids and their mask, or else the same text as its decoder.
        """
        ids = self.placed(ids)
        arguments: dict[str, Any] = {"use_cache": False}
        for name, value in optional.items():
            arguments[name] = value.to(self.device) if isinstance(value, Tensor) else value
        if self.cache_keyword:
            arguments[self.cache_keyword] = cache
        if kept := arguments.get("logits_to_keep"):
            # Indices copy the states. A strided slice makes a frozen head multiply row by row, ten times slower.
            arguments["logits_to_keep"] = torch.arange(-min(kept, ids.shape[1]), 0, device=self._index_device)
        if self.decoder.is_encoder_decoder:
            mask = arguments.get("attention_mask")
            arguments |= {"decoder_input_ids": ids, "decoder_attention_mask": mask, "position_ids": None}
            if source is not None:
                ids, arguments["attention_mask"] = (part.to(self.device) for part in source)
        arguments = {name: value for name, value in arguments.items() if name in self.accepts and value is not None}
        if "input_ids" in self.accepts:
            return self._forward(input_ids=ids, **arguments)
        return self._forward(ids, **arguments)

    def logits(self, ids: Tensor, *, last: int, **optional: Any) -> Tensor:
        """The logits at each row's `last` tokens: `[rows, last, vocabulary]`."""
        return self.logits_of(self.forward(ids, logits_to_keep=last, **optional))[:, -last:]

    def logits_of(self, output: object) -> Tensor:
        logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise UnsupportedModelError(
                f"{self.decoder.name} gives no next-token logits. Load it with AutoModelForCausalLM, or pass "
                "both background= and layers=."
            )
        return logits

    def cache_of(self, output: object) -> object:
        """The key-value cache in a model's output, if it has one."""
        return getattr(output, self.cache_keyword, None) if self.cache_keyword else None

    def read(self, hooks: Mapping[nn.Module, Hook], ids: Tensor, **optional: Any) -> None:
        """Run only until every hooked module has run."""
        waiting = set(hooks)

        def hook_once(module: nn.Module, hidden: Tensor) -> Tensor | None:
            if hidden.ndim != 3 or hidden.shape[:2] != ids.shape:
                raise UnsupportedModelError(
                    f"Can't read {self.decoder.name}: for tokens {tuple(ids.shape)} its blocks return "
                    f"{tuple(hidden.shape)}, not one state a token."
                )
            replacement = hooks[module](hidden) if module in waiting else None
            waiting.discard(module)
            if not waiting:
                raise _StopForward
            return replacement

        try:
            with hooked({module: partial(hook_once, module) for module in hooks}):
                self.forward(ids, **optional)
        except _StopForward:
            return
        raise UnsupportedModelError(f"Can't read {self.decoder.name}: some of its blocks never ran.")

    def states(self, layers: list[int], ids: Tensor, **optional: Any) -> dict[int, Tensor]:
        """The outputs of these blocks, each `[rows, tokens, width]`."""
        states: dict[int, Tensor] = {}

        def keep(layer: int, hidden: Tensor) -> None:
            states[layer] = hidden.clone()

        self.read({self.decoder.blocks[layer]: partial(keep, layer) for layer in layers}, ids, **optional)
        return states

    def unembed(self, states: Tensor) -> Tensor:
        """The logits `[n, vocabulary]` that the model gives when its last block outputs `states`: `[n, width]`."""
        # Swapping them into a one-token pass runs the model's own final norm, head and scaling.
        with self._blocks_replayed(), hooked({self.decoder.blocks[-1]: lambda hidden: states[:, None].to(hidden)}):
            return self.logits_of(self.forward(torch.zeros(1, 1, dtype=torch.long)))[:, 0].float()

    @contextmanager
    def _blocks_replayed(self) -> Iterator[None]:
        """For passes that throw the blocks' work away: each block runs once, and then repeats that output."""

        def replay(block: nn.Module, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            if block not in self._outputs:
                self._outputs[block] = forward(*args, **kwargs)
            return self._outputs[block]

        with ExitStack() as patches:
            for block in self.decoder.blocks:
                patches.callback(Patch.apply(block, "forward", partial(replay, block)).undo)
            yield


def _host_by_default() -> AbstractContextManager[object]:
    """The library's own bookkeeping is on the CPU. This slows every operation, so it's used only if needed."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextmanager
def hooked(hooks: Mapping[nn.Module, Hook]) -> Iterator[None]:
    """Hook the outputs of some of a replica's modules."""

    def forward_hook(hook: Hook, module: nn.Module, args: object, output: object) -> object:
        replacement = hook(hidden_of(output))
        return None if replacement is None else with_hidden(output, replacement)

    with ExitStack() as handles:
        for module, hook in hooks.items():
            handles.enter_context(module.register_forward_hook(partial(forward_hook, hook)))
        yield


def _copy_modules(root: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each of the model's modules, its copy in eval mode."""
    copies: dict[nn.Module, nn.Module] = {}

    def copy(module: nn.Module) -> nn.Module:
        if module not in copies:
            compiled = internals.inside_compile_wrapper(module)
            copies[module] = internals.shallow_copy(module, copy) if compiled is None else copy(compiled)
        return copies[module]

    vars(copy(root)).pop(STEERER, None)
    for original, copied in copies.items():
        state = vars(copied)
        # A closure goes on calling the user's own modules, whose dropout we mustn't switch off.
        if original is not root and copied.training and isinstance(state.get("forward"), FunctionType):
            raise UnsupportedModelError(
                f"A {type(original).__name__} has a patched forward and is in training mode. Call model.eval()."
            )
        state["training"] = False
        for name, value in state.items():
            if type(value) in (MethodType, partial):
                state[name] = _rebound(value, copies)
    return copies


def _rebound(value: Any, copies: dict[nn.Module, nn.Module]) -> Any:
    """A patch on an instance, such as accelerate's or a `SteeredModel`'s, pointed at the copies."""
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _rebound(value.__self__, copies))
    if isinstance(value, partial):
        return partial(_rebound(value.func, copies), *(_rebound(each, copies) for each in value.args), **value.keywords)
    return value
