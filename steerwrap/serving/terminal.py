"""A chat in a terminal, on the server's own engine."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace

from steerwrap.runtime.choice import weights_of
from steerwrap.serving.local.conversation import Exchange, next_prompt
from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.rows import Row, Sampling
from vector_hub import SteeringError
from vector_hub.errors import printable

_HELP = """\
/weight NAME NUMBER  Set a vector's weight. 0 turns it off, and /weight alone lists them.
/system TEXT         Set the system prompt.
/retry               Write the last reply again with the same seed, under the weights as they are now.
/clear               Forget the chat so far.
/quit                Leave, as Ctrl-D does. Ctrl-C stops a reply."""


@dataclass
class TerminalChat:
    engine: Engine
    weights: dict[str, float]
    system: str
    sampling: Sampling
    history: list[Exchange] = field(default_factory=list)

    def run(self) -> None:
        with suppress(ImportError):  # Windows has none, and edits lines itself
            import readline  # noqa: F401
        self._show_weights()
        print("Type /help for the commands.")
        while (line := _next_line()) not in ("/quit", "/exit"):
            try:
                if line.startswith("/"):
                    self._obey(*line.partition(" ")[::2])
                elif line:
                    self._reply(line, self.history)
            except SteeringError as error:
                print(f"Error: {error}" + " /clear forgets the chat so far." * ("context" in str(error)))

    def _obey(self, command: str, rest: str) -> None:
        match command:
            case "/weight" | "/weights":
                if rest:
                    self._set_weight(*rest.rpartition(" ")[::2])
                self._show_weights()
            case "/system":
                self.system = rest.strip()
            case "/retry" if self.history:
                self._reply(self.history[-1].said, self.history[:-1])
            case "/clear":
                self.history = []
            case "/retry":
                raise SteeringError("There is no reply to write again yet.")
            case "/help":
                print(_HELP)
            case _:
                raise SteeringError(f"There is no command {command}. /help lists them.")

    def _set_weight(self, name: str, number: str) -> None:
        try:
            weight = float(number)
        except ValueError as error:
            raise SteeringError("Write /weight NAME NUMBER, as in /weight pirate 0.5.") from error
        only = next(iter(self.weights)) if len(self.weights) == 1 else ""
        self.weights |= weights_of({name.strip() or only: weight}, self.engine.vectors)

    def _show_weights(self) -> None:
        listed = ", ".join(f"{name} {weight:g}" for name, weight in self.weights.items())
        print(printable(f"Weights: {listed}." if listed else "No vector is loaded."))

    def _reply(self, said: str, earlier: list[Exchange]) -> None:
        prompt = next_prompt(earlier, said, self.system, has_template=self.engine.encoder.has_template)
        sampling = replace(self.sampling, seed=(self.sampling.seed or 0) + len(earlier))
        row, exchange = self.engine.prepare(prompt, self.weights, sampling), Exchange(said)
        with suppress(KeyboardInterrupt):
            asyncio.run(self._stream(row, exchange))
        print()
        self.history = [*earlier, exchange]

    async def _stream(self, row: Row, exchange: Exchange) -> None:
        async for piece in self.engine.pieces(row):
            exchange.reply.append(piece)
            print(printable(piece.text), end="", flush=True)


def _next_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"
    except KeyboardInterrupt:  # it may be one press too many at a reply, which mustn't lose the chat
        print("\nTo leave, type /quit or press Ctrl-D.")
        return ""
