"""Loss functions. Building one through `sd.loss` also marks its result as a loss of the graph."""

import jax

from sdjax.ops.context import index_dtype, require_range, widened, xp
from sdjax.ops.geometry import need_rank, same_shape, stretches_to
from sdjax.ops.options import LossReduce
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index

_DEFAULT = LossReduce.MEAN_BY_NONZERO_WEIGHT_COUNT


def _reduced(losses: Array, weights: Array | None, how: LossReduce, like: Array) -> Array:
    """Unreduced losses, weighted and reduced, in the dtype of `like`."""
    if weights is None:
        weights = xp.ones((), losses.dtype)
    else:
        stretches_to(weights, losses)
        weights = weights.astype(losses.dtype)
        losses = losses * weights
    if how is LossReduce.NONE:
        return losses.astype(like.dtype)
    total = xp.sum(losses)
    if how is not LossReduce.SUM:
        counted = weights if how is LossReduce.MEAN_BY_WEIGHT else (weights != 0).astype(losses.dtype)
        divisor = xp.sum(counted) * (losses.size // max(weights.size, 1))
        total = xp.where(divisor == 0, 0, total / xp.where(divisor == 0, 1, divisor))
    return total.astype(like.dtype)


@op("loss")
def mean_squared_error(
    labels: Float, predictions: Float, weights: Float | None = None, loss_reduce: LossReduce = _DEFAULT
) -> Array:
    """(predictions - labels)^2 for each element, with no factor of a half."""
    same_shape(labels, predictions)
    return _reduced(xp.square(widened(predictions) - widened(labels)), weights, loss_reduce, predictions)


@op("loss")
def sigmoid_cross_entropy(
    labels: Float,
    logits: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    label_smoothing: float = 0.0,
) -> Array:
    """Binary cross entropy for each element. Smoothing s makes the labels y (1 - s) + s / 2."""
    same_shape(labels, logits)
    y, z = widened(labels) * (1 - label_smoothing) + label_smoothing / 2, widened(logits)
    return _reduced(y * jax.nn.softplus(-z) + (1 - y) * jax.nn.softplus(z), weights, loss_reduce, logits)


@op("loss")
def softmax_cross_entropy(
    labels: Float,
    logits: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    label_smoothing: float = 0.0,
) -> Array:
    """Cross entropy over the last axis against one-hot or soft labels, with a weight for each example.

    Smoothing s makes the labels y (1 - s) + s / classes.
    """
    need_rank(logits, 1)
    same_shape(labels, logits)
    y = widened(labels) * (1 - label_smoothing) + label_smoothing / max(logits.shape[-1], 1)
    log_p = jax.nn.log_softmax(widened(logits))
    # A class that is masked with -inf and has no label adds nothing, where 0 * -inf would be NaN.
    losses = -xp.sum(y * xp.where((y == 0) & xp.isneginf(log_p), 0, log_p), -1)
    if weights is not None and weights.ndim == logits.ndim and weights.shape[-1] == 1:
        weights = weights[..., 0]
    return _reduced(losses, weights, loss_reduce, logits)


@op("loss")
def sparse_softmax_cross_entropy(logits: Float, labels: Index) -> Array:
    """Cross entropy over the last axis against class numbers: one loss for each example, not reduced."""
    need_rank(logits, 1)
    if labels.shape != logits.shape[:-1]:
        wanted = logits.shape[:-1]
        reason = f"{labels.shape} != {wanted}" if labels.ndim == len(wanted) else "labels have no class axis"
        raise shape_problem(f"needs one label in {{}} for each row of {{}}: {reason}", labels, logits)
    classes = logits.shape[-1]
    require_range(labels, 0, classes, f"got the label {{value}}, but its {classes} classes count from 0")
    positions = xp.asarray(labels).astype(index_dtype())[..., None]
    log_p = jax.nn.log_softmax(widened(logits))
    picked = xp.take_along_axis(log_p, positions, -1, mode="fill", wrap_negative_indices=False)
    return -picked[..., 0].astype(logits.dtype)
