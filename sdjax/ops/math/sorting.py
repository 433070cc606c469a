"""Sorting and ranking. Ties stay in the order of their indices, and NaN is greater than every number."""

import math

import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import ArgumentError
from sdjax.kernels.native.hints import is_hinting
from sdjax.ops.context import index_dtype, require_range, widened, xp
from sdjax.ops.geometry import need_rank, one_axis
from sdjax.ops.problems import Problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Index, Ordered, Real, Static

_SPARE_CANDIDATES = 8


@op("sd", "op")
def sort(x: Ordered, axis: Static[int] = -1, *, descending: bool = False) -> Array:
    """x sorted along an axis. NaN counts as the greatest."""
    return xp.sort(x, one_axis(x, axis), stable=True, descending=descending)


@op("sd", "op")
def argsort(x: Ordered, axis: Static[int] = -1, *, descending: bool = False) -> Array:
    """The int64 positions that sort x along an axis. In either direction, ties keep their order."""
    return xp.argsort(x, one_axis(x, axis), stable=True, descending=descending).astype(index_dtype())


@op("sd", "op", results=2)
def top_k(
    x: Ordered, k: Static[int] = 1, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The k largest elements along an axis, or the smallest, and their int64 positions. NaN counts as the largest.

    The most extreme comes first, and of ties the one with the lowest index. With `sorted=False`, they come in the
    order that they have in x.
    """
    axis = one_axis(x, axis)
    if not 0 <= k <= x.shape[axis]:
        raise shape_problem(f"cannot take {k} of the {x.shape[axis]} elements along axis {axis} of {{}}", x)
    rows = xp.moveaxis(x, axis, -1)
    positions = _top_positions(lax.stop_gradient(rows), k, largest).astype(index_dtype())
    positions = positions if sorted else sort(positions)
    values = xp.take_along_axis(rows, positions, -1, mode="promise_in_bounds")
    return xp.moveaxis(values, -1, axis), xp.moveaxis(positions, -1, axis)


def _top_positions(keys: Array, k: int, largest: bool) -> Array:
    keys = widened(keys)
    if k > 0 and keys.dtype != np.float32 and is_hinting() and keys.shape[-1] >= 4 * (k + _SPARE_CANDIDATES):
        return _through_float32(keys, k, largest)
    if k > 0 and (is_float(keys.dtype) if largest else keys.dtype == np.float32):
        # Much faster than a sort, but it distinguishes -0 from 0, and puts a NaN with the sign bit last.
        nan, keys = (math.nan, keys) if largest else (math.copysign(math.nan, -1), -keys)
        return lax.top_k(xp.where(xp.isnan(keys), nan, xp.where(keys == 0, 0, keys)), k)[1]
    return argsort(keys, descending=largest)[..., :k]


def _through_float32(keys: Array, k: int, largest: bool) -> Array:
    """On a CPU, XLA sorts whole rows of other dtypes. Rounding keeps the order, so float32 picks a few candidates."""
    narrow = keys.astype(np.float32)
    candidates = _top_positions(narrow, k + _SPARE_CANDIDATES, largest).astype(index_dtype())
    exact = xp.take_along_axis(keys, candidates, -1, mode="promise_in_bounds")
    best = xp.take_along_axis(candidates, argsort(exact, descending=largest)[..., :k], -1, mode="promise_in_bounds")
    # They hold the answer unless rounding has tied the k-th with the last, and so perhaps with others.
    kth, last = exact[..., k - 1].astype(np.float32), exact[..., -1].astype(np.float32)
    suffice = (kth != last) | ((xp.abs(kth) < 2**24) & (not is_float(keys.dtype)))
    return lax.cond(suffice.all(), lambda: best, lambda: argsort(keys, descending=largest)[..., :k])


@op("op")
def nth_element(x: Ordered, n: Static[int], reverse: bool = False) -> Array:
    """The element at position n, from 0, once the last axis is sorted: upward, or with `reverse` downward."""
    need_rank(x, 1)
    if not 0 <= n < x.shape[-1]:
        raise shape_problem(f"has no element {n} among the {x.shape[-1]} along the last axis of {{}}", x)
    return top_k(x, n + 1, largest=reverse)[0][..., n]


def class_positions(labels: Array, scores: Array) -> Array:
    """Labels that name one class for each row of `scores`, checked and ready for `take_along_axis`."""
    need_rank(scores, 1)
    if labels.shape != scores.shape[:-1]:
        wanted = scores.shape[:-1]
        reason = f"{labels.shape} != {wanted}" if labels.ndim == len(wanted) else "labels have no class axis"
        raise shape_problem(f"needs one label in {{}} for each row of {{}}: {reason}", labels, scores)
    classes = scores.shape[-1]
    require_range(labels, 0, classes, f"got the label {{value}}, but its {classes} classes count from 0")
    return xp.asarray(labels).astype(index_dtype())[..., None]


@op("op")
def in_top_k(predictions: Real, targets: Index, k: Static[int]) -> Array:
    """For each row of scores, whether fewer than k classes beat its target class: ties at the boundary count.

    It is false where the target's own score is not finite.
    """
    if k < 0:
        raise Problem(ArgumentError, f"needs a k of 0 or more, not {k}")
    own = xp.take_along_axis(predictions, class_positions(targets, predictions), -1, mode="clip")
    ahead = xp.count_nonzero(~(predictions <= own), -1)
    return (ahead < min(k, predictions.shape[-1])) & xp.isfinite(own[..., 0])


@op("math", "op")
def is_non_decreasing(x: Ordered) -> Array:
    """Whether each element, in row-major order, is at least the one before it: one boolean."""
    return xp.all(x.ravel()[:-1] <= x.ravel()[1:])


@op("math", "op")
def is_strictly_increasing(x: Ordered) -> Array:
    """Whether each element, in row-major order, is greater than the one before it: one boolean."""
    return xp.all(x.ravel()[:-1] < x.ravel()[1:])
