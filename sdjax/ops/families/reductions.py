"""Reductions. `axis=None` reduces every axis and `axis=()` none, as in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from sdjax.ir.dtypes import FLOAT64, is_float, kind_of
from sdjax.ops.context import available, index_dtype, widened, xp
from sdjax.ops.families.arithmetic import div
from sdjax.ops.geometry import some_axes
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Axes, Ints, Ordered, Static, Tensor


def _accumulate(reduce: Callable[..., Array], x: Array, axis: Axes, keepdims: bool) -> Array:
    if kind_of(x.dtype) in "biu" and x.dtype.itemsize < 4:
        x = x.astype(index_dtype())
    wide = widened(x)
    return reduce(wide, axis=some_axes(x, axis), keepdims=keepdims, dtype=wide.dtype).astype(x.dtype)


def reduced_size(x: Array, axis: Axes) -> int:
    """How many elements go into each result."""
    return math.prod(x.shape[each] for each in some_axes(x, axis))


@op("sd.sum", "var.sum", host=True)
def reduce_sum(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """The sum, in the dtype of x. Booleans and integers of under 32 bits give int64."""
    return _accumulate(xp.sum, x, axis, keepdims)


@op("sd.prod", "var.prod", host=True)
def reduce_prod(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """The product, in the dtype of x. Booleans and integers of under 32 bits give int64."""
    return _accumulate(xp.prod, x, axis, keepdims)


@op("sd.mean", "var.mean")
def reduce_mean(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False, truncate: bool = False) -> Array:
    """The mean. Integers give float64, or, with `truncate`, their own dtype, rounded toward zero."""
    if kind_of(x.dtype) in "iu" and truncate:
        total = reduce_sum(x.astype(index_dtype()), axis, keepdims=keepdims)
        return div(total, np.asarray(max(reduced_size(x, axis), 1), total.dtype)).astype(x.dtype)  # type: ignore[arg-type]
    if kind_of(x.dtype) in "biu":
        x = x.astype(available(FLOAT64))
    return xp.mean(x, axis=some_axes(x, axis), keepdims=keepdims)


def _extreme(x: Array, greatest: bool) -> bool | int | float:
    if x.dtype == bool:
        return greatest
    if is_float(x.dtype):
        return math.inf if greatest else -math.inf
    return int(np.iinfo(x.dtype).max if greatest else np.iinfo(x.dtype).min)


@op("sd.max", "var.max", host=True)
def reduce_max(x: Ordered, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """The greatest element; of none, the least value of the dtype. Ties share the gradient."""
    initial = {} if x.size else {"initial": np.asarray(_extreme(x, greatest=False), x.dtype)}
    return xp.max(x, axis=some_axes(x, axis), keepdims=keepdims, **initial)


@op("sd.min", "var.min", host=True)
def reduce_min(x: Ordered, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """The least element; of none, the greatest value of the dtype. Ties share the gradient."""
    initial = {} if x.size else {"initial": np.asarray(_extreme(x, greatest=True), x.dtype)}
    return xp.min(x, axis=some_axes(x, axis), keepdims=keepdims, **initial)


@op("sd.all", "var.all", host=True)
def reduce_all(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """Whether every element is true, or not zero."""
    return xp.all(x.astype(bool), axis=some_axes(x, axis), keepdims=keepdims)


@op("sd.any", "var.any", host=True)
def reduce_any(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """Whether some element is true, or not zero."""
    return xp.any(x.astype(bool), axis=some_axes(x, axis), keepdims=keepdims)


@op("math", host=True)
def count_non_zero(x: Tensor, axis: Static[Axes] = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero, as int64."""
    return reduce_sum(x.astype(bool), axis, keepdims=keepdims)


def merge_axes(x: Array, axis: Axes) -> tuple[Array, Ints]:
    """x with the given axes merged into one last axis, and the shape that `keepdims` would give."""
    axes = sorted(some_axes(x, axis))
    rest = [each for each in range(x.ndim) if each not in axes]
    merged = xp.transpose(x, rest + axes).reshape([x.shape[each] for each in rest] + [reduced_size(x, axis)])
    return merged, tuple(1 if each in axes else size for each, size in enumerate(x.shape))


def _position(find: Callable[..., Array], x: Array, axis: Axes, keepdims: bool, last: bool) -> Array:
    merged, kept = merge_axes(x, axis)
    if merged.shape[-1] == 0:
        raise shape_problem("has no element to pick along an empty axis of {}", x)
    found = merged.shape[-1] - 1 - find(merged[..., ::-1], axis=-1) if last else find(merged, axis=-1)
    return found.reshape(kept) if keepdims else found


@op("sd", "var")
def argmax(x: Ordered, axis: Static[Axes] = None, *, keepdims: bool = False, last: bool = False) -> Array:
    """The int64 position of the greatest element: the first of ties, or the `last`.

    Over several axes, it is the position in their row-major order.
    """
    return _position(xp.argmax, x, axis, keepdims, last)


@op("sd", "var")
def argmin(x: Ordered, axis: Static[Axes] = None, *, keepdims: bool = False, last: bool = False) -> Array:
    """The int64 position of the least element: the first of ties, or the `last`.

    Over several axes, it is the position in their row-major order.
    """
    return _position(xp.argmin, x, axis, keepdims, last)
