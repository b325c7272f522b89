"""What the server takes. Past these, it refuses at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 2**20
    waiting_requests: int = 256
    batch_rows: int = 32
    batch_tokens: int = 65_536  # its rows times its padded length, which sets the size of the cache
    context_tokens: int = 32_768  # a prompt with its reply, unless the model's own context is shorter
    new_tokens: int = 4096
    default_new_tokens: int = 512


class Busy(Exception):
    """The queue is full, or the server is stopping."""
