"""`fit_cap`: a vector that only stops a trait from passing its ordinary level."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.prompts import general_requests
from steerwrap.data.records import texts_in
from steerwrap.data.texts import Text, message
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.sampling import neutral_replies, neutral_texts
from steerwrap.extraction.reader import Reader
from steerwrap.extraction.reducers import Projections
from steerwrap.extraction.texts import content_example, encoded_texts
from steerwrap.methods.config import BACKGROUND
from vector_hub import SteeringError, SteeringVector
from vector_hub.config import finite_number


def fit_cap(
    model: nn.Module,
    tokenizer: Tokenizer,
    vector: SteeringVector,
    texts: Iterable[object] | None = None,
    *,
    percentile: float = 75,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> SteeringVector:
    """A "cap" vector, whose target on each layer is a percentile of ordinary tokens' projections.

    Args:
        model: A loaded model. Its active adapters are ignored.
        tokenizer: Its tokenizer.
        vector: Steers towards the trait to cap. A mean difference suits best.
        texts: Ordinary strings or chats. By default, they're sampled from the model.
        percentile: From 0 to 100. A lower one caps harder, and touches more of the ordinary tokens.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling.
    """
    if not 0 <= finite_number(percentile, "percentile") <= 100:
        raise SteeringError(f"percentile must be from 0 to 100, not {percentile}.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        reader.decoder.check_vector(vector)
        if vector.erasers:
            raise SteeringError("fit_cap takes a vector that steers towards a trait, and not one that erases it.")
        directions = vector.directions.stacked() * (-1 if vector.strength < 0 else 1)
        rows = encoded_texts(reader.encoder, texts_in(_ordinary(reader, seed) if texts is None else texts), "mean")
        examples = [content_example(row) for row, _ in rows if len(row.tokens) > max(1, row.start)]
        if not examples:
            raise SteeringError("texts is empty: it has no texts, or only blank or one-token ones.")
        reader.encoder.report_cut("text")
        units = torch.nn.functional.normalize(directions, dim=1)
        projections = reader.reduce(examples, vector.layers, Projections(units), total=len(examples))
    targets = [float(np.percentile(torch.cat(values).numpy(), percentile)) for values in projections.values]
    return vector.replace(
        directions=dict(zip(vector.layers, directions, strict=True)),
        operator="cap",
        strength=1,
        preserve_norm=False,
        description=None,
        targets=dict(zip(vector.layers, targets, strict=True)),
        method="fit_cap",
        settings={"percentile": percentile},
    )


def _ordinary(reader: Reader, seed: int) -> list[Text]:
    count, length = BACKGROUND.sampled_texts, BACKGROUND.sampled_length
    if not reader.is_chat_model:
        sampled = neutral_texts(reader, count, length, seed=seed)
        return list(reader.encoder.tokenizer.batch_decode(sampled, skip_special_tokens=True))
    replies = zip(general_requests(), neutral_replies(reader, count, length, seed=seed), strict=False)
    return [[message("user", request), message("assistant", reply)] for request, reply in replies]
