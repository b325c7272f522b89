"""The real server, in a thread, on a free loopback port."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from steerwrap.serving.local.engine import Engine
from steerwrap.serving.local.server import Server, listen


@contextmanager
def running(model, tokenizer, vectors, probes=None, api_key=None, **options):
    with listen("127.0.0.1", 0, api_key) as listener, Engine(model, tokenizer, vectors, probes, **options) as engine:
        server = Server(engine, "tiny/model", {name: f"out/{name}" for name in vectors}, api_key)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            port = listener.getsockname()[1]
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, engine=engine)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
