"""Steering for a flat batch of tokens, in tensors whose addresses never change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerwrap.blocks import hidden_of
from steerwrap.runtime.arithmetic import Edit, apply
from steerwrap.runtime.choice import Terms
from steerwrap.runtime.plan import Placement, stage_positions, stage_tables, stages_of
from steerwrap.runtime.positions import covered
from steerwrap.serving.catalogue import Catalogue
from vector_hub import Positions


class Request(NamedTuple):
    terms: Terms
    prompt_length: int


class Buffers:
    """Each distinct steering has a slot in the tables, and each token the slot that it reads in each stage.

    Slot 0 stays zero, for tokens that a stage leaves alone.
    """

    def __init__(self, catalogue: Catalogue, requests: int, tokens: int, placement: Placement) -> None:
        self.catalogue = catalogue
        device, dtype = placement
        self.tables: list[list[Tensor]] = []  # for each stage, the parts of an edit, each [layers, slots, width or 1]
        for edit, _ in self._stages(()):
            precision = dtype if edit.unit is None else None
            sizes = [(part, (len(part), requests + 1, part.shape[3])) for part in edit if part is not None]
            self.tables.append([part.new_zeros(size, device=device, dtype=precision) for part, size in sizes])
        self.token_slots = torch.zeros(len(self.tables), tokens, dtype=torch.long, device=device)
        # Views made once, since in eager mode indexing costs as much as the addition.
        self._by_layer = [
            [
                (slots, [table[index] for table in tables])
                for slots, tables in zip(self.token_slots, self.tables, strict=True)
            ]
            for index in range(len(catalogue.layers))
        ]
        self._capacity = requests
        self._slots: dict[Terms, tuple[int, tuple[Positions, ...]]] = {}  # least recently used first
        self._filled: Any = None

    def after(self, index: int, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs inside the compiled graph. `index` is the block's place among the catalogue's layers."""
        output = block_forward(*args, **kwargs)
        hidden = hidden_of(output)
        residual = output[1] if isinstance(output, tuple) and len(output) > 1 else None  # the stream is their sum
        for token_slots, tables in self._by_layer[index]:
            slots = token_slots[: hidden.shape[-2]]
            edit = Edit(*[table.index_select(0, slots) for table in tables])
            if residual is None or edit.unit is None:
                hidden = apply(edit, hidden)
            else:
                stream = hidden.float() + residual.float()
                hidden = hidden + (apply(edit, stream) - stream).to(hidden.dtype)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def fill(self, requests: Sequence[Request], starts: Any, counts: Any) -> None:
        """Prepare a step in which request i runs `counts[i]` tokens, from position `starts[i]` on."""
        slots, kinds = zip(*(self._slot(request.terms) for request in requests), strict=True)
        positional = {kind for stages in kinds for kind in stages} - {"all"}
        layout = None if positional else (slots, list(counts))
        if layout and layout == self._filled:  # as in most decoding steps
            return
        self._filled = layout
        counts = torch.tensor(counts, dtype=torch.long)
        owners = torch.repeat_interleave(counts)  # each token's request
        token_slots = torch.tensor(slots)[owners].repeat(len(self.tables), 1)
        for kind in positional:
            ranks = torch.arange(len(owners)) + (torch.tensor(starts) - counts.cumsum(0) + counts)[owners]
            lengths = torch.tensor([request.prompt_length for request in requests])[owners]
            has_kind = torch.tensor([[other == kind for other in stages] for stages in kinds])[owners].T
            token_slots.masked_fill_(has_kind & ~covered(kind, ranks, lengths), 0)
        self.token_slots[:, : len(owners)].copy_(token_slots, non_blocking=True)

    def _slot(self, terms: Terms) -> tuple[int, tuple[Positions, ...]]:
        if not terms:
            return 0, tuple("all" for _ in self.tables)
        if (entry := self._slots.pop(terms, None)) is None:
            # A batch has no more requests than there are slots, so the oldest isn't yet in use in this one.
            is_full = len(self._slots) == self._capacity
            slot = self._slots.pop(next(iter(self._slots)))[0] if is_full else len(self._slots) + 1
            edits, kinds = zip(*self._stages(terms), strict=True)
            for tables, edit in zip(self.tables, edits, strict=True):
                for table, part in zip(tables, edit, strict=False):
                    table[:, slot].copy_(part[:, 0, 0], non_blocking=True)
            entry = slot, kinds
        self._slots[terms] = entry
        return entry

    def _stages(self, terms: Terms) -> list[tuple[Edit, Positions]]:
        stages, general = stages_of([terms], self.catalogue.outline)
        layers, width = self.catalogue.layers, self.catalogue.width
        return [
            (stage_tables(stage, layers, width, is_general=n < general), stage_positions(stage)[0])
            for n, stage in enumerate(stages)
        ]
