"""Starting vLLM's CPU build, or the makers' current release on that build's kernels."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.engines.conftest import ENGINES

PYTHON = ENGINES / "vllm/bin/python"
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
RUNNERS = {
    "V1": {"PYTHONPATH": str(ENGINES / "vllm/cpu"), "VLLM_USE_V2_MODEL_RUNNER": "0"},
    "V2": {"PYTHONPATH": str(ENGINES / "vllm/current"), "TRITON_INTERPRET": "1"} | IN_PROCESS,
}
LOCAL = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CACHE_ROOT": str(ENGINES / "vllm/cache"),
}


def environment(runner, vectors, **more):
    return os.environ | LOCAL | RUNNERS[runner] | {"STEERWRAP_VECTORS": vectors} | more


@contextmanager
def offline(job, folder, variables):
    """Gives a function from a list of (prompt, choice) to that batch's report."""
    folder.mkdir(exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job))
    command = [PYTHON, Path(__file__).with_name("vllm_offline.py"), folder / "job.json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    engine, log = subprocess.Popen(command, env=variables, start_new_session=True, **pipes), []

    def wait_for(word):
        for line in engine.stdout:
            log.append(line)
            if line.startswith(word):
                return line.removeprefix(word)
        raise RuntimeError("".join(log[-60:]))

    def run(requests):
        print(json.dumps(requests), file=engine.stdin, flush=True)
        return json.loads(wait_for("RESULT"))

    try:
        wait_for("READY")
        yield run
    finally:
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
        engine.communicate()
