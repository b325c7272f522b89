"""The error for a model that can't be steered."""

from vector_hub import SteeringError


class UnsupportedModelError(SteeringError):
    """A model, or a way of calling it, that can't be steered correctly."""
