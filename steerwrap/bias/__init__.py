"""Race and gender bias in high-stakes decisions: measuring it, and reducing it by steering."""

from steerwrap.bias.report import BiasReport
from steerwrap.bias.run import measure_bias

__all__ = ["BiasReport", "measure_bias"]
