"""The layers and the strength that make a new vector work as it is."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from steerwrap.extraction.tokens import Encoder
from steerwrap.probing import Probe, tapped
from steerwrap.sampling import neutral_texts

DRIFT = 0.8  # nats a token between plain and steered predictions: plainly visible
_ENTROPY_RISE = 0.2  # a direction that means little to the model drifts by confusing it, and the text breaks down
_REQUEST = "Write a few sentences about anything."
_TEXTS, _LENGTH, _SKIPPED, _ROUNDS = 8, 28, 4, 12


def default_layers(depth: int) -> list[int]:
    """The middle half. At equal fluency, they do as well as the best single layer, without a search for it."""
    return list(range(max(1, round(depth / 4)), round(depth * 3 / 4))) or [depth - 1]


def added(probe: Probe, shifts: Mapping[int, Tensor]) -> Any:
    """A context in which each shift is added to its block's output, in this thread."""
    blocks = probe.decoder.blocks
    return tapped({blocks[n]: lambda hidden, shift=shift: hidden + shift.to(hidden) for n, shift in shifts.items()})


def drift(plain: Tensor, steered: Tensor) -> Tensor:
    """KL(plain ‖ steered) for each token, from logits."""
    plain, steered = plain.float().log_softmax(-1), steered.float().log_softmax(-1)
    return (plain.exp() * (plain - steered)).nansum(-1)


def calibrate(probe: Probe, tokenizer: Any, directions: Mapping[int, Tensor], seed: int) -> float:
    """The strength at which drift or entropy first reaches its limit, on neutral text or a chat model's replies."""
    encoder = Encoder(tokenizer, probe.decoder)
    openings: list[list[int]] = [[]]
    if encoder.has_template and not probe.decoder.is_encoder_decoder:
        openings += encoder.encode([encoder.render_prompt([{"role": "user", "content": _REQUEST}])])
    gauges = [_gauge(probe, tokenizer, opening, seed) for opening in openings]
    strength = 2 / len(directions)
    for _ in range(_ROUNDS):
        shifts = {layer: strength * direction for layer, direction in directions.items()}
        spent = torch.cat([gauge(shifts) for gauge in gauges]).max()
        factor = spent.clamp_min(1e-9).rsqrt().clamp(1 / 8, 4).item()  # both grow as the strength's square, or slower
        strength *= factor
        if abs(factor - 1) < 0.02:
            break
    return float(f"{strength:.3g}")


def _gauge(probe: Probe, tokenizer: Any, opening: list[int], seed: int) -> Callable[[Mapping[int, Tensor]], Tensor]:
    """Gives the share of each limit that some shifts use, on texts that the model writes after `opening`."""
    ids = torch.tensor(neutral_texts(probe, tokenizer, _TEXTS, len(opening) + _LENGTH, seed=seed, opening=opening))
    kept = max(1, ids.shape[1] - (len(opening) or _SKIPPED))

    def predictions(shifts: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        with added(probe, shifts):
            logits = probe.logits_of(probe.forward(ids, logits_to_keep=kept))[:, -kept:].float()
        return logits, torch.special.entr(logits.softmax(-1)).sum(-1).mean()

    plain, plain_entropy = predictions({})

    def gauge(shifts: Mapping[int, Tensor]) -> Tensor:
        steered, entropy = predictions(shifts)
        return torch.stack([drift(plain, steered).mean() / DRIFT, (entropy - plain_entropy) / _ENTROPY_RISE])

    return gauge
