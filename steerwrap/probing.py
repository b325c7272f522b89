"""Running a model for our own measurements, without disturbing it or the threads that share it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.blocks import BlockSpec, Decoder, UnsupportedModelError, find_decoder, hidden_of, placement, with_hidden
from steerwrap.products import fast_products
from steerwrap.threads import this_thread_only, unsteered
from vector_hub import SteeringError

Tap = Callable[[Tensor], Tensor | None]  # sees a module's hidden state, and may return another


class _Enough(Exception):
    """Ends a forward pass once everything wanted has been seen."""


@contextmanager
def tapped(taps: Mapping[nn.Module, Tap]) -> Iterator[None]:
    """Tap these modules' outputs, in this thread alone."""

    def hook(tap: Tap, module: nn.Module, args: Any, output: Any) -> Any:
        replaced = tap(hidden_of(output))
        return None if replaced is None else with_hidden(output, replaced)

    with ExitStack() as hooks:
        for module, tap in taps.items():
            hooks.enter_context(module.register_forward_hook(this_thread_only(partial(hook, tap))))
        yield


class Probe:
    """Calls the bare model on token ids."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        # The class's own method, since the instance's may be compiled, and compiled code ignores new hooks.
        self._forward = partial(type(decoder.root).forward, decoder.root)
        self.accepts = set(inspect.signature(self._forward).parameters)
        if decoder.config is not None:
            self.accepts.add("use_cache")  # some take it only through **kwargs
        if any("_compiled_call_impl" in vars(b) or "_orig_mod" in b._modules for b in decoder.blocks):
            raise UnsupportedModelError("Compiled blocks hide their activations. Use the model uncompiled here.")

    @cached_property
    def _embeddings(self) -> nn.Module:
        root: nn.Module = self.decoder.root
        return root.get_input_embeddings() if hasattr(root, "get_input_embeddings") else root  # type: ignore[operator]

    @cached_property
    def device(self) -> torch.device:
        return placement(self._embeddings)[0]

    def forward(self, ids: Tensor, *, source: tuple[Tensor, Tensor] | None = None, **optional: Any) -> Any:
        """`optional` arguments are passed where the model takes them.

        An encoder-decoder's encoder reads `source`, its ids and mask, or else the same text as its decoder.
        """
        if int(ids.max()) >= getattr(self._embeddings, "num_embeddings", torch.inf):
            raise SteeringError(f"Token {int(ids.max())} is outside the model's vocabulary. Is this its tokenizer?")
        ids = ids.to(self.device)
        given = {"use_cache": False} | optional
        given = {name: v.to(self.device) if isinstance(v, Tensor) else v for name, v in given.items()}
        if kept := given.get("logits_to_keep"):
            # Indices copy the states. A strided slice makes a frozen head multiply row by row, ten times slower.
            given["logits_to_keep"] = torch.arange(-min(kept, ids.shape[1]), 0, device="cpu")
        if self.decoder.is_encoder_decoder:
            mask = given.get("attention_mask")
            given |= {"decoder_input_ids": ids, "decoder_attention_mask": mask, "position_ids": None}
            ids, given["attention_mask"] = (part.to(self.device) for part in source) if source else (ids, mask)
        given = {name: value for name, value in given.items() if name in self.accepts and value is not None}
        with self.fast_products():
            return self._forward(input_ids=ids, **given) if "input_ids" in self.accepts else self._forward(ids, **given)

    def fast_products(self) -> AbstractContextManager[Any]:
        return fast_products(*placement(self._embeddings), self.decoder.width or 0)

    def read(self, taps: Mapping[nn.Module, Tap], ids: Tensor, **optional: Any) -> None:
        """Run only until every tapped module has run."""
        waiting = set(taps)

        def tap_once(module: nn.Module, hidden: Tensor) -> Tensor | None:
            if hidden.ndim != 3 or hidden.shape[:2] != ids.shape:
                raise UnsupportedModelError(
                    f"Can't read {self.decoder.name}: for tokens {tuple(ids.shape)} its blocks return "
                    f"{tuple(hidden.shape)}, not one state a token."
                )
            replaced = taps[module](hidden) if module in waiting else None
            waiting.discard(module)
            if not waiting:
                raise _Enough
            return replaced

        try:
            with tapped({module: partial(tap_once, module) for module in taps}):
                self.forward(ids, **optional)
        except _Enough:
            return
        raise UnsupportedModelError(f"Can't read {self.decoder.name}: some of its blocks never ran.")

    def states(self, layers: list[int], ids: Tensor, **optional: Any) -> dict[int, Tensor]:
        """The outputs of these blocks, each `[rows, tokens, width]`."""
        found: dict[int, Tensor] = {}
        taps = {self.decoder.blocks[n]: lambda hidden, n=n: found.update({n: hidden.clone()}) for n in layers}
        self.read(taps, ids, **optional)
        return found

    def unembed(self, states: Tensor) -> Tensor:
        """The logits `[n, vocabulary]` that the model gives when its last block outputs `states`: `[n, width]`."""
        # Swapping them into a one-token pass runs the model's own final norm, head and scaling.
        with tapped({self.decoder.blocks[-1]: lambda hidden: states[:, None].to(hidden)}):
            return self.logits_of(self.forward(torch.zeros(1, 1, dtype=torch.long)))[:, 0].float()

    def logits_of(self, output: Any) -> Tensor:
        logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
        if logits is None or logits.ndim != 3:
            raise UnsupportedModelError(
                f"{self.decoder.name} gives no next-token logits. Load it with AutoModelForCausalLM, or pass "
                "both background= and layers=."
            )
        return logits


@contextmanager
def probing(model: nn.Module, blocks: BlockSpec | None = None) -> Iterator[Probe]:
    """The model unsteered, without dropout or gradients, and afterwards as it was."""
    probe = Probe(find_decoder(model, blocks))
    training = [module for module in probe.decoder.root.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with unsteered(), torch.inference_mode(False), torch.no_grad():
            yield probe
    finally:
        for module in training:
            module.training = True
