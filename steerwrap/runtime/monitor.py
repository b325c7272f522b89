"""`Monitor`: probes' running scores for the replies that `generate` is writing."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from steerwrap.models.errors import UnsupportedModelError
from vector_hub import Probe, SteeringError
from vector_hub.config import whole_number

Probes = Probe | Sequence[Probe] | Mapping[str, Probe]


class Monitor:
    """Scores replies from the same passes that write them. Pass one as `monitor=`, to one call at a time.

    Args:
        probes: A probe, a list of them, or a mapping of names to them.
    """

    def __init__(self, probes: Probes) -> None:
        self._given = probes
        listed = (
            probes.values() if isinstance(probes, Mapping) else probes if isinstance(probes, Sequence) else [probes]
        )
        self.probes = list(listed)
        if not self.probes or not all(isinstance(probe, Probe) for probe in self.probes):
            raise SteeringError("monitor takes a Probe, a list of them, or {name: probe}.")
        self.layers = tuple(sorted({probe.layer for probe in self.probes}))
        self._watch: Watch | None = None

    @property
    def scores(self) -> Tensor | dict[str, Tensor]:
        """The probabilities so far, as `[rows, new tokens]`. Any thread may read them while a reply streams.

        A list of probes gives `[probes, rows, new tokens]`, and a mapping gives a dict.
        """
        columns = list(self._watch.logits) if self._watch else []
        scores = torch.stack(columns, 2).sigmoid() if columns else torch.empty(len(self.probes), 0, 0)
        if isinstance(self._given, Mapping):
            return dict(zip(self._given, scores, strict=True))
        return scores[0] if isinstance(self._given, Probe) else scores

    def stopping_criterion(self, min_tokens: int = 8) -> Callable[..., Tensor]:
        """An entry for `generate`'s `stopping_criteria`, which ends a row once any probe's score reaches its threshold.

        Args:
            min_tokens: The number of reply tokens to read first. A mean over fewer says little.
        """
        whole_number(min_tokens, "min_tokens", minimum=1)

        def has_crossed(input_ids: Tensor, scores: object = None, **kwargs: object) -> Tensor:
            watch = self._watch
            if watch is None or not watch.is_running:
                raise SteeringError("This stopping criterion needs its Monitor passed to the same call, as monitor=.")
            crossed = (watch.logits[-1] >= watch.limits).any(0) & (len(watch.logits) > min_tokens)
            return crossed.to(input_ids.device)

        return has_crossed

    def begin(self, end_tokens: Sequence[int], device: torch.device) -> Watch:
        if self._watch is not None and self._watch.is_running:
            raise SteeringError("This Monitor is watching another call. Make one for each.")
        self._watch = Watch(self, end_tokens, device)
        return self._watch


class Watch:
    """One call's running sums. `generate` calls it after each pass, as a logits processor that changes nothing."""

    def __init__(self, monitor: Monitor, end_tokens: Sequence[int], device: torch.device) -> None:
        self.layers = monitor.layers
        self.probe_layers = [probe.layer for probe in monitor.probes]
        self.weights = torch.stack([probe.weight for probe in monitor.probes])[:, None].to(device)
        self.biases = torch.tensor([[probe.bias] for probe in monitor.probes], device=device)
        self.limits = torch.tensor([[probe.bias - probe.offset] for probe in monitor.probes], device=device)
        self.end_tokens = torch.tensor(end_tokens, dtype=torch.long, device=device)
        self.states: dict[int, Tensor] = {}  # by layer, each row's latest
        self.logits: list[Tensor] = []  # for each new token: [probes, rows]
        self.total = torch.zeros((), device=device)
        self.is_running = True

    def read(self, layer: int, hidden: Tensor) -> None:
        if layer in self.layers:
            if hidden.ndim != 3:
                raise UnsupportedModelError(f"A probe needs one state a token, not {tuple(hidden.shape)}.")
            self.states[layer] = hidden[:, -1].to(self.weights, copy=True)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        states = torch.stack([self.states[layer] for layer in self.probe_layers])
        logits = (states * self.weights).sum(2) + self.biases
        # The first pass has no reply to read, so it scores the last prompt token, which no later mean includes.
        if self.logits:
            # A row that has ended gets one of these tokens at every step.
            has_ended = torch.isin(input_ids[:, -1].to(logits.device), self.end_tokens)
            self.total = self.total + logits
            logits = torch.where(has_ended, self.logits[-1], self.total / len(self.logits))
        self.logits.append(logits)
        return scores
