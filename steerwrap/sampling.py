"""Seeded sampling that leaves the global random state alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from steerwrap.probing import Probe
from steerwrap.progress import progress

# Everyday first words, so that a chat model writes plain prose and not the start of its template.
_OPENERS = ("The", "In", "A", "I", "It", "We", "When", "This", "If", "There", "One", "After", "You", "He", "She", "On")
_NEUTRAL_TOP_K = 500


def pad(rows: Sequence[Sequence[int]], *, left: bool) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp_min(0), (ids >= 0).long()


def masked(mask: Tensor, new: slice = slice(None)) -> dict[str, Any]:
    """A left-padded mask, with the positions of its `new` tokens. Without them, padding shifts learned positions."""
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, new]}


def decode(
    probe: Probe,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    *,
    top_k: int,
    banned: Sequence[int] = (),
    around: Callable[[Tensor], AbstractContextManager[Any]] = nullcontext,
) -> Iterator[Tensor]:
    """Yield each step's new token for every row, chosen by `draws`: `[steps, rows]`, uniform in [0, 1).

    Rows given the same draws share their luck, which makes differently steered rows easier to compare.
    Each forward pass runs inside `around(attention mask)`.
    """
    ids, mask = pad(prompts, left=True)
    source = None
    if probe.decoder.is_encoder_decoder:
        source = pad(prompts, left=False)
        ids, mask = pad([probe.decoder.start_tokens] * len(prompts), left=True)
    cache = None
    for draw in draws:
        new = slice(None) if cache is None else slice(-1, None)
        with around(mask):
            output = probe.forward(
                ids[:, new],
                source=source,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
                **masked(mask, new),
            )
        cache = getattr(output, "cache", None) if "cache" in probe.accepts else None
        logits = probe.logits_of(output)[:, -1].float()
        logits[:, [token for token in banned if token < logits.shape[1]]] = -torch.inf
        best, tokens = (part.cpu() for part in logits.topk(min(top_k, logits.shape[1])))
        cumulative = best.softmax(-1).cumsum(-1)
        chosen = tokens.gather(1, (cumulative < draw[:, None] * cumulative[:, -1:]).sum(1, keepdim=True))
        ids, mask = torch.cat([ids, chosen], 1), torch.cat([mask, torch.ones_like(chosen)], 1)
        yield chosen[:, 0]


def uniform_draws(steps: int, rows: int, seed: int) -> Tensor:
    return torch.rand(steps, rows, generator=torch.Generator().manual_seed(seed), device="cpu")


def neutral_texts(
    probe: Probe, tokenizer: Any, count: int, length: int, *, seed: int, opening: Sequence[int] = ()
) -> list[list[int]]:
    """`count` texts of `length` tokens, as the model writes them unprompted or after a chat's `opening`."""
    openers = tokenizer([_OPENERS[row % len(_OPENERS)] for row in range(count)], add_special_tokens=False)
    prompts = [[*(opening or leading_tokens(tokenizer)), *opener[:1]] for opener in openers["input_ids"]]
    steps = max(1, min(length, probe.decoder.context or length) - len(prompts[0]))
    banned = () if opening else tokenizer.all_special_ids
    tokens = decode(probe, prompts, uniform_draws(steps, count, seed), top_k=_NEUTRAL_TOP_K, banned=banned)
    written = torch.stack(list(progress("Sampling", tokens, total=steps)), 1).tolist()
    return [probe.decoder.start_tokens + prompt + rest for prompt, rest in zip(prompts, written, strict=True)]


def leading_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every string, such as BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    marks = [*encoded["special_tokens_mask"], 0]
    return list(encoded["input_ids"][: marks.index(0)])
