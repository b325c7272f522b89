"""llama.cpp's control vectors, which repeng and EasySteer also use. `direction.n` is block n."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from vector_hub.config import VectorConfig
from vector_hub.directions import Directions
from vector_hub.errors import SteeringError, require_extra

_ARCHITECTURE = "controlvector"
_MAX_HEADER_VALUES = 20_000
_HINT = f"{_ARCHITECTURE}.model_hint"


def read(path: Path) -> tuple[dict[int, Any], str | None]:
    require_extra("gguf", "gguf")
    import gguf

    class BoundedReader(gguf.GGUFReader):
        """The stock reader loops for as long as a damaged header's counts say, even past the file's end."""

        reads = 0

        def _get(self, *args: Any, **kwargs: Any) -> Any:
            self.reads += 1
            if self.reads > _MAX_HEADER_VALUES:
                raise SteeringError(f"its header is over the limit of {_MAX_HEADER_VALUES:,} values.")
            return super()._get(*args, **kwargs)

    reader = BoundedReader(path)
    architecture = reader.fields["general.architecture"].contents()
    if architecture != _ARCHITECTURE:
        raise SteeringError(f"it holds a {architecture!r} model or adapter, not a control vector.")
    directions = {}
    for tensor in reader.tensors:
        name = re.fullmatch(r"direction\.(\d+)", tensor.name)
        if not name or tensor.data.dtype.kind != "f":
            raise SteeringError(f"tensor {tensor.name!r} should be a float tensor named 'direction.N'.")
        directions[int(name[1])] = np.array(tensor.data, dtype=np.float32)
    return directions, reader.fields[_HINT].contents() if _HINT in reader.fields else None


def encode(config: VectorConfig, directions: Directions) -> bytes:
    if not config.is_plain_add or config.positions != "all":
        raise SteeringError(
            f"GGUF only adds, at every token, and this vector has operator={config.operator!r}, "
            f"preserve_norm={config.preserve_norm} and positions={config.positions!r}. "
            "Use save_pretrained, and steer with SteeredModel."
        )
    if 0 in directions:
        raise SteeringError(
            "llama.cpp skips a control vector that has layer 0 (block 0), and serves unsteered. "
            "Leave that layer out with vector.select(...)."
        )
    require_extra("gguf", "gguf")
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vector.gguf"), _ARCHITECTURE)
        writer.add_string(_HINT, config.model_type or str(config.settings.get("model_hint", "unknown")))
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(directions))
        for layer, direction in Directions({n: config.strength * v for n, v in directions.items()}).items():
            writer.add_tensor(f"direction.{layer}", direction.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
