"""The environment and side effects of one traced region: the whole graph, a branch, or a loop body."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import HostArray, convert, default_dtype, is_text
from sdjax.ir.errors import DTypeError
from sdjax.ir.graph import Node, Value
from sdjax.lowering.checks import Check
from sdjax.lowering.effects import Effects
from sdjax.lowering.numerics import Widened
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.overflow import Narrowing
from sdjax.lowering.plan import KEY, Plan, Step
from sdjax.lowering.repeats import Repeats
from sdjax.lowering.tape import NotStaticError, Path, Tape, concrete
from sdjax.ops.promotion import Weak
from sdjax.ops.straight_through import Codes, refusing_gradient


class Report(NamedTuple):
    """The failed check and trip counts that a region returns with its results, in shapes that never vary."""

    fault: jax.Array  # the number of the first check that failed, from 1, and the value at fault
    trips: jax.Array

    def then(self, later: Report) -> Report:
        return Report(jnp.where(self.fault[0] == 0, later.fault, self.fault), jnp.maximum(self.trips, later.trips))


def plain(found: Any) -> Any:
    """A value as an array: a Python literal gets its default dtype, and quantised codes lose their surrogate."""
    if isinstance(found, Weak):
        return found.array.astype(default_dtype(found.array))
    return found.array if isinstance(found, Codes) else found


def narrowed(value: Value, array: HostArray) -> HostArray:
    """An array in the caller's 32 or 64 bits. JAX would wrap around, or reuse a copy cached in the other mode."""
    try:
        return convert(array, jax.dtypes.canonicalize_dtype(array.dtype))
    except DTypeError as error:
        raise DTypeError(f"{value.name!r} {error}. Enable JAX's 64-bit types.\n  {value.origin}") from None


@dataclass
class Frame:
    plan: Plan
    options: CompileOptions
    interpret: Callable[[Frame, Iterable[Step]], None]
    host: dict[Value, Any]
    device: dict[Value, Any]
    grad_probes: Mapping[Value, jax.Array]  # zeros to add to some values, to differentiate with respect to
    effects: Effects = field(default_factory=lambda: Effects([], []))
    report: Report | None = None  # None at the top, where checks go into `effects` as they are
    numbered: list[Check] = field(default_factory=list)  # the checks of all regions, shared by all frames
    keys: dict[Node, Any] = field(default_factory=dict)
    narrowing: Narrowing = field(default_factory=Narrowing)  # shared by all frames
    widened: dict[Value, Widened] = field(default_factory=dict)  # shared by all frames
    repeats: Repeats = field(default_factory=Repeats)  # shared by all frames
    replaying: bool = False  # a gradient runs these steps again, so their effects are already recorded
    rolled: bool = False  # inside a `lax` branch or loop, where Python cannot steer control flow
    path: Path = ()
    tape: Tape | None = None
    driver: Callable[[Frame, Sequence[Step]], None] | None = None  # runs steps eagerly, so values are concrete
    keeps_numpy: bool = False  # the driver runs some steps in NumPy, so their results stay on the host
    padded: bool = False  # a decoder's cache is shorter than it is traced, so the host's sizes are not the true ones

    def inner(self, bindings: Mapping[Value, Any], **changes: Any) -> Frame:
        """A frame for a region that JAX traces, which inherits this one's values."""
        traced = replace(self.unrolled(bindings, self.path), report=self.blank(), rolled=True, driver=None)
        return replace(traced, **changes)

    def unrolled(self, bindings: Mapping[Value, Any], path: Path) -> Frame:
        """A frame for one iteration of an unrolled loop."""
        return replace(self, host={**self.host}, device={**self.device, **bindings}, keys={**self.keys}, path=path)

    def blank(self) -> Report:
        integer = jax.dtypes.canonicalize_dtype(np.int64)
        return Report(jnp.zeros(2, integer), jnp.zeros(len(self.plan.unbounded), integer))

    def results(self, steps: Sequence[Step], values: Iterable[Value]) -> list[Any]:
        (self.driver or self.interpret)(self, steps)
        return [self.carried(value) for value in values]

    def carried(self, value: Value) -> Any:
        """As `array`, for a result of a branch or a variable of a loop, which cannot hold a surrogate."""
        if not isinstance(codes := self.device[value], Codes):
            return self.array(value)
        return refusing_gradient(
            codes,
            f"{value.name!r} holds quantised codes, which carry no gradient out of a branch or through a loop's steps. "
            f"Dequantise them first, or freeze the weights before them.\n  {value.origin}",
        )

    def array(self, value: Value) -> Any:
        """A value on the device, also where it is a baked constant."""
        found = plain(self.device[value])
        if not isinstance(found, np.ndarray) or is_text(found) or (self.keeps_numpy and self.driver):
            return found
        # `jnp.asarray` would compile for each new shape when it is not traced.
        return (jax.device_put if self.driver else jnp.asarray)(narrowed(value, found))

    def peek(self, value: Value) -> Any:
        """A value on the host, or None if the host does not know it."""
        if value not in self.host and self.tape and (value, self.path) in self.tape.values:
            self.host[value] = self.tape.values[value, self.path]
        return self.host.get(value)

    def fetch(self, value: Value, role: str = "decides a shape") -> Any:
        """A value on the host. Under the driver, this blocks on the device if it must."""
        if (found := self.peek(value)) is not None:
            return found
        if not self.driver:
            raise NotStaticError(value, role)
        return concrete(value, plain(self.device[value]), role)

    def known(self, value: Value) -> Any:
        """As `fetch`, for a value that the program is then specialised to."""
        if (found := self.peek(value)) is None:
            found = self.host[value] = self.fetch(value)
            self.record(value, found)
        return found

    def record(self, place: Value | Node, found: Any) -> None:
        if self.driver and self.tape:
            self.tape.values[place, self.path] = found

    def copy_host_values(self, sources: Iterable[Value], targets: Iterable[Value], other: Frame) -> None:
        """Copy the host values of `sources` in another frame to those `targets` that the plan needs on the host."""
        for source, target in zip(sources, targets, strict=False):
            if target in self.plan.uncertain and source in other.host:
                self.host[target] = plain(other.host[source])

    def publish(self, values: Iterable[Value]) -> None:
        """Record the host results of a branch or a loop on the tape, so that a replay knows them too."""
        for value in values:
            if value in self.plan.uncertain and (found := self.peek(value)) is not None:
                self.record(value, found)

    def keyed(self, node: Node, turn: Any) -> dict[Value, Any]:
        """The binding that gives one loop iteration its own PRNG key."""
        if turn is None or KEY not in self.device:
            return {}
        return {KEY: jax.random.key_data(jax.random.fold_in(self.key(node), turn))}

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
        """Merge the report of a region, whose checks are those of `numbered` from position `first` on."""
        if self.report is not None:
            self.report = self.report.then(report)
            return
        for number, check in enumerate(self.numbered[first:], first + 1):
            value = jnp.where(report.fault[0] == number, report.fault[1], check.bounds[0])
            self.effects.checks.append(replace(check, extremes=jnp.stack([value, value])))
        if self.options.counting:
            trips = report.trips if self.effects.trips is None else jnp.maximum(self.effects.trips, report.trips)
            self.effects = self.effects._replace(trips=trips)
