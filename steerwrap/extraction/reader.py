"""What a method needs to read activations, set up in one way for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.tokens import Encoder, Tokenizer
from steerwrap.extraction.packing import Packer
from steerwrap.extraction.processes import process_group
from steerwrap.extraction.stream import Example, Reducer, stream_activations
from steerwrap.models.decoder import BlockSpec, Decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.runner import Runner


@dataclass(frozen=True)
class Reader:
    """A model with its tokenizer, ready to have its activations read."""

    runner: Runner
    encoder: Encoder
    packer: Packer

    @classmethod
    @contextmanager
    def of(
        cls,
        model: nn.Module,
        tokenizer: Tokenizer,
        *,
        blocks: BlockSpec | None = None,
        max_length: int | None = None,
        batch_tokens: int | None = None,
        chat_template_kwargs: TemplateOptions | None = None,
        distributed: bool = False,
    ) -> Iterator[Reader]:
        with Runner.of(model, blocks) as runner, process_group(model, distributed) as processes:
            encoder = Encoder(tokenizer, runner.decoder, max_length, chat_template_kwargs)
            yield cls(runner, encoder, Packer(runner, batch_tokens, processes=processes))

    @property
    def decoder(self) -> Decoder:
        return self.runner.decoder

    @property
    def is_chat_model(self) -> bool:
        return self.encoder.has_template and not self.decoder.is_encoder_decoder

    def require_decoder_only(self, purpose: str) -> None:
        if self.decoder.is_encoder_decoder:
            raise UnsupportedModelError(f"{purpose} needs a decoder-only model, not {self.decoder.name}.")

    def agreed[T](self, sampled: T) -> T:
        """The first process's value. Devices may round, and so sample, differently."""
        return self.packer.processes.gather(sampled)[0]

    def reduce[AnyReducer: Reducer](
        self, examples: Iterable[Example], layers: Sequence[int], reducer: AnyReducer, *, total: int | None = None
    ) -> AnyReducer:
        """Stream the outputs of these blocks through `reducer`, and return it."""
        sites = [self.decoder.blocks[layer] for layer in layers]
        stream_activations(self.packer, examples, sites, reducer, total=total)
        return reducer
