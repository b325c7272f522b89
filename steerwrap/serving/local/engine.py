"""Checks requests, queues them, and runs those that arrive together as one batch."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Self

from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.texts import Text
from steerwrap.data.tokens import Encoder, Tokenizer
from steerwrap.evaluation.sampling import stop_tokens
from steerwrap.models.blocks import placement
from steerwrap.models.decoder import find_decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.choice import resolve
from steerwrap.runtime.model import SteeredModel
from steerwrap.runtime.turns import turn_span
from steerwrap.serving.choices import check_terms
from steerwrap.serving.local.batch import Batch
from steerwrap.serving.local.limits import Busy, Limits
from steerwrap.serving.local.rows import Event, Piece, Row, Sampling
from vector_hub import Probe, SteeringError, SteeringVector

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 0.012  # a batch starts once no request has come for this long
_REGULARS_SECONDS = 0.15  # or this long, while fewer are waiting than the last batch had: those are likely to be back


class Engine:
    """Use it as a context manager, which starts and stops its thread."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        vectors: Mapping[str, SteeringVector],
        probes: Mapping[str, Probe] | None = None,
        *,
        chat_template_kwargs: TemplateOptions | None = None,
        limits: Limits | None = None,
    ) -> None:
        decoder = find_decoder(model)
        if decoder.is_encoder_decoder:
            raise UnsupportedModelError(f"Serving needs a decoder-only model, not {decoder.name}.")
        self.vectors, self.probes, self.limits = dict(vectors), dict(probes or {}), limits or Limits()
        for probe in self.probes.values():
            decoder.check_probe(probe)
        self.encoder = Encoder(tokenizer, decoder, None, chat_template_kwargs)
        self.context = min(self.limits.context_tokens, decoder.context or self.limits.context_tokens)
        self.model = SteeredModel(model)
        for name, vector in vectors.items():
            self.model.add_adapter(name, vector)
        self.model.set_adapter(None)
        self._end_tokens = stop_tokens(self.encoder)
        self._waiting: list[Row] = []
        self._running: list[Row] = []
        self._last_arrival = 0.0
        self.is_open = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="steerwrap", daemon=True)

    def __enter__(self) -> Self:
        self.is_open = True
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._thread.join()

    def stop(self) -> None:
        """End every request now, and take no more."""
        with self._changed:
            self.is_open = False
            for row in (*self._waiting, *self._running):
                row.fail(Busy("The server is stopping."))
            self._changed.notify()

    def prepare(self, prompt: Text | list[int], weights: Mapping[str, float], sampling: Sampling) -> Row:
        """Everything that a request can get wrong is found here, before it joins others."""
        tokens = self._tokens(prompt)
        room = self.context - len(tokens)
        max_tokens = sampling.max_tokens or max(1, min(self.limits.default_new_tokens, room))
        if max_tokens > self.limits.new_tokens:
            raise SteeringError(f"A reply is limited to {self.limits.new_tokens:,} tokens, not {max_tokens:,}.")
        if max_tokens > room:
            raise SteeringError(
                f"The prompt's {len(tokens):,} tokens and {max_tokens:,} new ones exceed the context of "
                f"{self.context:,} tokens. Shorten the prompt, or ask for fewer."
            )
        terms = resolve(weights, self.model.adapters)
        check_terms(terms, len(tokens), placement(self.encoder.decoder.blocks[0]).dtype)
        for vector, _ in terms:
            if vector.gate:
                turn_span(vector.gate.probe.turn, tokens)
        return Row(
            tokenizer=self.encoder.tokenizer,
            prompt=tokens,
            continues_prompt=isinstance(prompt, str) or isinstance(prompt[0], int),
            weights=weights,
            sampling=sampling,
            max_tokens=max_tokens,
        )

    def check_room(self) -> None:
        with self._changed:
            self._waiting = [row for row in self._waiting if not row.has_ended]
            if not self.is_open:
                raise Busy("The server is stopping.")
            if len(self._waiting) >= self.limits.waiting_requests:
                raise Busy(f"{self.limits.waiting_requests} requests are already waiting. Try again shortly.")

    async def pieces(self, row: Row) -> AsyncGenerator[Piece]:
        """The row's reply. Closing this, or cancelling its task, frees the row."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        row.listener = lambda event: loop.is_closed() or loop.call_soon_threadsafe(events.put_nowait, event)
        with self._changed:
            self.check_room()
            self._waiting.append(row)
            self._last_arrival = time.monotonic()
            self._changed.notify()
        try:
            while True:
                if isinstance(event := await events.get(), Exception):
                    raise event
                yield event
                if event.finish_reason:
                    return
        finally:
            row.has_ended = True

    def _tokens(self, prompt: Text | list[int]) -> list[int]:
        encoder = self.encoder
        if not prompt:
            raise SteeringError("The prompt is empty.")
        if isinstance(prompt, str) or not isinstance(prompt[0], int):
            return encoder.encode([encoder.render_prompt(prompt)])[0].tokens
        size = self.model.get_input_embeddings().num_embeddings
        tokens = [token for token in prompt if isinstance(token, int) and 0 <= token < size]
        if len(tokens) < len(prompt):
            raise SteeringError(f"Token ids must be from 0 to {size - 1}.")
        return tokens

    def _work(self) -> None:
        while rows := self._next_rows():
            self._run(rows)

    def _next_rows(self) -> list[Row]:
        """Empty once the engine has stopped."""
        with self._changed:
            regulars, self._running = len(self._running), []
            idle_since = time.monotonic()
            while self.is_open:
                self._waiting = [row for row in self._waiting if not row.has_ended]
                start = self._last_arrival + _QUIET_SECONDS
                if len(self._waiting) < regulars:
                    start = max(start, idle_since + _REGULARS_SECONDS)
                delay = start - time.monotonic()
                if self._waiting and (delay <= 0 or len(self._waiting) >= self.limits.batch_rows):
                    self._running = self._that_fit(self._waiting)
                    self._waiting = [row for row in self._waiting if row not in self._running]
                    break
                self._changed.wait(delay if self._waiting else None)
            return self._running

    def _that_fit(self, waiting: list[Row]) -> list[Row]:
        """The first, and the others that can join it. Every row runs to the longest prompt and the longest reply."""
        rows = waiting[:1]
        for row in waiting[1:]:
            joined = [*rows, row]
            length = max(len(each.prompt) for each in joined) + max(each.max_tokens for each in joined)
            has_room = len(joined) <= self.limits.batch_rows and len(joined) * length <= self.limits.batch_tokens
            if has_room and length <= self.context:
                rows = joined
        return rows

    def _run(self, rows: list[Row]) -> None:
        try:
            Batch(rows, self.probes, self._end_tokens).run(self.model)
        except Exception as error:
            if not isinstance(error, SteeringError):
                logger.exception("A batch of %d failed.", len(rows))
            # The fault may be one row's, so those that have sent nothing yet each get a try alone.
            for row in rows:
                if len(rows) > 1 and not row.tokens and not row.has_ended:
                    self._run([row])
                row.fail(error.with_traceback(None))
        for row in rows:
            row.fail(RuntimeError("The model's own generation settings ended the reply early."))
