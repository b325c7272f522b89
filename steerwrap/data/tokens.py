"""Turns texts, chats and questions into token ids, the same way for every method."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from steerwrap.data.chats import ChatTemplate, TemplateOptions
from steerwrap.data.texts import Completion, Pair, Question, Text, letter_end, message, shared_length
from steerwrap.models.decoder import Decoder
from vector_hub import SteeringError
from vector_hub.config import whole_number

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

type Tokenizer = PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH = 1024
PLAIN = "text"  # the place of a string. A chat's place is its final message's role
_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")  # JSON can hold one, and tokenizers can't
_CHARACTERS_A_TOKEN = 64  # more than any text averages, so cutting characters first loses no wanted token


class Rendered(NamedTuple):
    """A string to tokenise. Its content, which is all that a mean reads, lies between `begin` and `end`."""

    string: str
    place: str = PLAIN
    begin: int = 0
    end: int | None = None


class Encoded(NamedTuple):
    """Tokens up to the end of the content, which begins at `start`."""

    tokens: list[int]
    start: int
    place: str


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        decoder: Decoder,
        max_length: int | None = None,
        chat_template_kwargs: TemplateOptions | None = None,
    ) -> None:
        if not callable(tokenizer):
            raise SteeringError(f"The second argument must be the model's tokenizer, not a {type(tokenizer).__name__}.")
        self.tokenizer = tokenizer
        self.decoder = decoder
        self.template = ChatTemplate(tokenizer, chat_template_kwargs)
        self.max_length = None if max_length is None else whole_number(max_length, "max_length", minimum=2)
        self._cut_lengths: list[int] = []

    @property
    def has_template(self) -> bool:
        return self.template.exists

    @cached_property
    def leading_tokens(self) -> list[int]:
        """What the tokenizer puts before every string, such as BOS."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        marks = [*encoded["special_tokens_mask"], 0]
        return list(encoded["input_ids"][: marks.index(0)])

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template writes after a reply. It isn't always the tokenizer's EOS."""
        if not self.has_template:
            return None
        reply = self.render([message("user", "Hi"), message("assistant", "Hello")])
        after = self.tokenizer(reply.string[reply.end :].strip(), add_special_tokens=False)["input_ids"]
        return after[0] if after and after[0] in self.tokenizer.get_added_vocab().values() else None

    def as_request(self, text: Text) -> Text:
        """For a chat model, a string is a user's turn."""
        return [message("user", text)] if isinstance(text, str) and self.has_template else text

    def render(self, text: Text, upto: int | None = None) -> Rendered:
        """`upto` ends the content inside the string, or inside the final message."""
        if isinstance(text, Completion) and not self.has_template:
            text = text.joined()
        if isinstance(text, str):
            return Rendered(text, end=upto)
        string, begin, end = self.template.final_content(text, upto)
        return Rendered(string, text[-1]["role"], begin, end)

    def render_to_last(self, text: Text) -> Rendered:
        """For reading a last token. A chat that awaits its reply ends where the reply would begin."""
        if isinstance(text, str) or text[-1]["role"] == "assistant":
            return self.render(text)
        return self.render_prompt(text)._replace(place=text[-1]["role"])

    def render_pair(self, pair: Pair | Question, *, to_last: bool = False) -> list[Rendered]:
        if isinstance(pair, Pair):
            return [self.render_to_last(side) if to_last else self.render(side) for side in pair]
        return [
            self.render_answer(pair.question, answer, letter_end(answer))
            for answer in (pair.matching, pair.not_matching)
        ]

    def render_answer(self, question: str, answer: str, upto: int) -> Rendered:
        """A question and its answer, which ends after `upto` characters."""
        if self.has_template:
            return self.render([message("user", question), message("assistant", answer)], upto)
        prompt = f"{question}\n\nAnswer: "
        return self.render(prompt + answer, len(prompt) + upto)

    def render_prompt(self, prompt: Text) -> Rendered:
        """A string to continue, or a chat with its generation prompt."""
        if isinstance(prompt, str):
            return Rendered(prompt)
        return Rendered(self.template.render(prompt, add_generation_prompt=True), "assistant")

    def encode_prompts(self, prompts: Sequence[Text]) -> list[list[int]]:
        """The tokens after which the model continues each string, or answers each chat without reasoning first."""
        rendered = [
            Rendered(prompt) if isinstance(prompt, str) else Rendered(self.template.before_answer(prompt), "assistant")
            for prompt in prompts
        ]
        return [row.tokens for row in self.encode(rendered)]

    def encode(self, texts: Sequence[Rendered]) -> list[Encoded]:
        rows: dict[int, Encoded] = {}
        for is_plain in {text.place == PLAIN for text in texts}:  # a template has already added the special tokens
            group = {index: text for index, text in enumerate(texts) if (text.place == PLAIN) == is_plain}
            strings = [text.string for text in group.values()]
            if broken := next(filter(_HALF_A_CHARACTER.search, strings), None):
                raise SteeringError(
                    f"A text isn't valid Unicode: it has half of a surrogate pair. See {broken[:60]!a}."
                )
            batch = self.tokenizer(strings, add_special_tokens=is_plain, return_attention_mask=False, verbose=False)
            for row, (index, text) in enumerate(group.items()):
                rows[index] = self._encoded(text, batch, row)
        return [rows[index] for index in range(len(texts))]

    def encode_cut(self, texts: Sequence[Rendered]) -> list[Encoded]:
        """As `encode`, but long texts are cut. By default, that leaves 1,024 tokens of content."""
        rows = []
        for text, row in zip(texts, self.encode([self._shortened(text) for text in texts]), strict=True):
            limit = self.max_length or row.start + DEFAULT_MAX_LENGTH
            limit = min(limit, self.decoder.context or limit)
            if row.start >= limit:
                raise SteeringError(
                    f"A chat's final message begins at token {row.start:,}, past the {limit:,} that max_length and the "
                    f"model's context allow. Raise max_length, or shorten the chat that ends {text.string[-60:]!r}."
                )
            if len(row.tokens) > limit:
                self._cut_lengths.append(limit)
            rows.append(row._replace(tokens=row.tokens[:limit]))
        return rows

    def encode_whole(self, texts: Sequence[Rendered]) -> list[Encoded]:
        """As `encode`, for texts that are read at their end and so can't be cut."""
        rows = self.encode(texts)
        for text, row in zip(texts, rows, strict=True):
            if self.decoder.context and len(row.tokens) > self.decoder.context:
                raise SteeringError(
                    f"A text is too long: the token to read is number {len(row.tokens):,}, past the model's context "
                    f"of {self.decoder.context:,} tokens. Shorten the one that starts {text.string[:60]!r}."
                )
        return rows

    def report_cut(self, kind: str | None) -> int:
        """The number of texts cut since the last report. Given their `kind`, it warns of them."""
        lengths, self._cut_lengths = self._cut_lengths, []
        if lengths and kind:
            what = f"{kind} was" if len(lengths) == 1 else f"{kind}s were"
            logger.warning("%d long %s cut to %d tokens.", len(lengths), what, min(lengths))
        return len(lengths)

    def _shortened(self, text: Rendered) -> Rendered:
        most = text.begin + (self.max_length or DEFAULT_MAX_LENGTH) * _CHARACTERS_A_TOKEN
        if (text.end or len(text.string)) <= most:
            return text
        return Rendered(text.string[:most], text.place, text.begin)

    def _encoded(self, text: Rendered, batch: BatchEncoding, row: int) -> Encoded:
        tokens = batch["input_ids"][row]
        start = _first_token_from(batch, row, text.begin) if text.begin else 0
        if text.end is not None:
            tokens = tokens[: _tokens_before(batch, row, text.end)]
        # A string that a template rendered already starts with BOS, and a second one would be a second sink.
        if text.place == PLAIN and len(tokens) > 1 and tokens[0] == tokens[1] and tokens[:1] == self.leading_tokens:
            tokens = tokens[1:]
        decoder_start = self.decoder.start_tokens
        return Encoded(decoder_start + tokens, start and start + len(decoder_start), text.place)


def _offsets(batch: BatchEncoding, row: int) -> list[tuple[int, int]]:
    if batch.encodings is None:
        raise SteeringError("Chats and A/B questions need a fast tokenizer, which knows its tokens' offsets.")
    return list(batch.encodings[row].offsets)


def _first_token_from(batch: BatchEncoding, row: int, begin: int) -> int:
    offsets = _offsets(batch, row)
    return next((index for index, (_, stop) in enumerate(offsets) if stop > begin), len(offsets))


def _tokens_before(batch: BatchEncoding, row: int, end: int) -> int:
    """Tokens that the tokenizer added have no characters, and don't count."""
    inside = [index for index, (start, stop) in enumerate(_offsets(batch, row)) if start < min(stop, end)]
    return inside[-1] + 1 if inside else 0


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def shared_prefix(rows: Sequence[Sequence[int]]) -> list[int]:
    """The tokens that all rows start with."""
    return list(rows[0][: shared_length(rows)]) if rows else []


def pad_rows(rows: Sequence[Sequence[int]], *, left: bool) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp_min(0), (ids >= 0).long()


def padding_inputs(mask: Tensor, new: slice = slice(None)) -> dict[str, Any]:
    """A left-padded mask, with the positions of its `new` tokens. Without them, padding shifts learned positions."""
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, new]}
