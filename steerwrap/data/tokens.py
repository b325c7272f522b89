"""Turns texts, chats and questions into token ids, the same way for every method."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from steerwrap.data.records import Chat, Pair, Question, Text, letter_end
from steerwrap.models.decoder import Decoder
from vector_hub import SteeringError
from vector_hub.config import whole_number

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

T = TypeVar("T")
Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
DEFAULT_MAX_LENGTH = 1024
_MARK = "\ue000"  # private use, so no template writes it
_CHARACTERS_A_TOKEN = 64  # more than any text averages, so cutting characters first loses no wanted token


class Rendered(NamedTuple):
    string: str
    is_chat: bool = False  # the template has already added the special tokens
    end: int | None = None  # the offset just past the last character that counts


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def shared_prefix(rows: Sequence[Sequence[int]]) -> list[int]:
    """The tokens that all rows start with."""
    return list(commonprefix(rows))  # type: ignore[arg-type]


def pad_rows(rows: Sequence[Sequence[int]], *, left: bool) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp_min(0), (ids >= 0).long()


def padding_inputs(mask: Tensor, new: slice = slice(None)) -> dict[str, Any]:
    """A left-padded mask, with the positions of its `new` tokens. Without them, padding shifts learned positions."""
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, new]}


def leading_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before every string, such as BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    marks = [*encoded["special_tokens_mask"], 0]
    return list(encoded["input_ids"][: marks.index(0)])


class Encoder:
    def __init__(self, tokenizer: Tokenizer, decoder: Decoder, max_length: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.decoder = decoder
        wanted = DEFAULT_MAX_LENGTH if max_length is None else whole_number(max_length, "max_length", minimum=2)
        self.max_length = min(wanted, decoder.context or wanted)
        self.cut = 0

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def render(self, text: Text, upto: int | None = None) -> Rendered:
        """`upto` ends the reading inside the string, or inside the final message."""
        if isinstance(text, str):
            return Rendered(text, end=upto)
        whole = self._template(text)
        marked = self._template([*text[:-1], text[-1] | {"content": text[-1]["content"][:upto] + _MARK}])
        if _MARK not in marked:
            raise SteeringError(f"The chat template leaves out a final {text[-1]['role']!r} message.")
        return Rendered(whole, is_chat=True, end=len(commonprefix([whole, marked])))

    def render_pair(self, pair: Pair | Question) -> list[Rendered]:
        if isinstance(pair, Pair):
            return [self.render(side) for side in pair]
        return [self.render_answer(pair.question, answer) for answer in pair[1:]]

    def render_answer(self, question: str, answer: str) -> Rendered:
        """A question and its answer, read at the answer's letter."""
        if self.has_template:
            chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            return self.render(chat, letter_end(answer))
        prompt = f"{question}\n\nAnswer: "
        return self.render(prompt + answer, len(prompt) + letter_end(answer))

    def render_prompt(self, prompt: Text) -> Rendered:
        """A prompt that the model is to continue or, if it's a chat, to answer."""
        if isinstance(prompt, str):
            return Rendered(prompt)
        return Rendered(self._template(prompt, add_generation_prompt=True), is_chat=True)

    def chat_opening(self, chat: Chat) -> list[int]:
        """The tokens that the template puts before the first user's words."""
        turn = next((index for index, message in enumerate(chat) if message["role"] == "user"), 0)
        return self.encode([self.render(chat[: turn + 1], upto=0)])[0]

    def encode(self, texts: list[Rendered]) -> list[list[int]]:
        """Each text's tokens, up to the last one that counts."""
        rows: dict[int, list[int]] = {}
        for is_chat in {text.is_chat for text in texts}:
            group = {index: text for index, text in enumerate(texts) if text.is_chat == is_chat}
            strings = [text.string for text in group.values()]
            encoded = self.tokenizer(
                strings, add_special_tokens=not is_chat, return_attention_mask=False, verbose=False
            )
            for row, (index, text) in enumerate(group.items()):
                stop = None if text.end is None else _tokens_before(encoded, row, text.end)
                rows[index] = self.decoder.start_tokens + encoded["input_ids"][row][:stop]
        return [rows[index] for index in range(len(texts))]

    def encode_cut(self, texts: list[Rendered]) -> list[list[int]]:
        """As `encode`, but no more than `max_length` tokens of each. `cut` counts those that were longer."""
        most = self.max_length * _CHARACTERS_A_TOKEN
        rows = self.encode([t if len(t.string) <= most else Rendered(t.string[:most], t.is_chat) for t in texts])
        self.cut += sum(len(row) > self.max_length for row in rows)
        return [row[: self.max_length] for row in rows]

    def encode_whole(self, texts: list[Rendered]) -> list[list[int]]:
        """As `encode`, for texts that are read at their end and so can't be cut."""
        rows = self.encode(texts)
        for text, row in zip(texts, rows, strict=True):
            if self.decoder.context and len(row) > self.decoder.context:
                raise SteeringError(
                    f"A text is too long: the token to read is number {len(row):,}, past the model's context "
                    f"of {self.decoder.context:,} tokens. Shorten the one that starts {text.string[:60]!r}."
                )
        return rows

    def report_cut(self, kind: str) -> None:
        if self.cut:
            logger.warning(
                "%d long %s cut to %d tokens.",
                self.cut,
                f"{kind} was" if self.cut == 1 else f"{kind}s were",
                self.max_length,
            )

    def _template(self, chat: Chat, **options: Any) -> str:
        from jinja2 import TemplateError

        if not self.has_template:
            raise SteeringError("The data holds chats, but the tokenizer has no chat template. Pass strings.")
        try:
            return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **options))
        except TemplateError as error:
            raise SteeringError(f"The chat template refuses a chat: {error}") from error


def _tokens_before(encoded: "BatchEncoding", row: int, end: int) -> int:
    if encoded.encodings is None:
        raise SteeringError("Chats and A/B questions need a fast tokenizer, which knows its tokens' offsets.")
    for character in reversed(range(end)):  # some tokenizers give white space to no token
        token = encoded.char_to_token(row, character)
        if token is not None:
            offsets = encoded.encodings[row].offsets
            while token + 1 < len(offsets) and offsets[token + 1][0] <= character < offsets[token + 1][1]:
                token += 1  # one character, such as an emoji, may take several tokens
            return int(token) + 1
    return 0
