"""IBM activation-steering's .svec files, whose direction n is added before block n."""

import json
from pathlib import Path
from typing import Any

from vector_hub.errors import SteeringError
from vector_hub.foreign.sites import by_layer


def read(path: Path) -> tuple[dict[int, Any], str | None]:
    content = json.loads(path.read_bytes())
    directions = {int(index): values for index, values in content["directions"].items()}
    if any(isinstance(values[0], list) for values in directions.values()):
        raise SteeringError(
            "it has [k, width] values, as AISteer360 writes, and doesn't say which side of a block they "
            "steer. Choose a row for each layer, and build SteeringVector({layer: row})."
        )
    return by_layer(directions, "input"), content.get("model_type")
