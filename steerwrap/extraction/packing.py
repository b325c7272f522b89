"""Packs token sequences into batches by length, with each shared prefix stored once.

A row is a tree of tokens in depth-first order. Its attention mask lets a token see only its ancestors, so
every sequence in it gets the activations that it would get alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.data.tokens import pad_rows, shared_prefix
from steerwrap.extraction.processes import ALONE, Processes
from steerwrap.extraction.shortcuts import PrefixCache, only_at
from steerwrap.models import internals
from steerwrap.models.blocks import placement
from steerwrap.models.replica import Replica
from vector_hub.config import whole_number

_LEAST_SHARED = 4  # a shorter prefix saves less than a tree's mask costs
_LEAST_SAVED = 64  # tokens, for a prefix to be worth a pass of its own
_WIDEST_TREE = 2048  # room for a long shared prompt
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 16384
_SAMPLE = [3, 9, 5, 7]  # tokens on which shortcuts are checked


@dataclass
class _Row:
    group: int = 0
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    subtree_ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # by sequence, the columns of its tokens

    def add(self, index: int, sequence: Sequence[int], shared: int) -> None:
        """Add a sequence that shares its first `shared` tokens with the one added last."""
        prefix = next(reversed(self.paths.values()), [])[:shared]
        start, end = len(self.tokens), len(self.tokens) + len(sequence) - shared
        self.tokens += sequence[shared:]
        self.depths += range(shared, len(sequence))
        self.subtree_ends += [end] * (end - start)
        for column in prefix:
            self.subtree_ends[column] = end
        self.paths[index] = [*prefix, *range(start, end)]

    @property
    def branches(self) -> bool:
        return self.depths[-1] != len(self.tokens) - 1


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, tokens]
    inputs: dict[str, Any]  # the mask and positions that go with `ids`
    paths: dict[int, list[int]]  # by sequence, its tokens' indices in the flattened batch
    position_ids: Tensor  # [rows, tokens], with -1 for padding
    groups: list[int]  # each row's


class Packer:
    def __init__(
        self, replica: Replica, batch_tokens: int | None = None, *, share: bool = True, processes: Processes = ALONE
    ) -> None:
        self.replica = replica
        self.processes = processes
        default = _CPU_TOKENS if replica.device.type == "cpu" else _ACCELERATOR_TOKENS
        self.budget = default if batch_tokens is None else whole_number(batch_tokens, "batch_tokens", minimum=1)
        # A tree's mask replaces the model's own, windows included, so a tree must fit inside them.
        names = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
        windows = (getattr(replica.decoder.config, name, None) for name in names)
        limits = [size for size in windows if isinstance(size, int) and size > 0]
        self.window = min(limits, default=math.inf)
        self.widest_tree = min(batch_tokens or max(default, _WIDEST_TREE), self.window) if share else 0
        self._latest_prefix: tuple[object, PrefixCache] | None = None  # training asks for the same one at every step

    def batches(self, sequences: Sequence[Sequence[int]], groups: Sequence[int] | None = None) -> Iterator[Batch]:
        """Sequences of different `groups` never share a row, so that each group can be steered in its own way."""
        return map(self._batch, self._bundles(self._rows(sequences, groups)))

    def batches_read_from(
        self, start: int, sequences: Sequence[Sequence[int]], last: nn.Module, groups: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """As `batches`, for passes that read and steer no token before `start`, and end at the module `last`."""
        tokens = shared_prefix(sequences)[:start]
        rows = self._rows(sequences, groups, cached=len(tokens))
        pays = len(tokens) >= _LEAST_SHARED and len(tokens) * (len(rows) - 1) >= _LEAST_SAVED
        if not (pays and max(len(row.tokens) for row in rows) <= self.widest_tree and self.takes_prefix_caches):
            return self.batches(sequences, groups)
        if self._latest_prefix is None or self._latest_prefix[0] != (tokens, last):
            self._latest_prefix = (tokens, last), PrefixCache(self.replica, tokens, last)
        prefix = self._latest_prefix[1]
        return (self._batch(bundle, prefix) for bundle in self._bundles(rows, cached=len(tokens)))

    def reading_only(self, cells: Tensor, batch: Batch, last: nn.Module) -> AbstractContextManager[None]:
        """Spares the last block's MLP the tokens that aren't read, where they are most of the batch."""
        if 2 * len(cells) < batch.ids.numel() and last in self.replica.decoder.blocks and self._can_skip_mlp_tokens:
            return only_at(cells, last.get_submodule("mlp"))
        return nullcontext()

    def _bundles(self, rows: list[_Row], cached: int = 0) -> Iterator[list[_Row]]:
        bundle: list[_Row] = []
        for row in sorted(rows, key=lambda row: -len(row.tokens)):
            width = len(bundle[0].tokens) if bundle else 0
            is_full = (len(bundle) + 1) * (width - cached // 2) > self.budget  # a cached token is still attended to
            if bundle and (is_full or (row.branches and width > self.widest_tree)):
                yield bundle
                bundle = []
            bundle.append(row)
        if bundle:
            yield bundle

    def _rows(self, sequences: Sequence[Sequence[int]], groups: Sequence[int] | None, cached: int = 0) -> list[_Row]:
        """The first `cached` tokens cost nothing to repeat."""
        groups = groups or [0] * len(sequences)
        rows: list[_Row] = []
        previous: Sequence[int] = []
        for index in sorted(range(len(sequences)), key=lambda index: (groups[index], list(sequences[index]))):
            sequence = sequences[index]
            shared = len(shared_prefix([previous, sequence]))
            is_new_group = not rows or rows[-1].group != groups[index]
            if is_new_group or not self._worth_joining(len(rows[-1].tokens), shared - cached, len(sequence) - shared):
                rows.append(_Row(groups[index]))
                shared = 0
            rows[-1].add(index, sequence, shared)
            previous = sequence
        return rows

    def _worth_joining(self, row_length: int, shared: int, new: int) -> bool:
        # Joining saves `shared` tokens' matrix products, which grow with the model's width, and costs
        # attention between the new tokens and the row.
        saves = shared >= _LEAST_SHARED and shared * (self.replica.decoder.width or 0) >= row_length * new
        return saves and row_length + new <= self.widest_tree and self._takes_trees

    def _batch(self, rows: list[_Row], prefix: PrefixCache | None = None) -> Batch:
        ids, mask = pad_rows([row.tokens for row in rows], left=False)  # on the right, where no position shifts
        width, cached = ids.shape[1], 0 if prefix is None else prefix.length
        paths = {
            index: [number * (width - cached) + column - cached for column in path]
            for number, row in enumerate(rows)
            for index, path in row.paths.items()
        }
        depths = pad_rows([row.depths[cached:] for row in rows], left=False)[0]
        groups = [row.group for row in rows]
        position_ids = depths.masked_fill(mask[:, cached:] == 0, -1)
        if not cached and not any(row.branches for row in rows):
            return Batch(ids, {"attention_mask": mask}, paths, position_ids, groups)
        keys, queries = torch.arange(width), torch.arange(cached, width)[:, None]
        ends = pad_rows([row.subtree_ends for row in rows], left=False)[0].maximum(keys + 1)
        visible = (keys <= queries) & (queries < ends[:, None])  # [rows, queries, keys]
        dtype = placement(self.replica.decoder.blocks[0])[1]
        bias = torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        inputs = {"attention_mask": bias[:, None], "position_ids": depths, "cache": prefix, "use_cache": bool(cached)}
        return Batch(ids[:, cached:], inputs, paths, position_ids, groups)

    @cached_property
    def _takes_trees(self) -> bool:
        """Recurrent and ALiBi models, for two, don't."""
        decoder = self.replica.decoder
        attention = internals.attention_implementation(decoder.config)
        if (
            decoder.is_encoder_decoder
            or attention not in ("eager", "sdpa")
            or "position_ids" not in self.replica.accepts
        ):
            return False
        return self._changes_nothing(lambda layer: self._sample_in_a_tree(layer, None))

    @cached_property
    def takes_prefix_caches(self) -> bool:
        def after_a_prefix(layer: int) -> Tensor:
            return self._sample_in_a_tree(
                layer, PrefixCache(self.replica, _SAMPLE[:2], self.replica.decoder.blocks[layer])
            )

        return self._takes_trees and self._changes_nothing(after_a_prefix)

    @cached_property
    def _can_skip_mlp_tokens(self) -> bool:
        def last_token_only(layer: int) -> Tensor:
            with only_at(torch.tensor([len(_SAMPLE) - 1]), self.replica.decoder.blocks[layer].get_submodule("mlp")):
                return self.replica.states([layer], torch.tensor([_SAMPLE]))[layer][0, -1]

        return self._changes_nothing(last_token_only)

    def _sample_in_a_tree(self, layer: int, prefix: PrefixCache | None) -> Tensor:
        tree = _Row()
        tree.add(0, [*_SAMPLE[:2], *range(10, 18)], shared=0)
        tree.add(1, _SAMPLE, shared=2)
        batch = self._batch([tree], prefix)
        return self.replica.states([layer], batch.ids, **batch.inputs)[layer][0, batch.paths[1][-1]]

    def _changes_nothing(self, shortcut: Callable[[int], Tensor]) -> bool:
        """Whether `shortcut(layer)` gives the state that the sample's last token has in a plain pass."""
        tolerance = max(1e-5, 4 * torch.finfo(placement(self.replica.decoder.blocks[0])[1]).eps)
        try:
            return all(
                (shortcut(layer) - expected).float().norm() <= tolerance * expected.float().norm()
                for layer, expected in self._plain_sample.items()
            )
        except RuntimeError, ValueError, LookupError, TypeError, AttributeError:
            return False

    @cached_property
    def _plain_sample(self) -> dict[int, Tensor]:
        """By layer, for the first block of each kind."""
        blocks = reversed(list(enumerate(self.replica.decoder.blocks)))
        layers = {tuple(map(type, block.modules())): layer for layer, block in blocks}.values()
        return {n: states[0, -1] for n, states in self.replica.states(list(layers), torch.tensor([_SAMPLE])).items()}
