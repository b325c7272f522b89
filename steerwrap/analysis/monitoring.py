"""How strongly each token of a text lies along a vector."""

import html
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from rich.text import Text
from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.texts import as_text
from steerwrap.data.tokens import Encoder, Tokenizer
from steerwrap.display.plotting import literal, new_figure
from steerwrap.display.terminal import printable
from steerwrap.runtime.runner import Runner
from vector_hub import SteeringError, SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class TokenScores:
    """Shows as coloured text in a notebook, and through `rich.print`: red above the text's median, blue below."""

    tokens: list[str]
    scores: list[float]

    def _colours(self) -> list[str]:
        scores = torch.tensor(self.scores)
        usual = scores[1:] if len(scores) > 1 else scores  # the first token is an attention sink
        heat = ((scores - usual.median()) / (usual - usual.median()).abs().max().clamp_min(1e-9)).clamp(-1, 1)
        fades = (255 - 150 * heat.abs()).long().tolist()
        return [f"#ff{f:02x}{f:02x}" if h > 0 else f"#{f:02x}{f:02x}ff" for h, f in zip(heat, fades, strict=True)]

    def __rich__(self) -> Text:
        pieces = zip(self.tokens, self._colours(), strict=True)
        return Text.assemble(*((printable(token), f"#000000 on {colour}") for token, colour in pieces))

    def _repr_html_(self) -> str:
        spans = (
            f'<span title="{score:.3f}" style="background:{colour}">{html.escape(token)}</span>'
            for token, score, colour in zip(self.tokens, self.scores, self._colours(), strict=True)
        )
        return f'<div style="white-space:pre-wrap;color:black">{"".join(spans)}</div>'

    def plot(self) -> Figure:
        figure, (axes,) = new_figure(size=(min(40, 2 + 0.2 * len(self.tokens)), 3.5))
        axes.bar(range(len(self.tokens)), self.scores, color=self._colours(), edgecolor="grey")
        axes.set_xticks(range(len(self.tokens)), [literal(printable(t)) for t in self.tokens], rotation=90)
        axes.set(ylabel="cosine with the vector")
        return figure


def token_scores(
    model: nn.Module,
    tokenizer: Tokenizer,
    vector: SteeringVector,
    text: object,
    *,
    layer: int | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
) -> TokenScores:
    """Each token's cosine with a vector, in the unsteered model.

    Args:
        model: A loaded model.
        tokenizer: Its tokenizer.
        vector: The vector to compare with.
        text: A string or a chat.
        layer: One of the vector's layers. By default, the cosines are averaged over all of them.
        chat_template_kwargs: Variables for the chat template.
    """
    vector = vector if layer is None else vector.select([layer])
    with Runner.of(model) as runner:
        runner.decoder.check_vector(vector)
        encoder = Encoder(tokenizer, runner.decoder, None, chat_template_kwargs)
        if not text or not (ids := encoder.encode_whole([encoder.render(as_text(text, 1))])[0].tokens):
            raise SteeringError("The text is empty, so it has no tokens to score.")
        states = runner.states(vector.layers, torch.tensor([ids]))
    cosines = [torch.cosine_similarity(states[n][0].float().cpu(), v[None]) for n, v in vector.directions.items()]
    scores = torch.stack(cosines).mean(0) * (-1 if vector.strength < 0 else 1)
    return TokenScores(_pieces(tokenizer, ids), scores.tolist())


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token's text. A character that takes several tokens shows on the last of them."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]
