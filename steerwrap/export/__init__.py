"""Steering that runs without steerwrap: a vector added at every token is a bias on its block's last projection."""

from steerwrap.export.lora import write_lora
from steerwrap.export.merging import merge

__all__ = ["merge", "write_lora"]
