"""The one sampler: seeded for each row, and independent of the global random state.

It isn't transformers' `generate`, which would run every prompt's template again, and copy its cache at each step. See
 benchmarks/speed/test_sampling.py.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from steerwrap.data.prompts import general_requests
from steerwrap.data.texts import message
from steerwrap.data.tokens import Encoder
from steerwrap.display.progress import progress
from steerwrap.evaluation.decoding import Steering, begin_decoding
from steerwrap.extraction.reader import Reader

# Everyday first words, so that a chat model writes plain prose and not the start of its template.
_OPENERS = ("The", "In", "A", "I", "It", "We", "When", "This", "If", "There", "One", "After", "You", "He", "She", "On")
TOP_K = 50
_NEUTRAL_TOP_K = 500
_SHRINK_AT = 0.8  # dropping ended rows copies the cache, so it waits until this share of them is left
_STEPS_BETWEEN_CHECKS = 4  # looking for ended rows makes the host wait for the device


def uniform_draws(steps: int, rows: int, seed: int) -> Tensor:
    return torch.rand(steps, rows, generator=torch.Generator().manual_seed(seed), device="cpu")


def choose_tokens(
    logits: Tensor, draws: Tensor, *, top_k: int | None, top_p: float = 1.0, temperature: float = 1.0
) -> Tensor:
    """Sample a token for each row by inverse transform, from `draws` in [0, 1). With a cut, a draw of 0 is greedy.

    Rows with the same draw make like choices, so differently steered rows differ by little but their steering.
    """
    size = min(top_k or logits.shape[1], logits.shape[1])
    if top_k is None and top_p == 1:  # nothing is cut off, so the slow sort isn't needed
        best, tokens = logits, torch.arange(size, device=logits.device).expand_as(logits)
    else:
        best, tokens = logits.topk(size)
    cumulative = ((best.float() - best.amax(1, keepdim=True)) / max(temperature, 1e-6)).softmax(-1).cumsum(-1)
    last = (cumulative < top_p).sum(1, keepdim=True).clamp(max=size - 1) if top_p < 1 else None
    total = cumulative[:, -1:] if last is None else cumulative.gather(1, last)
    rank = (cumulative < draws[:, None] * total).sum(1, keepdim=True)
    return tokens.gather(1, rank)[:, 0]


def sample(
    reader: Reader,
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
    runner = reader.runner
    batch = begin_decoding(runner, reader.packer, prompts, {} if steering is None else steering, len(draws))
    draws = draws.to(runner.device)
    stop_tokens = torch.tensor(sorted(stop), dtype=torch.long, device=runner.device)
    written = torch.full((len(prompts), len(draws)), -1, device=runner.device)
    has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=runner.device)
    for step in progress("Sampling", range(len(draws))):
        logits = batch.next_logits()
        if step == 0:
            banned_tokens = stop_tokens.new_tensor([token for token in banned if token < logits.shape[1]])
        logits.index_fill_(1, banned_tokens, -torch.inf)
        tokens = choose_tokens(logits, draws[step, batch.rows], top_k=top_k, temperature=temperature)
        written[batch.rows, step] = tokens.masked_fill(has_ended, -1)
        has_ended = has_ended | torch.isin(tokens, stop_tokens)
        batch.append(tokens)
        if stop and (step + 1) % _STEPS_BETWEEN_CHECKS == 0:
            going_on = (~has_ended).nonzero()[:, 0]
            if not len(going_on):
                break
            if len(going_on) <= _SHRINK_AT * len(has_ended) and batch.can_shrink:
                batch.keep(going_on)
                has_ended = has_ended[going_on]
    return [[token for token in row if token >= 0] for row in written.tolist()]


def neutral_texts(
    reader: Reader, count: int, length: int, *, seed: int, opening: Sequence[int] = ()
) -> list[list[int]]:
    """`count` texts of `length` tokens, as the model writes them unprompted or after a chat's `opening`."""
    tokenizer, decoder = reader.encoder.tokenizer, reader.decoder
    openers = tokenizer([_OPENERS[row % len(_OPENERS)] for row in range(count)], add_special_tokens=False)
    prompts = [[*(opening or reader.encoder.leading_tokens), *opener[:1]] for opener in openers["input_ids"]]
    steps = max(1, min(length, decoder.context or length) - len(prompts[0]))
    banned = () if opening else tokenizer.all_special_ids
    written = sample(reader, prompts, uniform_draws(steps, count, seed), top_k=_NEUTRAL_TOP_K, banned=banned)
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
    stop = stop_tokens(reader.encoder)
    prompts = [prompt[len(reader.decoder.start_tokens) :] for prompt in prompts]
    return sample(
        reader, prompts, draws, top_k=TOP_K, temperature=temperature, steering=steering, banned=banned, stop=stop
    )


def stop_tokens(encoder: Encoder) -> set[int]:
    """The tokens that end a reply."""
    configured = getattr(getattr(encoder.decoder.root, "generation_config", None), "eos_token_id", None)
    tokens = configured if isinstance(configured, list) else [configured]
    candidates = (*tokens, encoder.tokenizer.eos_token_id, encoder.end_of_turn)
    return {token for token in candidates if isinstance(token, int)}
