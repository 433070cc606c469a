"""Comparisons, boolean logic and selection."""

from sdjax.ops.context import xp
from sdjax.ops.geometry import broadcastable
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Mask, Ordered, Tensor


@op("sd", "var", host=True)
def eq(x: Tensor, y: Tensor) -> Array:
    """x == y, as booleans."""
    broadcastable(x, y)
    return xp.equal(x, y)


@op("sd", "var", host=True)
def neq(x: Tensor, y: Tensor) -> Array:
    """x != y, as booleans."""
    broadcastable(x, y)
    return xp.not_equal(x, y)


@op("sd", "var", host=True)
def lt(x: Ordered, y: Ordered) -> Array:
    """x < y, as booleans."""
    broadcastable(x, y)
    return xp.less(x, y)


@op("sd", "var", host=True)
def lte(x: Ordered, y: Ordered) -> Array:
    """x <= y, as booleans."""
    broadcastable(x, y)
    return xp.less_equal(x, y)


@op("sd", "var", host=True)
def gt(x: Ordered, y: Ordered) -> Array:
    """x > y, as booleans."""
    broadcastable(x, y)
    return xp.greater(x, y)


@op("sd", "var", host=True)
def gte(x: Ordered, y: Ordered) -> Array:
    """x >= y, as booleans."""
    broadcastable(x, y)
    return xp.greater_equal(x, y)


@op("math", host=True)
def is_nan(x: Tensor) -> Array:
    """True where x is NaN."""
    return xp.isnan(x)


@op("math.and_", host=True)
def logical_and(x: Mask, y: Mask) -> Array:
    """True where both booleans are."""
    broadcastable(x, y)
    return xp.logical_and(x, y)


@op("math.or_", host=True)
def logical_or(x: Mask, y: Mask) -> Array:
    """True where either boolean is."""
    broadcastable(x, y)
    return xp.logical_or(x, y)


@op("math.xor", host=True)
def logical_xor(x: Mask, y: Mask) -> Array:
    """True where exactly one of the booleans is."""
    broadcastable(x, y)
    return xp.logical_xor(x, y)


@op("sd", host=True)
def where(condition: Mask, x: Tensor, y: Tensor) -> Array:
    """x where the condition holds, and y elsewhere."""
    broadcastable(condition, x, y)
    return xp.where(condition, x, y)
