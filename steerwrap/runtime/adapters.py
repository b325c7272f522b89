"""A patched model's named adapters, which of them are active, and the plans made from them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import nn

from steerwrap.blocks import Decoder, UnsupportedModelError, placement
from steerwrap.runtime.choice import Terms, resolve, weights_of
from steerwrap.runtime.layer import Call, SteeringLayer
from steerwrap.runtime.patching import Patch
from steerwrap.runtime.plan import Outline, Plan, build_plan
from vector_hub import SteeringError, SteeringVector
from vector_hub.card import CARD_FILE
from vector_hub.storage import VECTOR_FILE

CHILD_NAME = "steering"
_PLANS_KEPT = 8

# Held only while adapters change or a call reads its choice. Global, so that models can be copied.
lock = threading.RLock()


class Default(Enum):
    ACTIVE = "the active adapters"


class Adapters:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.name = decoder.name
        self.width = decoder.width
        self.vectors: dict[str, SteeringVector] = {}
        self.deleted: set[str] = set()
        self.active: dict[str, float] | SteeringVector = {}
        self.layers: dict[int, SteeringLayer] = {}
        self.patches: list[Patch] = []
        self.attached = True
        self.replay: Call | None = None
        self._never_activated = True
        self._disabled = 0
        self._outline = Outline()
        self._plans: dict[tuple[Terms, ...], Plan] = {}
        self.active_plan = self.plan_of(((),))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}, "replay": None}

    def add(self, name: str, vector: SteeringVector, *, overwrite: bool) -> None:
        _check_name(name)
        with self._changing():
            if name in self.vectors and not overwrite:
                raise SteeringError(f"Adapter {name!r} already exists. Pass overwrite=True to replace it.")
            self._check(vector)
            active = {name: 1.0} if self._never_activated else self.active
            if isinstance(active, dict) and name in active:
                self._activate(active, {n: vector if n == name else self.vectors[n] for n in active})
            self._patch(vector)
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
        with self._changing():
            self._disabled += 1
        try:
            yield
        finally:
            with lock:
                self._disabled -= 1
                self.replan()

    def active_terms(self) -> Terms:
        """What the active adapters do, whether or not they are disabled just now."""
        with lock:
            return resolve(self.active, self.vectors)

    def plan_for(self, steering: object, rows: int | None) -> Plan:
        with lock:
            self.check_attached()
            if steering is Default.ACTIVE:
                return self.plan_of(self.active_plan.rows * (rows or 1))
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
        with lock:
            plan = self._plans.pop(rows, None) or self._build(rows)
            self._plans[rows] = plan
            if len(self._plans) > _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            return plan

    def call_for_lone_block(self) -> Call | None:
        """The steering of a block that runs outside the model's `forward`."""
        if not self.attached:
            return None
        if not torch.compiler.is_dynamo_compiling() and torch._C._current_graph_task_id() != -1:
            return self.replay  # gradient checkpointing is running the block again, during backward
        if self.active_plan.is_positional:
            raise SteeringError("These positions can only be placed by the whole model's forward or generate.")
        return Call(self, self.active_plan) if self.active_plan.lean else None

    def replan(self) -> None:
        """Drop the tensors made so far. Calls in flight keep theirs."""
        with lock:
            self._plans = {}
            self.active_plan = self.plan_of((() if self._disabled else self.active_terms(),))

    def detach(self) -> None:
        with lock:
            self.attached = False
            for patch in self.patches:
                patch.undo()
            for index in self.layers:
                block = self.decoder.blocks[index]
                block._modules = {name: m for name, m in block._modules.items() if m is not self.layers[index]}

    def check_attached(self) -> None:
        if not self.attached:
            raise SteeringError("This SteeredModel was unloaded. Wrap the model again to steer it.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with lock:
            self.check_attached()
            before = self.active, self._disabled, len(self.vectors)
            yield
            if self.active is not before[0] or self._disabled != before[1] or len(self.vectors) < before[2]:
                self.replan()

    def _activate(self, choice: dict[str, float] | SteeringVector, vectors: dict[str, SteeringVector]) -> None:
        self.plan_of((resolve(choice, vectors),))  # raises before anything has changed
        self.active = dict(choice) if isinstance(choice, dict) else choice
        self._never_activated = False

    def _resolve(self, choices: Sequence[object]) -> tuple[Terms, ...]:
        for vector in {id(c): c for c in choices if isinstance(c, SteeringVector)}.values():
            self._check(vector)
        return tuple(resolve(choice, self.vectors) for choice in choices)

    def _check(self, vector: SteeringVector) -> None:
        self.decoder.check_vector(vector)
        if self.width not in (None, vector.width):
            raise SteeringError(f"The vector has width {vector.width}, but the others have {self.width}.")

    def _build(self, rows: tuple[Terms, ...]) -> Plan:
        vectors = [term.vector for row in rows for term in row]
        placements = {index: layer.placement for index, layer in self.layers.items()}
        for index in {index for vector in vectors for index in vector.directions} - placements.keys():
            placements[index] = placement(self.decoder.blocks[index])
        plan = build_plan(rows, placements, vectors[0].width if vectors else self.width or 1, self._outline)
        if self.decoder.config is None:  # a plain module's states may have any shape, so each one is checked
            plan = replace(plan, shifts={})
        for vector in vectors:
            self._patch(vector)
        if plan.outline != self._outline:  # it only grows, so graphs are recompiled only for something new
            self._outline, self._plans = plan.outline, {}
        return plan

    def _patch(self, vector: SteeringVector) -> None:
        self.width = vector.width
        for index in vector.directions.keys() - self.layers.keys():
            block = self.decoder.blocks[index]
            self.layers[index] = layer = SteeringLayer(self, index, block)
            if not isinstance(block, nn.Sequential):  # which would run its new child a second time
                block._modules = {**block._modules, CHILD_NAME: layer}  # other threads may be iterating
            self.patches.append(Patch.apply(block, "forward", layer.after))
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
