"""The rows that the sampler is writing, with their cache and their steering."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from steerwrap.data.tokens import pad_rows, padding_inputs
from steerwrap.display.progress import progress
from steerwrap.extraction.packing import Packer
from steerwrap.models import internals
from steerwrap.models.blocks import placement
from steerwrap.runtime.gates import Decision, Gates
from steerwrap.runtime.positions import position_ids_of
from steerwrap.runtime.runner import Mix, Runner, vectors_in

Steering = Sequence[Mix] | Mapping[int, Tensor]  # one mix for each row or for all, or shifts to add to all
Prompts = Sequence[Sequence[int]]


def begin_decoding(runner: Runner, packer: Packer, prompts: Prompts, steering: Steering, steps: int) -> Decoding:
    vectors = [] if isinstance(steering, Mapping) else [vector for mix in steering for vector in vectors_in(mix)]
    needs_whole_prompts = any(vector.gate or isinstance(vector.positions, tuple) for vector in vectors)
    fits = max(map(len, prompts)) + steps <= packer.window
    if fits and not needs_whole_prompts and packer.takes_prefix_caches:
        return _SharedDecoding(runner, packer, prompts, steering, steps)
    return Decoding(runner, prompts, steering)


class Decoding:
    """Works for any model: it runs the left-padded prompts, and keeps whatever cache the model gives."""

    def __init__(self, runner: Runner, prompts: Prompts, steering: Steering) -> None:
        self.runner = runner
        self.steering = steering
        self.rows = torch.arange(len(prompts), device=runner.device)
        self.source = None
        if runner.decoder.is_encoder_decoder:
            self.source = pad_rows(prompts, left=False)
            prompts = [runner.decoder.start_tokens] * len(prompts)
        ids, mask = pad_rows(prompts, left=True)
        self.ids, self.mask = runner.placed(ids), mask.to(runner.device)
        self.prompt_lengths = self.mask.sum(1, keepdim=True)
        self.cache: object = None
        self.plan = runner.plan_adding(steering) if isinstance(steering, Mapping) else runner.plan(steering)
        self.decision = None if self.plan.gates is None else self._decision(self.plan.gates)

    @property
    def can_shrink(self) -> bool:
        return self.source is None and self.decision is None and isinstance(self.cache, Cache | None)

    def next_logits(self) -> Tensor:
        runner = self.runner
        new = slice(None) if self.cache is None else slice(-1, None)
        with runner.steering(self.plan, position_ids_of(self.mask)[:, new], self.prompt_lengths, self.decision):
            output = runner.forward(
                self.ids[:, new],
                source=self.source,
                cache=self.cache,
                use_cache=True,
                logits_to_keep=1,
                **self._inputs(new),
            )
        self.cache = runner.cache_of(output)
        return runner.logits_of(output)[:, -1].to(runner.device)

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def keep(self, indices: Tensor) -> None:
        """Drop the other rows."""
        self.rows, self.ids, self.mask = self.rows[indices], self.ids[indices], self.mask[indices]
        self.prompt_lengths = self.prompt_lengths[indices]
        if isinstance(self.cache, Cache):
            self.cache.reorder_cache(indices)  # type: ignore[arg-type]
        if isinstance(self.steering, Sequence) and len(self.steering) > 1:
            self.plan = self.runner.plan([self.steering[row] for row in self.rows.tolist()])

    def _decision(self, gates: Gates) -> Decision:
        ids, mask = (torch.nn.functional.pad(part, (0, 1), value=1) for part in (self.ids, self.mask))
        end = self.ids.shape[1]
        return Decision(gates, ids, position_ids_of(mask), self.prompt_lengths, start=0, end=end)

    def _inputs(self, new: slice) -> dict[str, Any]:
        inputs = padding_inputs(self.mask, new)
        if self.source is None and internals.first_attention_layer(self.cache) is None:
            inputs["attention_mask"] = self.mask[:, new]  # a recurrent model's mask covers only the new tokens
        return inputs


class _SharedDecoding(Decoding):
    """Runs each shared prefix once, such as a chat template's, and decodes into a cache that is allocated once."""

    def __init__(self, runner: Runner, packer: Packer, prompts: Prompts, steering: Steering, steps: int) -> None:
        super().__init__(runner, prompts, steering)
        cached = self.ids.shape[1] - 1  # each prompt's last token is the first step
        self.cache = self.rows_cache = _RowsCache(len(prompts), cached, capacity=cached + steps)
        self.dtype = placement(runner.decoder.blocks[0]).dtype
        self._prefill(packer, [list(prompt[:-1]) for prompt in prompts])

    def append(self, tokens: Tensor) -> None:
        super().append(tokens)
        self.rows_cache.length += 1

    def _inputs(self, new: slice) -> dict[str, Any]:
        # Given a ready mask, the model doesn't wait for the device to learn whether there is padding.
        bias = (1 - self.mask).to(self.dtype) * torch.finfo(self.dtype).min
        return padding_inputs(self.mask, new) | {"attention_mask": bias[:, None, None]}

    def _prefill(self, packer: Packer, heads: list[list[int]]) -> None:
        runner, last_block = self.runner, self.runner.decoder.blocks[-1]
        rows = [row for row, head in enumerate(heads) if head]
        numbers: dict[Mix, int] = {}
        groups = [numbers.setdefault(self._prompt_steering(row), len(numbers)) for row in rows]
        by_group = list(numbers)
        for batch in progress("Reading prompts", list(packer.batches([heads[row] for row in rows], groups))):
            plan = self.plan if isinstance(self.steering, Mapping) else runner.plan([by_group[n] for n in batch.groups])
            cache = DynamicCache()
            beyond_every_token = batch.position_ids.amax(1, keepdim=True) + 2
            with runner.steering(plan, batch.position_ids, beyond_every_token):
                inputs = batch.inputs | {"cache": cache, "use_cache": True}
                runner.read({last_block: lambda hidden: None}, batch.ids, **inputs)
            self.rows_cache.fill(cache, {rows[index]: path for index, path in batch.paths.items()})

    def _prompt_steering(self, row: int) -> Mix:
        if isinstance(self.steering, Mapping):
            return None
        mix = self.steering[row if len(self.steering) > 1 else 0]
        return tuple(vector for vector in vectors_in(mix) if vector.positions != "response")


class _RowsCache(DynamicCache):
    """Keys and values in buffers of `[rows, heads, capacity, width]`, of which `length` columns are filled."""

    def __init__(self, rows: int, length: int, capacity: int) -> None:
        super().__init__()
        self.row_count, self.length, self.capacity = rows, length, capacity
        self.buffers: dict[int, list[Tensor]] = {}

    def fill(self, packed: DynamicCache, paths: Mapping[int, list[int]]) -> None:
        """Copy in each row's tokens from a packed batch's cache, so that they end at `length`."""
        rows = torch.tensor([row for row, path in paths.items() for _ in path])
        columns = torch.tensor([n for path in paths.values() for n in range(self.length - len(path), self.length)])
        cells = torch.tensor([cell for path in paths.values() for cell in path])
        layers: Any = packed.layers
        for index, layer in enumerate(layers):
            states = layer.keys, layer.values
            rows, columns, cells = (each.to(layer.keys.device) for each in (rows, columns, cells))
            for buffer, state in zip(self._buffers_like(index, states), states, strict=True):
                buffer[rows, :, columns] = state.transpose(1, 2).flatten(0, 1)[cells]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers_like(layer_idx, (key_states, value_states))
        end = self.length + 1
        keys[:, :, self.length : end] = key_states
        values[:, :, self.length : end] = value_states
        return keys[:, :, :end], values[:, :, :end]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.row_count = len(beam_idx)
        for buffers in self.buffers.values():
            buffers[:] = [buffer[beam_idx.to(buffer.device)] for buffer in buffers]

    def _buffers_like(self, layer: int, states: Sequence[Tensor]) -> list[Tensor]:
        if layer not in self.buffers:
            shapes = [(self.row_count, state.shape[1], self.capacity, state.shape[3]) for state in states]
            self.buffers[layer] = [state.new_zeros(shape) for state, shape in zip(states, shapes, strict=True)]
        return self.buffers[layer]
