"""Activation functions, and the derivatives that Java offers as methods."""

import functools
import math
import operator
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from sdjax.ir.dtypes import FLOAT64, is_float
from sdjax.ir.errors import ArgumentError
from sdjax.kernels.native.hints import hint, may_round
from sdjax.ops.context import available, is_training, random_key, scalar, widened, xp
from sdjax.ops.geometry import axes_from, need_rank, one_axis, same_shape, some_axes, stretches_to
from sdjax.ops.legacy.axis_broadcasts import along
from sdjax.ops.math.arithmetic import clip, rounded
from sdjax.ops.math.logic import compare_to
from sdjax.ops.problems import Problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Real, Scalar

_LONG_ROW, _LEAST_FOR_KERNEL = 16, 1 << 14  # XLA is as fast on a smaller log-softmax


@op("nn", "op")
def relu(x: Real, cutoff: float = 0.0) -> Array:
    """max(x, cutoff). Its gradient at the cutoff is 0."""
    floor = scalar(cutoff, x.dtype)
    return xp.where(x <= floor, floor, x)


@op("nn", "op")
def relu6(x: Real, cutoff: float = 0.0) -> Array:
    """min(max(x, cutoff), 6). Its gradient at both corners is 0."""
    floored = relu(x, cutoff)
    return xp.where(floored >= 6, 6, floored)


@op("nn", "op")
def crelu(x: Real, axis: int = -1) -> Array:
    """relu(x) and relu(-x), joined along an axis, which doubles in size."""
    return xp.concatenate([relu(x), xp.where(x >= 0, 0, -x)], one_axis(x, axis))


@op("op.thresholdedrelu")
def thresholded_relu(x: Real, cutoff: Scalar = 0.0) -> Array:
    """x where it is above the cutoff, and 0 elsewhere."""
    return xp.where(compare_to(operator.le, x, cutoff), 0, x)


@op("math", "op")
def step(x: Real, cutoff: Scalar = 0.0) -> Array:
    """1 where x is above the cutoff and 0 elsewhere, in the dtype of x."""
    return compare_to(operator.gt, x, cutoff).astype(x.dtype)


def _leak(x: Array, slope: Array | float) -> Array:
    return xp.where(x < 0, slope * x, x)


@op("nn", "op.leakyrelu")
def leaky_relu(x: Float, alpha: float = 0.01) -> Array:
    """alpha * x where x is negative, and x elsewhere."""
    return _leak(x, alpha)


@op("nn")
def leaky_relu_derivative(x: Float, alpha: float = 0.01) -> Array:
    """The slope of `leaky_relu` at x: alpha where x is negative, and 1 elsewhere."""
    return xp.where(x < 0, alpha, xp.ones_like(x))


@op("nn", "op")
def prelu(x: Float, alpha: Float, shared_axes: Ints | None = ()) -> Array:
    """`leaky_relu` with learned slopes.

    alpha has the shape of x without the batch axis 0. Each of `shared_axes`, which count the axes of x, has size 1
    in alpha or is left out: for one slope to a channel of NCHW images, they are (2, 3). With `shared_axes=None`,
    alpha broadcasts to x as in NumPy.
    """
    if shared_axes is None:
        stretches_to(alpha, x)
        return _leak(x, alpha)
    need_rank(x, 2)
    shared = some_axes(x, shared_axes)
    if 0 in shared:
        raise Problem(ArgumentError, f"always shares axis 0, so shared_axes must leave it out, unlike {shared_axes}")
    return _leak(x, along(x, alpha, tuple(axis for axis in range(1, x.ndim) if axis not in shared)))


@op(random=True)
def randomized_relu(x: Float, low: float = 1 / 8, high: float = 1 / 3) -> Array:
    """`leaky_relu` with a uniform random slope for each element in training, and their mean otherwise."""
    if not is_training():
        return _leak(x, (low + high) / 2)
    return _leak(x, jax.random.uniform(random_key(), x.shape, widened(x).dtype, low, high).astype(x.dtype))


@op("nn", "op")
def elu(x: Float, alpha: float = 1.0) -> Array:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return jax.nn.elu(x, alpha)


@op("nn", "op")
def selu(x: Float, *, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Array:
    """scale * elu(x, alpha). With the default constants, it is the self-normalising unit."""
    return (scale * elu(widened(x), alpha)).astype(x.dtype)


@op()
def celu(x: Float, alpha: float = 1.0) -> Array:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    if alpha == 0:
        raise Problem(ArgumentError, "needs an alpha other than 0")
    wide = widened(x)
    return jnp.where(wide > 0, wide, alpha * jnp.expm1(jnp.where(wide > 0, 0, wide) / alpha)).astype(x.dtype)


@op("nn", "op")
def sigmoid(x: Float) -> Array:
    """1 / (1 + exp(-x))."""
    return lax.logistic(x)


@op("nn")
def sigmoid_derivative(x: Float, wrt: Float) -> Array:
    """The gradient at the input x of `sigmoid`, given the gradient `wrt` at its result: wrt * s * (1 - s)."""
    same_shape(x, wrt)
    return (widened(wrt) * sigmoid(widened(x)) * sigmoid(-widened(x))).astype(x.dtype)


@op("nn", "op")
def hard_sigmoid(x: Float, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    """alpha * x + beta, clipped to [0, 1]. PyTorch and JAX use `alpha=1/6`."""
    return clip(alpha * x + beta, scalar(0, x.dtype), scalar(1, x.dtype))


@op("nn", "op.logsigmoid")
def log_sigmoid(x: Float) -> Array:
    """log(sigmoid(x)), without its underflow."""
    return -softplus(-x)


@op("nn", "op")
def softplus(x: Float) -> Array:
    """log(1 + exp(x)), without its overflow."""
    # Each side is smooth up to 0, so every derivative is right without `jax.nn.softplus`'s JVP, which a scan may drop.
    wide = widened(x)
    return (xp.where(wide > 0, wide, 0) + xp.log1p(xp.exp(xp.where(wide > 0, -wide, wide)))).astype(x.dtype)


@op("nn", "op")
def softsign(x: Float) -> Array:
    """x / (1 + abs(x))."""
    wide = widened(x)
    return (wide / (1 + xp.abs(wide))).astype(x.dtype)


@op("nn")
def softsign_derivative(x: Float) -> Array:
    """The slope of `softsign` at x: 1 / (1 + abs(x)) ** 2."""
    return xp.square(1 / (1 + xp.abs(x)))


@op("nn", "op")
def swish(x: Float, *, alpha: float = 1.0) -> Array:
    """x * sigmoid(alpha * x). With the default alpha, it is also known as SiLU."""
    wide = widened(x)
    return (wide * sigmoid(wide if alpha == 1 else alpha * wide)).astype(x.dtype)


@op()
def hard_swish(x: Float) -> Array:
    """x * clip(x / 6 + 1 / 2, 0, 1)."""
    return (widened(x) * hard_sigmoid(widened(x), alpha=1 / 6)).astype(x.dtype)


@op("op")
def mish(x: Float) -> Array:
    """x * tanh(softplus(x))."""
    return (widened(x) * lax.tanh(softplus(widened(x)))).astype(x.dtype)


@op("nn", "op.hardtanh")
def hard_tanh(x: Float) -> Array:
    """x clipped to [-1, 1]."""
    return clip(x, scalar(-1, x.dtype), scalar(1, x.dtype))


@op("nn")
def hard_tanh_derivative(x: Float) -> Array:
    """The slope of `hard_tanh` at x: 1 within [-1, 1], and 0 outside."""
    return (xp.abs(x) <= 1).astype(x.dtype)


@op("math", "op")
def rational_tanh(x: Float) -> Array:
    """A rational approximation of 1.7159 * tanh(a), where a = 2x / 3.

    It is 1.7159 * sign(a) * (1 - 1 / (1 + abs(a) + a ** 2 + 1.41645 * a ** 4)).
    """
    a = xp.clip(widened(x) * (2 / 3), -1e4, 1e4)  # flat beyond, where the powers would overflow
    # Without sign(a), which would lose the slope at 0.
    return (1.7159 * softsign(a * (1 + xp.abs(a) * (1 + 1.41645 * a * a)))).astype(x.dtype)


@op("math", "op")
def rectified_tanh(x: Float) -> Array:
    """max(0, tanh(x))."""
    return relu(lax.tanh(x))


@op("nn", "op")
def gelu(x: Float, *, approximate: Literal["sigmoid", "tanh", "none"] = "sigmoid") -> Array:
    """The Gaussian error linear unit: x * Phi(x) with `approximate="none"`, as in PyTorch.

    The default is Java's x * sigmoid(1.702 x); "tanh" is the form that GPT-2 uses.
    """
    wide = widened(x)
    if approximate == "sigmoid":
        gate = lax.logistic(1.702 * wide)
    elif approximate == "tanh":
        gate = 0.5 * (1 + lax.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))
    else:
        gate = 0.5 * (1 + lax.erf(wide * math.sqrt(0.5)))
    return (wide * gate).astype(x.dtype)


@op("nn", "op")
def precise_gelu(x: Float) -> Array:
    """`gelu` in its tanh form: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    return gelu(x, approximate="tanh")


@op()
def gated_linear_unit(
    gate: Float, x: Float, activation: Literal["swish", "gelu", "gelu_tanh"], *, alpha: float = 1.0
) -> Array:
    """activation(gate) * x, for operands of one shape. `alpha` is that of `swish`."""
    same_shape(gate, x)
    if activation == "swish":
        opened = swish(widened(gate), alpha=alpha)
    elif activation == "gelu":
        opened = gelu(widened(gate), approximate="none")
    else:  # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for a negative gate
        wide = widened(gate)
        opened = wide * sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return (opened * widened(x)).astype(x.dtype)


@op()
def shrink(x: Real, threshold: float = 0.5, bias: float = 0.0) -> Array:
    """x - bias above the threshold, x + bias below its negative, and 0 between. Integers are rounded toward zero."""
    wide = widened(x) if is_float(x.dtype) else x.astype(available(FLOAT64))
    return jnp.where(wide < -threshold, wide + bias, jnp.where(wide > threshold, wide - bias, 0)).astype(x.dtype)


def _softmax_axes(x: Array, axis: int, trailing: bool) -> Ints:
    return axes_from(x, axis) if trailing else (one_axis(x, axis),)


@op("nn", "op")
def softmax(x: Float, axis: int = -1, *, trailing: bool = False) -> Array:
    """exp(x), scaled to sum to 1 along an axis; with `trailing`, over it and all later axes together."""
    return _softmax(widened(x), _softmax_axes(x, axis, trailing)).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnames=("axes",))
def _softmax(x: Array, axes: Ints) -> Array:
    return jax.nn.softmax(rounded(x), axes)


@_softmax.defjvp
def _softmax_jvp(axes: Ints, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A row that is all -inf gives NaN but has a derivative of 0, so that a model can replace it and still train."""
    (x,), (tangent,) = primals, tangents
    result = _softmax(x, axes)
    shares = jnp.where(jnp.all(x == -math.inf, axes, keepdims=True), 0, result)
    return result, shares * (tangent - jnp.sum(shares * tangent, axes, keepdims=True))


@op("nn")
def softmax_derivative(x: Float, wrt: Float, axis: int = -1) -> Array:
    """The gradient at the input x of `softmax`, given the gradient `wrt` at its result: s * (wrt - sum(s * wrt))."""
    same_shape(x, wrt)
    axis = one_axis(x, axis)
    shares, incoming = softmax(widened(x), axis), widened(wrt)
    return (shares * (incoming - xp.sum(shares * incoming, axis, keepdims=True))).astype(x.dtype)


@op("nn", "op")
def log_softmax(x: Float, axis: int = -1, *, trailing: bool = False) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    axes, wide = _softmax_axes(x, axis, trailing), rounded(widened(x))
    shifted = wide - lax.stop_gradient(xp.max(wide, axes, keepdims=True, initial=-math.inf))
    # The largest term is kept out of the sum, so that the log of a probability near 1 does not round to 0.
    greatest = (shifted == 0).astype(wide.dtype)
    ties = xp.sum(greatest, axes, keepdims=True) - 1
    result = shifted - xp.log1p(xp.sum(xp.exp(shifted) - greatest, axes, keepdims=True) + ties)
    if may_round() and tuple(axes) == (x.ndim - 1,) and x.shape[-1] >= _LONG_ROW and x.size >= _LEAST_FOR_KERNEL:
        result = hint(result, "log-softmax", widened(x))
    return result.astype(x.dtype)
