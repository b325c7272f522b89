"""Packs token sequences into batches by length, with each shared prefix stored once.

A row is a tree of tokens in depth-first order. Its attention mask lets a token see only its ancestors, so
every sequence in it gets the activations that it would get alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.blocks import placement
from steerwrap.extraction.processes import ALONE, Processes
from steerwrap.extraction.shortcuts import Stem, only_at
from steerwrap.probing import Probe
from steerwrap.sampling import pad
from vector_hub.config import whole_number

_LEAST_SHARED = 4  # a shorter prefix saves less than a tree's mask costs
_LEAST_SAVED = 64  # tokens, for a stem to be worth a pass of its own
_WIDEST_TREE = 2048  # room for a long shared prompt
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 16384
_SAMPLE = [3, 9, 5, 7]  # tokens on which shortcuts are checked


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
        limits = [size for size in windows if isinstance(size, int) and size > 0]
        self.widest_tree = min([batch_tokens or max(default, _WIDEST_TREE), *limits]) if share else 0

    def batches(self, sequences: Sequence[Sequence[int]]) -> Iterator[Batch]:
        return map(self._batch, self._groups(self._rows(sequences)))

    def batches_read_from(self, start: int, sequences: Sequence[Sequence[int]], last: nn.Module) -> Iterator[Batch]:
        """As `batches`, for passes that read no token before `start` and end at the module `last`."""
        rows = self._rows(sequences)
        tokens = commonprefix(sequences)[:start]  # type: ignore[arg-type]
        pays = len(tokens) >= _LEAST_SHARED and len(tokens) * (len(rows) - 1) >= _LEAST_SAVED
        works = pays and max(len(row.tokens) for row in rows) <= self.widest_tree and self._takes_stems
        stem = Stem(self.probe, tokens, last) if works else None  # type: ignore[arg-type]
        return (self._batch(group, stem) for group in self._groups(rows))

    def reading_only(self, cells: Tensor, batch: Batch, last: nn.Module) -> AbstractContextManager[None]:
        """Spares the last block's MLP the tokens that aren't read, where they are most of the batch."""
        if 2 * len(cells) < batch.ids.numel() and last in self.probe.decoder.blocks and self._takes_thin_mlps:
            return only_at(cells, last.get_submodule("mlp"))
        return nullcontext()

    def _groups(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        group: list[_Row] = []
        for row in sorted(rows, key=lambda row: -len(row.tokens)):
            width = len(group[0].tokens) if group else 0
            if group and ((len(group) + 1) * width > self.budget or (row.branches and width > self.widest_tree)):
                yield group
                group = []
            group.append(row)
        if group:
            yield group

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

    def _batch(self, rows: list[_Row], stem: Stem | None = None) -> Batch:
        ids, mask = pad([row.tokens for row in rows], left=False)  # on the right, where no position shifts
        width, cached = ids.shape[1], 0 if stem is None else stem.length
        paths = {
            index: [number * (width - cached) + column - cached for column in path]
            for number, row in enumerate(rows)
            for index, path in row.paths.items()
        }
        if not cached and not any(row.branches for row in rows):
            return Batch(ids, {"attention_mask": mask}, paths)
        keys, queries = torch.arange(width), torch.arange(cached, width)[:, None]
        ends = pad([row.subtree_ends for row in rows], left=False)[0].maximum(keys + 1)
        visible = (keys <= queries) & (queries < ends[:, None])  # [rows, queries, keys]
        dtype = placement(self.probe.decoder.blocks[0])[1]
        bias = torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        depths = pad([row.depths[cached:] for row in rows], left=False)[0]
        inputs = {"attention_mask": bias[:, None], "position_ids": depths, "cache": stem, "use_cache": bool(cached)}
        return Batch(ids[:, cached:], inputs, paths)

    @cached_property
    def _takes_trees(self) -> bool:
        """Recurrent and ALiBi models, for two, don't."""
        decoder = self.probe.decoder
        attention = getattr(decoder.config, "_attn_implementation", None)
        if decoder.is_encoder_decoder or attention not in ("eager", "sdpa") or "position_ids" not in self.probe.accepts:
            return False
        return self._changes_nothing(lambda layer: self._sample_in_a_tree(layer, None))

    @cached_property
    def _takes_stems(self) -> bool:
        def after_a_stem(layer: int) -> Tensor:
            return self._sample_in_a_tree(layer, Stem(self.probe, _SAMPLE[:2], self.probe.decoder.blocks[layer]))

        return self._takes_trees and self._changes_nothing(after_a_stem)

    @cached_property
    def _takes_thin_mlps(self) -> bool:
        def thinned(layer: int) -> Tensor:
            with only_at(torch.tensor([len(_SAMPLE) - 1]), self.probe.decoder.blocks[layer].get_submodule("mlp")):
                return self.probe.states([layer], torch.tensor([_SAMPLE]))[layer][0, -1]

        return self._changes_nothing(thinned)

    def _sample_in_a_tree(self, layer: int, stem: Stem | None) -> Tensor:
        tree = _Row()
        tree.add(0, [*_SAMPLE[:2], *range(10, 18)], shared=0)
        tree.add(1, _SAMPLE, shared=2)
        batch = self._batch([tree], stem)
        return self.probe.states([layer], batch.ids, **batch.inputs)[layer][0, batch.paths[1][-1]]

    def _changes_nothing(self, shortcut: Callable[[int], Tensor]) -> bool:
        """Whether `shortcut(layer)` gives the state that the sample's last token has in a plain pass."""
        tolerance = max(1e-5, 4 * torch.finfo(placement(self.probe.decoder.blocks[0])[1]).eps)
        try:
            return all(
                (shortcut(layer) - expected).float().norm() <= tolerance * expected.float().norm()
                for layer, expected in self._plain_sample.items()
            )
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError):
            return False

    @cached_property
    def _plain_sample(self) -> dict[int, Tensor]:
        """By layer, for the first block of each kind."""
        blocks = reversed(list(enumerate(self.probe.decoder.blocks)))
        layers = {tuple(map(type, block.modules())): layer for layer, block in blocks}.values()
        return {n: states[0, -1] for n, states in self.probe.states(list(layers), torch.tensor([_SAMPLE])).items()}
