"""IBM activation-steering's .svec files, whose direction n is added before block n."""

import json
import logging
from pathlib import Path
from typing import Any

from vector_hub.errors import SteeringError

logger = logging.getLogger(__name__)


def read(path: Path) -> tuple[dict[int, Any], str | None]:
    content = json.loads(path.read_bytes())
    directions = {int(index) - 1: values for index, values in content["directions"].items()}
    if any(isinstance(values[0], list) for values in directions.values()):
        raise SteeringError(
            "it has [k, width] values, as AISteer360 writes, and doesn't say which side of a block they "
            "steer. Choose a row for each layer, and build SteeringVector({layer: row})."
        )
    if directions.pop(-1, None) is not None:
        if not directions:
            raise SteeringError("its only direction steers the embedding, which is no block's output.")
        logger.warning("%s: left out direction 0, which steers the embedding and no block's output.", path)
    return directions, content.get("model_type")
