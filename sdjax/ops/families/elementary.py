"""Roots, exponentials and trigonometry, element by element. As in Java, they refuse integers."""

from jax import lax

from sdjax.ops.context import xp
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float


@op("math", host=True)
def sqrt(x: Float) -> Array:
    """The square root."""
    return xp.sqrt(x)


@op("math")
def rsqrt(x: Float) -> Array:
    """1 / sqrt(x)."""
    return lax.rsqrt(x)


@op("math", host=True)
def reciprocal(x: Float) -> Array:
    """1 / x."""
    return xp.reciprocal(x)


@op("math")
def exp(x: Float) -> Array:
    """e to the power x."""
    return lax.exp(x)


@op("math")
def log(x: Float) -> Array:
    """The natural logarithm."""
    return lax.log(x)


@op("math")
def log1p(x: Float) -> Array:
    """log(1 + x), accurate for small x."""
    return lax.log1p(x)


@op("math")
def sin(x: Float) -> Array:
    """The sine of x in radians."""
    return lax.sin(x)


@op("math")
def cos(x: Float) -> Array:
    """The cosine of x in radians."""
    return lax.cos(x)


@op("math", "nn")
def tanh(x: Float) -> Array:
    """The hyperbolic tangent."""
    return lax.tanh(x)


@op("math")
def erf(x: Float) -> Array:
    """The Gauss error function."""
    return lax.erf(x)
