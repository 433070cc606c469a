"""Picking elements out of a tensor. Negative indices count from the end; others out of range are errors."""

from collections.abc import Callable
from enum import auto
from typing import Any

import jax
import numpy as np

from sdjax.ir.dtypes import kind_of
from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import current, index_dtype, require, require_range, xp
from sdjax.ops.geometry import broadcastable, need_rank, one_axis, some_axes
from sdjax.ops.problems import Problem, dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Index, Ints, Loose, Static, Tensor

# The items of a subscript, in a hashable, serialisable form. An int stands for itself, None for a new axis, and (start,
# stop, step) for a slice.
ELLIPSIS = "..."
ARRAY = "array"  # the next of the index arrays; if it is a mask, the next of the bounds counts its hits
BOUND = "bound"  # within a slice: the next of the bounds


class PartitionMode(Choice):
    """How ids are distributed over the shards of an embedding table. With one table, both mean the same."""

    MOD = auto()
    DIV = auto()


def checked(indices: Any, size: int) -> Array:
    """Bounds-check indices into an axis of `size`, in a dtype wide enough to wrap negative ones."""
    require_range(indices, -size, size, f"got the index {{value}} for an axis of size {size}")
    return indices.astype(index_dtype())


def pick(x: Array, key: tuple[Any, ...]) -> Array:
    """`x[key]`. Where the caller's `jit` lets a bad index through, floats show it as NaN."""
    is_static = all(item is None or item is ... or isinstance(item, int | slice) for item in key)
    return x[key] if is_static or current.get().on_host else x.at[key].get(mode="fill")  # which is always a gather


@op("sd", "op", host=True, strings="coded")
def gather(x: Tensor, indices: Index, axis: Static[int] = 0) -> Array:
    """The slices of x at `indices` along an axis, which the axes of `indices` replace."""
    axis = one_axis(x, axis)
    if x.shape[axis] == 0 and indices.size == 0:
        return xp.zeros(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)
    return pick(x, (slice(None),) * axis + (checked(indices, x.shape[axis]),))


@op("sd", "op", strings=True)
def gather_nd(x: Tensor, indices: Index, *, batch_dims: int = 0) -> Array:
    """The slices of x whose coordinates the last axis of `indices` holds.

    The first `batch_dims` axes are shared by both, and each batch is indexed on its own.
    """
    need_rank(indices, batch_dims + 1)
    depth, outer = indices.shape[-1], indices.shape[:-1]
    if batch_dims < 0 or batch_dims + depth > x.ndim:
        raise shape_problem(f"cannot use {depth} coordinates after {batch_dims} batch axes of {{}}", x)
    if x.shape[:batch_dims] != outer[:batch_dims]:
        reason = f"{x.shape[:batch_dims]} != {outer[:batch_dims]}"
        raise shape_problem(f"needs the same batch axes in {{}} and {{}}: {reason}", x, indices)
    if batch_dims + depth == 0:
        return xp.broadcast_to(x, outer + x.shape)
    grids = (xp.arange(size).reshape(-1, *(1,) * (len(outer) - at - 1)) for at, size in enumerate(outer[:batch_dims]))
    batches = [xp.broadcast_to(grid, outer) for grid in grids]
    coordinates = [checked(indices[..., k], x.shape[batch_dims + k]) for k in range(depth)]
    return pick(x, (*batches, *coordinates))


@op("math", "op")
def embedding_lookup(x: Tensor, indices: Index, partition_mode: PartitionMode = PartitionMode.MOD) -> Array:
    """The rows of the table x at `indices`, in the shape [*indices.shape, *x.shape[1:]]. Negative ids are errors.

    As in Java, `partition_mode` has no effect, since there is one table.
    """
    need_rank(x, 1)
    require_range(indices, 0, x.shape[0], f"got the id {{value}} for a table of {x.shape[0]} rows")
    if indices.size == 0:
        return gather(x, indices)
    ids = xp.asarray(indices).astype(index_dtype())
    return pick(x, (xp.where(ids < 0, x.shape[0], ids),))


@op("sd", "op", host=True, strings="coded")
def slice_(x: Tensor, begin: Static[Ints], size: Static[Ints]) -> Array:
    """The block of x that starts at `begin` and has the shape `size`, in which -1 means "to the end"."""
    if not len(begin) == len(size) == x.ndim:
        raise shape_problem(
            f"needs a begin and a size for each of the {x.ndim} axes of {{}}, not {begin} and {size}", x
        )
    key = []
    for axis, (start, count, total) in enumerate(zip(begin, size, x.shape, strict=True)):
        stop = total if count == -1 else start + count
        if not 0 <= start <= stop <= total:
            raise shape_problem(f"cannot take {start}:{stop} of the {total} elements along axis {axis} of {{}}", x)
        key.append(slice(start, stop))
    return x[tuple(key)]


@op("sd", "op", host=True, strings="coded")
def strided_slice(
    x: Tensor,
    begin: Static[Ints],
    end: Static[Ints],
    strides: Static[Ints | None] = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    """`x[begin[0]:end[0]:strides[0], ...]`, where bit i of a mask changes item i of the subscript, as in TensorFlow.

    The first of these that is set decides: `ellipsis_mask` makes the item `...`, `new_axis_mask` makes it `None`,
    and `shrink_axis_mask` makes it the index `begin[i]`. In a slice, `begin_mask` and `end_mask` leave that bound out.
    """
    strides = (1,) * len(begin) if strides is None else strides
    if not len(begin) == len(end) == len(strides):
        raise shape_problem(f"needs begin, end and strides of one length, not {begin}, {end} and {strides}")
    if min(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask) < 0:
        raise Problem(ArgumentError, "cannot take a negative mask")
    if ellipsis_mask.bit_count() > 1:
        raise Problem(ArgumentError, f"takes at most one ellipsis, but its ellipsis_mask is {ellipsis_mask:#b}")
    key: list[object] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(ELLIPSIS)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            key.append((None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return getitem(x, key=tuple(key))


@op(host=True, strings="coded")
def slice_axes(
    x: Tensor,
    starts: Static[Ints],
    ends: Static[Ints],
    axes: Static[Ints | None] = None,
    steps: Static[Ints | None] = None,
) -> Array:
    """A slice along each of some axes. Unlike Python's, a backward slice that starts before the first
    element starts at it.
    """
    axes = some_axes(x, tuple(range(len(starts))) if axes is None else axes)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise shape_problem(f"needs as many starts {starts} as ends {ends}, axes {axes} and steps {steps}")
    key = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        key[axis] = clamped(max(start, -x.shape[axis]), end, step, x.shape[axis])
    return x[tuple(key)]


def clamped(start: int | None, stop: int | None, step: int | None, size: int) -> slice:
    """The same slice with clamped bounds: one such as INT64_MAX would overflow 32 bits."""
    if step == 0:
        raise Problem(ArgumentError, "cannot slice with a step of 0")
    if start is stop is None and step in (None, 1):  # the size may be a symbol
        return slice(None)
    is_symbol: Callable[[Any], bool] = jax.export.is_symbolic_dim
    if any(map(is_symbol, (start, stop, size))):  # in a program that is exported with open axes
        far = 2**31 - 1
        start, stop = (n if n is None or is_symbol(n) else max(-far, min(n, far)) for n in (start, stop))
        return slice(start, None if stop == (far if (step or 1) > 0 else -far) else stop, step)
    picked = range(size)[start:stop:step]
    if len(picked) <= 1:
        return slice(picked[0], picked[0] + 1) if picked else slice(0, 0)
    return slice(picked.start, picked.stop if picked.stop >= 0 else None, picked.step)


@op(host=True, strings="coded")
def getitem(x: Tensor, *arrays: Loose, key: tuple[object, ...], bounds: Static[Ints] = ()) -> Array:
    """NumPy's `x[key]`."""
    for array in arrays:
        if kind_of(array.dtype) not in "biu":
            raise dtype_problem(f"needs integers or booleans as indices, but {{}} is {array.dtype}", array)
    used = sum(item not in (None, ELLIPSIS, ARRAY) for item in key)
    used += sum(array.ndim if array.dtype == bool else 1 for array in arrays)
    if used > x.ndim:
        raise shape_problem(f"has {used} indices for the {x.ndim} axes of {{}}", x)
    next_array, next_bound = iter(arrays), iter(bounds)
    items: list[Any] = []
    axis = 0
    for item in key:
        if item is None or item == ELLIPSIS:
            items.append(item and ...)
            axis += x.ndim - used if item else 0
            continue
        if isinstance(item, tuple):
            start, stop, step = (next(next_bound) if part == BOUND else part for part in item)
            found: list[Any] = [clamped(start, stop, step, x.shape[axis])]
        elif item != ARRAY:
            found = [int(checked(np.asarray(item), x.shape[axis]))]
        elif (array := next(next_array)).dtype == bool:
            found = list(_true_coordinates(array, next(next_bound), x, axis))
        else:
            found = [checked(array, x.shape[axis])]
        items += found
        axis += len(found)
    broadcastable(*(item for item in items if hasattr(item, "shape")))
    return pick(x, tuple(items))


def _true_coordinates(mask: Array, count: int, x: Array, axis: int) -> tuple[Array, ...]:
    """The coordinates of the `count` true elements of a mask over the axes of x from `axis` on."""
    need_rank(mask, 1)
    for size, expected in zip(mask.shape, x.shape[axis:], strict=False):
        if size != expected:
            raise shape_problem(f"cannot mask {{}} with {{}}: {expected} != {size}", x, mask)
    if current.get().on_host:
        return xp.nonzero(mask)
    # They were counted in another executable, where a float might have rounded differently.
    require(xp.count_nonzero(mask) == count, "found other elements than when it counted them")
    return xp.nonzero(mask, size=count)
