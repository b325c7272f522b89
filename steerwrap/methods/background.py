"""What mean-centring subtracts: the mean activations of ordinary text that stands where the data's text does."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, cycle, islice
from operator import length_hint

import torch
from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.prompts import general_requests
from steerwrap.data.records import texts_in
from steerwrap.data.texts import Text, message
from steerwrap.data.tokens import PLAIN, Encoded, Tokenizer
from steerwrap.evaluation.sampling import neutral_replies, neutral_texts
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Sums
from steerwrap.extraction.texts import Read, TextSums, content_example, sum_rows, sum_texts
from steerwrap.methods.config import BACKGROUND
from steerwrap.models.decoder import BlockSpec, LayerSpec
from vector_hub import SteeringError


class Background:
    """A background's statistics. Compute them once, and pass them to `mean_centred` for many vectors."""

    def __init__(self, reader: Reader, layers: list[int], seed: int, *, sampled: bool) -> None:
        self.origin = reader.decoder.origin
        self.layers = layers
        self.sampled = sampled
        self._seed = seed
        self._signature = _signature(reader, layers)
        self._places: dict[str, TextSums] = {}
        self._joined: dict[str, Tensor] = {}
        self._sampled_replies: list[str] = []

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
        chat_template_kwargs: TemplateOptions | None = None,
        seed: int = 0,
        blocks: BlockSpec | None = None,
        distributed: bool = True,
    ) -> Background:
        """Read ordinary text once, to centre many vectors on it.

        Args:
            model: A loaded model. Its active adapters are ignored.
            tokenizer: Its tokenizer.
            texts: The ordinary strings or chats. By default, they're sampled from the model.
            layers: The layers that later vectors may use.
            max_length: The most tokens read from each text.
            batch_tokens: The most tokens in a batch.
            chat_template_kwargs: Variables for the chat template.
            seed: Seeds the sampling.
            blocks: Where a plain `nn.Module` keeps its blocks.
            distributed: Whether to share the work between the processes of a process group.
        """
        with Reader.of(
            model,
            tokenizer,
            blocks=blocks,
            max_length=max_length,
            batch_tokens=batch_tokens,
            chat_template_kwargs=chat_template_kwargs,
            distributed=distributed,
        ) as reader:
            background = cls.read(reader, texts, reader.decoder.check_layers(layers), seed)
            reader.encoder.report_cut("background text")
            return background

    @classmethod
    def read(
        cls,
        reader: Reader,
        texts: Iterable[object] | None,
        layers: list[int],
        seed: int,
        *,
        places: Collection[str] = (PLAIN,),
        positions: int | None = None,
    ) -> Background:
        """For targets in these `places`, which reach no further than `positions` tokens."""
        background = cls(reader, layers, seed, sampled=texts is None)
        if texts is not None:
            total = length_hint(texts) or None
            background._places = sum_texts(reader, texts_in(texts), layers, start=0, positions=positions, total=total)
            if not any(len(each.sums.counts) > 1 for each in background._places.values()):
                raise SteeringError("The background is empty: it has no texts, or only blank or one-token ones.")
        elif PLAIN in places:
            limits = (BACKGROUND.sampled_length, reader.encoder.max_length, positions)
            sampled = neutral_texts(reader, BACKGROUND.sampled_texts, min(filter(None, limits)), seed=seed)
            rows = [Encoded(tokens, 0, PLAIN) for tokens in reader.agreed(sampled)]
            background._places = sum_rows(reader, ((row, None) for row in rows), layers, start=0, total=len(rows))
        return background

    def check(self, reader: Reader, layers: list[int]) -> None:
        same = self.origin == reader.decoder.origin
        if not same or (_signature(reader, self.layers) - self._signature).norm() > 0.1 * self._signature.norm():
            raise SteeringError("The background was computed on another model. Compute one for this model.")
        if missing := [layer for layer in layers if layer not in self.layers]:
            raise SteeringError(f"The background has no layer {missing[0]}: its layers are {self.layers}.")

    def mean_like(self, reader: Reader, target: TextSums, read: Read, pooled: bool) -> Tensor:
        """The mean to subtract from `target`'s: `[its layers, width]`."""
        is_matched = read == "mean" and not pooled
        # A chat that awaits its reply is read at the template's last token, so ordinary ones must be read there too.
        awaits_reply = read == "last" and target.place not in (PLAIN, "assistant")
        own = None if awaits_reply else self._places.get(target.place)
        ordinary = own or self._in_place_of(reader, target, "last" if awaits_reply else "mean", is_matched)
        if is_matched:
            mean = self._matched_mean(reader, ordinary, target.sums.counts)
        else:
            mean = ordinary.sums.mean(start=0 if pooled or awaits_reply else 1)
        return mean[[ordinary.layers.index(layer) for layer in target.layers]]

    def _in_place_of(self, reader: Reader, target: TextSums, read: Read, is_matched: bool) -> TextSums:
        """Ordinary text as the final messages of the target's own chats, so that their earlier turns cancel out."""
        texts: list[Text] = []
        for content, (_, text) in zip(self._contents(reader, target.place), cycle(target.kept)):
            is_plain = target.place == PLAIN or not isinstance(text, list)
            texts.append(content if is_plain else [*text[:-1], message(target.place, content)])  # type: ignore[index]
        positions = len(target.sums.counts) if is_matched else None
        sums = sum_texts(reader, texts, target.layers, read=read, start=0, positions=positions, total=len(texts))
        reader.encoder.report_cut(None)
        return sums[target.place]

    def _contents(self, reader: Reader, place: str) -> list[str]:
        if not self.sampled:
            given = [self._places[place]] if place in self._places else [self._places[n] for n in sorted(self._places)]
            texts = (text for each in given for _, text in each.kept if text)
            return [text if isinstance(text, str) else text[-1]["content"] for text in texts]
        if place == "user":
            return general_requests()[: BACKGROUND.sampled_texts]
        if not self._sampled_replies:
            replies = neutral_replies(reader, BACKGROUND.sampled_texts, BACKGROUND.sampled_length, seed=self._seed)
            self._sampled_replies = [reply for reply in reader.agreed(replies) if reply.strip()]
        return self._sampled_replies or general_requests()

    def _matched_mean(self, reader: Reader, ordinary: TextSums, counts: Tensor) -> Tensor:
        """The mean with each position weighted by `counts`, the target's tokens there."""
        sums = ordinary.sums
        enough = min(BACKGROUND.texts_at_a_position, max(1, ordinary.examples // 10))
        reached = min(len(counts), 1 + int((sums.counts[1:] >= enough).sum()))
        shares = counts.double() / counts.sum()
        mean: Tensor = torch.tensordot(shares[1:reached] / sums.counts[1:reached], sums.totals[1:reached], dims=1)
        if len(shares) > reached:
            joined = self._joined_means(reader, ordinary, len(shares))
            mean += torch.tensordot(shares[reached:], joined[reached:], dims=1)
        return mean

    def _joined_means(self, reader: Reader, ordinary: TextSums, length: int) -> Tensor:
        """By position, the means over the ordinary texts joined end to end."""
        is_own = ordinary is self._places.get(ordinary.place)
        joined = self._joined.get(ordinary.place) if is_own else None
        if joined is None or len(joined) < length:
            examples = [content_example(row, start=0) for row in _joined_rows(reader, ordinary, length)]
            sums = Sums(len(ordinary.layers), by_position=True)
            reader.reduce(examples, ordinary.layers, sums, total=len(examples))
            joined = sums.totals / sums.counts.clamp_min(1)[:, None, None]
            # A long chat's context may leave no room for the last few positions.
            joined = joined[torch.arange(length).clamp(max=len(joined) - 1)]
            if is_own:
                self._joined[ordinary.place] = joined
        return joined[:length]


def _joined_rows(reader: Reader, ordinary: TextSums, length: int) -> Iterator[Encoded]:
    """Rows that reach `length` positions. Each starts at another of the kept texts."""
    leading = reader.decoder.start_tokens + reader.encoder.leading_tokens
    rows = [row for row, _ in ordinary.kept]
    heads = [row.start or (len(leading) if row.tokens[: len(leading)] == leading else 0) for row in rows]
    bodies = [row.tokens[head:] for row, head in zip(rows, heads, strict=True)]
    count = min(BACKGROUND.joined_rows, len(rows))
    for number in range(count):
        first = number * len(rows) // count
        row = rows[first]
        tokens = chain(row.tokens[: heads[first]], cycle(chain(*bodies[first:], *bodies[:first])))
        limits = [limit for n, limit in enumerate(BACKGROUND.joined_lengths, 1) if number % 2**n]
        end = max(0, row.start - 1) + min([length, *limits])
        yield row._replace(tokens=list(islice(tokens, min(end, reader.decoder.context or end))))


def _signature(reader: Reader, layers: list[int]) -> Tensor:
    """One state, to tell apart models that have the same name or none. Rounding changes it far less."""
    return reader.runner.states(layers[:1], torch.tensor([[3, 4]]))[layers[0]][0, -1].float().cpu()
