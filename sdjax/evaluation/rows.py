"""Labels, predictions and a mask of any rank as rows and columns. Ambiguous shapes are refused."""

import functools
from typing import Any, NamedTuple

import numpy as np

from sdjax.ir.dtypes import HostArray, kind_of
from sdjax.ir.errors import ArgumentError, DTypeError, NonFiniteError, OutOfRangeError, ShapeError

_ROUNDING = 1e-5  # by which a computed probability may leave [0, 1]
_AXIS_HINT = "Classes are on axis 1 unless you say otherwise, for example with axis=-1."


class Rows(NamedTuple):
    """The rows that are not masked. A cell that is masked on its own is 0, and False in `valid`."""

    labels: HostArray  # (rows, columns), or (rows, 1) for class numbers
    predictions: HostArray  # (rows, columns)
    valid: HostArray
    weights: HostArray  # of each cell, which is `valid` itself where none were given


def read_rows(
    labels: Any,
    predictions: Any,
    mask: Any,
    weights: Any,
    axis: int | None,
    per_output_masks: bool,
    class_numbers: bool,
) -> Rows:
    """With no `axis` it is 1, unless the shapes would suit the last axis just as well."""
    labels, predictions = _numbers(labels, "labels"), _numbers(predictions, "predictions")
    described = f"labels of shape {labels.shape} and predictions of shape {predictions.shape}"
    guessed, axis = axis is None, 1 if axis is None else axis
    if predictions.ndim == 1:
        predictions, axis = predictions[:, None], 1
    if predictions.ndim == 0 or not -predictions.ndim <= axis < predictions.ndim or not predictions.shape[axis]:
        raise ShapeError(f"{described} have no columns on axis {axis}.")
    shape, axis = predictions.shape, axis % predictions.ndim
    rest = shape[:axis] + shape[axis + 1 :]
    factors = _factors(mask, weights)
    # One-hot labels that are read on the wrong axis are found out later; class numbers and masks are not.
    ambiguous = labels.shape == rest or (per_output_masks and any(x.shape == rest for x in factors.values()))
    if guessed and ambiguous and len(shape) > 2 and rest == shape[:-1] and shape[axis] > 1:
        raise ShapeError(f"{described} could have their columns on axis 1 or on the last. Pass axis=1 or axis=-1.")
    if labels.shape == rest:
        labels = np.expand_dims(labels, axis)
    if labels.shape != shape and not (class_numbers and labels.shape == (*shape[:axis], 1, *shape[axis + 1 :])):
        raise ShapeError(f"{described} do not fit together. {_AXIS_HINT if len(shape) > 2 else ''}".strip())

    def flat(array: HostArray) -> HostArray:
        return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    labels, predictions = flat(labels), flat(predictions)
    if not factors:
        valid = np.broadcast_to(True, predictions.shape)
        return Rows(labels, predictions, valid, valid)
    cells = functools.reduce(np.multiply, (flat(_laid_out(x, name, shape, axis)) for name, x in factors.items()))
    kept = cells.any(axis=1)
    labels, predictions, cells = labels[kept], predictions[kept], cells[kept]
    if not per_output_masks and (cells != cells[:, :1]).any():
        fault = "the mask hides only some classes" if weights is None else "the weights differ between the classes"
        raise ShapeError(f"{fault} of an example. Use EvaluationBinary or ROCBinary for that.")
    if not (valid := cells != 0).all():
        predictions = np.where(valid, predictions, 0)
        labels = np.where(valid, labels, 0) if labels.shape == valid.shape else labels
    return Rows(labels, predictions, *(np.broadcast_to(x, predictions.shape) for x in (valid, cells)))


def _numbers(value: Any, name: str) -> HostArray:
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            f"{name} are a masked array, whose mask would be lost. Pass the data, and mask= with 1 to keep."
        )
    try:
        array = np.asarray(value)
        if array.dtype == object:  # as pandas gives for columns of mixed types
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ShapeError(f"{name} are not one array: {error}") from None
    kind = kind_of(array.dtype)
    if kind not in "biuf":
        raise DTypeError(f"{name} must be real numbers, not {array.dtype}.")
    if kind == "f":
        return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    return array.astype(np.int64, copy=False)


def _factors(mask: Any, weights: Any) -> dict[str, HostArray]:
    """Whichever are given of the mask, as booleans, and the weights, by their names in messages."""
    found = {}
    if mask is not None:
        if not is_mask(mask := _numbers(mask, "the mask's values")):
            raise ArgumentError("a mask holds only 0 and 1. To weigh examples, give weights=, or (x, y, weights).")
        found["a mask"] = mask != 0
    if weights is not None:
        weights = _numbers(weights, "weights").astype(np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise OutOfRangeError("an evaluation's weights must be finite, and not negative.")
        found["an array of weights"] = weights
    return found


def is_mask(values: HostArray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def as_counts(sums: Any) -> HostArray:
    """Sums of weights, as integers if all are whole, as they are where no weights were given."""
    sums = np.asarray(sums)
    return sums.astype(np.int64) if ((sums == np.floor(sums)) & (abs(sums) < 2**53)).all() else sums


def _laid_out(given: HostArray, name: str, shape: tuple[int, ...], axis: int) -> HostArray:
    """A mask or weights in the predictions' shape, or with 1 on `axis`."""
    cells = given
    if cells.ndim == len(shape) - 1:
        cells = np.expand_dims(cells, axis)
    elif cells.ndim == 1:  # whole sequences or images
        cells = cells.reshape(-1, *[1] * (len(shape) - 1))
    if cells.ndim != len(shape) or any(n not in (1, m) for n, m in zip(cells.shape, shape, strict=True)):
        hint = _AXIS_HINT if len(shape) > 2 else ""
        raise ShapeError(f"{name} of shape {given.shape} does not fit predictions of shape {shape}. {hint}".strip())
    return np.broadcast_to(cells, (*shape[:axis], cells.shape[axis], *shape[axis + 1 :]))


def whole_classes(values: HostArray, classes: int, what: str) -> HostArray:
    wrong = (values < 0) | (values >= classes) | (values != np.floor(values))
    if wrong.any():
        raise OutOfRangeError(
            f"the {what} {values[wrong][0]} is none of the class numbers 0 to {classes - 1}. To ignore it, mask it."
        )
    return values.astype(np.int64)


def classes_of(rows: Rows, classes: int) -> HostArray:
    """Each row's class, from its number or from a one-hot row, which may be smoothed."""
    labels = rows.labels
    if labels.shape[1] == 1:
        soft = classes == 2 and rows.predictions.shape[1] == 1 and ((labels >= 0) & (labels <= 1)).all()
        return whole_classes(labels[:, 0] > 0.5 if soft else labels[:, 0], classes, "label")
    wrong = (labels < 0).any(axis=1) | ~(abs(labels.sum(axis=1) - 1) < 0.02)
    if wrong.any():
        raise ArgumentError(
            f"labels are not one-hot: one example has {np.array2string(labels[wrong][0], threshold=10)}. {_AXIS_HINT} "
            "Padding needs a mask, and several labels at once need EvaluationBinary or ROCBinary."
        )
    return labels.argmax(axis=1)


def truths_of(rows: Rows) -> HostArray:
    """Whether each output is positive, from 0 and 1 or from class numbers."""
    labels, columns = rows.labels, rows.predictions.shape[1]
    if labels.shape[1] != columns:
        return whole_classes(labels, columns, "label") == np.arange(columns)
    return whole_classes(labels, 2, "label") == 1


def scores_of(rows: Rows) -> HostArray:
    """The predictions as floats that can be ranked."""
    if np.isnan(rows.predictions).any():
        raise NonFiniteError("the predictions hold NaN, which cannot be ranked. Has training diverged?")
    return rows.predictions if rows.predictions.dtype.kind == "f" else rows.predictions.astype(np.float64)


def probabilities_of(rows: Rows, hint: str = "") -> HostArray:
    scores = scores_of(rows)
    if scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING:
        raise OutOfRangeError(
            f"predictions must be probabilities here, but run from {scores.min():.6g} to {scores.max():.6g}. "
            f"Apply a sigmoid or a softmax to logits{hint}."
        )
    return np.clip(scores, 0, 1)


def class_probabilities(rows: Rows) -> HostArray:
    """With a column for each class: a single one is the probability of class 1 of two."""
    p = probabilities_of(rows)
    return p if p.shape[1] > 1 else np.hstack([1 - p, p])


def bin_counts(values: HostArray, edges: HostArray, counted: Any) -> HostArray:
    """(columns, edges): how many `counted` values of each column have reached an edge, and not the next."""
    columns = values.shape[1]
    bins = np.searchsorted(edges.astype(values.dtype), values, side="right") - 1  # float32's 0.7 is in 0.7's bin
    cells = bins + len(edges) * np.arange(columns)
    weights = np.broadcast_to(counted, values.shape).ravel()
    return np.bincount(cells.ravel(), weights, columns * len(edges)).reshape(columns, -1)
