"""Activation functions."""

import math
from typing import Literal

import jax
from jax import lax

from sdjax.ops.context import widened, xp
from sdjax.ops.families.creation import scalar
from sdjax.ops.geometry import one_axis
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Real


@op("nn")
def relu(x: Real, cutoff: float = 0.0) -> Array:
    """max(x, cutoff). Its gradient at the cutoff is 0."""
    floor = scalar(cutoff, x.dtype)
    return xp.where(x <= floor, floor, x)


@op("nn")
def sigmoid(x: Float) -> Array:
    """1 / (1 + exp(-x))."""
    return lax.logistic(x)


@op("nn")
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


@op("nn")
def softmax(x: Float, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    return jax.nn.softmax(widened(x), one_axis(x, axis)).astype(x.dtype)


@op("nn")
def log_softmax(x: Float, axis: int = -1) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return _log_softmax(widened(x), (one_axis(x, axis),)).astype(x.dtype)


def _log_softmax(x: Array, axes: Ints) -> Array:
    """The greatest term is kept out of the sum, so that a probability of nearly 1 does not round to a log of 0."""
    shifted = x - lax.stop_gradient(xp.max(x, axes, keepdims=True, initial=-math.inf))
    greatest = (shifted == 0).astype(x.dtype)
    ties = xp.sum(greatest, axes, keepdims=True) - 1
    return shifted - xp.log1p(xp.sum(xp.exp(shifted) - greatest, axes, keepdims=True) + ties)


@op()
def trailing_softmax(x: Float, axis: int, *, log: bool = False) -> Array:
    """`softmax` or `log_softmax` over all the axes from `axis` on, taken together."""
    axes = tuple(range(one_axis(x, axis), x.ndim))
    return (_log_softmax if log else jax.nn.softmax)(widened(x), axes).astype(x.dtype)
