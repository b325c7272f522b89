"""A multi-turn chat, as the playground and `steerwrap chat` keep one."""

from dataclasses import dataclass, field

from steerwrap.data.texts import Text, message
from steerwrap.serving.local.rows import Piece


@dataclass
class Exchange:
    said: str
    reply: list[Piece] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.reply)


def next_prompt(history: list[Exchange], said: str, system: str, *, has_template: bool) -> Text:
    """A model with no chat template continues each text on its own."""
    if not has_template:
        return f"{system}\n\n{said}" if system.strip() else said
    chat = [message("system", system)] if system.strip() else []
    for exchange in history:
        chat += [message("user", exchange.said), message("assistant", exchange.text)]
    return [*chat, message("user", said)]
