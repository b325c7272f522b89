"""The command that serves a model."""

import os
import signal
from typing import Annotated

from typer import Option

from steerwrap.cli import options, vectors


def serve(
    loading: options.ModelOptions,
    named: vectors.VectorOptions,
    probe: Annotated[
        list[str] | None, Option(metavar=vectors.FORM, help="A probe that scores every reply. It may be repeated.")
    ] = None,
    host: Annotated[str, Option(help="Any address but a loopback one needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="STEERWRAP_API_KEY", help="A key that the API and the playground both ask for.")
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API, with steering for each request, and a playground."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, when the library is imported
    from vector_hub import Probe
    from vector_hub.errors import require_extra

    for module in ("fastapi", "gradio", "openai", "uvicorn"):
        require_extra(module, "serve")
    from steerwrap.serving.local.engine import Engine
    from steerwrap.serving.local.server import Server, listen

    with listen(host, port, api_key) as listener:
        loaded = named.load(loading.model)
        probes = {name: Probe.from_pretrained(source) for name, source in vectors.by_name(probe, "--probe").items()}
        loading = vectors.with_recorded_model(loading, *loaded.values(), *probes.values())
        with Engine(*loading.load(), loaded, probes, chat_template_kwargs=loading.template_variables) as engine:
            server = Server(engine, loading.name, named.sources, api_key)
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            print(f"The playground is at {url} and the API at {url}/v1. Ctrl-C stops them.", flush=True)
            server.run([listener])
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # from here on, another Ctrl-C just ends the process
            print("Stopped.", flush=True)
