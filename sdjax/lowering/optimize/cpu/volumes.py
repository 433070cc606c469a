"""3-D convolutions and pools as 2-D ones, which have native kernels. The planes of a volume become a batch."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.lowering.optimize import native
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.primitives import CONVOLUTION, PER_AXIS, POOLS, Convolution, channels_last, is_float32
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

_MOST_SLICES = 16  # of a volume, each of which is a copy


def split_into_planes(trace: Trace, job: Job) -> Trace:
    has_volumes = any(each.primitive.name == CONVOLUTION and each.invars[0].aval.ndim == 5 for each in trace.equations)
    return rewrite(trace, job, _rule, CONVOLUTION, *POOLS) if has_volumes and native.is_enabled(job) else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    if equation.invars[0].aval.ndim != 5:
        return None
    if equation.primitive.name != CONVOLUTION:
        return _pool(edit, equation)
    conv = Convolution.of(equation)
    if conv is None or (conv.kernel[0] if conv.groups > 1 else min(conv.kernel[0], conv.sizes[0])) > _MOST_SLICES:
        return None
    edit.note("3-D as 2-D")
    return edit.emit(_convolve_planes, *equation.invars, conv=conv)


def _convolve_planes(x: Any, w: Any, conv: Convolution) -> Any:
    shape = (len(x), *conv.sizes, w.shape[-1])

    def convolve(images: Any, filters: Any, axes: tuple[int, int]) -> Any:
        fields: Any = conv.strides, conv.padding, conv.spacing, conv.dilation
        strides, padding, spacing, dilation = ([each[n] for n in axes] for each in fields)
        y = lax.conv_general_dilated(
            images,
            filters,
            strides,
            padding,
            spacing,
            dilation,
            channels_last(4),
            conv.groups,
            precision=conv.precision,
        )
        return y.reshape(shape)

    if {*conv.kernel[1:], *conv.strides[1:], *conv.spacing[1:]} == {1} and not np.any(conv.padding[1:]):
        return convolve(x.reshape(*x.shape[:2], -1, x.shape[-1]), w[:, 0], (0, 1))  # each plane is one line
    if any(margins := (*conv.padding[0], conv.spacing[0] - 1)):
        x = lax.pad(x, np.float32(0), [(0, 0, 0), margins, *[(0, 0, 0)] * 3])

    def slices(count: int, spacing: int, length: int, step: int) -> list[Any]:
        starts = range(0, count * spacing, spacing)
        return [lax.slice_in_dim(x, start, start + (length - 1) * step + 1, step, 1) for start in starts]

    taps, windows = (conv.kernel[0], conv.dilation[0]), (conv.sizes[0], conv.strides[0])
    if conv.groups > 1:
        terms = (convolve(lax.collapse(tap, 0, 2), w[n], (1, 2)) for n, tap in enumerate(slices(*taps, *windows)))
        return functools.reduce(lax.add, terms)
    # The planes that one window reads become channels.
    if taps[0] <= _MOST_SLICES:
        stacked = lax.concatenate(slices(*taps, *windows), 4)
    else:  # as in the gradient for the weights
        stacked = lax.concatenate([jnp.moveaxis(each, 1, 3) for each in slices(*windows, *taps)], 1)
    images = stacked.reshape(len(x) * windows[0], *x.shape[2:4], -1)
    return convolve(images, lax.collapse(jnp.moveaxis(w, 0, 2), 2, 4), (1, 2))


def _pool(edit: Editor, equation: Equation) -> Atom | None:
    """Pools each plane, and then along the depth."""
    (x,), (y,), params, names = equation.invars, equation.outvars, equation.params, PER_AXIS[equation.primitive.name]

    def is_pooled(axis: int) -> bool:
        return [np.ravel(params[name][axis]).tolist() for name in names] != [[1], [1], [0, 0], [1], [1]]

    if not is_float32(equation) or is_pooled(0) or is_pooled(4):
        return None
    if any(is_pooled(axis) and params["window_dimensions"][axis] == 1 for axis in (1, 2, 3)):
        return None  # it would leave a window of one cell, in which older JAX's maximum loses a NaN
    edit.note("3-D as 2-D")
    (batch, depth, *plane, channels), (_, new_depth, *new_plane, _) = x.aval.shape, y.aval.shape
    area = math.prod(new_plane)
    for axes, before, after in (
        ((0, 2, 3, 4), (batch * depth, *plane), (batch * depth, *new_plane)),
        ((0, 1, 4, 4), (batch, depth, area), (batch, new_depth, area)),
    ):
        if any(map(is_pooled, axes)):
            images = edit.emit(lax.reshape, x, new_sizes=(*before, channels))
            window = {name: tuple(params[name][axis] for axis in axes) for name in names}
            x = edit.clone(equation, [images], (*after, channels), **window)
    return edit.emit(lax.reshape, x, new_sizes=y.aval.shape)
