"""What vectors and probes are, and how they travel. Needs neither steerwrap nor transformers."""

from vector_hub.config import Operator, Positions
from vector_hub.erasers import Eraser
from vector_hub.errors import SteeringError, VectorFileError
from vector_hub.hub import list_vectors
from vector_hub.probe import Probe
from vector_hub.vector import SteeringVector

__all__ = [
    "Eraser",
    "Operator",
    "Positions",
    "Probe",
    "SteeringError",
    "SteeringVector",
    "VectorFileError",
    "list_vectors",
]
