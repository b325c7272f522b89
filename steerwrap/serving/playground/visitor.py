"""One browser tab's own chats and vectors."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from steerwrap.display.progress import observer
from steerwrap.methods.prompting import from_prompt
from steerwrap.serving.local.conversation import Exchange, next_prompt
from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.rows import Row, Sampling
from vector_hub import SteeringError, SteeringVector

MOST_MADE = 4  # vectors for each visitor
_SECONDS_A_FRAME = 0.08


class Cancelled(Exception):
    """The visitor stopped the making of a vector."""


class Made(NamedTuple):
    adapter: str  # unguessable, and never one that the API offers
    sentence: str
    vector: SteeringVector


@dataclass
class Visitor:
    unsteered: list[Exchange] = field(default_factory=list)
    steered: list[Exchange] = field(default_factory=list)
    made: list[Made] = field(default_factory=list)
    wants_to_cancel: bool = False
    _rows: list[Row] = field(default_factory=list)

    async def say(
        self, engine: Engine, said: str, system: str, weights: Mapping[str, float], sampling: Sampling
    ) -> AsyncIterator[None]:
        """Have both sides reply. It yields whenever there is more to show."""
        sides, has_template = (self.unsteered, self.steered), engine.encoder.has_template
        self._rows = rows = [
            engine.prepare(next_prompt(history, said, system, has_template=has_template), own, sampling)
            for history, own in zip(sides, ({}, weights), strict=True)
        ]
        exchanges = Exchange(said), Exchange(said)

        async def write(row: Row, exchange: Exchange) -> None:
            async for piece in engine.pieces(row):
                exchange.reply.append(piece)

        for history, exchange in zip(sides, exchanges, strict=True):
            history.append(exchange)
        writing = {asyncio.create_task(write(*each)) for each in zip(rows, exchanges, strict=True)}
        try:
            while writing and self._rows is rows:
                yield
                done, writing = await asyncio.wait(writing, timeout=_SECONDS_A_FRAME)
                await asyncio.gather(*done)  # raises what they did
            yield
        finally:
            for task in writing:
                task.cancel()

    def stop(self) -> None:
        self._rows = []

    def clear(self) -> None:
        self.stop()
        self.unsteered, self.steered = [], []

    def make(self, engine: Engine, sentence: str, report: Callable[[str, int, int], None]) -> Made:
        if len(self.made) == MOST_MADE:
            raise SteeringError(f"A page holds {MOST_MADE} new vectors. Download those, and reload it to make more.")

        def watch(label: str, done: int, total: int) -> None:
            if self.wants_to_cancel or not engine.is_open:
                raise Cancelled
            report(label, done, total)

        self.wants_to_cancel, encoder = False, engine.encoder
        with observer.set(watch):
            options = encoder.template.options
            vector = from_prompt(engine.model, encoder.tokenizer, sentence, chat_template_kwargs=options)
        made = Made(uuid.uuid4().hex, sentence.strip(), vector)
        engine.model.add_adapter(made.adapter, vector)
        self.made.append(made)
        return made

    def leave(self, engine: Engine) -> None:
        self.clear()
        self.wants_to_cancel = True
        while self.made:
            engine.model.delete_adapter(self.made.pop().adapter)
