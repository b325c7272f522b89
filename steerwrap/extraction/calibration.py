"""The layers and the strength that make a new vector work as it is."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steerwrap.probing import Probe, tapped
from steerwrap.sampling import neutral_texts

DRIFT = 0.8  # nats a token between plain and steered predictions: plainly visible, and still fluent
_TEXTS, _LENGTH, _SKIPPED, _ROUNDS = 8, 28, 4, 4


def default_layers(depth: int) -> list[int]:
    """The middle half. At equal fluency, a little on each of these does more than a lot on any one."""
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
    """The strength at which `directions` move the model's predictions on neutral text by `DRIFT`."""
    ids = torch.tensor(neutral_texts(probe, tokenizer, _TEXTS, _LENGTH, seed=seed))

    def logits(strength: float) -> Tensor:
        with added(probe, {layer: strength * direction for layer, direction in directions.items()}):
            return probe.logits_of(probe.forward(ids))[:, min(_SKIPPED, ids.shape[1] - 1) :]

    plain, strength = logits(0.0), 2 / len(directions)
    for _ in range(_ROUNDS):
        # Drift grows about as the square of the strength.
        factor = (DRIFT / drift(plain, logits(strength)).mean().clamp_min(1e-9)).sqrt().clamp(1 / 8, 4).item()
        strength *= factor
        if abs(factor - 1) < 0.03:
            break
    return float(f"{strength:.3g}")
