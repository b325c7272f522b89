"""The model card that stands beside a vector or a probe."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vector_hub.config import Provenance, Sample
from vector_hub.errors import printable

CARD_FILE = "README.md"
LIBRARY = "steerwrap"
TAG = "steering-vector"

_SEAL = re.compile(r"<!-- Saving rewrites this card until you edit it\. (\w+) -->\n\Z")
_BODY = """\
---
{metadata}
---

# {kind.title}{model}

{description}{kind.summary}

```python
{usage}
```

{samples}## Method and settings

Layer i is the output of decoder block i, counted from 0.

```json
{settings}
```

"""


class Kind(NamedTuple):
    title: str
    tag: str
    summary: str
    usage: str
    library: str = LIBRARY


VECTOR = Kind(
    "Steering vector",
    TAG,
    "An activation-steering vector: it changes the output of some of the model's decoder blocks, and no weights.",
    "from steerwrap import SteeredModel\nmodel = SteeredModel.from_pretrained(model, {source})",
)
PROBE = Kind(
    "Probe",
    "activation-probe",
    "A linear probe: it scores a text from the model's hidden states, to gate a vector or to watch replies.",
    "from steerwrap import Probe\nprobe = Probe.from_pretrained({source})",
)

LORA = Kind(
    "Steering vector as a LoRA",
    "lora",
    "An activation-steering vector in the form of a PEFT LoRA, whose weights are zero and whose bias is the vector. "
    "It runs in PEFT. vLLM refuses a LoRA with a bias: there, serve the vector itself with steerwrap's vLLM plugin.",
    "from peft import PeftModel\nmodel = PeftModel.from_pretrained(model, {source})",
    library="peft",
)


def render(
    kind: Kind, config: Provenance, more_fields: Mapping[str, object], *, repo_id: str | None, subfolder: str
) -> bytes:
    from huggingface_hub import ModelCardData  # slow to import, and loading never needs it

    relation = {"base_model_relation": "adapter"} if config.base_model else {}
    tags = [kind.tag, "activation-steering"]
    metadata = ModelCardData(base_model=config.base_model, library_name=kind.library, tags=tags, **relation)  # type: ignore[arg-type]
    known = {**more_fields, **config.known_fields()}
    description, samples = known.pop("description", None), known.pop("samples", ())
    source = _literal(repo_id or "path/to/this/folder")
    if repo_id and subfolder:
        source += f", subfolder={_literal(subfolder)}"
    body = _BODY.format(
        metadata=metadata.to_yaml(),
        kind=kind,
        model=f" for `{config.base_model}`" if config.base_model else "",
        description=f"{_as_text(description)}\n\n" if description else "",
        usage=kind.usage.format(source=source),
        samples=_sample_table(samples) if samples else "",
        settings="{\n" + ",\n".join(f"  {_literal(name)}: {_literal(value)}" for name, value in known.items()) + "\n}",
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


def _sample_table(samples: Sequence[Sample]) -> str:
    rows = ["Prompt | Unsteered | Steered", "---|---|---", *(" | ".join(map(_as_text, each)) for each in samples)]
    return "## Before and after\n\n" + "".join(f"| {row} |\n" for row in rows) + "\n"


def _as_text(text: str) -> str:
    """One line of Markdown that shows as it was written. A character reference is never markup."""
    line = " ".join(printable(text).split())
    return re.sub(r"""^[-+\d]|[\\`*_{}\[\]<>&|#~$=:@]|(?<=www)\.""", lambda mark: f"&#{ord(mark[0])};", line)
