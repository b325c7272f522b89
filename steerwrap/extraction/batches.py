"""Packs token sequences into batches by length, with each shared prefix stored once.

A row is a tree of tokens in depth-first order. Its attention mask lets a token see only its ancestors, so
every sequence in it gets the activations that it would get alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from steerwrap.blocks import placement
from steerwrap.extraction.processes import ALONE, Processes
from steerwrap.probing import Probe
from steerwrap.sampling import pad
from vector_hub.config import whole_number

_LEAST_SHARED = 4  # a shorter prefix saves less than a tree's mask costs
_WIDEST_TREE = 2048  # room for a long shared prompt
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 16384


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    subtree_ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # by sequence, the columns of its tokens

    def add(self, index: int, sequence: Sequence[int], shared: int) -> None:
        """Add a sequence that shares its first `shared` tokens with the one added last."""
        stem = next(reversed(self.paths.values()), [])[:shared]
        start, end = len(self.tokens), len(self.tokens) + len(sequence) - shared
        self.tokens += sequence[shared:]
        self.depths += range(shared, len(sequence))
        self.subtree_ends += [end] * (end - start)
        for column in stem:
            self.subtree_ends[column] = end
        self.paths[index] = [*stem, *range(start, end)]

    @property
    def branches(self) -> bool:
        return self.depths[-1] != len(self.tokens) - 1


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, tokens]
    inputs: dict[str, Any]  # the mask and positions that go with `ids`
    paths: dict[int, list[int]]  # by sequence, its tokens' indices in the flattened batch


class Packer:
    def __init__(
        self, probe: Probe, batch_tokens: int | None = None, *, share: bool = True, processes: Processes = ALONE
    ) -> None:
        self.probe = probe
        self.processes = processes
        default = _CPU_TOKENS if probe.device.type == "cpu" else _ACCELERATOR_TOKENS
        self.budget = default if batch_tokens is None else whole_number(batch_tokens, "batch_tokens", minimum=1)
        # A tree's mask replaces the model's own, windows included, so a tree must fit inside them.
        names = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
        windows = (getattr(probe.decoder.config, name, None) for name in names)
        self.widest_tree = (
            min(
                [
                    batch_tokens or max(default, _WIDEST_TREE),
                    *(size for size in windows if isinstance(size, int) and size > 0),
                ]
            )
            * share
        )

    def batches(self, sequences: Sequence[Sequence[int]]) -> Iterator[Batch]:
        rows: list[_Row] = []
        for row in sorted(self._rows(sequences), key=lambda row: -len(row.tokens)):
            width = len(rows[0].tokens) if rows else 0
            if rows and ((len(rows) + 1) * width > self.budget or (row.branches and width > self.widest_tree)):
                yield self._batch(rows)
                rows = []
            rows.append(row)
        if rows:
            yield self._batch(rows)

    def _rows(self, sequences: Sequence[Sequence[int]]) -> list[_Row]:
        rows: list[_Row] = []
        previous: Sequence[int] = []
        for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
            sequence = sequences[index]
            shared = len(commonprefix([previous, sequence]))  # type: ignore[list-item]
            if not rows or not self._worth_joining(len(rows[-1].tokens), shared, len(sequence) - shared):
                rows.append(_Row())
                shared = 0
            rows[-1].add(index, sequence, shared)
            previous = sequence
        return rows

    def _worth_joining(self, row_length: int, shared: int, new: int) -> bool:
        # Joining saves `shared` tokens' matrix products, which grow with the model's width, and costs
        # attention between the new tokens and the row.
        saves = shared >= _LEAST_SHARED and shared * (self.probe.decoder.width or 0) >= row_length * new
        return saves and row_length + new <= self.widest_tree and self._takes_trees

    def _batch(self, rows: list[_Row]) -> Batch:
        ids, mask = pad([row.tokens for row in rows], left=False)  # on the right, where no position shifts
        width = ids.shape[1]
        paths = {
            index: [number * width + column for column in path]
            for number, row in enumerate(rows)
            for index, path in row.paths.items()
        }
        if not any(row.branches for row in rows):
            return Batch(ids, {"attention_mask": mask}, paths)
        columns = torch.arange(width)
        ends = pad([row.subtree_ends for row in rows], left=False)[0].maximum(columns + 1)
        visible = (columns <= columns[:, None]) & (columns[:, None] < ends[:, None])  # [rows, query, key]
        dtype = placement(self.probe.decoder.blocks[0])[1]
        bias = torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        depths = pad([row.depths for row in rows], left=False)[0]
        return Batch(ids, {"attention_mask": bias[:, None], "position_ids": depths}, paths)

    @cached_property
    def _takes_trees(self) -> bool:
        """Whether a tree gives what its sequences give alone. Recurrent and ALiBi models, for two, fail."""
        decoder = self.probe.decoder
        attention = getattr(decoder.config, "_attn_implementation", None)
        if decoder.is_encoder_decoder or attention not in ("eager", "sdpa") or "position_ids" not in self.probe.accepts:
            return False
        # One block of each kind is enough.
        kinds = {tuple(map(type, block.modules())): n for n, block in reversed(list(enumerate(decoder.blocks)))}
        layer, tree, alone = max(kinds.values()), _Row(), [3, 9, 5, 7]
        tree.add(0, [3, *range(4, 12)], shared=0)
        tree.add(1, alone, shared=1)
        batch = self._batch([tree])
        try:
            packed = self.probe.states([layer], batch.ids, **batch.inputs)[layer][0, batch.paths[1]]
        except (RuntimeError, ValueError, IndexError, TypeError):
            return False
        expected = self.probe.states([layer], torch.tensor([alone]))[layer][0]
        tolerance = max(1e-5, 4 * torch.finfo(placement(decoder.blocks[0])[1]).eps)
        return bool(((packed - expected).float().norm(dim=1) <= tolerance * expected.float().norm(dim=1)).all())
