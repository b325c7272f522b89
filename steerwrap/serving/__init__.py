"""Per-request steering: the local server, and the vLLM plugin.

vLLM only logs a plugin's import error, so this module imports nothing that could fail.
"""

import os

VARIABLE = "STEERWRAP_VECTORS"


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless the operator has named vectors."""
    if setting := os.environ.get(VARIABLE, "").strip():
        from steerwrap.serving.vllm.plugin import install

        install(setting)
