"""What every study shares: its options, its model, its result file and its measures of text."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import transformers

from benchmarks import datasets
from steerwrap.evaluation.statistics import estimate

RESULTS = Path(__file__).parents[1] / "results"
GPT2 = "openai-community/gpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Study:
    name: str
    options: argparse.Namespace

    def size(self, full: Any, quick: Any) -> Any:
        return quick if self.options.quick else full

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.options.model, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.bos_token
        return tokenizer

    @cached_property
    def model(self) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.options.model, dtype="float32" if self.device == "cpu" else "auto"
        )
        # Centring the head changes no probability, and keeps GPT-2's logits (near -100) within bfloat16's precision.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight - head.weight.mean(0))
        return model.to(self.device, getattr(torch, self.options.dtype))

    @property
    def device(self) -> str:
        return self.options.device

    @property
    def depth(self) -> int:
        return self.model.config.num_hidden_layers

    @property
    def start_token(self) -> str:
        """What the paper puts before every text, unless the tokenizer does so itself."""
        adds_its_own = self.tokenizer("a").input_ids[0] == self.tokenizer.bos_token_id
        return "" if adds_its_own else self.tokenizer.bos_token

    def web_texts(self, count: int, characters: int = 1000) -> list[str]:
        texts = datasets.load(self.options.data, "openwebtext/openwebtext.jsonl", "text")
        return [text[:characters] for text in texts[:count]]

    def path(self, suffix: str) -> Path:
        self.options.out.mkdir(parents=True, exist_ok=True)
        return self.options.out / f"{self.name}-{Path(self.options.model).name}{'-quick' * self.options.quick}{suffix}"


def run(name: str, study: Callable[[Study], dict[str, Any]], model: str = GPT2, **extra: Any) -> None:
    """`extra` gives more options, with their defaults."""
    parser = argparse.ArgumentParser(description=sys.modules[study.__module__].__doc__)
    defaults = {"model": model, "data": Path("data"), "out": RESULTS, "dtype": "float32"}
    defaults["device"] = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    for option, default in (defaults | extra).items():
        parser.add_argument(f"--{option}", default=default, type=type(default), help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="a few items only, to check that it runs")
    options, start = parser.parse_args(), perf_counter()
    try:
        with torch.no_grad():
            results = study(context := Study(name, options))
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    about = {"model": options.model, "dtype": options.dtype, "threads": torch.get_num_threads()}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    entries = about | {"seconds": round(perf_counter() - start)} | rounded
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    context.path(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {context.path('.json')}")


def interval(values: Any) -> list[float]:
    """[mean, low, high]"""
    return list(estimate(values))


def draw_intervals(axes: Any, places: Sequence[float], intervals: Sequence[Sequence[float]], **style: Any) -> None:
    errors = [high - mean for mean, _, high in intervals]
    axes.errorbar(places, [mean for mean, _, _ in intervals], errors, capsize=2, **style)


class Embedder:
    """Sentence embeddings from a model that no steering method sees."""

    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name)

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        means = []
        for start in range(0, len(texts), 32):
            part = [text or "." for text in texts[start : start + 32]]
            batch = self.tokenizer(part, padding=True, truncation=True, max_length=64, return_tensors="pt")
            means.append((self.model(**batch)[0] * batch.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(means), dim=1)

    def classifier(self, positives: torch.Tensor, negatives: torch.Tensor) -> Callable[[Sequence[str]], Any]:
        """From embedded examples to a function that gives each text's probability of being positive."""
        from sklearn.linear_model import LogisticRegression

        labels = [1] * len(positives) + [0] * len(negatives)
        fitted = LogisticRegression(alpha=0.1, class_weight="balanced").fit(torch.cat([positives, negatives]), labels)
        return lambda texts: fitted.predict_proba(self(texts))[:, 1]
