"""Linear quantisation, in which a code q stands for (q - zero_point) * scale, and exact products of codes.

No gradient passes through codes.
"""

import math

import ml_dtypes
import numpy as np
from jax import lax

from sdjax.ir.dtypes import FLOAT32, NARROW, DType, is_float
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import widened, xp
from sdjax.ops.families.arithmetic import true_divide
from sdjax.ops.families.convolutions_nd import SidedPadding, add_channel_bias, need_filters, need_fit, window_on
from sdjax.ops.families.framing import lone
from sdjax.ops.families.narrowing import narrow_cast
from sdjax.ops.geometry import clash, need_rank, need_shape, one_axis, stretches_to
from sdjax.ops.problems import Problem, dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Other

_INT8, _UINT8, _INT32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int32)


def spread(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Scales or zero points, for all of x or for each slice or block along an axis, so that they broadcast to x."""
    if block_size < 0:
        raise Problem(ArgumentError, f"needs a block_size of 0 or more, not {block_size}")
    if values.size == 1:
        return values.reshape(())
    axis = one_axis(x, axis)
    if not block_size:
        need_shape(values, x.shape[axis : axis + 1], f"one scale and zero point, or one for each step of axis {axis}")
        return xp.expand_dims(values, [other for other in range(x.ndim) if other != axis])
    blocks = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    need_shape(values, blocks, f"one scale and zero point for each block of {block_size} along axis {axis}")
    return lax.slice_in_dim(xp.repeat(values, min(block_size, x.shape[axis]), axis), 0, x.shape[axis], axis=axis)


def _arithmetic_dtype(dtype: DType) -> DType:
    return dtype if is_float(dtype) and dtype not in NARROW else FLOAT32


def _codes(steps: Array, zero_point: Array | None, dtype: DType, saturate: bool = True) -> Array:
    """The codes that lie nearest to so many steps from the zero point."""
    offset = 0 if zero_point is None else zero_point.astype(FLOAT32)
    if is_float(dtype):
        return narrow_cast(steps.astype(FLOAT32) + offset, dtype=dtype, saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)
    return xp.clip(xp.rint(steps.astype(FLOAT32)) + offset, float(limits.min), float(limits.max)).astype(dtype)


@op()
def quantize_linear(
    x: Other,
    scale: Other,
    zero_point: Other | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DType | None = None,
    saturate: bool = True,
    precision: DType | None = None,
) -> Array:
    """round(x / scale) + zero_point, with halves to even, held within the dtype of the zero point, `dtype` or uint8.

    There is one scale and zero point in all, or for each slice along `axis`, or for each `block_size` elements along
    it. The division is in `precision`; by default, that of the scale. `saturate` is as in `narrow_cast`.
    """
    if zero_point is not None:
        if dtype is not None and dtype != zero_point.dtype:
            raise dtype_problem(f"cannot give {dtype}, since its zero point {{}} is {zero_point.dtype}", zero_point)
        dtype, zero_point = zero_point.dtype, spread(zero_point, x, axis, block_size)
    work = _arithmetic_dtype(scale.dtype) if precision is None else precision
    steps = true_divide(x.astype(work), spread(scale, x, axis, block_size).astype(work))
    return _codes(steps, zero_point, _UINT8 if dtype is None else dtype, saturate)


def _centered(x: Array, zero_point: Array | None) -> Array:
    wide = FLOAT32 if is_float(x.dtype) or (zero_point is not None and is_float(zero_point.dtype)) else _INT32
    return x.astype(wide) if zero_point is None else x.astype(wide) - zero_point.astype(wide)


@op()
def dequantize_linear(
    x: Other,
    scale: Other,
    zero_point: Other | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DType | None = None,
) -> Array:
    """(x - zero_point) * scale, by default in the dtype of the scale. They are laid out as in `quantize_linear`."""
    steps = _centered(x, None if zero_point is None else spread(zero_point, x, axis, block_size))
    dtype = _arithmetic_dtype(scale.dtype) if dtype is None else dtype
    work = dtype if dtype.itemsize > 4 else FLOAT32
    return (steps.astype(work) * spread(scale, x, axis, block_size).astype(work)).astype(dtype)


@op(results=3)
def quantize_dynamically(x: Float) -> tuple[Array, Array, Array]:
    """x as uint8 codes that span its range and 0, their scale, and their zero point. Zeros get the scale 1."""
    x = widened(lax.stop_gradient(x))
    low, high = x.min(initial=0), x.max(initial=0)
    scale = xp.where(high == low, 1, true_divide(high - low, xp.full((), 255, x.dtype)))
    zero_point = _codes(-true_divide(low, scale), None, _UINT8)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _signed(x: Array, zero_point: Array | None) -> tuple[Array, Array]:
    """Bytes as int8, with their int32 zero point: XLA's CPU has a fast product for those alone."""
    offset = xp.zeros((), _INT32) if zero_point is None else zero_point.astype(_INT32)
    return ((x ^ np.uint8(128)).astype(_INT8), offset - 128) if x.dtype == _UINT8 else (x, offset)


def _product(x: Array, y: Array, x_zero: Array | None, y_zero: Array | None) -> Array:
    """(x - x_zero) @ (y - y_zero) for matrices, whose zero points broadcast as a column and as a row."""
    if not {x.dtype, y.dtype} <= {_INT8, _UINT8}:
        return xp.matmul(_centered(x, x_zero), _centered(y, y_zero))
    (x, x_zero), (y, y_zero), depth = _signed(x, x_zero), _signed(y, y_zero), x.shape[-1]
    # A row of ones sums the columns of y in the same pass, which is far quicker than a reduction of its own.
    x = xp.concatenate([x, xp.ones((*x.shape[:-2], 1, depth), _INT8)], -2)
    sums = xp.matmul(x, y, preferred_element_type=_INT32)
    # To reduce the rows of x, XLA would first write them out as int32.
    rows = xp.matmul(x, xp.ones((depth, 1), _INT8), preferred_element_type=_INT32)[..., :-1, :] - depth * x_zero
    return sums[..., :-1, :] - x_zero * sums[..., -1:, :] - rows * y_zero


def _per_row(values: Array) -> Array:
    return values.reshape(()) if values.size == 1 else values[:, None] if values.ndim == 1 else values


@op()
def integer_matmul(x: Other, y: Other, x_zero_point: Other | None = None, y_zero_point: Other | None = None) -> Array:
    """(x - x_zero_point) @ (y - y_zero_point), exactly, as int32. Codes that are floats give float32.

    There is one zero point in all, or for each row of x and for each column of y.
    """
    need_rank(x, 1)
    need_rank(y, 1)
    left, right = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    depth, other = left.shape[-1], right.shape[-2]
    if reason := f"{depth} != {other}" if depth != other else clash(x.shape[:-2], y.shape[:-2]):
        raise shape_problem(f"cannot multiply {{}} by {{}}: {reason}", x, y)
    x_zero = None if x_zero_point is None else _per_row(x_zero_point)
    y_zero = y_zero_point.reshape(()) if y_zero_point is not None and y_zero_point.size == 1 else y_zero_point
    for zero, line in ((x_zero, left[..., :1]), (y_zero, right[..., :1, :])):
        if zero is not None and zero.ndim:
            stretches_to(zero, line)
    if right.ndim == 2 and (x_zero is None or x_zero.ndim == 0):  # one large product, and not a batch of them
        flat = _product(left.reshape(math.prod(left.shape[:-1]), depth), right, x_zero, y_zero)
        sums = flat.reshape(*left.shape[:-1], right.shape[1])
    else:
        sums = _product(left, right, x_zero, y_zero)
    return xp.squeeze(sums, (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1))


@op()
def integer_conv(
    x: Other,
    weights: Other,
    x_zero_point: Other | None = None,
    weights_zero_point: Other | None = None,
    bias: Other | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: SidedPadding = (0,),
    groups: int = 1,
) -> Array:
    """`conv_nd` of codes less their zero points, exactly, as int32. The weights may have one for each filter."""
    need_filters(x, weights, groups)
    sizes, kernel, filters = x.shape[2:], weights.shape[2:], len(weights) // groups
    window = window_on(sizes, kernel, stride, dilation, padding)
    counts, rank, depth = need_fit(x, window), len(sizes), weights.shape[1] * math.prod(kernel)
    x_zero = xp.zeros((), x.dtype) if x_zero_point is None else lone(x_zero_point, "zero point").astype(x.dtype)
    w_zero = None if weights_zero_point is None else spread(weights_zero_point, weights, 0)
    w_zero = w_zero.reshape(groups, 1, filters) if w_zero is not None and w_zero.ndim else w_zero
    # XLA's integer convolution is some twenty times slower on CPU than a product with the image's patches.
    patches = xp.pad(xp.moveaxis(x, 1, -1), ((0, 0), *window.pads(sizes), (0, 0)), constant_values=x_zero)
    places = [
        xp.expand_dims(cells.T, [each for each in range(2 * rank) if each % rank != axis])
        for axis, cells in enumerate(window.cells(sizes))
    ]
    patches = patches.at[:, *places].get(mode="promise_in_bounds")
    patches = patches.reshape(len(x) * math.prod(counts), math.prod(kernel), groups, weights.shape[1])
    taps = xp.moveaxis(weights.reshape(groups, filters, weights.shape[1], math.prod(kernel)), (1, 3), (3, 1))
    if weights.shape[1] == 1 < groups:  # depthwise: the products would be too thin to gain from
        sums = (_centered(patches, x_zero) * _centered(taps[:, :, 0], w_zero).swapaxes(0, 1)).sum(1, _INT32)
    else:
        rows = xp.moveaxis(patches, 2, 0).reshape(groups, len(patches), depth)
        sums = _product(rows, taps.reshape(groups, depth, filters), x_zero, w_zero).swapaxes(0, 1)
    return add_channel_bias(xp.moveaxis(sums.reshape(len(x), *counts, len(weights)), -1, 1), bias)


@op()
def rescale_sums(
    sums: Other,
    x_scale: Float,
    y_scale: Float,
    scale: Float | None = None,
    zero_point: Other | None = None,
    *,
    axis: int = -1,
    alpha: float = 1.0,
) -> Array:
    """The sums of products of codes as floats, times `alpha`; or, given a `scale`, as codes again.

    `x_scale` may have an entry for each row, and `y_scale` for each slice along `axis`.
    """
    y_scale = spread(y_scale, sums, axis) if y_scale.ndim == 1 or y_scale.size == 1 else y_scale
    factor = alpha * widened(_per_row(x_scale)) * widened(y_scale)
    stretches_to(factor, sums)
    if scale is None:
        return (sums.astype(factor.dtype) * factor).astype(x_scale.dtype)
    steps = sums.astype(factor.dtype) * true_divide(factor, widened(_per_row(scale)))
    return _codes(steps, None, _UINT8) if zero_point is None else _codes(steps, _per_row(zero_point), zero_point.dtype)
