"""`Probe`: a linear classifier on a model's hidden states, as an immutable value. A `Gate` ties one to a vector."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from vector_hub import card, hub, storage
from vector_hub.config import ProbeConfig
from vector_hub.directions import Directions
from vector_hub.errors import SteeringError, reading


class Probe(ProbeConfig):
    """Gives a text the probability sigmoid(weight · h + bias), where h is its mean hidden state at one layer.

    `fit_probe` makes one. Its `scores` hold the hit and false-alarm rates that it had on held-out data.

    Args:
        weight: A 1-D tensor of the model's width.
        layer: The block whose output it reads, before any steering there.
        bias: Added to the product.
        threshold: A text whose probability reaches this is a positive.
        **config: The other fields of the file, such as `turn`, which says how to find the user's turn.
    """

    _weights: Directions
    width: int

    def __init__(self, weight: Any, **config: Any) -> None:
        weights = Directions({config.get("layer", 0): weight})
        if config.get("width") not in (None, weights.width):
            raise SteeringError(f"width is {config['width']}, but the weight has width {weights.width}.")
        config["width"] = weights.width
        super().__init__(**config)
        if self.depth is not None and self.layer >= self.depth:
            raise SteeringError(f"Layer {self.layer} is out of range for a model of depth {self.depth}.")
        self._store("_weights", weights)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A Probe is immutable. Use probe.replace({name}=...).")

    @property
    def weight(self) -> Tensor:
        return self._weights[self.layer]

    @property
    def offset(self) -> float:
        """A text is a positive if weight · h + offset is 0 or more."""
        return self.bias - torch.tensor(self.threshold, dtype=torch.float64, device="cpu").logit().item()

    def replace(self, **changes: Any) -> Probe:
        """A copy with some fields changed. The recorded rates are dropped if they no longer hold."""
        config: dict[str, Any] = self.config_dict() | {"weight": self.weight, "width": None}
        if changes.keys() & {"weight", "layer", "bias", "threshold", "turn"}:
            config["scores"] = {}
        return Probe(**config | changes)

    def score(self, model: nn.Module, tokenizer: Any, texts: Iterable[object], **options: Any) -> Tensor:
        """Score texts in the unsteered model.

        Args:
            model: A loaded model. Its active adapters are ignored.
            tokenizer: Its tokenizer.
            texts: Strings or chats. For a chat model, a string is a user's turn. Of a chat, the final reply is
                read or, if it awaits one, the latest user turn.
            **options: `chat_template_kwargs`, with variables for the chat template.

        Returns:
            A tensor with one probability for each text, in the order given.
        """
        # Running a model is steerwrap's job, and this package must load without it.
        scores: Tensor = import_module("steerwrap.methods.probing").score_texts(
            model, tokenizer, self, texts, **options
        )
        return scores

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Probe):
            return NotImplemented
        return self.config_dict() == other.config_dict() and self._weights == other._weights

    def __hash__(self) -> int:
        return hash((self.layer, self.width, self.bias, self.threshold))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Probe, **self.config_dict()), (self.weight,)

    def __repr__(self) -> str:
        return f"Probe({', '.join(f'{name}={value!r}' for name, value in self.known_fields().items())})"

    @classmethod
    def from_pretrained(
        cls, source: hub.Source, *, subfolder: str | None = None, **download: Unpack[hub.DownloadOptions]
    ) -> Probe:
        """Load from a folder, a Hub id or a probe's file.

        Args:
            source: The folder, Hub id or file.
            subfolder: Where in the folder or repository the probe is.
            **download: As for `SteeringVector.from_pretrained`.
        """
        path = hub.locate(source, hub.inner_path(subfolder, storage.PROBE_FILE), **download)
        with reading(path):
            weight, config = storage.read_probe(path)
            return cls(weight, **config)

    def save_pretrained(self, folder: hub.Source) -> None:
        """Write `probe.safetensors`, and a card unless an edited one is there."""
        hub.save(folder, self.files("", repo_id=None))

    def push_to_hub(self, repo_id: str, *, subfolder: str = "", **options: Unpack[hub.PushOptions]) -> str:
        """Publish the probe and its card, as `SteeringVector.push_to_hub` does, and return the commit's URL."""
        subfolder = hub.inner_path(subfolder)
        repo_id = hub.create_repository(repo_id, options)
        return hub.push(repo_id, self.files(subfolder, repo_id), **options)

    def stored(self) -> storage.StoredProbe:
        return storage.StoredProbe(self.weight, self.config_dict())

    def files(self, subfolder: str, repo_id: str | None) -> dict[str, bytes]:
        text = card.render(card.PROBE, self, {}, repo_id=repo_id, subfolder=subfolder)
        return {
            hub.inner_path(subfolder, storage.PROBE_FILE): storage.encode_probe(self.stored()),
            hub.inner_path(subfolder, card.CARD_FILE): text,
        }


class Gate(NamedTuple):
    """Open for a prompt that the probe finds positive or, if `negated`, for one that it doesn't."""

    probe: Probe
    negated: bool = False

    def __str__(self) -> str:
        word = "unless" if self.negated else "when"
        return f"{word} a probe at layer {self.probe.layer} reaches {self.probe.threshold:.3g}"
