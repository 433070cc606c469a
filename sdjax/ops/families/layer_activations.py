"""Activations, dropout and losses in the forms that imported models have."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import FLOAT64, is_float
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import available, index_dtype, nan_unless, random_key, require, require_range, widened
from sdjax.ops.families.activations import elu, gelu, hard_sigmoid, sigmoid
from sdjax.ops.families.reductions import is_max
from sdjax.ops.geometry import need_rank, need_shape, one_axis, same_shape, stretches_to
from sdjax.ops.problems import Problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index, Loose, Mask, Real


@op()
def scaled_elu(x: Float, alpha: float, gamma: float) -> Array:
    """gamma * elu(x, alpha), which is `selu` with other constants."""
    return (gamma * elu(widened(x), alpha)).astype(x.dtype)


@op()
def celu(x: Float, alpha: float = 1.0) -> Array:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    if alpha == 0:
        raise Problem(ArgumentError, "needs an alpha other than 0")
    wide = widened(x)
    return jnp.where(wide > 0, wide, alpha * jnp.expm1(jnp.where(wide > 0, 0, wide) / alpha)).astype(x.dtype)


@op()
def broadcast_prelu(x: Real, slope: Real) -> Array:
    """slope * x where x is negative, and x elsewhere. The slope broadcasts to x."""
    stretches_to(slope, x)
    return jnp.where(x < 0, slope * x, x)


@op()
def hard_swish(x: Float) -> Array:
    """x * clip(x / 6 + 1 / 2, 0, 1)."""
    return (widened(x) * hard_sigmoid(widened(x), alpha=1 / 6)).astype(x.dtype)


@op()
def scaled_swish(x: Float, alpha: float = 1.0) -> Array:
    """x * sigmoid(alpha * x)."""
    return (widened(x) * sigmoid(alpha * widened(x))).astype(x.dtype)


@op()
def gated_linear_unit(
    gate: Float, x: Float, activation: Literal["swish", "gelu", "gelu_tanh"], *, alpha: float = 1.0
) -> Array:
    """activation(gate) * x, for operands of one shape. `alpha` is that of `scaled_swish`."""
    same_shape(gate, x)
    if activation == "swish":
        opened = scaled_swish(widened(gate), alpha)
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


@op()
def hardmax(x: Float, axis: int = -1, *, trailing: bool = False) -> Array:
    """1 at the first maximum along an axis and 0 elsewhere; with `trailing`, over all the axes from it on."""
    axis = one_axis(x, axis)
    return is_max(x, tuple(range(axis, x.ndim if trailing else axis + 1))).astype(x.dtype)


@op(random=True, results=2)
def switched_dropout(x: Float, rate: Loose, active: Mask) -> tuple[Array, Array]:
    """`dropout` whose rate and switch are tensors of one element, whatever the mode of the run; also what it kept."""
    for each in (rate, active):
        if each.size != 1:
            raise shape_problem(f"needs one element in {{}}, not {each.size}", each)
    wide = widened(x)
    share = jnp.where(active.reshape(()), jnp.asarray(rate).reshape(()).astype(wide.dtype), 0)
    require(valid := (share >= 0) & (share < 1), "needs a rate in [0, 1)")
    kept = jax.random.uniform(random_key(), x.shape, wide.dtype) >= share
    return nan_unless(valid, jnp.where(kept, wide / (1 - share), 0).astype(x.dtype)), kept


@op()
def negative_log_likelihood(
    log_probabilities: Float,
    labels: Index,
    class_weights: Float | None = None,
    *,
    reduction: Literal["none", "sum", "mean"] = "mean",
    ignore_index: int | None = None,
) -> Array:
    """-log_probabilities[n, label, ...] * class_weights[label]. The mean divides by the sum of those weights."""
    need_rank(log_probabilities, 2)
    batch, classes, *rest = log_probabilities.shape
    need_shape(labels, (batch, *rest), "labels in the shape of the scores without axis 1")
    need_shape(class_weights, (classes,), "weights of [classes]")
    labels, limits = jnp.asarray(labels).astype(index_dtype()), np.iinfo(index_dtype())
    possible = ignore_index is not None and limits.min <= ignore_index <= limits.max
    counted = jnp.asarray(labels != ignore_index) if possible else jnp.ones(labels.shape, bool)
    labels = jnp.where(counted, labels, 0)
    require_range(labels, 0, classes, f"got the label {{value}} for {classes} classes")
    wide = widened(log_probabilities)
    picked = jnp.take_along_axis(wide, labels[:, None], 1, mode="clip")[:, 0]
    weights = counted.astype(wide.dtype)
    if class_weights is not None:
        weights *= jnp.take(widened(class_weights), labels, mode="clip")
    losses = nan_unless((labels >= 0) & (labels < classes), jnp.where(counted, -picked, 0) * weights)
    if reduction != "none":
        losses = jnp.sum(losses) / (jnp.sum(weights) if reduction == "mean" else 1)
    return losses.astype(log_probabilities.dtype)
