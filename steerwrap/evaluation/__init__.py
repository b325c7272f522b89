"""Measuring what a vector does to the text that a model writes."""
