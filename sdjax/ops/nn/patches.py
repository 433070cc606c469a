"""Ops that extract sliding-window patches."""

import functools
import math

from jax import lax

from sdjax.kernels.native.hints import is_hinting
from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import need_rank
from sdjax.ops.nn.windows import (
    DataFormat,
    Layout,
    Margins,
    Padding,
    PaddingMode,
    Window,
    layout_of,
    per_axis,
    window_of,
    window_on,
)
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Number, Static, Tensor

_MOST_OVERLAPS = 16  # each is a term to compile


def _cells(x: Array, layout: Layout, window: Window, fill: float = 0) -> Array:
    """`x` with each spatial axis replaced by two: the place in the window, and the window."""
    result = xp.pad(x, layout.spread(window.fitted(x, layout), (0, 0)), constant_values=xp.asarray(fill, x.dtype))
    for axis, cells in reversed(list(zip(layout.spatial, window.cells(layout.sizes(x.shape)), strict=True))):
        result = xp.take(result, cells, axis, mode="clip")
    return result


def _patches(x: Array, window: Window, fill: float = 0) -> Array:
    """The windows of an NHWC image, as [N, oH, oW, kH * kW, C]."""
    cells = _cells(x, layout_of(x, DataFormat.NHWC, 2), window, fill).transpose(0, 2, 4, 1, 3, 5)
    return cells.reshape(*cells.shape[:3], math.prod(window.kernel), x.shape[3])


@op("cnn", "op")
def im2col(
    x: Tensor, kernel: Ints, *, stride: Ints = (1,), dilation: Ints = (1,), padding: Padding = PaddingMode.VALID
) -> Array:
    """The windows of x [N, C, H, W] as [N, C, kH, kW, oH, oW]. They are placed as in `conv2d`, and padding is zeros."""
    return xp.swapaxes(
        _cells(x, layout_of(x, DataFormat.NCHW, 2), window_of(2, kernel, stride, dilation, padding)), 3, 4
    )


def _overlap_add(sizes: Ints, x: Array, window: Window) -> Array:
    """The windows x [batch, channels, *kernel, *windows], summed into an image [batch, channels, *sizes]."""
    wide = widened(x)
    if is_hinting() and x.size and max(_overlaps(window)) <= _MOST_OVERLAPS:
        return _shifted_sum(sizes, wide, window).astype(x.dtype)
    cells = xp.zeros((*x.shape[:2], *sizes), wide.dtype).at[:, :, *window.cell_grids(sizes)]
    return cells.add(wide, mode="drop", wrap_negative_indices=False).astype(x.dtype)


def _overlaps(window: Window) -> list[int]:
    """For each axis, how many strides a window covers."""
    return [-(-reach // stride) for reach, stride in zip(window.reach, window.stride, strict=True)]


def _shifted_sum(sizes: Ints, x: Array, window: Window) -> Array:
    """`_overlap_add` without a scatter, which takes 20 times as long on a CPU. Windows are cut into whole strides."""
    rank = len(sizes)

    def padded(x: Array, axis: int, before: int, after: int, between: int = 0) -> Array:
        return lax.pad(
            x,
            xp.zeros((), x.dtype),
            [(0, 0, 0)] * axis + [(before, after, between)] + [(0, 0, 0)] * (x.ndim - axis - 1),
        )

    for axis, (count, stride) in enumerate(zip(_overlaps(window), window.stride, strict=True)):
        x = padded(x, 2 + axis, 0, count * stride - window.reach[axis], window.dilation[axis] - 1)
        pieces = enumerate(xp.split(x, count, 2 + axis))
        x = functools.reduce(lax.add, (padded(piece, 2 + rank + axis, n, count - 1 - n) for n, piece in pieces))
    lengths = [x.shape[2 + axis] * x.shape[2 + rank + axis] for axis in range(rank)]
    x = x.transpose(0, 1, *(each for axis in range(2, 2 + rank) for each in (rank + axis, axis)))
    x = x.reshape(*x.shape[:2], *lengths)
    for axis, (before, _) in enumerate(window.pads(sizes)):
        x = padded(x, 2 + axis, -before, sizes[axis] + before - lengths[axis])
    return x


@op("cnn", "op")
def col2im(
    x: Number,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    image_size: Static[Ints | None] = None,
) -> Array:
    """The transpose of `im2col`: the windows [N, C, kH, kW, oH, oW] summed into an image [N, C, H, W].

    `image_size` is (H, W), by default the sizes that `deconv2d` would give.
    """
    need_rank(x, 6, 6)
    window, counts = window_of(2, x.shape[2:4], stride, dilation, padding), x.shape[4:]
    sizes = window.source_sizes(counts) if image_size is None else per_axis(image_size, 2, "image_size")
    window.need_source(x, counts, sizes)
    return _overlap_add(sizes, x, window)


@op()
def col2im_nd(
    x: Number,
    image_size: Static[Ints],
    kernel: Static[Ints],
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Margins = (0,),
) -> Array:
    """The windows in x [batch, channels * cells of the kernel, windows] summed into an image [batch, channels, ...]."""
    need_rank(x, 3, 3)
    per_axis(image_size, max(len(image_size), 1), "image_size")
    window = window_on(image_size, kernel, stride, dilation, padding)
    counts, (channels, rest) = window.counts(image_size), divmod(x.shape[1], math.prod(window.kernel))
    if rest or x.shape[2] != math.prod(counts):
        raise shape_problem(f"cannot read the {x.shape[1:]} of {{}} as {counts} windows of {window.kernel}", x)
    return _overlap_add(image_size, x.reshape(len(x), channels, *window.kernel, *counts), window)


@op("cnn", "image", "op")
def extract_image_patches(
    x: Tensor, kernel: Ints, stride: Ints = (1,), dilation: Ints = (1,), padding: Padding = PaddingMode.VALID
) -> Array:
    """The windows of x [N, H, W, C] as [N, oH, oW, kH * kW * C]. They are placed as in `conv2d`, with zero padding."""
    patches = _patches(x, window_of(2, kernel, stride, dilation, padding))
    return patches.reshape(*patches.shape[:3], math.prod(patches.shape[3:]))


@op("cnn", "op")
def dilation2d(
    x: Float, weights: Float, stride: Ints = (1,), dilation: Ints = (1,), padding: Padding = PaddingMode.VALID
) -> Array:
    """Grey-scale dilation: the maximum of x [N, H, W, C] plus weights [kH, kW, C] over each window.

    Windows are placed as in `conv2d`. Padding is ignored, and the gradient goes to the first of equal maxima.
    """
    need_rank(x, 4, 4)
    need_rank(weights, 3, 3)
    if x.shape[3] != weights.shape[2]:
        raise shape_problem(f"cannot dilate {{}} with {{}}: {x.shape[3]} channels != {weights.shape[2]}", x, weights)
    patches = _patches(x, window_of(2, weights.shape[:2], stride, dilation, padding), -math.inf)
    sums = patches + weights.reshape(patches.shape[3:])
    return xp.take_along_axis(sums, xp.argmax(sums, 3, keepdims=True), 3, mode="clip").squeeze(3)
