"""The two things that another tool's layer number can mean."""

import logging
from collections.abc import Mapping
from typing import Literal

from vector_hub.errors import SteeringError

logger = logging.getLogger(__name__)

Site = Literal["input", "output"]

ASK_FOR_SITE = "Pass site='output' if index n is the output of block n, or site='input' if it's that block's input."


def by_layer[T](directions: Mapping[int, T], site: Site) -> dict[int, T]:
    """A block's input is the output of the block before it."""
    if site == "output":
        return dict(directions)
    if site != "input":
        raise SteeringError(f"site must be 'input' or 'output', not {site!r}.")
    if list(directions) == [0]:
        raise SteeringError("its only direction steers the embedding, which is no block's output.")
    if 0 in directions:
        logger.warning("Left out direction 0, which steers the embedding and no block's output.")
    return {index - 1: direction for index, direction in directions.items() if index != 0}
