"""Resizing a tensor along any of its axes.

Sample positions are computed on the host, in float32 as ONNX Runtime and PyTorch do it: another rounding would pick
other neighbours at ties.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from sdjax.ir.dtypes import FLOAT32, FLOAT64, HostArray, is_float
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import available, widened, xp
from sdjax.ops.geometry import need_sizes, some_axes
from sdjax.ops.image.filters import as_resize, cubic_kernel
from sdjax.ops.problems import Problem, dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Axes, Ints, Static, Tensor

Floats: TypeAlias = tuple[float, ...]
Alignment: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "legacy"]


class _AxisResize(NamedTuple):
    """How one axis is resized."""

    axis: int
    old: int
    new: int
    scale: float
    start: float
    end: float


def _targets(old: Ints, scales: Floats | None, sizes: Ints | None, aspect: str) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(old):
        raise Problem(ArgumentError, f"needs either scales or sizes for its {len(old)} axes, not {scales} and {sizes}")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise Problem(ArgumentError, f"needs finite scales above 0, not {scales}")
        return [(int(np.float32(n) * np.float32(scale)), scale) for n, scale in zip(old, scales, strict=True)]
    need_sizes(sizes := sizes or ())
    ratios = [size / n if n else 1.0 for n, size in zip(old, sizes, strict=True)]
    if aspect == "stretch":
        return list(zip(sizes, ratios, strict=True))
    common = min(ratios) if aspect == "not_larger" else max(ratios)
    return [(int(np.float32(common) * np.float32(n) + 0.5), common) for n in old]


def _sources(stretch: _AxisResize, alignment: Alignment, dtype: Any) -> HostArray:
    """The input coordinate of each output element."""
    _, old, new, *numbers = stretch
    (scale, start, end), steps = np.array(numbers, dtype), np.arange(new, dtype=dtype)
    if alignment == "tf_crop_and_resize":
        if new == 1:
            return np.full(1, 0.5 * (start + end) * (old - 1), dtype)
        return start * (old - 1) + steps * (end - start) * (old - 1) / (new - 1)
    if alignment == "align_corners":
        return steps * (old - 1) / max(new - 1, 1)
    if alignment == "asymmetric" or (alignment == "pytorch_half_pixel" and new == 1):
        return steps / scale
    if alignment == "half_pixel_symmetric":
        # The middle lies on a whole position, so the nearest element depends on rounding where ONNX Runtime does.
        offset = old / 2 * (1 - new / (scale * old))
        return (offset + (steps.astype(np.float64) + 0.5) / scale - 0.5).astype(dtype)
    return (steps + 0.5) / scale - (0 if alignment == "tf_half_pixel_for_nn" else 0.5)


def _nearest(x: Array, stretch: _AxisResize, sources: HostArray, rounding: Rounding) -> Array:
    below = np.floor(sources)
    up = {
        "round_prefer_floor": sources - below > 0.5,
        "round_prefer_ceil": sources - below >= 0.5,
        "floor": False,
        "ceil": sources > below,
        "legacy": (sources > below) & (stretch.scale < 1),
    }[rounding]
    picks, times = np.clip(below + up, 0, stretch.old - 1).astype(np.int32), stretch.new // stretch.old
    if np.array_equal(picks, np.arange(stretch.old).repeat(times)):  # a broadcast is much faster than a gather
        return xp.repeat(x, times, stretch.axis)
    return xp.take(x, picks, stretch.axis, mode="clip")


def _taps(
    stretch: _AxisResize, sources: HostArray, cubic_a: float | None, antialias: bool, exclude_outside: bool
) -> tuple[HostArray, HostArray]:
    """The input indices and the weights that each output element sums over: both [new, taps]."""
    squeeze = min(stretch.scale, 1.0) if antialias else 1.0
    radius = math.ceil((1 if cubic_a is None else 2) / squeeze)
    centres = sources.astype(np.float64)[:, None]
    places = np.floor(centres) + np.arange(1 - radius, radius + 1)
    distances = np.abs(places - centres) * squeeze
    weights = np.maximum(1 - distances, 0) if cubic_a is None else cubic_kernel(distances, cubic_a)
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < stretch.old))
    totals = weights.sum(1, keepdims=True)
    # A zero-weight tap reads the same element as the heaviest tap, so that a neighbour's NaN cannot leak in.
    places = np.where(weights == 0, np.take_along_axis(places, weights.argmax(1)[:, None], 1), places)
    return np.clip(places, 0, stretch.old - 1).astype(np.int32), weights / np.where(totals == 0, 1, totals)


def _blend(x: Array, axis: int, places: HostArray, weights: HostArray) -> Array:
    before, after = (1,) * axis, (1,) * (x.ndim - axis - 1)
    shares = xp.asarray(weights.astype(x.dtype))
    if places.shape[1] > 4:
        total = xp.sum(xp.take(x, places, axis, mode="clip") * shares.reshape(*before, *places.shape, *after), axis + 1)
    else:
        first, *rest = (
            xp.take(x, column, axis, mode="clip") * shares[:, tap].reshape(*before, -1, *after)
            for tap, column in enumerate(places.T)
        )
        total = sum(rest, first)
    return as_resize(total, x, axis, places.T.copy(), weights.T.astype(x.dtype, "C"))


@op()
def resample(
    x: Tensor,
    scales: Static[Floats | None] = None,
    sizes: Static[Ints | None] = None,
    region: Static[Floats | None] = None,
    *,
    axes: Axes = None,
    method: Literal["nearest", "linear", "cubic"] = "nearest",
    alignment: Alignment = "half_pixel",
    rounding: Rounding = "round_prefer_floor",
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    antialias: bool = False,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    fill: float = 0.0,
) -> Array:
    """x resized along `axes` by `scales` or to `sizes`, as ONNX's Resize defines it. Integer results are rounded.

    "tf_crop_and_resize" reads the `region`, which is all starts and then all ends from 0 to 1, and gives `fill`
    outside x. The "legacy" rounding is down when an axis grows and up when it shrinks.
    """
    axes = some_axes(x, axes)
    count, cropping = len(axes), alignment == "tf_crop_and_resize"
    region = region if cropping and region else (0.0,) * count + (1.0,) * count
    if len(region) != 2 * count:
        raise Problem(ArgumentError, f"needs a start and an end for each of its {count} axes, not {region}")
    targets = _targets(tuple(x.shape[axis] for axis in axes), scales, sizes, aspect)
    stretches = [_AxisResize(a, x.shape[a], *targets[i], region[i], region[count + i]) for i, a in enumerate(axes)]
    if any(each.old == 0 < each.new for each in stretches):
        raise shape_problem("cannot make elements from an empty axis of {}", x)
    if x.size == 0 or any(each.new == 0 for each in stretches):
        grown = {each.axis: each.new for each in stretches}
        return xp.zeros([grown.get(axis, n) for axis, n in enumerate(x.shape)], x.dtype)
    if method != "nearest" and x.dtype == bool:
        raise dtype_problem("cannot interpolate the booleans of {}", x)
    result, outside = x, np.zeros((1,) * x.ndim, bool)
    if method != "nearest":
        result = (
            x.astype(FLOAT32 if x.dtype.itemsize < 4 else available(FLOAT64)) if x.dtype.kind in "iu" else widened(x)
        )
    # Shrinking first leaves less to do. The last axis is the slowest to gather along, so it grows before the others.
    for stretch in sorted(stretches, key=lambda each: (each.scale, each.axis if each.scale < 1 else -each.axis)):
        if stretch[2:] == (stretch.old, 1, 0, 1):
            continue
        sources = _sources(stretch, alignment, FLOAT64 if x.dtype == FLOAT64 and method != "nearest" else FLOAT32)
        if method == "nearest":
            result = _nearest(result, stretch, sources, rounding)
        else:
            taps = _taps(stretch, sources, cubic_a if method == "cubic" else None, antialias, exclude_outside)
            result = _blend(result, stretch.axis, *taps)
        if cropping:
            missed = (sources < 0) | (sources > stretch.old - 1)
            outside = outside | missed.reshape(-1, *(1,) * (x.ndim - stretch.axis - 1))
    if outside.any():
        result = xp.where(outside, xp.asarray(fill).astype(result.dtype), result)
    # XLA's conversion to integers saturates.
    return (xp.round(result) if is_float(result.dtype) and not is_float(x.dtype) else result).astype(x.dtype)
