"""Loss functions. Building one through `sd.loss` also marks its result as a loss of the graph."""

import math
from typing import Literal

import jax
import numpy as np

from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import index_dtype, nan_unless, require_range, widened, xp
from sdjax.ops.geometry import need_rank, need_shape, one_axis, same_shape, stretches_to
from sdjax.ops.math.arithmetic import abs_, ratio, rounded
from sdjax.ops.math.moments import x_log_y
from sdjax.ops.math.sorting import class_positions
from sdjax.ops.nn.activations import softplus
from sdjax.ops.options import LossReduce
from sdjax.ops.problems import Problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index

_DEFAULT = LossReduce.MEAN_BY_NONZERO_WEIGHT_COUNT


def _reduced(losses: Array, weights: Array | None, how: LossReduce, like: Array) -> Array:
    """Weight and reduce per-element losses, in the dtype of `like`."""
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
        total = ratio(total, divisor)
    return total.astype(like.dtype)


def _errors(labels: Array, predictions: Array) -> Array:
    same_shape(labels, predictions)
    return widened(predictions) - widened(labels)


def _binary_cross_entropy(y: Array, z: Array, positive_weight: Array | int = 1) -> Array:
    return positive_weight * y * softplus(-z) + (1 - y) * softplus(z)


def _cross_entropy(y: Array, z: Array, axis: int) -> Array:
    log_p = jax.nn.log_softmax(rounded(z), axis)
    # A class that is masked with -inf and has no label adds nothing, where 0 * -inf would be NaN.
    return -xp.sum(y * xp.where((y == 0) & xp.isneginf(log_p), 0, log_p), axis)


@op("loss", "op.mean_sqerr_loss")
def mean_squared_error(
    labels: Float, predictions: Float, weights: Float | None = None, loss_reduce: LossReduce = _DEFAULT
) -> Array:
    """(predictions - labels)^2 for each element, with no factor of a half."""
    return _reduced(xp.square(_errors(labels, predictions)), weights, loss_reduce, predictions)


@op("loss", "op.absolute_difference_loss")
def absolute_difference(
    labels: Float, predictions: Float, weights: Float | None = None, loss_reduce: LossReduce = _DEFAULT
) -> Array:
    """|predictions - labels| for each element."""
    return _reduced(abs_(_errors(labels, predictions)), weights, loss_reduce, predictions)


@op("loss", "op")
def huber_loss(
    labels: Float,
    predictions: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    delta: float = 1.0,
) -> Array:
    """For each element's error d: d^2 / 2 up to |d| = delta, and delta (|d| - delta / 2) beyond."""
    if not 0 < delta < math.inf:
        raise Problem(ArgumentError, f"needs a finite delta above 0, not {delta}")
    errors = _errors(labels, predictions)
    held = xp.where(xp.abs(errors) <= delta, errors, delta * xp.sign(errors))
    return _reduced(held * (errors - held / 2), weights, loss_reduce, predictions)


@op("loss", "op.mean_pairwssqerr_loss")
def mean_pairwise_squared_error(
    labels: Float, predictions: Float, weights: Float | None = None, loss_reduce: LossReduce = _DEFAULT
) -> Array:
    """For each example, along axis 0, with errors d: 4 (n sum(d^2) - sum(d)^2) / (n (n - 1)).

    n is the size of axis 1. For a matrix, this is twice the mean of (d_i - d_j)^2 over the pairs in a row: reshape
    a higher rank to one to compare all pairs. With no pairs it is 0. There is a weight for each example, and
    the unreduced losses keep the other axes, with size 1.
    """
    need_rank(predictions, 1)
    errors, axes = _errors(labels, predictions), tuple(range(1, predictions.ndim))
    n, count = math.prod(errors.shape[1:2]), math.prod(errors.shape[1:])
    # Centred on the mean, so that an offset common to all errors causes no catastrophic cancellation.
    mean = xp.sum(errors, axes, keepdims=True) / float(max(count, 1))
    spread = xp.sum(xp.square(errors - mean), axes, keepdims=True)
    if count != n:
        spread += count * (n - count) / n * xp.square(mean)
    if weights is not None and weights.ndim == 1:
        weights = xp.expand_dims(weights, axes)
    return _reduced(spread * (4 / (n - 1) if n > 1 else 0), weights, loss_reduce, predictions)


@op("loss.cosine_distance", "op")
def cosine_distance_loss(
    labels: Float, predictions: Float, weights: Float | None = None, loss_reduce: LossReduce = _DEFAULT, axis: int = -1
) -> Array:
    """1 - sum(labels * predictions) along an axis, which stays with size 1, as it must in the weights.

    Both must already have unit length: unlike `math.cosine_distance`, this does not normalise them.
    """
    same_shape(labels, predictions)
    products = xp.sum(widened(labels) * widened(predictions), one_axis(predictions, axis), keepdims=True)
    return _reduced(1 - products, weights, loss_reduce, predictions)


@op("loss", "op")
def hinge_loss(
    labels: Float,
    predictions: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    *,
    signed_labels: bool = True,
) -> Array:
    """max(0, 1 - (2 labels - 1) predictions) for each element. Labels are 0 and 1, or -1 and 1.

    A negative label counts as 0. Without `signed_labels`, it goes into the formula as it is, as in Java.
    """
    same_shape(labels, predictions)
    labels = xp.where(labels < 0, xp.zeros_like(labels), labels) if signed_labels else labels
    margins = 1 - (2 * widened(labels) - 1) * widened(predictions)
    return _reduced(xp.where(margins <= 0, 0, margins), weights, loss_reduce, predictions)


@op("loss", "op")
def log_loss(
    labels: Float,
    predictions: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    epsilon: float = 0.0,
) -> Array:
    """-y ln(p + epsilon) - (1 - y) ln(1 - p + epsilon) for each label y and probability p, where 0 ln 0 is 0."""
    same_shape(labels, predictions)
    y, p = widened(labels), widened(predictions)
    # XLA would fold 1 + epsilon first, and so lose a small epsilon.
    complement = rounded(1 - p)
    losses = -x_log_y(y, p + epsilon) - x_log_y(1 - y, complement + epsilon)
    return _reduced(losses, weights, loss_reduce, predictions)


@op("loss", "op.log_poisson_loss")
def log_poisson(
    labels: Float,
    log_predictions: Float,
    weights: Float | None = None,
    loss_reduce: LossReduce = _DEFAULT,
    full: bool = False,
) -> Array:
    """exp(z) - y z for each count y and logarithm z of a predicted rate.

    `full` adds Stirling's approximation of ln(y!), which is y ln y - y + ln(2 pi y) / 2, or 0 where y is 0.
    """
    same_shape(labels, log_predictions)
    y, z = widened(labels), widened(log_predictions)
    losses = xp.exp(z) - y * z
    if full:
        safe = xp.where(y == 0, 1, y)
        losses += xp.where(y == 0, 0, safe * xp.log(safe) - safe + xp.log(2 * math.pi * safe) / 2)
    return _reduced(losses, weights, loss_reduce, log_predictions)


@op("loss", "op")
def l2_loss(x: Float) -> Array:
    """sum(x^2) / 2, a scalar."""
    return (xp.sum(xp.square(widened(x))) / 2).astype(x.dtype)


@op("loss", "op.sigm_cross_entropy_loss")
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
    return _reduced(_binary_cross_entropy(y, z), weights, loss_reduce, logits)


@op("loss", "op")
def weighted_cross_entropy_with_logits(labels: Float, logits: Float, weights: Float) -> Array:
    """Binary cross entropy for each element, not reduced, in which `weights` scale the positive term alone.

    That is -w y ln(sigmoid(z)) - (1 - y) ln(1 - sigmoid(z)). Give one weight, or one for each class on the last axis.
    """
    same_shape(labels, logits)
    stretches_to(weights, logits)
    return _binary_cross_entropy(widened(labels), widened(logits), widened(weights)).astype(logits.dtype)


@op("loss", "op.softmax_cross_entropy_loss")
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
    losses = _cross_entropy(y, widened(logits), -1)
    if weights is not None and weights.ndim == logits.ndim and weights.shape[-1] == 1:
        weights = weights[..., 0]
    return _reduced(losses, weights, loss_reduce, logits)


@op("op.softmax_cross_entropy_loss_with_logits")
def softmax_cross_entropy_with_logits(logits: Float, labels: Float, axis: int = -1) -> Array:
    """Cross entropy over an axis against one-hot or soft labels, not reduced. The logits come first."""
    same_shape(labels, logits)
    return _cross_entropy(widened(labels), widened(logits), one_axis(logits, axis)).astype(logits.dtype)


@op("loss", "op.sparse_softmax_cross_entropy_loss_with_logits")
def sparse_softmax_cross_entropy(logits: Float, labels: Index) -> Array:
    """Cross entropy over the last axis against class numbers: one loss for each example, not reduced."""
    positions = class_positions(labels, logits)
    log_p = jax.nn.log_softmax(rounded(widened(logits)))
    picked = xp.take_along_axis(log_p, xp.where(positions < 0, logits.shape[-1], positions), -1, mode="fill")
    return -picked[..., 0].astype(logits.dtype)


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
    labels, limits = xp.asarray(labels).astype(index_dtype()), np.iinfo(index_dtype())
    possible = ignore_index is not None and limits.min <= ignore_index <= limits.max
    counted = xp.asarray(labels != ignore_index) if possible else xp.ones(labels.shape, bool)
    labels = xp.where(counted, labels, 0)
    require_range(labels, 0, classes, f"got the label {{value}} for {classes} classes")
    wide = widened(log_probabilities)
    picked = xp.take_along_axis(wide, labels[:, None], 1, mode="clip")[:, 0]
    weights = counted.astype(wide.dtype)
    if class_weights is not None:
        weights *= xp.take(widened(class_weights), labels, mode="clip")
    losses = nan_unless((labels >= 0) & (labels < classes), xp.where(counted, -picked, 0) * weights)
    if reduction != "none":
        losses = xp.sum(losses) / (xp.sum(weights) if reduction == "mean" else 1)
    return losses.astype(log_probabilities.dtype)
