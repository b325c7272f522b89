"""Steering for a flat batch of tokens, in tensors whose addresses never change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerwrap.models.blocks import Placement, hidden_of
from steerwrap.runtime.choice import Terms
from steerwrap.runtime.operators import apply_edit
from steerwrap.runtime.positions import covered
from steerwrap.runtime.stages import StageKind, arrange
from steerwrap.serving.vllm.catalogue import Catalogue
from steerwrap.serving.vllm.gates import GateBuffers, Reading
from vector_hub import Positions
from vector_hub.probe import Gate


class Request(NamedTuple):
    terms: Terms
    prompt_length: int
    reading: Reading

    @classmethod
    def of(cls, catalogue: Catalogue, terms: Terms, prompt: Sequence[int] | None, prompt_length: int) -> Request:
        return cls(terms, prompt_length, Reading(catalogue.turns(terms, prompt)))


class _Slot(NamedTuple):
    number: int
    positions: tuple[Positions, ...]  # for each stage
    skips_sinks: tuple[bool, ...]
    gates: tuple[Gate | None, ...]


class _LayerStage(NamedTuple):
    """What one block reads for one stage."""

    kind: StageKind
    token_slots: Tensor  # [tokens]
    tables: list[Tensor]  # each [slots, ...]


class Buffers:
    """Each distinct steering has a slot in the tables, and each token the slot that it reads in each stage.

    Slot 0 stays zero, for tokens that a stage leaves alone.
    """

    def __init__(self, catalogue: Catalogue, requests: int, tokens: int, placement: Placement) -> None:
        self.catalogue = catalogue
        device, dtype = placement
        stages = arrange([()] * (requests + 1), catalogue.stage_counts, catalogue.erased_rank)
        self.tables: list[list[Tensor]] = []  # for each stage, the operator's tensors: each [layers, slots, ...]
        for stage in stages:
            precision = dtype if stage.kind.is_plain_add else torch.float32
            self.tables.append([each.to(device, precision) for each in stage.tables(catalogue.layers, catalogue.width)])
        self.token_slots = torch.zeros(len(stages), tokens, dtype=torch.long, device=device)
        steered = {layer for vector in catalogue.vectors.values() for layer in vector.layers}
        # Views made once, since in eager mode indexing costs as much as the addition.
        self._by_layer = [
            [
                _LayerStage(stage.kind, slots, [table[index] for table in tables])
                for stage, slots, tables in zip(stages, self.token_slots, self.tables, strict=True)
            ]
            if layer in steered
            else []
            for index, layer in enumerate(catalogue.layers)
        ]
        probes = catalogue.probes
        self.gates = GateBuffers(probes, len(stages), requests, tokens, device) if probes else None
        self._probes_by_layer = [
            [n for n, probe in enumerate(probes) if probe.layer == layer] for layer in catalogue.layers
        ]
        self._capacity = requests
        self._slots: dict[Terms, _Slot] = {}  # least recently used first
        self._filled: object = None

    def run_block(self, index: int, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a block's `forward`, in the compiled graph. `index` is its place in the catalogue's layers."""
        output = block_forward(*args, **kwargs)
        hidden = hidden_of(output)
        residual = output[1] if isinstance(output, tuple) and len(output) > 1 else None  # the stream is their sum
        shape = hidden.shape
        hidden = hidden.view(-1, 1, shape[-1])  # to the operators, each token is a row
        probes = self._probes_by_layer[index]

        def stream_of(states: Tensor) -> Tensor:
            return states.float() if residual is None else states.float() + residual.float().view_as(states)

        arriving = hidden
        for stage in self._by_layer[index]:
            slots = stage.token_slots[: hidden.shape[0]]
            edit = stage.kind.edit([table.index_select(0, slots) for table in stage.tables])
            if residual is None or stage.kind.is_plain_add:
                hidden = apply_edit(edit, hidden)
            else:
                stream = stream_of(hidden)
                hidden = hidden + (apply_edit(edit, stream) - stream).to(hidden.dtype)
        # After this layer's steering, which a gate that it opens mustn't reach, but from the stream before that.
        if probes and self.gates is not None:
            stream = stream_of(arriving)
            for probe in probes:
                self.gates.read(probe, stream[:, 0], self.token_slots)
        hidden = hidden.view(shape)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def fill(self, requests: Sequence[Request], starts: Sequence[int], counts: Sequence[int]) -> None:
        """Prepare a step in which request i runs `counts[i]` tokens, from position `starts[i]` on."""
        slots = [self._slot(request.terms) for request in requests]
        indices = [slot.number for slot in slots]
        positional = {each for slot in slots for each in slot.positions} - {"all"}
        has_sinks = any(start == 0 and any(slot.skips_sinks) for start, slot in zip(starts, slots, strict=True))
        is_decoding = all(start >= request.prompt_length for start, request in zip(starts, requests, strict=True))
        depends_on_positions = positional or has_sinks or self.gates is not None
        names_indices = any(isinstance(positions, tuple) for positions in positional)
        is_steady = not depends_on_positions or (is_decoding and not names_indices)
        layout = (indices, list(counts), is_decoding, [request.reading for request in requests]) if is_steady else None
        if layout and layout == self._filled:  # as in most decoding steps
            return
        self._filled = layout
        sizes = torch.tensor(counts, dtype=torch.long)
        owners = torch.repeat_interleave(sizes)  # each token's request
        token_slots = torch.tensor(indices)[owners].repeat(len(self.tables), 1)
        if depends_on_positions:
            first_tokens = sizes.cumsum(0) - sizes
            position_ids = torch.arange(len(owners)) + (torch.tensor(starts) - first_tokens)[owners]
            lengths = torch.tensor([request.prompt_length for request in requests])[owners]
            for positions in positional:
                applies = torch.tensor([[each == positions for each in slot.positions] for slot in slots])[owners].T
                token_slots.masked_fill_(applies & ~covered(positions, position_ids, lengths), 0)
            skips_sinks = torch.tensor([slot.skips_sinks for slot in slots])[owners].T
            token_slots.masked_fill_(skips_sinks & (position_ids == 0), 0)
            if self.gates is not None:
                readings, gates = [request.reading for request in requests], [slot.gates for slot in slots]
                token_slots = self.gates.fill(token_slots, owners, position_ids, lengths, readings, gates)
        self.token_slots[:, : len(owners)].copy_(token_slots, non_blocking=True)

    def _slot(self, terms: Terms) -> _Slot:
        if not terms:
            count = len(self.tables)
            return _Slot(0, tuple("all" for _ in range(count)), (False,) * count, (None,) * count)
        slot = self._slots.pop(terms, None) or self._new_slot(terms)
        self._slots[terms] = slot
        return slot

    def _new_slot(self, terms: Terms) -> _Slot:
        index = len(self._slots) + 1
        if len(self._slots) == self._capacity:
            # A batch has no more requests than there are slots, so the oldest isn't yet in use in this one.
            index = self._slots.pop(next(iter(self._slots))).number
        stages = arrange([terms], self.catalogue.stage_counts, self.catalogue.erased_rank)
        for stage, tables in zip(stages, self.tables, strict=True):
            for table, values in zip(tables, stage.tables(self.catalogue.layers, self.catalogue.width), strict=True):
                table[:, index].copy_(values[:, 0], non_blocking=True)
        positions = tuple(stage.positions[0] for stage in stages)
        skips_sinks = tuple(stage.skips_sinks[0] for stage in stages)
        return _Slot(index, positions, skips_sinks, tuple(stage.gates[0] for stage in stages))
