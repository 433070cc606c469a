"""Padding that may also crop, and tensors laid out like another: triangles, identities and one-hot rows."""

from typing import Literal

import numpy as np

from sdjax.ir.dtypes import STRING, DType
from sdjax.ops.context import available, index_dtype, xp
from sdjax.ops.geometry import need_rank, need_shape, need_sizes, one_axis, some_axes
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Axes, Index, Ints, Loose, Scalar, Shaped, Static, Tensor


def lone(x: Array, what: str) -> Array:
    """The one element of x, as a scalar."""
    if x.size != 1:
        raise shape_problem(f"needs one number as its {what}, but {{}} has {x.size}", x)
    return x.reshape(())


def _blank(x: Array) -> Array:
    return xp.full((), "" if x.dtype == STRING else 0, x.dtype)


@op(host=True, strings=True)
def pad_axes(
    x: Tensor,
    pads: Static[Ints],
    constant: Tensor | None = None,
    axes: Static[Axes] = None,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """x padded as by NumPy. `pads` has the counts before each of the axes, and then the counts after each.

    A negative count crops, and what is cropped is not mirrored or wrapped. `constant` defaults to 0.
    """
    axes = some_axes(x, axes)
    if len(pads) != 2 * len(axes):
        raise shape_problem(f"needs two counts for each of {len(axes)} axes of {{}}, not {pads}", x)
    kept, widths = [slice(None)] * x.ndim, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size, start = x.shape[axis], max(-before, 0)
        total, count = size + before + after, max(size - start + min(after, 0), 0)
        if total < 0 or (count == 0 and total > 0 and mode != "constant"):
            reason = "that leaves a negative size" if total < 0 else f"{mode} mode has no element to repeat"
            raise shape_problem(f"cannot pad axis {axis} of {{}} by {before} and {after}: {reason}", x)
        lead = min(max(before, 0), total - count)
        kept[axis], widths[axis] = slice(start, start + count), (lead, total - count - lead)
    x = x[tuple(kept)]
    if not any(map(any, widths)):
        return x
    if mode != "constant" and x.size:
        for axis, size in enumerate(x.shape):
            if max(widths[axis]) >= size:  # `jnp.pad` would loop in Python, once for each repetition
                x = xp.take(x, np.pad(np.arange(size, dtype=np.int32), widths[axis], mode), axis, mode="clip")
                widths[axis] = (0, 0)
        return xp.pad(x, widths, mode)
    fill = _blank(x) if constant is None or constant.size == 0 else lone(constant, "constant")
    return xp.pad(x, widths, constant_values=fill)


@op(host=True, strings=True)
def center_crop_pad(x: Tensor, shape: Static[Ints], axes: Axes = None) -> Array:
    """x cropped, or padded with zeros, on both sides of the axes to the sizes `shape`. An odd cell goes last."""
    need_sizes(shape)
    axes = some_axes(x, axes)
    if len(shape) != len(axes):
        raise shape_problem(f"needs a size for each of {len(axes)} axes of {{}}, not {shape}", x)
    changes = [size - x.shape[axis] for size, axis in zip(shape, axes, strict=True)]
    before = [int(change / 2) for change in changes]
    return pad_axes(x, (*before, *(change - lead for change, lead in zip(changes, before, strict=True))), None, axes)


@op(host=True, strings=True)
def triangle(x: Tensor, diagonal: Index | None = None, *, upper: bool = True) -> Array:
    """The matrices x with zeros below a diagonal, or if not `upper` above it. 0 is the main one, 1 the next above."""
    need_rank(x, 2)
    rows, columns = (xp.arange(size, dtype=index_dtype()) for size in x.shape[-2:])
    edge = 0 if diagonal is None else lone(diagonal, "diagonal").astype(index_dtype())
    offsets = columns - rows[:, None]
    return xp.where(offsets >= edge if upper else offsets <= edge, x, _blank(x))


@op(host=True)
def eye_like(x: Shaped, diagonal: int = 0, dtype: DType | None = None) -> Array:
    """Ones on a diagonal and zeros elsewhere, in the shape of the matrix x and by default in its dtype."""
    need_rank(x, 2, 2)
    rows, columns = x.shape
    return xp.eye(rows, columns, max(-rows, min(diagonal, columns)), available(x.dtype) if dtype is None else dtype)


@op(host=True, strings=True)
def one_hot_of_values(indices: Loose, depth: Static[Scalar], values: Tensor, axis: int = -1) -> Array:
    """`values[1]` at each index along a new axis of size `depth`, and `values[0]` elsewhere.

    Negative indices count from the end, and others out of range mark nothing. Floats are rounded toward zero.
    """
    need_sizes([size := int(depth)])
    need_shape(values, (2,), "the values [off, on]")
    places = xp.asarray(indices).astype(index_dtype())[..., None]
    hits = xp.where(places < 0, places + size, places) == xp.arange(size, dtype=places.dtype)
    return xp.where(xp.moveaxis(hits, -1, one_axis(indices, axis, indices.ndim + 1)), values[1:], values[:1])


@op(host=True)
def axes_or_all(x: Shaped, axes: Index, *, of_size_one: bool = False) -> Array:
    """`axes` as int64; if it is empty, all the axes of x, or all those `of_size_one`."""
    if axes.size:
        return xp.asarray(axes).astype(index_dtype())
    return xp.asarray([axis for axis, size in enumerate(x.shape) if size == 1 or not of_size_one], index_dtype())


@op(host=True, strings=True)
def move_axis(x: Tensor, source: int, destination: int) -> Array:
    """x with one axis in another place, and the others in their order."""
    return xp.moveaxis(x, one_axis(x, source), one_axis(x, destination))


@op(host=True, strings=True)
def as_rows(x: Tensor) -> Array:
    """A vector as a matrix of one row. A tensor of more axes stays as it is."""
    need_rank(x, 1)
    return x[None] if x.ndim == 1 else x
