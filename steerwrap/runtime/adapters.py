"""A patched model's named adapters, which of them are active, and the plans made from them."""

import inspect
import threading
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from steerwrap.models import internals
from steerwrap.models.decoder import Decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.choice import Terms, resolve, weights_of
from steerwrap.runtime.gates import layers_needed
from steerwrap.runtime.layer import Call, Layers
from steerwrap.runtime.plan import GraphShape, Plan, build_plan
from steerwrap.runtime.sinks import block_sinks
from vector_hub import SteeringError, SteeringVector
from vector_hub.card import CARD_FILE
from vector_hub.storage import VECTOR_FILE

_PLANS_KEPT = 8

# Held only while adapters change or a call reads its choice. Global, so that models can be copied.
lock = threading.RLock()


class Default(Enum):
    ACTIVE = "the active adapters"


class Adapters(Layers):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.width = decoder.width
        self.vectors: dict[str, SteeringVector] = {}
        self.deleted: set[str] = set()
        self.active: dict[str, float] | SteeringVector = {}
        self.attached = True
        self.replay: Call | None = None  # the call whose blocks gradient checkpointing is about to run again
        self._never_activated = True
        self._disablers: dict[object, None] = {}  # one key for each open `disabled` context
        self._block_parameters = list(inspect.signature(type(decoder.blocks[0]).forward).parameters)[1:]
        self._graph_shape = GraphShape()
        self._plans: dict[tuple[Terms, ...], Plan] = {}
        self.replan()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}, "replay": None, "_disablers": {}}

    def add(self, name: str, vector: SteeringVector, *, overwrite: bool) -> None:
        _check_name(name)
        with self._changing():
            if name in self.vectors and not overwrite:
                raise SteeringError(f"Adapter {name!r} already exists. Pass overwrite=True to replace it.")
            self._check(vector)
            active = {name: 1.0} if self._never_activated else self.active
            if isinstance(active, dict) and name in active:
                self._activate(active, {n: vector if n == name else self.vectors[n] for n in active})
            self._patch_for(vector)
            self.vectors[name] = vector

    def delete(self, name: str) -> None:
        with self._changing():
            weights_of({name: 1.0}, self.vectors)
            del self.vectors[name]
            self.deleted.add(name)
            if isinstance(self.active, dict):
                self.active = {other: weight for other, weight in self.active.items() if other != name}

    def set_active(self, choice: object) -> None:
        with self._changing():
            if isinstance(choice, list | tuple):
                if not all(isinstance(name, str) for name in choice):
                    raise SteeringError("set_adapter takes a list of names. Per-row choices go to steering=.")
                choice = dict.fromkeys(choice, 1.0)
            if isinstance(choice, SteeringVector):
                self._check(choice)
                self._activate(choice, {})
            else:
                self._activate(weights_of(choice, self.vectors), self.vectors)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self.check_attached()
        token = object()
        try:
            try:
                self._disablers[token] = None
                yield
            finally:
                self._disablers.pop(token, None)
        finally:
            self._disablers.pop(token, None)  # again, since Ctrl-C may have landed in the clean-up itself

    @property
    def default_plan(self) -> Plan:
        """For calls that have no `steering=`."""
        return self._disabled_plan if len(self._disablers) else self._active_plan

    def active_terms(self) -> Terms:
        """What the active adapters do, whether or not they are disabled just now."""
        with lock:
            return resolve(self.active, self.vectors)

    def plan_for(self, steering: object, rows: int | None) -> Plan:
        """The plan for a call's `steering=`, on a batch of `rows` rows."""
        with lock:
            self.check_attached()
            if steering is Default.ACTIVE:
                return self.plan_of(self.default_plan.rows * (rows or 1))
            if not isinstance(steering, list | tuple):
                return self.plan_of(self._resolve([steering]) * (rows or 1))
            if rows is None:
                raise UnsupportedModelError("One choice a row needs a [batch, tokens] input to count rows by.")
            if len(steering) != rows:
                raise SteeringError(
                    f"steering has {len(steering)} entries, but the batch has {rows} rows. A list gives one "
                    "choice a row; to mix adapters, use {name: weight}."
                )
            return self.plan_of(self._resolve(steering))

    def plan_of(self, rows: tuple[Terms, ...]) -> Plan:
        """The plan for each row's terms. The latest few are kept."""
        with lock:
            plan = self._plans.pop(rows, None) or self._build(rows)
            self._plans[rows] = plan
            if len(self._plans) > _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            return plan

    def call_for_lone_block(
        self, index: int, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if not self.attached:
            return None
        if not torch.compiler.is_dynamo_compiling() and internals.is_in_backward_pass():
            return self.replay  # gradient checkpointing is running the block again, during backward
        plan = self.default_plan
        if plan.is_positional:
            raise SteeringError(
                "Gates and these positions can only be placed by the whole model's forward or generate."
            )
        if not plan.eager_steps:
            return None
        if plan.skips_sinks is None:
            return Call(self, plan)
        arguments = dict(zip(self._block_parameters, args, strict=False)) | kwargs
        sinks = block_sinks(index, hidden, arguments)
        return Call(self, plan, tuple(sinks.shape), plan.without_sinks(None, sinks))

    def replan(self) -> None:
        """Drop the tensors made so far. Calls in flight keep theirs."""
        with lock:
            self._plans = {}
            self._active_plan = self.plan_of((self.active_terms(),))
            self._disabled_plan = self.plan_of(((),))  # made now, so that disabling is one atomic step

    def detach(self) -> None:
        """Also breaks every reference cycle, so that the model is freed as soon as its last name is deleted."""
        with lock:
            self.attached = False
            self.unpatch()
            self.replay = None

    def check_attached(self) -> None:
        if not self.attached:
            raise SteeringError("This SteeredModel was unloaded. Wrap the model again to steer it.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with lock:
            self.check_attached()
            active, count = self.active, len(self.vectors)
            try:
                yield
            finally:
                if self.active is not active or len(self.vectors) < count:
                    self.replan()

    def _activate(self, choice: dict[str, float] | SteeringVector, vectors: dict[str, SteeringVector]) -> None:
        self.plan_of((resolve(choice, vectors),))  # raises before anything has changed
        self.active = dict(choice) if isinstance(choice, dict) else choice
        self._never_activated = False

    def _resolve(self, choices: Sequence[object]) -> tuple[Terms, ...]:
        vectors = {id(choice): choice for choice in choices if isinstance(choice, SteeringVector)}
        for vector in vectors.values():
            self._check(vector)
        return tuple(resolve(choice, self.vectors) for choice in choices)

    def _check(self, vector: SteeringVector) -> None:
        self.decoder.check_vector(vector)
        if self.width not in (None, vector.width):
            raise SteeringError(f"The vector has width {vector.width}, but the others have {self.width}.")

    def _build(self, rows: tuple[Terms, ...]) -> Plan:
        vectors = [term.vector for row in rows for term in row]
        placements = self.placements(layers_needed(vectors))
        width = vectors[0].width if vectors else self.width or 1
        plan = build_plan(rows, placements, width, self._graph_shape)
        if self.decoder.config is None:  # a plain module's states may have any shape, so each one is checked
            plan = replace(plan, shifts={})
        for vector in vectors:
            self._patch_for(vector)
        if plan.shape != self._graph_shape:  # it only grows, so graphs are recompiled only for something new
            self._graph_shape, self._plans = plan.shape, {}
        return plan

    def _patch_for(self, vector: SteeringVector) -> None:
        self.width = vector.width
        self.ensure_layers(layers_needed([vector]))

    def ensure_layers(self, layers: Set[int]) -> None:
        with lock:
            if not layers <= self.layers.keys():
                self.patch(layers)
                self._plans = {}


def _check_name(name: str) -> None:
    """An adapter is saved in a subfolder of its name."""
    if not isinstance(name, str):
        raise SteeringError(
            f"An adapter's name must be a string, not a {type(name).__name__}: add_adapter(name, vector)."
        )
    if (
        name[:1] in ("", ".")
        or not name.isprintable()
        or set(name) & set("/\\:")
        or name.lower() in (CARD_FILE.lower(), VECTOR_FILE)
    ):
        raise SteeringError(f"An adapter's name must be a plain word, not a path or a file's name: {name!r}.")
