"""Gates: each row's probe reads the prompt as it passes, and the decision is held for the reply.

The prompts are checked once, before the model runs. After that it's all tensor code, and never waits for the device.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.inputs import Inputs
from steerwrap.runtime.positions import require
from steerwrap.runtime.stages import Stage
from steerwrap.runtime.turns import NO_TURN, find_turn
from vector_hub import SteeringVector
from vector_hub.config import Turn

_NEVER = 2**30  # a layer that no model has
_HIDDEN = (
    "The cache that was passed in hides tokens that a gate must read. Pass a cache that ends before the latest user "
    "turn, and use generate, which holds the decision for the reply."
)


def layers_needed(vectors: Iterable[SteeringVector]) -> set[int]:
    """Those that the vectors steer, and those that their gates read."""
    layers: set[int] = set()
    for vector in vectors:
        layers.update(vector.directions, [vector.gate.probe.layer] if vector.gate else [])
    return layers


class Gates(NamedTuple):
    """A plan's gates. Each tensor starts with `[stages, rows]`. Where there is no gate, they make an open one."""

    weights: Tensor
    offsets: Tensor
    negated: Tensor
    layers: Tensor  # each probe's, or -1
    steers_below: Tensor  # whether the stage has layers that run before its probe has read
    turns: tuple[tuple[Turn, Tensor], ...]  # each way to find a turn, with the gates that use it
    read_layers: tuple[int, ...]

    @classmethod
    def of(cls, stages: Sequence[Stage], width: int, device: torch.device) -> Gates:
        shape = len(stages), len(stages[0].rows)
        with torch.device("cpu"):
            weights, offsets, layers = torch.zeros(*shape, width), torch.zeros(shape), torch.full(shape, -1)
            negated, steers_below = torch.zeros(2, *shape, dtype=torch.bool)
        turns: dict[Turn, Tensor] = {}
        for index, stage in enumerate(stages):
            for row, gate in enumerate(stage.gates):
                if gate is not None:
                    probe, cell = gate.probe, (index, row)
                    weights[cell], offsets[cell], layers[cell] = probe.weight, probe.offset, probe.layer
                    negated[cell] = gate.negated
                    steers_below[cell] = any(term.vector.layers[0] <= probe.layer for term in stage.rows[row])
                    turns.setdefault(probe.turn, torch.zeros_like(negated))[cell] = True
        return cls(
            weights=weights.to(device),
            offsets=offsets.to(device),
            negated=negated.to(device, copy=True),
            layers=layers.to(device),
            steers_below=steers_below.to(device, copy=True),
            turns=tuple((turn, users.to(device)) for turn, users in turns.items()),
            read_layers=tuple(layers[layers >= 0].unique().tolist()),
        )


class Decision:
    """One call's gates, from before its first pass until its last.

    `ids` and `position_ids` are `[rows, columns]`, and `prompt_lengths` is `[rows, 1]`. The passes must begin at column
    `start`, and the prompts end before column `end`. An id of -1 is a token that only the cache holds. In `generate`,
    column `end` stands for every new token.
    """

    def __init__(
        self, gates: Gates, ids: Tensor, position_ids: Tensor, prompt_lengths: Tensor, *, start: int, end: int
    ) -> None:
        device = gates.weights.device
        ids, position_ids, prompt_lengths = ids.to(device), position_ids.to(device), prompt_lengths.to(device)
        is_gated = (gates.layers >= 0)[..., None]
        marks = torch.zeros_like(is_gated)
        for turn, users in gates.turns:
            marks = marks | (users[..., None] & find_turn(turn, ids, position_ids, prompt_lengths))
        is_found = marks.any(2) | (gates.layers < 0)
        has_every_id = (position_ids.masked_fill(ids < 0, -1) == 0).any(1)
        require((is_found | has_every_id) & ~marks[..., :start].any(2), _HIDDEN)
        require(is_found, NO_TURN)
        is_reply = position_ids >= prompt_lengths
        require(
            ~(gates.steers_below & is_reply[:, :end].any(1)),
            "A gate can't steer a given reply below its probe's layer in the pass that reads the prompt. Use "
            "generate, or select only the layers above the probe's.",
        )
        # Of the prompt, only the last token can be steered, and only once the probe's layer has been read.
        above_the_probe = torch.where(position_ids == prompt_lengths - 1, gates.layers[..., None] + 1, _NEVER)

        self.gates = gates
        self.shares = marks / marks.sum(2, keepdim=True).clamp_min(1)  # each token's, in its turn's mean
        self.first_layers = torch.where(is_gated & ~is_reply, above_the_probe, 0)  # at which each token may be steered
        self.margins = gates.offsets.expand(-1, len(ids))  # 0 or more for a positive
        self.unread = end - start

    @property
    def is_open(self) -> Tensor:
        """`[stages, rows, 1]`"""
        return ((self.margins >= 0) != self.gates.negated)[..., None]

    def begin_pass(self, columns: Tensor, masks: Tensor) -> tuple[Tensor, GatePass | None]:
        """The token masks for a pass over these columns, and what its layers must still do about the gates."""
        count = len(columns)
        if not self.unread and count == 1:  # a step of decoding, where every layer is alike
            beams = masks.shape[1] // self.margins.shape[1]
            return masks & self.is_open.to(masks.device).repeat_interleave(beams, 1), None
        if 0 < self.unread < count:
            raise UnsupportedModelError(
                "A gate decides as the prompt passes, and this decoding mode sends drafted tokens along with the "
                "prompt. Turn assisted and lookup decoding off."
            )
        columns = columns.to(self.shares.device)
        shares = self.shares[:, :, columns] if self.unread else None
        self.unread = max(0, self.unread - count)
        return masks, GatePass(self, self.margins, shares, self.first_layers[:, :, columns])


class GatePass(NamedTuple):
    """The gates' part in one pass that holds prompt tokens."""

    decision: Decision
    earlier_margins: Tensor
    shares: Tensor | None  # [stages, rows, tokens], or None if the gates have decided
    first_layers: Tensor

    def read(self, layer: int, hidden: Tensor) -> None:
        """Reading a layer twice changes nothing, since gradient checkpointing does that."""
        decision, gates = self.decision, self.decision.gates
        if self.shares is None or layer not in gates.read_layers:
            return
        rows, tokens = self.shares.shape[1:]
        if hidden.ndim != 3 or hidden.shape[1] != tokens or len(hidden) % rows:
            raise UnsupportedModelError(f"A gate needs one state a token, and the blocks give {tuple(hidden.shape)}.")
        states = hidden.detach()[:: len(hidden) // rows]  # a row's beams are adjacent, and share its prompt
        weights = gates.weights.to(hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            products = torch.einsum("rtw,srw->srt", states.float(), weights.expand(-1, rows, -1))
        means = torch.where(self.shares > 0, products.to(self.shares.device) * self.shares, 0).sum(2)
        decision.margins = torch.where(gates.layers == layer, self.earlier_margins + means, decision.margins)

    def narrow(self, mask: Tensor, stage: int, layer: int) -> Tensor:
        """A stage's token mask `[rows, tokens]`, less the tokens that its gates spare at this layer."""
        allowed = (self.first_layers[stage] <= layer) & self.decision.is_open[stage]
        return mask & allowed.to(mask.device).repeat_interleave(len(mask) // len(allowed), 0)


def generation_decision(gates: Gates, inputs: Inputs, position_ids: Tensor, prompt_lengths: Tensor) -> Decision:
    """For `generate`, whose layout has one column past the prompt, to stand for every new token."""
    inputs.check_one_token_a_pass("A gate")
    end = position_ids.shape[1] - 1
    ids = torch.nn.functional.pad(inputs.prompt_ids(end), (0, 1))
    return Decision(gates, ids, position_ids, prompt_lengths, start=int(inputs.cached_tokens()), end=end)
