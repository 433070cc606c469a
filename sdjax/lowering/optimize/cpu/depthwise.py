"""Depthwise convolutions as sums of shifted images, which XLA fuses into one vectorised loop.

Where there are native kernels, small groups first get as many inputs as outputs, which the depthwise kernel needs.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from sdjax.lowering.optimize import native
from sdjax.lowering.optimize.cpu.short_reductions import sum_slices
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.primitives import CONVOLUTION, Convolution, channels_last
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

_MOST_TAPS = 128  # beyond that, compiling takes long
_FEW_CHANNELS, _LONG_LINE = 8, 32  # fewer leave a vector partly empty, and a line of so many fills several


def even_out_groups(trace: Trace, job: Job) -> Trace:
    def rule(edit: Editor, equation: Equation) -> Atom | None:
        conv, (x, w) = Convolution.of(equation), equation.invars
        if conv is None or conv.groups < _FEW_CHANNELS or len(conv.kernel) > 2:
            return None
        fewer, more = sorted((w.aval.shape[-2], w.aval.shape[-1] // conv.groups))
        if fewer > 2 or more % fewer or not fewer < more < _FEW_CHANNELS:
            return None
        edit.note("groups evened out")
        return edit.emit(_in_even_groups, x, w, conv=conv)

    is_grouped = any(each.params.get("feature_group_count", 1) > 1 for each in trace.equations)
    return rewrite(trace, job, rule, CONVOLUTION) if is_grouped and native.is_enabled(job) else trace


def _in_even_groups(x: Any, w: Any, conv: Convolution) -> Any:
    def convolve(x: Any, w: Any) -> Any:
        geometry = conv.strides, conv.padding, conv.spacing, conv.dilation, channels_last(x.ndim)
        return lax.conv_general_dilated(x, w, *geometry, x.shape[-1] // w.shape[-2], precision=conv.precision)

    inputs, outputs, pixels = w.shape[-2], w.shape[-1] // conv.groups, x.shape[:-1]
    if inputs < outputs:  # a channel multiplier: each group's inputs are repeated
        repeated = jnp.broadcast_to(x.reshape(-1, 1, inputs), (x.size // inputs, outputs // inputs, inputs))
        return convolve(repeated.reshape(*pixels, -1), w)
    parts = jnp.moveaxis(w.reshape(*conv.kernel, inputs // outputs, outputs, conv.groups, outputs), -4, -2)
    y = convolve(x, parts.reshape(*conv.kernel, outputs, -1))
    return sum_slices(y.reshape(-1, inputs // outputs, outputs), 1).reshape(*y.shape[:-1], -1)


def unroll_depthwise(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, CONVOLUTION)


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    conv, (x, w) = Convolution.of(equation), equation.invars
    if conv is None or conv.groups == 1 or w.aval.shape[-2] != 1 or math.prod(conv.kernel) > _MOST_TAPS:
        return None
    edit.note("depthwise")
    return edit.emit(_shifted_sum, x, w, conv=conv)


def _shifted_sum(x: Any, w: Any, conv: Convolution) -> Any:
    channels = w.shape[-1]
    if channels > conv.groups:
        x = jnp.repeat(x, channels // conv.groups, -1)
    if channels >= _FEW_CHANNELS or conv.sizes[-1] < _LONG_LINE:
        return _weighted_taps(x, w.reshape(-1, 1, channels), conv)
    # As in a filter for a picture. Each channel becomes an image, so that the vectors run along its lines.
    planes = jnp.moveaxis(x, -1, 1).reshape(-1, *x.shape[1:-1], 1)
    y = _weighted_taps(planes, jnp.tile(w.reshape(-1, channels, 1), (1, len(x), 1)), conv)
    return jnp.moveaxis(lax.optimization_barrier(y).reshape(len(x), channels, *conv.sizes), 1, -1)


def _weighted_taps(x: Any, w: Any, conv: Convolution) -> Any:
    """For w of [taps, 1 or batch, channels]."""
    # Without the barriers XLA recomputes the input for each tap.
    taps = conv.taps(lax.optimization_barrier(conv.padded(x)))
    rows, count = w.reshape(-1, *[1] * (x.ndim - 2), w.shape[-1]), w.shape[1]
    terms = [lax.mul(tap, lax.slice_in_dim(rows, n * count, (n + 1) * count)) for n, tap in enumerate(taps)]
    return functools.reduce(lax.add, terms)
