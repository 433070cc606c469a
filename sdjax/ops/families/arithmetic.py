"""Element-wise arithmetic. Operands broadcast and promote as in NumPy."""

import numpy as np
from jax import lax

from sdjax.ir.dtypes import FLOAT64, is_float, kind_of
from sdjax.ops.context import available, current, require, xp
from sdjax.ops.geometry import broadcastable
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, AsFloat, Known, KnownReal, Loose, Number, Ordered, Real, Tensor

_SMALL_POWER = 16  # up to here, repeated multiplication is both quicker than pow and as accurate


@op("math", "var", host=True)
def add(x: Tensor, y: Tensor) -> Array:
    """x + y."""
    broadcastable(x, y)
    return xp.add(x, y)


@op("math", "var", host=True)
def sub(x: Number, y: Number) -> Array:
    """x - y."""
    broadcastable(x, y)
    return xp.subtract(x, y)


@op("math", "var", host=True)
def mul(x: Tensor, y: Tensor) -> Array:
    """x * y."""
    broadcastable(x, y)
    return xp.multiply(x, y)


@op(host=True)
def true_divide(x: AsFloat, y: AsFloat) -> Array:
    """x / y as in NumPy: integers give float64."""
    broadcastable(x, y)
    if not current.get().on_host:
        # XLA multiplies by the reciprocal of a constant or broadcast divisor, which is off by a rounding:
        # floor(82 / 41) becomes 1. It cannot once the divisor depends on x, and a NaN in x stays NaN.
        y = xp.where(x == x, y, xp.ones((), y.dtype))
    return xp.true_divide(x, y)


@op("math", "var", host=True)
def div(x: Known, y: Known) -> Array:
    """x / y, rounded toward zero for integers. The `/` operator gives floats instead."""
    if kind_of(x.dtype) in "fc":
        return true_divide(x, y)
    return xp.floor_divide(xp.subtract(x, fmod(x, y)), y)


@op("math", host=True)
def floor_div(x: KnownReal, y: KnownReal) -> Array:
    """x // y: the quotient, rounded down."""
    _divisible(x, y)
    return xp.floor_divide(x, y)


@op("math", host=True)
def floor_mod(x: KnownReal, y: KnownReal) -> Array:
    """x % y: the remainder, with the sign of y."""
    _divisible(x, y)
    return xp.mod(x, y)


@op(host=True)
def fmod(x: KnownReal, y: KnownReal) -> Array:
    """The remainder of x / y with the sign of x, as in C."""
    _divisible(x, y)
    return xp.fmod(x, y)


def _divisible(x: Array, y: Array) -> None:
    broadcastable(x, y)
    if not is_float(y.dtype):  # integers have no inf or NaN to show that it happened
        require(y != 0, "divides an integer by zero")


@op("math", "var", host=True)
def pow_(x: Known, y: Known) -> Array:
    """x to the power y. An integer x takes no negative power."""
    broadcastable(x, y)
    integers = kind_of(x.dtype) in "iu"
    if integers:
        require(y >= 0, "raises an integer to a negative power; cast it to a float first")
    if current.get().on_host:
        return xp.power(x, y)
    if isinstance(y, np.ndarray) and y.ndim == 0 and y.item() in range(-_SMALL_POWER, _SMALL_POWER + 1):
        return lax.integer_pow(x, int(y.item().real))
    return _integer_power(*xp.broadcast_arrays(x, y)) if integers else xp.power(x, y)


@op(host=True)
def pow_as_base(x: Known, y: Loose) -> Array:
    """`pow` in the dtype of x, whatever that of y. An integer x is rounded toward zero."""
    if is_float(x.dtype):
        return pow_(x, y.astype(x.dtype))
    if is_float(y.dtype):
        wide = available(FLOAT64)
        return pow_(x.astype(wide), y.astype(wide)).astype(x.dtype)
    # 1 / x ** n truncates to 0, unless x is 1 or -1.
    power = pow_(x, abs(y).astype(x.dtype))
    return xp.where((y < 0) & (xp.abs(x) > 1), xp.zeros((), x.dtype), power)


def _integer_power(x: Array, y: Array) -> Array:
    """By squaring, over all the bits of y: `jnp.power` reads only six, and makes 0 ** 64 one."""

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, base, exponent = state
        return xp.where(exponent & 1 == 1, result * base, result), base * base, exponent >> 1

    return lax.fori_loop(0, 8 * y.dtype.itemsize, step, (xp.ones_like(x), x, y))[0]


@op("math.max", host=True)
def maximum(x: Ordered, y: Ordered) -> Array:
    """The greater of x and y, element by element. NaN wins."""
    broadcastable(x, y)
    return xp.maximum(x, y)


@op("math.min", host=True)
def minimum(x: Ordered, y: Ordered) -> Array:
    """The lesser of x and y, element by element. NaN wins."""
    broadcastable(x, y)
    return xp.minimum(x, y)


@op(host=True)
def clip(x: Real, low: Real | None = None, high: Real | None = None) -> Array:
    """x held within [low, high], where high wins if they cross. On a bound, the gradient goes to x."""
    if low is not None:
        broadcastable(x, low)
        x = xp.where(x < low, low, x)
    if high is not None:
        broadcastable(x, high)
        x = xp.where(x > high, high, x)
    return x


@op("math", "var", host=True)
def neg(x: Number) -> Array:
    """-x."""
    return xp.negative(x)


@op("math", host=True)
def abs_(x: Tensor) -> Array:
    """The absolute value. Its gradient at 0 is 0."""
    return xp.where(x == 0, xp.zeros_like(x), xp.abs(x)) if is_float(x.dtype) else xp.abs(x)


@op("math", host=True)
def sign(x: Real) -> Array:
    """-1, 0 or 1, by the sign of x."""
    return xp.sign(x)


@op("math", host=True)
def square(x: Number) -> Array:
    """x * x."""
    return xp.square(x)


@op("math", host=True)
def floor(x: Real) -> Array:
    """x rounded down."""
    return xp.floor(x)


@op("math", host=True)
def ceil(x: Real) -> Array:
    """x rounded up."""
    return xp.ceil(x)
