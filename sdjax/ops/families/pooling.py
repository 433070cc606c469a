"""Pooling: reductions over sliding windows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import ArgumentError
from sdjax.kernels.derivatives import sealed
from sdjax.ops.context import index_dtype, widened
from sdjax.ops.geometry import one_axis
from sdjax.ops.problems import Problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Real
from sdjax.ops.windows import DataFormat, Layout, Padding, PaddingMode, Pairs, Window, layout_of, window_of

_NOWHERE = np.int32(np.iinfo(np.int32).max)  # the position of padding, which so loses every tie


class _Pool(NamedTuple):
    """A window on images of a certain shape."""

    layout: Layout
    window: Window
    pads: Pairs

    def reduce(self, operands: Any, identity: Any, combine: Any) -> Any:
        spread, window = self.layout.spread, self.window
        kernel, stride, dilation = (spread(each, 1) for each in (window.kernel, window.stride, window.dilation))
        return lax.reduce_window(operands, identity, combine, kernel, stride, spread(self.pads, (0, 0)), None, dilation)

    def sum(self, x: Array) -> Array:
        return self.reduce(x, np.zeros((), x.dtype), lax.add)


def _pool(
    x: Array, dimensions: int, kernel: Ints, stride: Ints, dilation: Ints, padding: Padding, data_format: DataFormat
) -> _Pool:
    layout, window = layout_of(x, data_format, dimensions), window_of(dimensions, kernel, stride, dilation, padding)
    return _Pool(layout, window, window.fitted(x, layout))


def _lowest(x: Array) -> Any:
    return np.array(-np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min, x.dtype)


def _winners(x: Array, pool: _Pool) -> Array:
    """The flat spatial position of each window's first maximum, or of its first NaN."""

    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, at_a), (b, at_b) = one, other
        above, below = (a > b) | (jnp.isnan(a) & ~jnp.isnan(b)), (b > a) | (jnp.isnan(b) & ~jnp.isnan(a))
        first = above | (~below & (at_a < at_b))
        return lax.select(first, a, b), lax.select(first, at_a, at_b)

    sizes = pool.layout.sizes(x.shape)
    positions = lax.iota(np.int32, math.prod(sizes)).reshape(pool.layout.spread(sizes, 1))
    return pool.reduce((lax.stop_gradient(x), jnp.broadcast_to(positions, x.shape)), (_lowest(x), _NOWHERE), better)[1]


# JAX's own rule has no reverse mode for dilated windows. A gather has both modes, and they agree on ties.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum(x: Array, pool: _Pool) -> Array:
    found = pool.reduce(x, _lowest(x), lax.max)
    if is_float(x.dtype) and jax.__version_info__ < (0, 12):  # which skip NaN in large inputs on CPU
        return jnp.where(pool.reduce(jnp.isnan(x), np.False_, lax.bitwise_or), np.array(np.nan, x.dtype), found)
    return found


@_maximum.defjvp
def _maximum_jvp(pool: _Pool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    winners, spatial = _winners(primals[0], pool), pool.layout.spatial
    tangent, positions = (lax.collapse(each, spatial[0], spatial[-1] + 1) for each in (tangents[0], winners))
    picked = jnp.take_along_axis(tangent, positions, spatial[0], mode="fill", fill_value=0)
    if max(pool.window.dilation) == 1:  # JAX's own rule will do, should a scan drop this one
        return _maximum(primals[0], pool), picked.reshape(winners.shape)
    return sealed(lambda x: (_maximum(x, pool),), *primals)[0], picked.reshape(winners.shape)


def _average(x: Array, pool: _Pool, count_include_pad: bool) -> Array:
    total = pool.sum(widened(x))
    if count_include_pad or not any(map(any, pool.pads)):
        return (total / math.prod(pool.window.kernel)).astype(x.dtype)
    sizes = pool.layout.sizes(x.shape)
    axes = zip(pool.window.cells(sizes), pool.pads, sizes, strict=True)
    inside = [jnp.sum((cells >= before) & (cells < before + n), 0, total.dtype) for cells, (before, _), n in axes]
    counts = functools.reduce(jnp.multiply, jnp.meshgrid(*inside, indexing="ij", sparse=True))
    return (total / jnp.maximum(counts, 1).reshape(pool.layout.spread(counts.shape, 1))).astype(x.dtype)


@op("cnn")
def max_pooling1d(
    x: Real,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCW,
) -> Array:
    """`max_pooling2d` along one axis. `padding` may also be "causal"."""
    return _maximum(x, _pool(x, 1, kernel, stride, dilation, padding, data_format))


@op("cnn", "op.maxpool2d")
def max_pooling2d(
    x: Real,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
) -> Array:
    """The maximum of each window. The stride is 1 by default, not the kernel; the window is otherwise as in `conv2d`.

    Padding is ignored, and the gradient goes to the first of equal maxima.
    """
    return _maximum(x, _pool(x, 2, kernel, stride, dilation, padding, data_format))


@op("cnn", "op.maxpool3dnew")
def max_pooling3d(
    x: Real,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCDHW,
) -> Array:
    """`max_pooling2d` along three axes."""
    return _maximum(x, _pool(x, 3, kernel, stride, dilation, padding, data_format))


@op("cnn", "op", results=2)
def max_pool_with_argmax(
    x: Real,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
) -> tuple[Array, Array]:
    """`max_pooling2d`, and the position of each first maximum in its flattened example.

    That is (c * H + h) * W + w for NCHW and (h * W + w) * C + c for NHWC, or -1 for a window of padding alone.
    """
    pool = _pool(x, 2, kernel, stride, dilation, padding, data_format)
    winners, channel = _winners(x, pool), pool.layout.channel
    cells, channels = winners.astype(index_dtype()), lax.broadcasted_iota(index_dtype(), winners.shape, channel)
    flat = channels * math.prod(x.shape[2:]) + cells if channel == 1 else cells * x.shape[channel] + channels
    return _maximum(x, pool), jnp.where(winners == _NOWHERE, -1, flat)


@op("cnn")
def avg_pooling1d(
    x: Float,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCW,
    count_include_pad: bool = False,
) -> Array:
    """`avg_pooling2d` along one axis. `padding` may also be "causal"."""
    return _average(x, _pool(x, 1, kernel, stride, dilation, padding, data_format), count_include_pad)


@op("cnn", "op.avgpool2d")
def avg_pooling2d(
    x: Float,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window. The stride is 1 by default, not the kernel; the window is otherwise as in `conv2d`.

    Padding is ignored, unless `count_include_pad` counts it as zeros.
    """
    return _average(x, _pool(x, 2, kernel, stride, dilation, padding, data_format), count_include_pad)


@op("cnn", "op.avgpool3dnew")
def avg_pooling3d(
    x: Float,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCDHW,
    count_include_pad: bool = False,
) -> Array:
    """`avg_pooling2d` along three axes."""
    return _average(x, _pool(x, 3, kernel, stride, dilation, padding, data_format), count_include_pad)


@op("op.pnormpool2d")
def pnorm_pooling2d(
    x: Float,
    kernel: Ints,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    p: float = 2.0,
) -> Array:
    """sum(abs(x) ** p) ** (1 / p) over each window, which is as in `max_pooling2d`."""
    if not 0 < p < math.inf:
        raise Problem(ArgumentError, f"needs a finite p above 0, not {p}")
    pool = _pool(x, 2, kernel, stride, dilation, padding, data_format)
    return _power(pool.sum(_power(jnp.abs(widened(x)), p)), 1 / p).astype(x.dtype)


def _power(x: Array, exponent: float) -> Array:
    """x ** exponent, with a gradient of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


@op("cnn", "op.lrn")
def local_response_normalization(
    x: Float, *, alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0, depth: int = 5, axis: int = -1
) -> Array:
    """x / (bias + alpha * sum(x ** 2)) ** beta, summing over the channels up to `depth` away on either side.

    As in TensorFlow, alpha is not divided by the window's 2 * depth + 1 channels.
    """
    if depth < 0:
        raise Problem(ArgumentError, f"needs a depth of 0 or more, not {depth}")
    axis, wide = one_axis(x, axis), widened(x)
    radii = [depth * (each == axis) for each in range(x.ndim)]
    kernel, pads = [2 * radius + 1 for radius in radii], [(radius, radius) for radius in radii]
    squares = lax.reduce_window(wide * wide, np.zeros((), wide.dtype), lax.add, kernel, (1,) * x.ndim, pads)
    return (wide * (bias + alpha * squares) ** -beta).astype(x.dtype)
