"""Resizing images, which are [batch, height, width, channels] or [height, width, channels].

Each axis is resampled on its own: an output pixel is a weighted sum of a few input pixels, its taps.
"""

import functools
import math
from collections.abc import Callable
from enum import auto
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np
from jax import lax

from sdjax.ir.dtypes import FLOAT32, DType, is_float
from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import index_dtype, widened, xp
from sdjax.ops.geometry import need_rank
from sdjax.ops.image.filters import GAUSSIAN, KEYS, MITCHELL, TRIANGLE, Filter, as_resize, cubic, lanczos
from sdjax.ops.problems import Problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Ints, Ordered, Static

_CUBIC_STEPS = 1024  # Java and TensorFlow read plain bicubic weights from a table with this many rows


class ImageResizeMethod(Choice):
    """How `image_resize` weighs pixels. A string may leave out the prefix ("bilinear") or be Java's name."""

    RESIZE_BILINEAR = auto()
    RESIZE_NEAREST = auto()
    RESIZE_BICUBIC = auto()  # Keys' cubic with a = -0.5
    RESIZE_AREA = auto()
    RESIZE_GAUSSIAN = auto()  # sigma 0.5, cut off at 1.5
    RESIZE_LANCZOS3 = auto()
    RESIZE_LANCZOS5 = auto()
    RESIZE_MITCHELLCUBIC = auto()  # Mitchell and Netravali's cubic with B = C = 1/3

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = "RESIZE_" + str(value).upper().removeprefix("RESIZE").removeprefix("_")
        return super()._missing_(name if name in cls.__members__ else value)


_TABLED_KEYS = KEYS._replace(steps=_CUBIC_STEPS)
_LEGACY_KEYS = Filter(2, cubic(0, 0.75), _CUBIC_STEPS, repeats_edge=True)
_KERNELS = {
    ImageResizeMethod.RESIZE_BILINEAR: TRIANGLE,
    ImageResizeMethod.RESIZE_BICUBIC: KEYS,
    ImageResizeMethod.RESIZE_GAUSSIAN: GAUSSIAN,
    ImageResizeMethod.RESIZE_LANCZOS3: lanczos(3),
    ImageResizeMethod.RESIZE_LANCZOS5: lanczos(5),
    ImageResizeMethod.RESIZE_MITCHELLCUBIC: MITCHELL,
}


class _Grid(NamedTuple):
    """The `target` output pixels of an axis of `source` pixels. Pixel i lies at (start + i * step) / unit."""

    source: int
    target: int
    start: int
    step: int
    unit: int

    def positions(self) -> tuple[Array, Array]:
        """Each position exactly, as the input pixel at or before it and a remainder in units."""
        i = xp.arange(self.target, dtype=index_dtype())
        # A product may overflow 32 bits, but it wraps, so its small difference from an estimate is right.
        estimate = (i.astype(FLOAT32) * (self.step / self.unit)).astype(i.dtype)
        correction, rest = xp.divmod(self.start + i * self.step - estimate * self.unit, self.unit)
        return estimate + correction, rest


def need_image_size(x: Array, size: Ints) -> None:
    """Check that both x and `size` have a height and a width."""
    need_rank(x, 3, 4)
    if len(size) != 2 or min(size) < 1:
        raise shape_problem(f"needs a positive height and width as its size, not {size}")
    if 0 in x.shape[-3:-1]:
        raise shape_problem("cannot sample {}, whose height or width is 0", x)


def interpolated_dtype(x: Array) -> DType:
    """The dtype of values that are interpolated between those of x."""
    return x.dtype if is_float(x.dtype) else FLOAT32


def as_floats(x: Array) -> Array:
    """x in the dtype that it is interpolated in."""
    return widened(x.astype(interpolated_dtype(x)))


def _grids(x: Array, size: Ints, align_corners: bool, half_pixel_centers: bool) -> dict[int, _Grid]:
    """The grids for the height and the width, by axis."""
    need_image_size(x, size)
    if align_corners and half_pixel_centers:
        raise Problem(ArgumentError, "cannot have both align_corners and half_pixel_centers")
    grids = {}
    for axis, count in enumerate(size, x.ndim - 3):
        source = x.shape[axis]
        if half_pixel_centers:
            grids[axis] = _Grid(source, count, source - count, 2 * source, 2 * count)
        elif align_corners and count > 1 and source > 1:
            grids[axis] = _Grid(source, count, 0, source - 1, count - 1)
        else:
            grids[axis] = _Grid(source, count, 0, source, count)
    return grids


def _kernel_taps(grid: _Grid, dtype: DType, *, kernel: Filter, antialias: bool = False) -> tuple[Array, Array]:
    (pixel, rest), unit = grid.positions(), grid.unit
    if kernel.steps:
        rest, unit = xp.round(rest.astype(dtype) * (kernel.steps / unit)).astype(rest.dtype), kernel.steps
    width = max(grid.step, unit) if antialias else unit
    reach = math.ceil(kernel.radius * width / unit)
    offsets = xp.arange(1 - reach, reach + 1, dtype=pixel.dtype)[:, None]
    taps, distances = pixel + offsets, abs(offsets * unit - rest)
    used = distances < math.ceil(kernel.radius * width)
    if not kernel.repeats_edge:
        used &= (taps >= 0) & (taps < grid.source)
    return taps, xp.where(used, kernel.weigh(distances.astype(dtype) / width), 0)


def _area_taps(grid: _Grid, dtype: DType) -> tuple[Array, Array]:
    pixel, rest = grid.positions()
    offsets = xp.arange(math.ceil(grid.step / grid.unit) + 1, dtype=pixel.dtype)[:, None]
    overlaps = xp.minimum((offsets + 1) * grid.unit, rest + grid.step) - xp.maximum(offsets * grid.unit, rest)
    return pixel + offsets, xp.maximum(overlaps, 0).astype(dtype)


def _blend(x: Array, axis: int, taps: Array, weights: Array) -> Array:
    """The weighted means of pixels along an axis. `taps` and `weights` are [taps, output pixels]."""
    # A zero-weight tap reads a 0 from beyond the edge, so that it cannot propagate a NaN.
    taps = xp.where(weights == 0, x.shape[axis], xp.clip(taps, 0, x.shape[axis] - 1))
    weights = weights / weights.sum(0)

    def add(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        return total + xp.take(x, tap[0], axis, mode="fill", fill_value=0) * tap[1], None

    zeros = xp.zeros((*x.shape[:axis], taps.shape[1], *x.shape[axis + 1 :]), x.dtype)
    total = lax.scan(add, zeros, (taps, xp.expand_dims(weights, tuple(range(2, x.ndim - axis + 1)))), unroll=4)[0]
    return as_resize(total, x, axis, taps, weights)


def _resample(x: Array, grids: dict[int, _Grid], find_taps: Callable[[_Grid, DType], tuple[Array, Array]]) -> Array:
    dtype, x = interpolated_dtype(x), as_floats(x)
    for axis, grid in grids.items():
        x = _blend(x, axis, *find_taps(grid, x.dtype))
    return x.astype(dtype)


@op("op")
def resize_bilinear(
    x: Ordered, size: Static[Ints], align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Channels-last images at `size`, (height, width), by linear interpolation. Integers give float32.

    Output pixel i reads position i * in / out. With `align_corners` that is i * (in - 1) / (out - 1), and with
    `half_pixel_centers` (i + 0.5) * in / out - 0.5.
    """
    grids = _grids(x, size, align_corners, half_pixel_centers)
    return _resample(x, grids, functools.partial(_kernel_taps, kernel=TRIANGLE))


@op("op")
def resize_bicubic(
    x: Ordered, size: Static[Ints], align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Like `resize_bilinear` with Keys' cubic, at positions that are rounded to 1/1024 of a pixel.

    Its coefficient is -0.75 and the edge repeats. With `half_pixel_centers` it is -0.5, and only pixels within the
    image count.
    """
    grids = _grids(x, size, align_corners, half_pixel_centers)
    kernel = _TABLED_KEYS if half_pixel_centers else _LEGACY_KEYS
    return _resample(x, grids, functools.partial(_kernel_taps, kernel=kernel))


@op("op")
def resize_area(x: Ordered, size: Static[Ints], align_corners: bool = False) -> Array:
    """Channels-last images at `size`, each pixel the mean of the area that it covers. Integers give float32.

    A pixel is in / out input pixels wide, or (in - 1) / (out - 1) with `align_corners`.
    """
    return _resample(x, _grids(x, size, align_corners, half_pixel_centers=False), _area_taps)


@op("op")
def resize_nearest_neighbor(
    x: Ordered, size: Static[Ints], align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Channels-last images at `size`, in their own dtype. Output pixel i copies pixel floor(i * in / out).

    With `align_corners` that is round(i * (in - 1) / (out - 1)), and with `half_pixel_centers`
    floor((i + 0.5) * in / out).
    """
    for axis, grid in _grids(x, size, align_corners, half_pixel_centers).items():
        # In float32, so that a position on a pixel's border falls to the side that it does in Java and TensorFlow.
        centres = xp.arange(grid.target, dtype=FLOAT32) + (0.5 if half_pixel_centers else 0)
        positions = centres * (np.float32(grid.step) / np.float32(grid.unit))
        pixels = lax.round(positions) if align_corners else xp.floor(positions)
        x = xp.take(x, pixels.astype(index_dtype()), axis, mode="clip")
    return x


@op("image", "op")
def image_resize(
    x: Ordered,
    size: Static[Ints],
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    method: ImageResizeMethod = ImageResizeMethod.RESIZE_BILINEAR,
) -> Array:
    """Images, [batch, height, width, channels] or one alone, at `size`, (height, width), with half-pixel centres.

    `method` is "bilinear", "nearest", "bicubic", "area", "gaussian", "lanczos3", "lanczos5" or "mitchellcubic".
    Integers give float32, except with "nearest". `preserve_aspect_ratio` takes the largest size that fits within
    `size`. `antialias` widens the kernel along an axis that shrinks; it does not affect "nearest" and "area".
    """
    need_image_size(x, size)
    if preserve_aspect_ratio:
        scale = min(Fraction(new, old) for new, old in zip(size, x.shape[-3:-1], strict=True))
        size = tuple(max(round(old * scale), 1) for old in x.shape[-3:-1])
    if method is ImageResizeMethod.RESIZE_NEAREST:
        return resize_nearest_neighbor(x, size, half_pixel_centers=True)
    if method is ImageResizeMethod.RESIZE_AREA:
        return resize_area(x, size)
    kernel = _TABLED_KEYS if method is ImageResizeMethod.RESIZE_BICUBIC and not antialias else _KERNELS[method]
    grids = _grids(x, size, align_corners=False, half_pixel_centers=True)
    return _resample(x, grids, functools.partial(_kernel_taps, kernel=kernel, antialias=antialias))
