"""`activations`: one state for each text."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.records import every_text
from steerwrap.data.tokens import Tokenizer
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import ByExample
from steerwrap.extraction.stream import Example
from steerwrap.extraction.texts import Read, check_read, encoded_texts, last_example, mean_example
from steerwrap.models.decoder import LayerSpec


def activations(
    model: nn.Module,
    tokenizer: Tokenizer,
    texts: Iterable[object],
    layers: LayerSpec = "all",
    read: Read = "mean",
    *,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
) -> dict[int, Tensor]:
    """Each text's hidden state in the unsteered model.

    Args:
        model: A loaded model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        texts: Strings or chats, none of them blank.
        layers: A list of layers, or "all".
        read: "mean" averages a string's tokens but the first, or a chat's final message. "last" reads the last token.
        max_length: The most tokens in each text, with `read="mean"`.
        batch_tokens: The most tokens in a batch.
        chat_template_kwargs: Variables for the chat template.

    Returns:
        A dict from each layer to a float32 tensor of shape `[texts, width]`, in the order given.
    """
    check_read(read)
    with Reader.of(
        model, tokenizer, max_length=max_length, batch_tokens=batch_tokens, chat_template_kwargs=chat_template_kwargs
    ) as reader:
        chosen = reader.decoder.check_layers(layers)
        rows = encoded_texts(reader.encoder, every_text(texts), read)
        examples = [mean_example(row) if read == "mean" else last_example(row) for row, _ in rows]
        reader.encoder.report_cut("text")
        return dict(zip(chosen, example_states(reader, examples, chosen), strict=True))


def example_states(reader: Reader, examples: Sequence[Example], layers: Sequence[int]) -> Tensor:
    """Each example's weighted sum: `[layers, examples, width]`."""
    return reader.reduce(examples, layers, ByExample(len(layers), len(examples)), total=len(examples)).totals
