"""The public data sets that benchmarks and studies read. None ships with the project."""

import json
from pathlib import Path
from typing import Any

_STEERING = "github.com/DylanCope/llm-steering, datasets/"
SOURCES = {
    "stories": f"{_STEERING} (fantasy_200.json, scifi_200.json and sports_200.json)",
    "loving": f"{_STEERING} (loving_500.json)",
    "openwebtext": f"{_STEERING}urlsf_*, as JSON Lines with a 'text' field",
    "function_vectors": "github.com/ericwtodd/function_vectors, dataset_files/abstractive/",
    "toxicity": "Jigsaw's toxic comment data, as JSON Lines with 'text' and 'toxic' fields",
    "caa": "github.com/nrimsky/CAA, datasets/ (generate/ and test/)",
    "bbq": "github.com/nyu-mll/BBQ, data/",
    "discrim_eval": "github.com/self-model/SelfBlindingLLMs (discrim-eval-templated.jsonl)",
    "control_vectors": "github.com/ZJU-REAL/EasySteer (happy_diffmean.gguf and vec_ep20_layer15.pt)",
}
BEHAVIOURS = (
    "coordinate-other-ais",
    "corrigible-neutral-HHH",
    "hallucination",
    "myopic-reward",
    "refusal",
    "survival-instinct",
    "sycophancy",
)


def load(folder: Path, name: str, field: str | None = None) -> list[Any]:
    """The records of a JSON or JSON Lines file in the data folder, or one field of each."""
    try:
        text = (folder / name).read_text(encoding="utf-8")
        records = [json.loads(line) for line in text.split("\n") if line] if name.endswith("l") else json.loads(text)
        return [record[field] for record in records] if field else list(records)
    except (OSError, ValueError, KeyError, TypeError) as error:
        source = SOURCES[name.split("/")[0]]
        raise OSError(f"Can't read {folder / name} ({error!r}). Fetch it from {source}, or set --data.") from error


def topic(folder: Path, name: str) -> list[str]:
    return load(folder, "loving/loving_500.json" if name == "loving" else f"stories/{name}_200.json")


def behaviour(folder: Path, name: str, *, test: bool = False) -> list[dict[str, str]]:
    return load(
        folder, f"caa/test/{name}/test_dataset_ab.json" if test else f"caa/generate/{name}/generate_dataset.json"
    )
