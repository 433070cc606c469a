"""The values and the side results of one traced region: the whole graph, a branch, or a loop's step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import DType, default_dtype
from sdjax.ir.graph import Node, Value
from sdjax.lowering.checks import Check
from sdjax.lowering.effects import Effects
from sdjax.lowering.plan import KEY, Plan, Step
from sdjax.ops.promotion import Weak


class Mode(NamedTuple):
    """How a plan is traced."""

    precision: str | None  # of matrix products and convolutions; None is JAX's setting
    training: bool = False
    reverse: bool = False  # it may be differentiated in reverse mode, so bounded loops become scans
    counting: bool = False  # it is run for the step counts of its unbounded loops
    bounds: tuple[int, ...] = ()  # for those loops, once they are counted
    forward: bool = False  # it may be differentiated in forward mode too
    kernels: Hashable = None  # which kernels the user has opted in to
    autocast: DType | None = None  # the dtype of products under mixed precision
    remat: bool = False  # the backward pass computes activations again


class Report(NamedTuple):
    """What leaves a branch or a loop besides its results. Its shapes are fixed, whatever the region holds."""

    fault: jax.Array  # the number of the first check that failed, from 1, and the value at fault
    trips: jax.Array

    def then(self, later: Report) -> Report:
        return Report(jnp.where(self.fault[0] == 0, later.fault, self.fault), jnp.maximum(self.trips, later.trips))


@dataclass
class Frame:
    plan: Plan
    mode: Mode
    interpret: Callable[[Frame, Iterable[Step]], None]
    host: dict[Value, Any]
    device: dict[Value, Any]
    nudges: Mapping[Value, jax.Array]  # zeros to add to some values, which differentiation takes hold of
    effects: Effects = field(default_factory=lambda: Effects([], []))
    report: Report | None = None  # None at the top, where checks go into `effects` as they are
    numbered: list[Check] = field(default_factory=list)  # the checks of all regions, shared by all frames
    keys: dict[Node, Any] = field(default_factory=dict)
    replaying: bool = False  # a gradient runs these steps again, so their effects are already recorded

    def inner(self, bindings: Mapping[Value, Any], **changes: Any) -> Frame:
        """A frame for a region, which sees all that this one has."""
        device = {**self.device, **bindings}
        return replace(self, host={**self.host}, device=device, keys={**self.keys}, report=self.blank(), **changes)

    def blank(self) -> Report:
        integer = jax.dtypes.canonicalize_dtype(np.int64)
        return Report(jnp.zeros(2, integer), jnp.zeros(len(self.plan.unbounded), integer))

    def results(self, steps: Iterable[Step], values: Iterable[Value]) -> list[Any]:
        self.interpret(self, steps)
        return [self.array(value) for value in values]

    def array(self, value: Value) -> Any:
        """A value on the device, also where it is a baked constant."""
        found = self.device[value]
        if isinstance(found, Weak):
            return jnp.asarray(found.array.astype(default_dtype(found.array)))
        return jnp.asarray(found) if isinstance(found, np.ndarray) else found

    def key(self, node: Node) -> jax.Array:
        """The node's own key, which stays the same when a gradient runs it again."""
        data = self.keys.setdefault(node, self.device[KEY])
        return jax.random.fold_in(jax.random.wrap_key_data(data, impl="threefry2x32"), node.serial)

    def check(self, check: Check) -> None:
        if self.report is None:
            self.effects.checks.append(check)
            return
        self.numbered.append(replace(check, extremes=None))
        least, greatest = check.extremes.astype(self.report.fault.dtype)
        fault = jnp.stack(
            [jnp.full_like(least, len(self.numbered)), jnp.where(least < check.bounds[0], least, greatest)]
        )
        self.report = self.report.then(self.blank()._replace(fault=jnp.where(check.holds(), 0, fault)))

    def absorb(self, report: Report, first: int) -> None:
        """Take in the report of a region, whose checks are those of `numbered` from position `first` on."""
        if self.report is not None:
            self.report = self.report.then(report)
            return
        for number, check in enumerate(self.numbered[first:], first + 1):
            value = jnp.where(report.fault[0] == number, report.fault[1], check.bounds[0])
            self.effects.checks.append(replace(check, extremes=jnp.stack([value, value])))
        if self.mode.counting:
            trips = report.trips if self.effects.trips is None else jnp.maximum(self.effects.trips, report.trips)
            self.effects = self.effects._replace(trips=trips)
