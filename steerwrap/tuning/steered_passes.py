"""Forward passes under candidate vectors, by the runtime's own plans, without wrapping the model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.blocks import UnsupportedModelError, hidden_of, placement
from steerwrap.extraction.batches import Batch, Packer
from steerwrap.extraction.records import texts_in
from steerwrap.extraction.tokens import Encoder
from steerwrap.probing import Probe, Tap, probing, tapped
from steerwrap.progress import progress
from steerwrap.runtime.arithmetic import apply
from steerwrap.runtime.choice import resolve
from steerwrap.runtime.plan import Outline, build_plan
from steerwrap.runtime.positions import gates_for, ranks_of
from steerwrap.threads import this_thread_only
from vector_hub import SteeringError, SteeringVector

Candidate = SteeringVector | None
_STATES_AT_ONCE = 512  # each becomes a whole vocabulary of logits


class RowSteering:
    """One candidate for each row of a batch, or one for all."""

    def __init__(self, probe: Probe, candidates: Sequence[Candidate]) -> None:
        self.blocks = probe.decoder.blocks
        vectors = [vector for vector in candidates if vector is not None]
        layers = {layer for vector in vectors for layer in vector.directions}
        placements = {layer: placement(self.blocks[layer]) for layer in layers}
        width = vectors[0].width if vectors else 1
        self.plan = build_plan([resolve(vector, {}) for vector in candidates], placements, width, Outline())

    def taps(self, ranks: Tensor, prompt_lengths: Tensor) -> dict[int, Tap]:
        """By layer, what to do to a pass over the last of the tokens with these ranks."""
        gates = gates_for(self.plan.positions, ranks, prompt_lengths) if self.plan.is_positional else None

        def steer(layer: int, hidden: Tensor) -> Tensor:
            for edit, gate in self.plan.lean[layer]:
                steered = apply(edit, hidden)
                if gate is not None and gates is not None:
                    steered = steered.where(gates[gate, :, -hidden.shape[1] :, None].to(hidden.device), hidden)
                hidden = steered
            return hidden

        return {layer: partial(steer, layer) for layer in self.plan.lean}

    def over(self, mask: Tensor, new_tokens: int = 0) -> AbstractContextManager[None]:
        """Steer a pass in which each row's last `new_tokens` tokens follow its prompt."""
        taps = self.taps(ranks_of(mask), mask.sum(1, keepdim=True) - new_tokens)
        return tapped({self.blocks[layer]: tap for layer, tap in taps.items()})


def next_token_logprobs(
    model: nn.Module, tokenizer: Any, prompts: Sequence[Any], vectors: Sequence[Candidate]
) -> Tensor:
    """`[vectors, prompts, vocabulary]`: each prompt's next token under each vector, or under None for no steering.

    Prefixes are shared between prompts, and the blocks below a vector's first layer between vectors.
    """
    with probing(model) as probe:
        for vector in filter(None, vectors):
            probe.decoder.check_vector(vector)
        encoder, texts = Encoder(tokenizer, probe.decoder), list(texts_in(prompts))
        if not vectors or not texts or len(texts) < len(prompts):
            raise SteeringError("Give one or more vectors and prompts, and no blank prompt.")
        return option_logprobs(probe, encoder.encode_whole(list(map(encoder.render_prompt, texts))), None, vectors)


def option_logprobs(
    probe: Probe,
    prompts: Sequence[Sequence[int]],
    options: Sequence[Sequence[int]] | None,
    candidates: Sequence[Candidate],
) -> Tensor:
    """`[candidates, prompts, options]`, for each prompt's own option tokens or, with None, for all tokens."""
    steerings = [RowSteering(probe, [candidate]) for candidate in candidates]
    packer = Packer(probe, share=not any(steering.plan.is_positional for steering in steerings))
    order: list[int] = []
    scores: list[Tensor] = []
    replays = len(candidates) > 1 and _replay_is_exact(probe)
    with progress("Scoring", total=len(prompts) * len(candidates)) as bar:
        for batch in packer.batches(prompts):
            replay = _Replay(probe, batch)
            layout, finals = replay.layout(), []
            for steering in steerings:
                taps = steering.taps(*layout)
                finals.append(replay.from_first_steered(taps) if replays else replay.whole(taps))
                bar.update(len(batch.paths))
            states = torch.cat(finals)
            wanted = [options[index] for index in batch.paths] * len(candidates) if options else []
            parts = []
            for start in range(0, len(states), _STATES_AT_ONCE):
                logprobs = probe.unembed(states[start : start + _STATES_AT_ONCE]).log_softmax(-1).cpu()
                parts.append(
                    logprobs.gather(1, torch.tensor(wanted[start : start + len(logprobs)])) if wanted else logprobs
                )
            scores.append(torch.cat(parts).view(len(candidates), len(batch.paths), -1))
            order += batch.paths
    return torch.cat(scores, 1)[:, torch.tensor(order).argsort()]


def _replay_is_exact(probe: Probe) -> bool:
    """It isn't, where blocks pass more than the hidden state from one to the next."""
    replay = _Replay(probe, next(Packer(probe).batches([[3, 4, 5]])))
    taps: dict[int, Tap] = {0: lambda hidden: hidden.roll(1, -1)}
    try:
        return torch.equal(replay.from_first_steered(taps), replay.whole(taps))
    except (TypeError, IndexError):
        return False


class _Replay:
    """Gives the last block's output at each of a batch's last tokens."""

    def __init__(self, probe: Probe, batch: Batch) -> None:
        if probe.decoder.is_encoder_decoder:
            raise UnsupportedModelError(f"Scoring answers needs a decoder-only model, not {probe.decoder.name}.")
        self.probe, self.batch, self.blocks = probe, batch, probe.decoder.blocks
        self.ends = [path[-1] for path in batch.paths.values()]
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any], Tensor]] = []

    def layout(self) -> tuple[Tensor, Tensor]:
        """Ranks and prompt lengths. They mean nothing in a tree, which only steering of all tokens gets."""
        lengths = torch.zeros(len(self.batch.ids), 1, dtype=torch.long)
        for path in self.batch.paths.values():
            lengths[path[0] // self.batch.ids.shape[1]] = len(path)
        return ranks_of(torch.arange(self.batch.ids.shape[1]) < lengths), lengths

    def whole(self, taps: dict[int, Tap]) -> Tensor:
        last = len(self.blocks) - 1
        with tapped({self.blocks[layer]: tap for layer, tap in taps.items()}):
            return self.probe.states([last], self.batch.ids, **self.batch.inputs)[last].flatten(0, 1)[self.ends]

    def from_first_steered(self, taps: dict[int, Tap]) -> Tensor:
        """Calls the upper blocks again with the arguments that they had in one unsteered pass."""
        if not self.calls:
            self._record()
        first = min(taps, default=len(self.blocks) - 1)
        hidden: Any = self.calls[first][2]
        for layer in range(first, len(self.blocks)):
            if layer > first:
                args, kwargs, _ = self.calls[layer]
                with self.probe.fast_products():
                    hidden = hidden_of(self.blocks[layer](hidden, *args[1:], **kwargs))
            hidden = taps[layer](hidden) if layer in taps else hidden
        return torch.as_tensor(hidden).flatten(0, 1)[self.ends]

    def _record(self) -> None:
        def note(block: Any, args: Any, kwargs: Any, output: Any) -> None:
            self.calls.append((args, kwargs, hidden_of(output).clone()))

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(this_thread_only(note), with_kwargs=True))
            self.whole({})
