"""Race and gender bias in high-stakes decisions: measuring it, and reducing it by steering."""

from steerwrap.bias.run import BiasReport, measure_bias

__all__ = ["BiasReport", "measure_bias"]
