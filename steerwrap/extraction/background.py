"""The mean activations of ordinary text, by position: what mean-centring subtracts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from steerwrap.blocks import BlockSpec
from steerwrap.extraction.batches import Packer
from steerwrap.extraction.capture import WINDOW, Example, Sums, capture
from steerwrap.extraction.processes import together
from steerwrap.extraction.records import texts_in
from steerwrap.extraction.tokens import Encoder, chunks
from steerwrap.probing import Probe, probing
from steerwrap.sampling import leading_tokens, neutral_texts
from vector_hub import SteeringError

SAMPLED_TEXTS, SAMPLED_LENGTH = 64, 64
_KEPT_TEXTS, _JOINED_ROWS = 256, 32
# Where each joined row ends. A late position weighs little in a mean, so few rows need to reach it.
_JOINED_ENDS = (math.inf, 128, 256, 128, 512, 128, 256, 128)


@dataclass(eq=False, repr=False)
class Background:
    """A background's statistics. Compute them once, and pass them to `mean_centred` for many vectors."""

    origin: dict[str, Any]
    layers: list[int]
    sums: Sums
    sampled: bool
    _texts: list[list[int]]  # the first few, to join end to end where a target is longer than they are
    _leading: list[int]
    _signature: Tensor
    _joined: Tensor = field(default_factory=lambda: torch.zeros(0))

    @classmethod
    def compute(
        cls,
        model: nn.Module,
        tokenizer: Any,
        texts: Iterable[Any] | None = None,
        *,
        layers: Sequence[int] | str = "all",
        max_length: int | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        blocks: BlockSpec | None = None,
        distributed: bool = True,
    ) -> "Background":
        """Read `texts` or, if there are none, text sampled from the model with this `seed`."""
        with probing(model, blocks) as probe, together(model, distributed) as processes:
            encoder = Encoder(tokenizer, probe.decoder, max_length)
            background = cls.read(
                Packer(probe, batch_tokens, processes=processes),
                encoder,
                texts,
                probe.decoder.check_layers(layers),
                seed,
            )
        encoder.report_cut("background text")
        return background

    @classmethod
    def read(
        cls,
        packer: Packer,
        encoder: Encoder,
        texts: Iterable[Any] | None,
        layers: list[int],
        seed: int,
        opening: Sequence[int] = (),
    ) -> "Background":
        rows: Iterator[list[int]]
        if texts is None:
            length = min(encoder.max_length, len(opening) + SAMPLED_LENGTH)
            sampled = neutral_texts(packer.probe, encoder.tokenizer, SAMPLED_TEXTS, length, seed=seed, opening=opening)
            rows = iter(packer.processes.gather(sampled)[0])  # devices may round, and so sample, differently
        else:
            rendered = chunks(map(encoder.render, texts_in(texts)), WINDOW)
            rows = chain.from_iterable(map(encoder.encode_cut, rendered))
        kept = list(islice(rows, _KEPT_TEXTS))
        decoder, total = packer.probe.decoder, length_hint(kept if texts is None else texts) or None
        sites = [decoder.blocks[layer] for layer in layers]
        sums = capture(packer, map(Example, chain(kept, rows)), sites, by_position=True, total=total)
        if len(sums.counts) < 2:
            raise SteeringError("The background is empty: it has no texts, or only blank or one-token ones.")
        leading = decoder.start_tokens + leading_tokens(encoder.tokenizer)
        return cls(
            decoder.origin,
            layers,
            sums,
            texts is None,
            [row for row in kept if row],
            leading,
            _signature(packer.probe, layers),
        )

    def check(self, probe: Probe, layers: list[int]) -> None:
        same = self.origin == probe.decoder.origin
        if not same or (_signature(probe, self.layers) - self._signature).norm() > 0.1 * self._signature.norm():
            raise SteeringError("The background was computed on another model. Compute one for this model.")
        if missing := [layer for layer in layers if layer not in self.layers]:
            raise SteeringError(f"The background has no layer {missing[0]}: its layers are {self.layers}.")

    def mean(self, layers: list[int], start: int) -> Tensor:
        """The plain mean over every token from position `start` on: `[layers, width]`."""
        return self.sums.mean(start)[[self.layers.index(layer) for layer in layers]]

    def matched_mean(self, packer: Packer, layers: list[int], counts: Tensor) -> Tensor:
        """The mean with each position weighted by `counts`, the target's tokens there: `[layers, width]`."""
        # A position that only a few texts reach would pass their topics off as the background.
        reached = int((self.sums.counts >= min(16, max(1, self.sums.examples // 10))).sum())
        shares = counts.double() / counts.sum()
        own = min(reached, len(shares))
        mean: Tensor = torch.tensordot(shares[:own] / self.sums.counts[:own], self.sums.totals[:own], dims=1)
        if len(shares) > reached:
            mean += torch.tensordot(shares[own:], self._joined_means(packer, len(shares))[own:], dims=1)
        return mean[[self.layers.index(layer) for layer in layers]]

    def _joined_means(self, packer: Packer, length: int) -> Tensor:
        joined = self._joined
        if len(joined) < length:
            count, skip = min(_JOINED_ROWS, len(self._texts)), len(self._leading)
            bodies = [text[skip:] if text[:skip] == self._leading else text for text in self._texts]
            starts = (row * len(bodies) // count for row in range(count))
            streams = (chain(self._leading, cycle(chain(*bodies[start:], *bodies[:start]))) for start in starts)
            lengths = (int(min(length, end)) for end in cycle(_JOINED_ENDS))
            examples = [Example(list(islice(stream, next(lengths)))) for stream in streams]
            sites = [packer.probe.decoder.blocks[layer] for layer in self.layers]
            sums = capture(packer, examples, sites, by_position=True, total=count)
            self._joined = joined = sums.totals / sums.counts[:, None, None]
        return joined[:length]


def _signature(probe: Probe, layers: list[int]) -> Tensor:
    """One state, to tell apart models that have the same name or none. Rounding changes it far less."""
    return probe.states(layers[:1], torch.tensor([[3, 4]]))[layers[0]][0, -1].float().cpu()
