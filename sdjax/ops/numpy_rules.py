"""Ops in NumPy, for operands whose sizes depend on data, where XLA would compile for each size.

A function here takes its op's arguments. It raises for any that it does not handle, and the op's own rule then runs
and reports what is wrong with them. One whose op has a `Size` gives whole results, also when it only measures.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sdjax.ir.dtypes import FLOAT32, INT64, DType, HostArray
from sdjax.kernels.native import on_host
from sdjax.ops.context import resolve_sizes, widened
from sdjax.ops.geometry import axes_from, one_axis
from sdjax.ops.image.nms import ordered_corners
from sdjax.ops.math.reductions import merge_axes, reduce_mean, reduce_sum, summable, unmerge_axes
from sdjax.ops.registry import Op
from sdjax.ops.signature import Axes, Ints, Size
from sdjax.ops.tensor import conversion, elements, indexing, pad

_Rule = Callable[..., Any]
_RULES: dict[str, _Rule] = {}
# Ops whose own rules need nothing but `xp`, although they are never folded.
PORTABLE = frozenset(
    [
        *("relu", "relu6", "leaky_relu", "softplus", "embedding_lookup", "one_hot"),
        *("argmax", "argmin"),
    ]
)
_NATIVE = ("roi_align", "non_max_suppression", "non_max_suppression_v3", "batched_non_max_suppression")
_SHORT_SUM = 256  # so few float32 terms can be added one by one


def numpy_rule(op: Op, isa: str = "") -> _Rule | None:
    """What runs an op on NumPy arrays under a host context, if anything does. `isa` names the native kernels to use."""
    if op.name in _NATIVE:
        return functools.partial(_RULES[op.name], isa=isa) if isa or op.name != "roi_align" else None
    if op.name == "resample":  # NumPy does not saturate integers
        return lambda x, *args, **kwargs: _need(x.dtype.kind == "f") or op.rule(x, *args, **kwargs)
    return _RULES.get(op.name) or (op.rule if (op.host and not op.infer) or op.name in PORTABLE else None)


def _rule(function: _Rule) -> _Rule:
    _RULES[function.__name__] = function
    return function


def _need(holds: Any) -> Any:
    if not holds:
        raise NotImplementedError


def _elementwise(function: _Rule) -> _Rule:
    return lambda x: function(widened(x)).astype(x.dtype, copy=False)


_RULES.update({name: _elementwise(getattr(np, name)) for name in ("exp", "expm1", "log1p", "tanh", "sin", "cos")})
_RULES["sigmoid"] = _elementwise(lambda x: 1 / (1 + np.exp(-x)))
_RULES["stop_gradient"] = lambda x: x


@_rule
def log(x: HostArray, base: float | None) -> HostArray:
    _need(base is None)
    return np.log(x)


@_rule
def cast(x: Any, dtype: DType) -> Any:
    """As in XLA, floats saturate, and NaN is 0."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x if x.dtype == dtype else conversion.cast(x, dtype)
    limits, x = np.iinfo(dtype), x.astype(np.float64)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), np.where(x <= limits.min, dtype.type(limits.min), inside))


_RULES["cast_like"] = lambda x, like: cast(x, like.dtype)


def _summing(function: _Rule) -> _Rule:
    """Along all but the last axis NumPy keeps a running sum, which in float32 is 1% off after a million terms."""

    def rule(x: Any, *args: Any, **kwargs: Any) -> Any:
        if x.dtype.kind != "f" or x.size <= _SHORT_SUM:
            return function(x, *args, **kwargs)
        return function(x.astype(np.float64, copy=False), *args, **kwargs).astype(x.dtype)

    return rule


_RULES.update(reduce_sum=_summing(reduce_sum), reduce_mean=_summing(reduce_mean))


@_rule
def softmax(x: Any, axis: int, *, trailing: bool) -> HostArray:
    axes, wide = axes_from(x, axis) if trailing else one_axis(x, axis), widened(x)
    powers = np.exp(wide - wide.max(axes, keepdims=True, initial=-math.inf))
    return (powers / powers.sum(axes, np.float64, keepdims=True).astype(powers.dtype)).astype(x.dtype, copy=False)


@_rule
def cumsum(x: Any, axis: Axes, *, exclusive: bool, reverse: bool) -> Any:
    rows = merge_axes(widened(x := summable(x)), axis)[0]
    # A running float32 sum would lose digits that XLA's tree of sums keeps.
    sums: Any = np.cumsum(rows[..., ::-1] if reverse else rows, -1, np.float64 if x.dtype.kind == "f" else x.dtype)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[..., :1]), sums[..., :-1]], -1)
    return unmerge_axes(sums[..., ::-1] if reverse else sums, x, axis).astype(x.dtype)


@_rule
def gather(x: Any, indices: Any, axis: int) -> Any:
    if x.size and x.ndim and indices.dtype.kind == "i":
        return np.asarray(x.take(indices, axis), x.dtype)
    return np.asarray(indexing.gather(x, indices, axis), x.dtype)


@_rule
def gather_nd(x: Any, indices: Any, *, batch_dims: int) -> Any:
    if batch_dims or not (x.size and indices.ndim > 1 and indices.shape[-1] and indices.dtype.kind == "i"):
        return indexing.gather_nd(x, indices, batch_dims=batch_dims)
    return x[_columns(indices)]  # NumPy checks the indices


def _columns(indices: HostArray) -> tuple[HostArray, ...]:
    return tuple([indices[..., k] for k in range(indices.shape[-1])])


@_rule
def gather_elements(x: Any, indices: Any, axis: int) -> Any:
    along_rows = x.ndim == indices.ndim == 2 and axis in (1, -1) and len(indices) <= len(x)
    if along_rows and x.size and indices.dtype.kind == "i":
        return x[np.arange(len(indices))[:, None], indices]
    return elements.gather_elements(x, indices, axis)


@_rule
def pad_axes(x: Any, pads: Ints, constant: Any, axes: Axes, mode: Any) -> Any:
    """`np.pad` takes ten times as long on a small array."""
    if mode != "constant" or axes is not None or len(pads) != 2 * x.ndim or min(pads, default=-1) < 0:
        return pad.pad_axes(x, pads, constant, axes, mode)
    inner = tuple(slice(before, before + size) for before, size in zip(pads, x.shape, strict=False))
    fill = 0 if constant is None or not constant.size else constant.reshape(())
    out = np.full([part.stop + after for part, after in zip(inner, pads[x.ndim :], strict=True)], fill, x.dtype)
    out[inner] = x
    return out


@_rule
def argsort(x: Any, axis: int, *, descending: bool) -> HostArray:
    axis = one_axis(x, axis)
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@_rule
def sort(x: HostArray, axis: int, *, descending: bool) -> HostArray:
    return np.take_along_axis(x, argsort(x, axis, descending=descending), axis)


@_rule
def top_k(x: Any, k: int, *, axis: int, largest: bool, sorted: bool) -> tuple[HostArray, HostArray]:
    _need(0 <= k <= x.shape[axis := one_axis(x, axis)])
    if x.ndim == 1 and largest and 0 < 4 * k < len(x):  # only those that reach the kth largest need sorting
        among = np.flatnonzero(~(x < np.partition(x, len(x) - k)[len(x) - k]))
        positions = among[argsort(x[among], 0, descending=True)[:k]]
    else:
        positions = argsort(x, axis, descending=largest).take(np.arange(k), axis)
    positions = positions if sorted else np.sort(positions, axis)
    return np.take_along_axis(x, positions, axis), positions


def _scattered(x: HostArray, coordinates: tuple[Any, ...], updates: HostArray, reduction: str = "none") -> HostArray:
    """x with `updates` merged into the slices at `coordinates`, which index its leading axes."""
    indexed, inner = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    _need(coordinates and reduction != "mean" and (reduction == "none" or x.dtype != np.float16))
    try:
        rows: Any = np.ravel_multi_index(coordinates, indexed)
    except ValueError:  # some count from the end, or are out of range
        checked: list[Any] = [indexing.checked(each, size) for each, size in zip(coordinates, indexed, strict=True)]
        rows = np.ravel_multi_index(checked, indexed, "wrap")
    _need(updates.shape == rows.shape + inner)
    if updates.size == 0:
        return x
    rows, updates = rows.ravel(), updates.reshape(-1, *inner)
    table = x.copy().reshape(-1, *inner)
    if reduction != "none":
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(table, rows, updates)
    elif (rows[1:] > rows[:-1]).all():
        table[rows] = updates
    else:  # NumPy does not promise that the last of a repeated row wins
        last = len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]
        table[rows[last]] = updates[last]
    return table.reshape(x.shape)


@_rule
def scatter_slices(x: HostArray, indices: HostArray, updates: HostArray, reduction: str = "none") -> HostArray:
    return _scattered(x, _columns(indices), updates, reduction)


@_rule
def scatter_elements(x: Any, indices: HostArray, updates: HostArray, axis: int, reduction: str) -> HostArray:
    axis = one_axis(x, axis)
    _need(indices.ndim == x.ndim and indices.shape == updates.shape)
    if axis == 0 and indices.shape[1:] == x.shape[1:] and indices.size:
        rows = indices.reshape(len(indices), -1)[:, 0]
        # Exporters write `x[rows] = updates` with the rows broadcast over the other axes.
        if not any(stride for stride, size in zip(indices.strides[1:], x.shape[1:], strict=True) if size > 1):
            return _scattered(x, (rows,), updates, reduction)
    _need(all(size <= x.shape[other] for other, size in enumerate(indices.shape) if other != axis))
    grids = np.indices(indices.shape, sparse=True)
    return _scattered(x, (*grids[:axis], indices, *grids[axis + 1 :]), updates, reduction)


_RULES["scatter_update"] = lambda x, indices, updates: _scattered(x, (indices,), updates)
_RULES["scatter_add"] = lambda x, indices, updates: _scattered(x, (indices,), updates, "add")
_RULES["scatter_nd_update"] = scatter_slices
_RULES["scatter_nd_add"] = functools.partial(scatter_slices, reduction="add")
_RULES["scatter_nd"] = lambda at, updates, shape: scatter_slices(np.zeros(shape, updates.dtype), at, updates, "add")


def _counted(size: Size, *counts: Any) -> None:
    """Report the sizes of the results. A size that the user fixed is left to the op's own rule."""
    found = resolve_sizes(np.array(counts), size)  # type: ignore[arg-type]
    _need(not isinstance(size, tuple) or found == counts)


@_rule
def sequence_mask(lengths: HostArray, max_len: Size, dtype: DType) -> HostArray:
    _need((lengths >= 0).all())
    _counted(max_len, width := int(lengths.max(initial=0)))
    return (np.arange(width) < lengths[..., None]).astype(dtype)


@_rule
def nonzero(x: HostArray, *, size: Size) -> HostArray:
    found = np.array((x if x.ndim else x[None]).nonzero(), INT64)
    _counted(size, found.shape[1])
    return found[: x.ndim]


@_rule
def argwhere(x: HostArray, *, size: Size) -> HostArray:
    _need(x.ndim)
    return nonzero(x, size=size).T


_RULES["where_np"] = lambda x, *, size: tuple(argwhere(x, size=size).T)


@_rule
def boolean_mask(x: Any, mask: HostArray, axis: int, *, size: Size) -> HostArray:
    axis = one_axis(x, axis)
    _need(mask.ndim and x.shape[axis : axis + mask.ndim] == mask.shape)
    _counted(size, np.count_nonzero(mask))
    return x[(*[slice(None)] * axis, mask)]


@_rule
def compress(x: Any, condition: HostArray, axis: int | None, *, size: Size) -> HostArray:
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(x, axis))
    _need(condition.ndim == 1)
    positions = np.flatnonzero(condition[: x.shape[axis]])
    _counted(size, len(positions))
    return x.take(positions, axis)


@_rule
def dynamic_partition(x: HostArray, partitions: HostArray, num_partitions: int, *, size: Size) -> tuple[Any, ...]:
    _need(x.shape[: partitions.ndim] == partitions.shape and ((partitions >= 0) & (partitions < num_partitions)).all())
    parts = tuple(x[partitions == part] for part in range(num_partitions))
    _counted(size, *map(len, parts))
    return parts


def _groups(keys: HostArray, in_order: bool, equal_nan: bool) -> tuple[HostArray, HostArray, HostArray]:
    """For the rows of a matrix: where each distinct one first appears, which of those each is, and their counts."""
    order = np.lexsort(keys.T[::-1]) if keys.size else np.arange(len(keys))
    later, earlier, starts = keys[order[1:]], keys[order[:-1]], np.ones(len(keys), bool)
    starts[1:] = ~((later == earlier) | (equal_nan & (later != later) & (earlier != earlier))).all(1)
    first, inverse = order[starts], np.empty(len(keys), INT64)
    inverse[order] = np.cumsum(starts) - 1
    if not in_order:
        appearance = np.argsort(first)
        first, inverse = first[appearance], np.argsort(appearance)[inverse]
    return first, inverse, np.bincount(inverse, minlength=len(first))


@_rule
def unique_with_counts(x: HostArray, *, size: Size) -> tuple[HostArray, ...]:
    first, inverse, counts = _groups(x.reshape(x.size, 1), in_order=False, equal_nan=False)
    _counted(size, len(first))
    return x.ravel()[first], inverse.reshape(x.shape), counts


_RULES["unique"] = lambda x, *, size: unique_with_counts(x, size=size)[:2]


@_rule
def unique_slices(x: Any, axis: int | None, *, sorted: bool, size: Size) -> tuple[HostArray, ...]:
    slices = x.ravel() if axis is None else np.moveaxis(x, one_axis(x, axis), 0)
    first, inverse, counts = _groups(slices.reshape(len(slices), math.prod(slices.shape[1:])), sorted, equal_nan=True)
    _counted(size, len(first))
    return np.moveaxis(slices[first], 0, axis or 0), first, inverse, counts


def _greedy(low: Any, high: Any, order: HostArray, threshold: Any, limit: int, strict: bool, isa: str) -> HostArray:
    """Those of the boxes in `order` that no kept box before them overlaps too much."""
    corners = np.concatenate([low[order], high[order]], 1)
    if isa and corners.dtype == FLOAT32 and (np.abs(corners) < 1e18).all():  # so that no area overflows
        return order[on_host.suppress(corners, float(threshold), limit, strict, isa=isa)]
    low, high, kept = corners[:, :2], corners[:, 2:], list[int]()
    areas, left = np.prod(high - low, 1), np.arange(len(order))
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(int(best))
        shared = np.prod(np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0), 1)
        overlaps = np.where(shared > 0, shared / (areas[left] + areas[best] - shared), 0)
        left = left[~(overlaps >= threshold if strict else overlaps > threshold)]
    return order[kept]


def _best_first(scores: HostArray, eligible: HostArray) -> HostArray:
    among = np.flatnonzero(eligible)
    return among[np.argsort(-scores[among], kind="stable")]


@_rule
def non_max_suppression(
    boxes: Any, scores: Any, limit: int, overlap: float, least: float, *, size: Size, isa: str, strict: bool = False
) -> HostArray:
    _need(boxes.shape == (*scores.shape, 4) and scores.ndim == 1 and limit >= 0 and 0 <= overlap <= 1)
    _need(all(x.dtype.kind == "f" and x.itemsize >= 4 for x in (boxes, scores)) and not math.isnan(least))
    order = _best_first(scores, scores > least if strict else scores >= least)
    kept = _greedy(*ordered_corners(boxes), order, overlap, limit, strict, isa)
    _counted(size, len(kept))
    return kept.astype(np.int32)


_RULES["non_max_suppression_v3"] = functools.partial(non_max_suppression, strict=True)


@_rule
def batched_non_max_suppression(
    boxes: Any, scores: Any, limit: int, overlap: Any, least: Any, *, centred: bool, size: Size, isa: str
) -> HostArray:
    batch, _, count = scores.shape
    overlap, boxes = 0 if overlap is None else overlap.item(), widened(boxes)
    _need(boxes.shape == (batch, count, 4) and 0 <= overlap <= 1)
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    low, high = (centres - halves, centres + halves) if centred else ordered_corners(boxes)
    eligible = np.ones(scores.shape, bool) if least is None else scores > least.reshape(())
    parts = [np.zeros((0, 3), INT64)]
    for example, label in np.argwhere(eligible.any(2)) if limit > 0 else ():
        order = _best_first(scores[example, label], eligible[example, label])
        kept = _greedy(low[example], high[example], order, overlap, limit, False, isa)
        parts.append(part := np.empty((len(kept), 3), INT64))
        part[:, 0], part[:, 1], part[:, 2] = example, label, kept
    _counted(size, sum(map(len, parts)))
    return np.concatenate(parts)


@_rule
def roi_align(
    x: Any, boxes: Any, owners: Any, bins: Ints, *, scale: float, samples: int, aligned: bool, reduction: str, isa: str
) -> HostArray:
    _need(reduction == "mean" and x.dtype == FLOAT32 and ((owners >= 0) & (owners < len(x))).all())
    return on_host.roi_align(x, boxes, owners, bins * 2 if len(bins) == 1 else bins, scale, samples, aligned, isa=isa)
