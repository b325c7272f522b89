"""Experiments on the public API alone. Each writes its figures to benchmarks/results."""
