"""The playground's controls, and what each does."""

import asyncio
import logging
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.limits import Busy
from steerwrap.serving.local.rows import Sampling
from steerwrap.serving.playground import views
from steerwrap.serving.playground.visitor import MOST_MADE, Cancelled, Made, Visitor
from vector_hub import SteeringError
from vector_hub.storage import write_files

logger = logging.getLogger(__name__)

Values = dict[Any, Any]  # by component

_SLIDER: dict[str, Any] = {"minimum": -2, "maximum": 2, "step": 0.05, "interactive": True}
_QUIET: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None}
_CHARACTERS = 8000
_DAY = 86_400


def mount_playground(app: FastAPI, engine: Engine, model_name: str, sources: Mapping[str, str]) -> None:
    """`sources` says where each of the engine's vectors came from."""
    with gr.Blocks(title="steerwrap", analytics_enabled=False, delete_cache=(_DAY, _DAY)) as blocks:
        _Page(engine, model_name, sources, blocks)
    gr.mount_gradio_app(
        app,
        blocks.queue(max_size=engine.limits.waiting_requests, api_open=False),
        "/",
        theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate"),
        css_paths=Path(__file__).with_name("style.css"),
        footer_links=[],
        run_history=False,
        show_error=False,
        max_file_size=1,  # nothing is uploaded
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
    )


class _Page:
    def __init__(self, engine: Engine, model_name: str, sources: Mapping[str, str], blocks: gr.Blocks) -> None:
        self.engine = engine
        self.model_name = model_name
        self.sources = sources
        self.visitor = gr.State(Visitor(), delete_callback=lambda visitor: visitor.leave(engine))
        gr.HTML(views.title(model_name), elem_id="title", padding=False)
        with gr.Row():
            with gr.Column(scale=5, min_width=300):
                self._lay_out_chat()
            with gr.Column(scale=2, min_width=280):
                self._lay_out_vectors()
                self._lay_out_settings()
        self._connect(blocks)

    def _lay_out_chat(self) -> None:
        empty = views.transcript(Visitor(), None)
        self.transcript = gr.HTML(empty, container=True, padding=True, autoscroll=True, min_height=320, max_height=520)
        label = "Message" if self.engine.encoder.has_template else "Text to continue"
        self.said = gr.Textbox(label=label, autofocus=True, max_length=_CHARACTERS, max_lines=6)
        with gr.Row():
            self.send = gr.Button("Send", variant="primary", min_width=80)
            self.stop = gr.Button("Stop", min_width=80)
            self.clear = gr.Button("New chat", min_width=80)
        with gr.Accordion("Use this mix in code", open=False):
            self.python = gr.Code(label="Python", language="python", wrap_lines=True, show_line_numbers=False)
            self.request = gr.Code(label="Request", language="shell", wrap_lines=True, show_line_numbers=False)

    def _lay_out_vectors(self) -> None:
        self.sliders = {
            name: gr.Slider(label=name, value=float(number == 0), **_SLIDER)
            for number, name in enumerate(self.engine.vectors)
        }
        self.made_sliders, self.downloads = [], []
        for number in range(MOST_MADE):
            self.made_sliders.append(gr.Slider(label=_name(number), value=0, visible="hidden", **_SLIDER))
            self.downloads.append(gr.DownloadButton(f"Download {_name(number)}", size="sm", visible="hidden"))
        self.sentence = gr.Textbox(label="New vector", placeholder="Talk like a pirate.", max_length=_CHARACTERS)
        with gr.Row():
            self.make = gr.Button("Make it", min_width=80)
            self.cancel = gr.Button("Cancel", min_width=80, interactive=False)
        self.status = gr.HTML(elem_id="status", padding=False)

    def _lay_out_settings(self) -> None:
        probes = list(self.engine.probes)
        self.probe = gr.Radio(
            [*((name, name) for name in probes), ("none", "")],
            value=probes[0] if probes else "",
            label="Colour tokens by a probe",
            visible=bool(probes) or "hidden",
        )
        most = min(self.engine.limits.new_tokens, self.engine.context // 2, 1024)
        with gr.Accordion("Settings", open=False):
            self.system = gr.Textbox(label="System prompt", max_length=_CHARACTERS)
            self.temperature = gr.Slider(0, 1.5, 0.6, step=0.05, label="Temperature")
            self.max_tokens = gr.Slider(1, most, min(96, most), step=1, label="Most new tokens")
            self.seed = gr.Number(0, precision=0, label="Seed")

    def _connect(self, blocks: gr.Blocks) -> None:
        sliders = [*self.sliders.values(), *self.made_sliders]
        mix = {self.visitor, *sliders}
        chat = mix | {self.said, self.probe, self.system, self.temperature, self.max_tokens, self.seed}
        gr.on([self.said.submit, self.send.click], self.on_send, chat, [self.transcript, self.said], **_QUIET)
        self.stop.click(Visitor.stop, self.visitor, **_QUIET)
        self.clear.click(self.on_clear, self.visitor, self.transcript, **_QUIET)
        self.probe.change(views.transcript, [self.visitor, self.probe], self.transcript, **_QUIET)
        changes = [blocks.load, *(slider.change for slider in sliders)]
        gr.on(changes, self.on_mix, mix, [self.python, self.request], trigger_mode="always_last", **_QUIET)
        making = {self.status, self.make, self.cancel, *self.made_sliders, *self.downloads}
        starts = [self.sentence.submit, self.make.click]
        gr.on(starts, self.on_make, [self.visitor, self.sentence], making, show_progress="hidden", concurrency_limit=1)
        self.cancel.click(self.on_cancel, self.visitor, **_QUIET)

    async def on_send(self, values: Values) -> AsyncIterator[Values]:
        visitor, said = values[self.visitor], values[self.said]
        if not said.strip():
            yield {self.said: ""}
            return
        weights = {name: values[slider] for name, slider in self.sliders.items()}
        weights |= {made.adapter: values[slider] for made, slider in zip(visitor.made, self.made_sliders, strict=False)}
        sampling = Sampling(
            max_tokens=int(values[self.max_tokens]),
            temperature=values[self.temperature],
            top_k=50,
            seed=int(values[self.seed] or 0) + len(visitor.steered),
        )
        emptied = {self.said: ""}  # only once, since the visitor may be typing the next message
        with _shown_to_the_visitor():
            async for _ in visitor.say(self.engine, said, values[self.system] or "", weights, sampling):
                yield {self.transcript: views.transcript(visitor, values[self.probe])} | emptied
                emptied = {}

    def on_clear(self, visitor: Visitor) -> str:
        visitor.clear()
        return views.transcript(visitor, None)

    def on_mix(self, values: Values, request: gr.Request) -> tuple[str, str]:
        loaded = {name: values[slider] for name, slider in self.sliders.items() if values[slider]}
        made = {_name(number): values[slider] for number, slider in enumerate(self.made_sliders) if values[slider]}
        files, url = {name: f"{name}.safetensors" for name in made}, str(request.base_url).rstrip("/")
        is_chat = self.engine.encoder.has_template
        return (
            views.python_for(self.model_name, loaded | made, {**self.sources, **files}),
            views.request_for(url, self.model_name, loaded | made, files, is_chat=is_chat),
        )

    async def on_make(self, visitor: Visitor, sentence: str) -> AsyncIterator[Values]:
        latest, warnings = [views.status("Starting", total=0)], _Warnings()

        def make() -> Made | str:
            """The vector, or why there is none."""
            try:
                with warnings.of_this_thread():
                    return visitor.make(self.engine, sentence, lambda *step: latest.append(views.status(*step)))
            except (Cancelled, SteeringError) as error:
                return str(error) or "Cancelled."
            except Exception:
                logger.exception("Making a vector failed.")
                return "That failed. The server's log has the cause."

        making = asyncio.create_task(asyncio.to_thread(make))
        try:
            while not making.done():
                yield {self.status: latest[-1]} | self._buttons(is_making=True)
                await asyncio.wait([making], timeout=0.3)
        finally:
            visitor.wants_to_cancel = True  # if the page was closed
        idle, made, number = self._buttons(is_making=False), making.result(), len(visitor.made) - 1
        if isinstance(made, str):
            yield idle | {self.status: views.status(made)}
            return
        with tempfile.TemporaryDirectory() as folder:  # Gradio copies the file before it asks for the next update
            file = Path(folder, f"{_name(number)}.safetensors")
            write_files({file: made.vector.to_bytes()})
            yield idle | {
                self.status: views.status(" ".join([f"Made {_name(number)}.", *warnings.messages])),
                self.made_sliders[number]: gr.update(
                    label=f"{_name(number)}: {made.sentence:.60}", value=1, visible=True
                ),
                self.downloads[number]: gr.update(value=str(file), visible=True),
            }

    def on_cancel(self, visitor: Visitor) -> None:
        visitor.wants_to_cancel = True

    def _buttons(self, *, is_making: bool) -> Values:
        return {self.make: gr.update(interactive=not is_making), self.cancel: gr.update(interactive=is_making)}


class _Warnings(logging.Handler):
    """What the library would have told a user at a terminal."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())

    @contextmanager
    def of_this_thread(self) -> Iterator[None]:
        library, thread = logging.getLogger("steerwrap"), threading.get_ident()
        self.addFilter(lambda record: record.thread == thread)
        library.addHandler(self)
        try:
            yield
        finally:
            library.removeHandler(self)


def _name(number: int) -> str:
    return f"new-{number + 1}"


@contextmanager
def _shown_to_the_visitor() -> Iterator[None]:
    try:
        yield
    except (SteeringError, Busy) as error:
        raise gr.Error(views.status(str(error)), print_exception=False) from error
