"""Losses. Java's always take weights, which must have the rank of the losses or be one number."""

from typing import Any

from sdjax.ir.graph import Value
from sdjax.ops.options import LossReduce
from sdjax.serde.samediff.rules.elementwise import same_shapes
from sdjax.serde.samediff.writing import Writing, writes

_PROPERTIES = {"delta": "delta", "epsilon": "epsilon", "label_smoothing": "labelSmoothing", "full": "full"}


def _weights(n: Writing, weights: Value | None, rank: Any) -> Value:
    if weights is None:
        return n.tensor(1, n.dtype)
    if not n.shape(weights) or n.rank(weights) >= rank():
        return weights
    return n.op("expand_dims", weights, tuple(range(rank() - n.rank(weights))))


def _reduced(n: Writing, losses: Value, weights: Value | None, how: LossReduce) -> Value:
    """What a loss's kernel does with its unweighted elements."""
    if weights is not None:
        weights = n.op("add", n.op("zeros_like", losses), weights)
        losses = n.op("mul", losses, weights)
    if how is LossReduce.NONE:
        return losses
    if how is LossReduce.SUM or weights is None:
        return n.op("reduce_sum" if how is LossReduce.SUM else "reduce_mean", losses)
    counted = n.op("reduce_sum" if how is LossReduce.MEAN_BY_WEIGHT else "count_non_zero", weights)
    return n.op("divide_no_nan", n.op("reduce_sum", losses), n.cast(counted, n.dtype))


def _properties(n: Writing) -> dict[str, Any]:
    return {"properties": {java: n.arguments[ours] for ours, java in _PROPERTIES.items() if ours in n.arguments}}


@writes("mean_squared_error", "absolute_difference", "hinge_loss", "huber_loss", "log_loss", "sigmoid_cross_entropy")
@writes("mean_pairwise_squared_error")
def _weighted(n: Writing, labels: Value, weights: Value | None, **_: Any) -> Any:
    return n.plain(weights=_weights(n, weights, lambda: n.rank(labels)), java=_properties(n))


@writes("log_poisson")
def _log_poisson(n: Writing, labels: Value, log_predictions: Value, weights: Any, loss_reduce: Any, full: bool) -> Any:
    """Java's gives NaN for a label of 0 with `full`."""
    losses = n.op("sub", n.op("exp", log_predictions), n.op("mul", labels, log_predictions))
    if full:
        present = n.cast(n.op("neq", labels, 0), n.dtype)
        y = n.op("add", labels, n.op("sub", 1, present))
        stirling = n.op("add", n.op("mul", y, n.op("sub", n.op("log", y), 1)), n.op("mul", n.op("log", n.op("mul", y, 6.283185307179586)), 0.5))
        losses = n.op("add", losses, n.op("mul", stirling, present))
    return _reduced(n, losses, weights, loss_reduce)


@writes("cosine_distance_loss")
def _cosine(n: Writing, labels: Value, predictions: Value, weights: Any, loss_reduce: Any, axis: int) -> Any:
    """Java's counts the losses that are not 0, and not the weights."""
    losses = n.op("sub", 1, n.op("reduce_sum", n.op("mul", labels, predictions), axis, keepdims=True))
    return _reduced(n, losses, weights, loss_reduce)


@writes("softmax_cross_entropy")
def _softmax_cross_entropy(n: Writing, labels: Value, logits: Value, weights: Any, loss_reduce: Any, label_smoothing: float) -> Any:
    if label_smoothing:
        share = n.op("div", label_smoothing, n.tensor(n.size(labels, -1), n.dtype))
        labels = n.op("add", n.op("mul", labels, 1 - label_smoothing), share)
    if loss_reduce is not LossReduce.NONE and (weights is None or n.shape(weights) == ()) and n.shape(logits) != (None,):
        return n.plain(labels=labels, weights=_weights(n, weights, None), label_smoothing=0.0)
    return _reduced(n, n.op("softmax_cross_entropy_with_logits", logits, labels), weights, loss_reduce)


@writes("softmax_cross_entropy_with_logits")
def _with_logits(n: Writing, logits: Value, labels: Value, axis: int) -> Any:
    return n.op("neg", n.op("reduce_sum", n.op("mul", labels, n.op("log_softmax", logits, axis)), axis))


@writes("weighted_cross_entropy_with_logits")
def _weighted_cross_entropy(n: Writing, labels: Value, logits: Value, weights: Value) -> Any:
    return n.plain(weights=same_shapes(n, weights, logits)[0])


@writes("ctc_loss")
def _ctc(n: Writing, labels: Value, logits: Value, label_lengths: Any, logit_lengths: Any, blank_index: int) -> Any:
    lengths = {
        name: n.op("broadcast_to", n.size(x, 1), [n.size(x, 0)]) if given is None else given
        for name, given, x in (("label_lengths", label_lengths, labels), ("logit_lengths", logit_lengths, logits))
    }
    indices = {name: n.cast(x, "int32") for name, x in (lengths | {"labels": labels}).items()}
    blank = blank_index if blank_index >= 0 else blank_index + (n.shape(logits) or [0])[-1]
    return n.plain(logits=n.op("log_softmax", logits), blank_index=blank, **indices)
