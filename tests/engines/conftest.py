"""Real engines, each started on loopback and stopped again."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

ENGINES = Path(__file__).parents[2] / ".engines"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def request(url, body=None):
    content = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, content, {"Content-Type": "application/json"}), timeout=300
    ) as reply:
        return json.loads(reply.read() or "null")


@contextmanager
def serving(command, log, environment=None, patience=600):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        for _ in range(patience * 2):
            assert server.poll() is None, log.read_text()[-6000:]
            with suppress(OSError):
                request(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
