"""Runtime assertions in a traced program, mostly on indices, which XLA would silently clamp or fill."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float, kind_of
from sdjax.ir.errors import DTypeError, OutOfRangeError
from sdjax.ir.graph import Node, Value
from sdjax.kernels.native.hints import is_hinting
from sdjax.ops.context import Requirement, offender
from sdjax.ops.problems import Problem

# Sizes. XLA's CPU compiler splits a plain reduction of over 32 elements in two kernels, each 15 ms to compile.
_ONE_PASS = range(33, 1 << 12)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Check:
    """A `Requirement` as an output of a traced program: a pytree, so that `jit` and `grad` can return it.

    If the indices are an unmodified feed, the host checks that feed and the device does nothing.
    """

    extremes: Any  # the least and greatest of computed indices; None for a feed
    feed: Value | None = field(metadata={"static": True})
    node: Node = field(metadata={"static": True})
    bounds: tuple[int, int, str] = field(metadata={"static": True})  # low, high, complaint
    required_by: Value | None = field(default=None, metadata={"static": True})  # an output that cannot show a failure

    @staticmethod
    def of(requirement: Requirement, node: Node, feed: Value | None) -> "Check":
        return Check(_extremes(requirement.values) if feed is None else None, feed, node, requirement[1:])

    def holds(self) -> jax.Array:
        """Whether computed indices are in range, evaluated on the device."""
        low, high, _ = self.bounds
        limits = jnp.iinfo(self.extremes.dtype)  # a bound beyond the dtype would wrap around
        if jax.export.is_symbolic_dim(high):
            return (self.extremes[0] >= jnp.asarray(low)) & (self.extremes[1] < jnp.asarray(high))
        return (self.extremes[0] >= max(low, limits.min)) & (self.extremes[1] <= min(high - 1, limits.max))


def _extremes(values: Any) -> jax.Array:
    if is_hinting() and kind_of(values.dtype) in "iu" and values.size in _ONE_PASS:
        return _in_one_pass(values)
    return jnp.stack([values.min(), values.max()])


@jax.jit
def _in_one_pass(values: jax.Array) -> jax.Array:
    def both(a: Any, b: Any) -> Any:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1])

    limits = jnp.iinfo(values.dtype)
    starts = np.asarray(limits.max, values.dtype), np.asarray(limits.min, values.dtype)
    return jnp.stack(lax.reduce((values, values), starts, both, range(values.ndim)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedChecks:
    """Checks whose extremes are the rows of one array, so that iterating over them reads the device once."""

    extremes: Any
    checks: tuple[Check, ...] = field(metadata={"static": True})

    @staticmethod
    def of(checks: Sequence[Check]) -> "PackedChecks":
        rows = [check.extremes for check in checks if check.feed is None]
        rows = [jnp.minimum(row, 2**63 - 1) if row.dtype == np.uint64 else row for row in rows]
        table = jnp.stack([row.astype(np.int64) for row in rows]) if rows else None
        return PackedChecks(table, tuple(replace(check, extremes=None) for check in checks))

    def hold(self, feeds: Mapping[Value, Any]) -> bool:
        """Whether all are sure to pass. It is quick, for small calls."""
        rows = iter(() if self.extremes is None else np.asarray(self.extremes).tolist())
        for check in self.checks:
            low, high, _ = check.bounds
            if check.feed is None:
                least, greatest = next(rows)
                if least < low or greatest >= high:
                    return False
            elif type(fed := feeds[check.feed]) is not np.ndarray or offender(fed, low, high) is not None:
                return False
        return True

    def __iter__(self) -> Iterator[Check]:
        rows = iter(() if self.extremes is None else np.asarray(self.extremes))
        return (replace(check, extremes=next(rows)) if check.feed is None else check for check in self.checks)


def verify(checks: Iterable[Check], feeds: Mapping[Value, Any]) -> None:
    """Raise for the first check that fails. Values that are still being traced cannot be checked."""
    if type(checks) is PackedChecks and checks.hold(feeds):
        return
    for check in checks:
        values = check.extremes if check.feed is None else feeds[check.feed]
        if isinstance(values, jax.core.Tracer):
            continue
        try:
            Requirement(np.asarray(values), *check.bounds).check()
        except Problem as problem:
            source = "" if check.feed is None else f" It was fed as {check.feed.name!r}."
            raise OutOfRangeError(f"{check.node!r} {problem.text}.{source}\n  {check.node.origin}") from None


def marked(results: Any, checks: Iterable[Check], feeds: Mapping[Value, Any], *, whole: bool = False) -> Any:
    """Results that show the failure of a check that `verify` cannot see, since its values are being traced.

    Floats become NaN, unless an op has already put NaN in the elements at fault. Integers become their least value, or
    their greatest if they are unsigned. With `whole`, floats become NaN in any case.
    """
    holds = []
    for check in checks:
        if isinstance(values := check.extremes if check.feed is None else feeds[check.feed], jax.core.Tracer):
            holds.append(Check.of(Requirement(values, *check.bounds), check.node, None).holds())
    if not holds:
        return results
    valid = jnp.stack(holds).all()

    def mark(x: Any) -> Any:
        if (kind := kind_of(x.dtype)) in "fc":  # by a product, so that the gradient is NaN too
            return x * jnp.where(valid if whole else valid | jnp.isnan(x).any(), 1, np.nan).astype(x.dtype)
        if kind not in "iu":
            return x
        limits = jnp.iinfo(x.dtype)
        return jnp.where(valid, x, np.asarray(limits.min or limits.max, x.dtype))

    return jax.tree.map(mark, results)


def float_dtype(value: Value, array: Any) -> Any:
    """The dtype of `array`, which must be one that has gradients."""
    if not is_float(array.dtype):
        raise DTypeError(f"{value.name!r} is {array.dtype}, and only floats have gradients.\n  {value.origin}")
    return array.dtype
