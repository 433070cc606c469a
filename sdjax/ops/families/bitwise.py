"""Ops on the bits of integers. Booleans count as single bits, as in NumPy."""

from sdjax.ops.context import xp
from sdjax.ops.geometry import broadcastable
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Bits


@op("bitwise.and_", host=True)
def bitwise_and(x: Bits, y: Bits) -> Array:
    """x & y."""
    broadcastable(x, y)
    return xp.bitwise_and(x, y)


@op("bitwise.or_", host=True)
def bitwise_or(x: Bits, y: Bits) -> Array:
    """x | y."""
    broadcastable(x, y)
    return xp.bitwise_or(x, y)


@op("bitwise.xor", host=True)
def bitwise_xor(x: Bits, y: Bits) -> Array:
    """x ^ y."""
    broadcastable(x, y)
    return xp.bitwise_xor(x, y)


@op(host=True)
def invert(x: Bits) -> Array:
    """~x."""
    return xp.invert(x)
