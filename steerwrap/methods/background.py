"""The mean activations of ordinary text, by position: what mean-centring subtracts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from operator import length_hint

import torch
from torch import Tensor, nn

from steerwrap.activations.reader import Reader
from steerwrap.activations.reducers import Sums
from steerwrap.activations.stream import WINDOW, Example
from steerwrap.data.records import texts_in
from steerwrap.data.tokens import Encoder, Tokenizer, chunks, leading_tokens
from steerwrap.evaluation.sampling import neutral_texts
from steerwrap.methods.config import BACKGROUND
from steerwrap.models.decoder import BlockSpec, LayerSpec, Origin
from vector_hub import SteeringError


@dataclass(eq=False, repr=False)
class Background:
    """A background's statistics. Compute them once, and pass them to `mean_centred` for many vectors."""

    origin: Origin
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
        tokenizer: Tokenizer,
        texts: Iterable[object] | None = None,
        *,
        layers: LayerSpec = "all",
        max_length: int | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        blocks: BlockSpec | None = None,
        distributed: bool = True,
    ) -> "Background":
        """Read ordinary text once, to centre many vectors on it.

        Args:
            model: A loaded model. Its active adapters are ignored.
            tokenizer: Its tokenizer.
            texts: The ordinary text. By default, it's sampled from the model.
            layers: The layers that later vectors may use.
            max_length: The most tokens read from each text.
            batch_tokens: The most tokens in a batch.
            seed: Seeds the sampling.
            blocks: Where a plain `nn.Module` keeps its blocks.
            distributed: Whether to share the work between the processes of a process group.
        """
        with Reader.of(
            model, tokenizer, blocks=blocks, max_length=max_length, batch_tokens=batch_tokens, distributed=distributed
        ) as reader:
            background = cls.read(reader, reader.encoder, texts, reader.decoder.check_layers(layers), seed)
            reader.encoder.report_cut("background text")
            return background

    @classmethod
    def read(
        cls,
        reader: Reader,
        encoder: Encoder,
        texts: Iterable[object] | None,
        layers: list[int],
        seed: int,
        opening: Sequence[int] = (),
    ) -> "Background":
        rows: Iterator[list[int]]
        if texts is None:
            count, length = BACKGROUND.sampled_texts, min(encoder.max_length, len(opening) + BACKGROUND.sampled_length)
            sampled = neutral_texts(reader.runner, encoder.tokenizer, count, length, seed=seed, opening=opening)
            rows = iter(reader.packer.processes.gather(sampled)[0])  # devices may round, and so sample, differently
        else:
            rendered = chunks(map(encoder.render, texts_in(texts)), WINDOW)
            rows = chain.from_iterable(map(encoder.encode_cut, rendered))
        kept = list(islice(rows, BACKGROUND.kept_texts))
        total = length_hint(kept if texts is None else texts) or None
        sums = reader.reduce(map(Example, chain(kept, rows)), layers, Sums(len(layers), by_position=True), total=total)
        if len(sums.counts) < 2:
            raise SteeringError("The background is empty: it has no texts, or only blank or one-token ones.")
        return cls(
            origin=reader.decoder.origin,
            layers=layers,
            sums=sums,
            sampled=texts is None,
            _texts=[row for row in kept if row],
            _leading=reader.decoder.start_tokens + leading_tokens(encoder.tokenizer),
            _signature=_signature(reader, layers),
        )

    def check(self, reader: Reader, layers: list[int]) -> None:
        same = self.origin == reader.decoder.origin
        if not same or (_signature(reader, self.layers) - self._signature).norm() > 0.1 * self._signature.norm():
            raise SteeringError("The background was computed on another model. Compute one for this model.")
        if missing := [layer for layer in layers if layer not in self.layers]:
            raise SteeringError(f"The background has no layer {missing[0]}: its layers are {self.layers}.")

    def mean(self, layers: list[int], start: int) -> Tensor:
        """The plain mean over every token from position `start` on: `[layers, width]`."""
        return self.sums.mean(start)[[self.layers.index(layer) for layer in layers]]

    def matched_mean(self, reader: Reader, layers: list[int], counts: Tensor) -> Tensor:
        """The mean with each position weighted by `counts`, the target's tokens there: `[layers, width]`."""
        enough = min(BACKGROUND.texts_at_a_position, max(1, self.sums.examples // 10))
        reached = int((self.sums.counts >= enough).sum())
        shares = counts.double() / counts.sum()
        own = min(reached, len(shares))
        mean: Tensor = torch.tensordot(shares[:own] / self.sums.counts[:own], self.sums.totals[:own], dims=1)
        if len(shares) > reached:
            mean += torch.tensordot(shares[own:], self._joined_means(reader, len(shares))[own:], dims=1)
        return mean[[self.layers.index(layer) for layer in layers]]

    def _joined_means(self, reader: Reader, length: int) -> Tensor:
        joined = self._joined
        if len(joined) < length:
            examples = [Example(row) for row in self._joined_rows(length)]
            sums = reader.reduce(examples, self.layers, Sums(len(self.layers), by_position=True), total=len(examples))
            self._joined = joined = sums.totals / sums.counts[:, None, None]
        return joined[:length]

    def _joined_rows(self, length: int) -> Iterator[list[int]]:
        """The kept texts end to end. Each row starts at another text."""
        lead = len(self._leading)
        bodies = [text[lead:] if text[:lead] == self._leading else text for text in self._texts]
        count = min(BACKGROUND.joined_rows, len(bodies))
        for row in range(count):
            first = row * len(bodies) // count
            tokens = chain(self._leading, cycle(chain(*bodies[first:], *bodies[:first])))
            limits = [limit for n, limit in enumerate(BACKGROUND.joined_lengths, 1) if row % 2**n]
            yield list(islice(tokens, min([length, *limits])))


def _signature(reader: Reader, layers: list[int]) -> Tensor:
    """One state, to tell apart models that have the same name or none. Rounding changes it far less."""
    return reader.runner.states(layers[:1], torch.tensor([[3, 4]]))[layers[0]][0, -1].float().cpu()
