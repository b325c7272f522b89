"""What a steering vector is, and how it travels. Needs neither steerwrap nor transformers."""

from vector_hub.config import Operator, Positions
from vector_hub.errors import SteeringError, VectorFileError
from vector_hub.hub import list_vectors
from vector_hub.vector import SteeringVector

__all__ = ["Operator", "Positions", "SteeringError", "SteeringVector", "VectorFileError", "list_vectors"]
