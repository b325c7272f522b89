"""The one sampler: seeded for each row, and independent of the global random state.

It isn't transformers' `generate` because rows that have ended leave the batch: see benchmarks/speed/test_sampling.py.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers import Cache

from steerwrap.activations.reader import Reader
from steerwrap.data.prompts import general_requests
from steerwrap.data.texts import message
from steerwrap.data.tokens import pad_rows, padding_inputs
from steerwrap.display.progress import progress
from steerwrap.models import internals
from steerwrap.runtime.positions import position_ids_of
from steerwrap.runtime.runner import Candidate, Runner

# Everyday first words, so that a chat model writes plain prose and not the start of its template.
_OPENERS = ("The", "In", "A", "I", "It", "We", "When", "This", "If", "There", "One", "After", "You", "He", "She", "On")
TOP_K = 50
_NEUTRAL_TOP_K = 500
_STEPS_BETWEEN_CHECKS = 4  # looking for ended rows makes the host wait for the device

Steering = Sequence[Candidate] | Mapping[int, Tensor]  # one candidate for each row, or shifts to add to all


def uniform_draws(steps: int, rows: int, seed: int) -> Tensor:
    return torch.rand(steps, rows, generator=torch.Generator().manual_seed(seed), device="cpu")


def choose_tokens(logits: Tensor, draws: Tensor, *, top_k: int, temperature: float = 1.0) -> Tensor:
    """Sample a token for each row by inverse transform, from `draws` in [0, 1). A draw of 0 is greedy.

    Rows with the same draw make like choices, so differently steered rows differ by little but their steering.
    """
    best, tokens = logits.topk(min(top_k, logits.shape[1]))
    cumulative = (best.float() / temperature).softmax(-1).cumsum(-1)
    rank = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(1, keepdim=True)
    return tokens.gather(1, rank)[:, 0]


def sample(
    runner: Runner,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    *,
    top_k: int,
    temperature: float = 1.0,
    steering: Steering | None = None,
    banned: Collection[int] = (),
    stop: Collection[int] = (),
) -> list[list[int]]:
    """Each prompt's new tokens: one for each of `draws`, `[steps, rows]`, or as far as the first `stop` token."""
    batch = _Batch(runner, prompts, {} if steering is None else steering)
    draws = draws.to(runner.device)
    stop_tokens = torch.tensor(sorted(stop), dtype=torch.long, device=runner.device)
    written = torch.full((len(prompts), len(draws)), -1, device=runner.device)
    has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=runner.device)
    for step in progress("Sampling", range(len(draws))):
        logits = batch.next_logits()
        logits[:, [token for token in banned if token < logits.shape[1]]] = -torch.inf
        tokens = choose_tokens(logits, draws[step, batch.rows], top_k=top_k, temperature=temperature)
        written[batch.rows, step] = tokens.masked_fill(has_ended, -1)
        has_ended = has_ended | torch.isin(tokens, stop_tokens)
        batch.append(tokens)
        if stop and (step + 1) % _STEPS_BETWEEN_CHECKS == 0:
            going_on = (~has_ended).nonzero()[:, 0]
            if not len(going_on):
                break
            if len(going_on) < len(has_ended) and batch.can_shrink:
                batch.keep(going_on)
                has_ended = has_ended[going_on]
    return [[token for token in row if token >= 0] for row in written.tolist()]


class _Batch:
    """The rows that are still being written, with their cache and their steering."""

    def __init__(self, runner: Runner, prompts: Sequence[Sequence[int]], steering: Steering) -> None:
        self.runner = runner
        self.steering = steering
        self.rows = torch.arange(len(prompts), device=runner.device)
        self.source = None
        if runner.decoder.is_encoder_decoder:
            self.source = pad_rows(prompts, left=False)
            prompts = [runner.decoder.start_tokens] * len(prompts)
        self.ids, self.mask = (part.to(runner.device) for part in pad_rows(prompts, left=True))
        self.prompt_lengths = self.mask.sum(1, keepdim=True)
        self.cache: object = None
        self.plan = runner.plan_adding(steering) if isinstance(steering, Mapping) else runner.plan(steering)

    @property
    def can_shrink(self) -> bool:
        return self.source is None and isinstance(self.cache, Cache | None)

    def next_logits(self) -> Tensor:
        runner = self.runner
        new = slice(None) if self.cache is None else slice(-1, None)
        inputs = padding_inputs(self.mask, new)
        if self.source is None and internals.first_attention_layer(self.cache) is None:
            inputs["attention_mask"] = self.mask[:, new]  # a recurrent model's mask covers only the new tokens
        with self._steered(new):
            output = runner.forward(
                self.ids[:, new],
                source=self.source,
                cache=self.cache,
                use_cache=True,
                logits_to_keep=1,
                **inputs,
            )
        self.cache = runner.cache_of(output)
        return runner.logits_of(output)[:, -1].to(runner.device)

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def keep(self, indices: Tensor) -> None:
        self.rows, self.ids, self.mask = self.rows[indices], self.ids[indices], self.mask[indices]
        self.prompt_lengths = self.prompt_lengths[indices]
        if isinstance(self.cache, Cache):
            self.cache.reorder_cache(indices)  # type: ignore[arg-type]
        if isinstance(self.steering, Sequence) and len(self.steering) > 1:
            self.plan = self.runner.plan([self.steering[row] for row in self.rows.tolist()])

    def _steered(self, new: slice) -> AbstractContextManager[object]:
        return self.runner.steering(self.plan, position_ids_of(self.mask)[:, new], self.prompt_lengths)


def neutral_texts(
    reader: Reader, count: int, length: int, *, seed: int, opening: Sequence[int] = ()
) -> list[list[int]]:
    """`count` texts of `length` tokens, as the model writes them unprompted or after a chat's `opening`."""
    tokenizer, decoder = reader.encoder.tokenizer, reader.decoder
    openers = tokenizer([_OPENERS[row % len(_OPENERS)] for row in range(count)], add_special_tokens=False)
    prompts = [[*(opening or reader.encoder.leading_tokens), *opener[:1]] for opener in openers["input_ids"]]
    steps = max(1, min(length, decoder.context or length) - len(prompts[0]))
    banned = () if opening else tokenizer.all_special_ids
    written = sample(reader.runner, prompts, uniform_draws(steps, count, seed), top_k=_NEUTRAL_TOP_K, banned=banned)
    return [decoder.start_tokens + prompt + rest for prompt, rest in zip(prompts, written, strict=True)]


def neutral_replies(reader: Reader, count: int, length: int, *, seed: int) -> list[str]:
    """A chat model's replies to general requests, of up to `length` tokens."""
    prompts = reader.encoder.encode_prompts([[message("user", text)] for text in general_requests()[:count]])
    written = sample_replies(reader, prompts, uniform_draws(length, len(prompts), seed))
    return reader.encoder.tokenizer.batch_decode(written, skip_special_tokens=True)


def sample_replies(
    reader: Reader,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    *,
    steering: Steering | None = None,
    temperature: float = 1.0,
) -> list[list[int]]:
    """Answers that are free to end, and can't open a thinking model's reasoning."""
    tokenizer = reader.encoder.tokenizer
    banned = [token for text, token in tokenizer.get_added_vocab().items() if "think" in text.lower()]
    stop = stop_tokens(reader)
    prompts = [prompt[len(reader.decoder.start_tokens) :] for prompt in prompts]
    return sample(
        reader.runner, prompts, draws, top_k=TOP_K, temperature=temperature, steering=steering, banned=banned, stop=stop
    )


def stop_tokens(reader: Reader) -> set[int]:
    """The tokens that end a reply."""
    configured = getattr(getattr(reader.decoder.root, "generation_config", None), "eos_token_id", None)
    tokens = configured if isinstance(configured, list) else [configured]
    candidates = (*tokens, reader.encoder.tokenizer.eos_token_id, reader.encoder.end_of_turn)
    return {token for token in candidates if isinstance(token, int)}
