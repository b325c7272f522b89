"""Next-token log-probabilities under many candidate vectors, which share all the work that they can."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.records import every_text
from steerwrap.data.tokens import Encoder, Tokenizer
from steerwrap.display.progress import progress_bar
from steerwrap.extraction.packing import Batch, Packer
from steerwrap.models.blocks import hidden_of
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.gates import Decision
from steerwrap.runtime.plan import Plan
from steerwrap.runtime.runner import Candidate, Mix, Runner
from vector_hub import SteeringError

_STATES_AT_ONCE = 512  # each becomes a whole vocabulary of logits


def next_token_logprobs(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Sequence[object],
    vectors: Sequence[Candidate],
    *,
    chat_template_kwargs: TemplateOptions | None = None,
) -> Tensor:
    """The log-probabilities of each prompt's next token, under each vector.

    Prompts share their common prefixes, and vectors share the blocks below their first layer.

    Args:
        model: A decoder-only language model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        prompts: Strings to continue, or chats to answer.
        vectors: The vectors to compare. None stands for the unsteered model.
        chat_template_kwargs: Variables for the chat template.

    Returns:
        A tensor of shape `[vectors, prompts, vocabulary]`.
    """
    with Runner.of(model) as runner:
        for vector in filter(None, vectors):
            runner.decoder.check_vector(vector)
        encoder, texts = Encoder(tokenizer, runner.decoder, None, chat_template_kwargs), every_text(prompts)
        if not vectors:
            raise SteeringError("Give one or more vectors. None stands for the unsteered model.")
        rows = encoder.encode_whole([encoder.render_prompt(text) for text in texts])
        return option_logprobs(runner, [row.tokens for row in rows], None, vectors)


def option_logprobs(
    runner: Runner,
    prompts: Sequence[Sequence[int]],
    options: Sequence[Sequence[int]] | None,
    candidates: Sequence[Mix],
) -> Tensor:
    """`[candidates, prompts, options]`, for each prompt's own option tokens or, with None, for all tokens."""
    if runner.decoder.is_encoder_decoder:
        raise UnsupportedModelError(f"Scoring answers needs a decoder-only model, not {runner.decoder.name}.")
    plans = [runner.plan([candidate]) for candidate in candidates]
    # In a tree of prompts, one token may end one prompt and lie inside another.
    packer = Packer(runner, share=not any(plan.is_positional for plan in plans))
    depth = runner.decoder.depth
    pays = sum(min(plan.eager_steps, default=depth - 1) + 1 for plan in plans) > depth  # it costs one unsteered pass
    can_resume = pays and all(plan.gates is None for plan in plans) and _resuming_is_exact(runner)
    order: list[int] = []
    scores: list[Tensor] = []
    with progress_bar("Scoring", len(prompts) * len(candidates)) as bar:
        for batch in packer.batches(prompts):
            passes = _Passes(runner, batch)
            wanted = None if options is None else torch.tensor([options[index] for index in batch.paths])
            finals = []
            for plan in plans:
                finals.append(passes.resumed(plan) if can_resume else passes.whole(plan))
                bar.update(len(batch.paths))
            logprobs = _logprobs(runner, torch.cat(finals), None if wanted is None else wanted.repeat(len(plans), 1))
            scores.append(logprobs.view(len(plans), len(batch.paths), -1))
            order += batch.paths
    return torch.cat(scores, 1)[:, torch.tensor(order).argsort()]


def _logprobs(runner: Runner, states: Tensor, tokens: Tensor | None) -> Tensor:
    parts = []
    for start in range(0, len(states), _STATES_AT_ONCE):
        rows = slice(start, start + _STATES_AT_ONCE)
        logprobs = runner.unembed(states[rows]).log_softmax(-1)
        parts.append((logprobs if tokens is None else logprobs.gather(1, tokens[rows].to(logprobs.device))).cpu())
    return torch.cat(parts)


def _resuming_is_exact(runner: Runner) -> bool:
    """It isn't, where blocks pass more than the hidden state from one to the next."""
    batch = next(Packer(runner).batches([[3, 4, 5]]))
    passes = _Passes(runner, batch)
    plan = runner.plan_adding({0: runner.states([0], batch.ids)[0][0, -1].roll(1)})
    try:
        return torch.equal(passes.resumed(plan), passes.whole(plan))
    except TypeError, IndexError:
        return False


class _BlockCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor


class _Passes:
    """Steered passes over one batch. Each gives the last block's output at the end of every prompt."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        self.runner = runner
        self.batch = batch
        self.blocks = runner.decoder.blocks
        self.ends = [path[-1] for path in batch.paths.values()]
        self.prompt_lengths = batch.position_ids.amax(1, keepdim=True) + 1
        self.unsteered: list[_BlockCall] = []

    def whole(self, plan: Plan) -> Tensor:
        last, ids, layout = len(self.blocks) - 1, self.batch.ids, (self.batch.position_ids, self.prompt_lengths)
        decision = None if plan.gates is None else Decision(plan.gates, ids, *layout, start=0, end=ids.shape[1])
        with self.runner.steering(plan, *layout, decision):
            return self.runner.states([last], ids, **self.batch.inputs)[last].flatten(0, 1)[self.ends]

    def resumed(self, plan: Plan) -> Tensor:
        """Starts at the first steered layer, and calls the blocks above it as one unsteered pass called them."""
        if not self.unsteered:
            self._record_unsteered()
        first = min(plan.eager_steps, default=len(self.blocks) - 1)
        hidden = self.unsteered[first].output
        with self.runner.steering(plan, self.batch.position_ids, self.prompt_lengths) as call:
            if plan.eager_steps:
                hidden = self.runner.layers.layers[first](hidden, call)
            for block, recorded in zip(self.blocks[first + 1 :], self.unsteered[first + 1 :], strict=True):
                hidden = hidden_of(block(hidden, *recorded.args[1:], **recorded.kwargs))
        return hidden.flatten(0, 1)[self.ends]

    def _record_unsteered(self) -> None:
        def record(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
            self.unsteered.append(_BlockCall(args, kwargs, hidden_of(output).clone()))

        with ExitStack() as handles:
            for block in self.blocks:
                handles.enter_context(block.register_forward_hook(record, with_kwargs=True))
            self.whole(self.runner.plan([None]))
