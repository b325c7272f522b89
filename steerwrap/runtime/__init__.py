"""Steering a model while it runs."""
