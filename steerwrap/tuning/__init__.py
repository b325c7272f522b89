"""Measuring a vector in generated text, and finding or training a better one."""
