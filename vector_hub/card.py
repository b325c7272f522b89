"""The model card that stands beside a vector."""

import hashlib
import json
import re
from collections.abc import Sequence

from vector_hub.config import VectorConfig

CARD_FILE = "README.md"
LIBRARY = "steerwrap"
TAG = "steering-vector"

_SEAL = re.compile(r"<!-- Saving rewrites this card until you edit it\. (\w+) -->\n\Z")
_BODY = """\
---
{metadata}
---

# Steering vector{title}

An activation-steering vector: it changes the output of some of the model's decoder blocks, and no weights.

```python
from steerwrap import SteeredModel
model = SteeredModel.from_pretrained(model, {source})
```

## Method and settings

Layer i is the output of decoder block i, counted from 0.

```json
{settings}
```

"""


def render(config: VectorConfig, layers: Sequence[int], *, repo_id: str | None, subfolder: str) -> bytes:
    from huggingface_hub import ModelCardData  # slow to import, and loading never needs it

    relation = {"base_model_relation": "adapter"} if config.base_model else {}
    tags = [TAG, "activation-steering"]
    metadata = ModelCardData(base_model=config.base_model, library_name=LIBRARY, tags=tags, **relation)  # type: ignore[arg-type]
    known = {name: value for name, value in config.config_dict().items() if value not in (None, {})}
    lines = [f"  {_literal(name)}: {_literal(value)}" for name, value in ({"layers": layers} | known).items()]
    source = _literal(repo_id or "path/to/this/folder")
    body = _BODY.format(
        metadata=metadata.to_yaml(),
        title=f" for `{config.base_model}`" if config.base_model else "",
        source=f"{source}, subfolder={_literal(subfolder)}" if repo_id and subfolder else source,
        settings="{\n" + ",\n".join(lines) + "\n}",
    )
    return f"{body}<!-- Saving rewrites this card until you edit it. {_digest(body)} -->\n".encode()


def is_untouched(card: bytes) -> bool:
    """Whether `card` is just as `render` wrote it, so that replacing it loses nobody's work."""
    text = card.decode(errors="replace").replace("\r\n", "\n")
    seal = _SEAL.search(text)
    return seal is not None and seal[1] == _digest(text[: seal.start()])


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:16]


def _literal(value: object) -> str:
    """One line of JSON that can neither close its code fence nor open a tag."""
    return json.dumps(value).replace("<", "\\u003c").replace("`", "\\u0060")
