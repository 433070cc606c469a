"""Normalisation layers, and other ops with one parameter for each channel."""

import math
from typing import Literal

import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import ArgumentError
from sdjax.ops import context
from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import axes_from, need_rank, need_shape, need_split, one_axis, some_axes, stretches_to
from sdjax.ops.math.arithmetic import ratio, rounded, true_divide
from sdjax.ops.math.distances import norm2
from sdjax.ops.math.reductions import reduce_mean
from sdjax.ops.problems import Problem, dtype_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Axes, Float, FloatState, Ints, Number, OwnFloat, State, Static


def _along(parameter: Array, x: Array, axes: Ints | None, role: str) -> Array:
    """A parameter with the sizes that x has along `axes`, shaped to broadcast with x. With none, it must already."""
    if axes is None:
        stretches_to(parameter, x)
        return parameter
    spread = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    compact = tuple(x.shape[axis] for axis in sorted(axes))
    where = f"axis {axes[0]}" if len(axes) == 1 else f"the axes {axes}"
    need_shape(parameter, spread if parameter.ndim == x.ndim else compact, f"a {role} that matches {where} of x")
    return parameter.reshape(spread)


def _channel_axis(x: Array, channels_first: bool) -> Ints:
    return (one_axis(x, 1 if channels_first else -1),)


def _per_channel(parameter: Array, x: Array, role: str) -> Array:
    """A parameter for each channel, or for each element of an example, shaped to broadcast with x."""
    need_rank(x, 1)
    sizes = x.shape[1:] or (1,)
    flat = parameter.shape == (math.prod(sizes),)
    if not flat:
        need_shape(parameter, sizes if parameter.ndim > 1 else sizes[:1], f"a {role} for each channel")
    shape = sizes if flat or parameter.ndim > 1 else sizes[:1]
    return parameter.reshape((1, *shape, *(1,) * x.ndim)[: x.ndim])


def _trailing(x: Array, axes: Axes) -> Ints:
    if axes is None or len(axes) != 1:
        raise Problem(ArgumentError, f"takes one axis with trailing=True, not {axes}")
    return axes_from(x, axes[0])


def _affine(normal: Array, x: Array, axes: Ints | None, gain: Array | None, bias: Array | None) -> Array:
    """normal * gain + bias, in the dtype of x."""
    if gain is not None:
        normal *= widened(_along(gain, x, axes, "gain"))
    if bias is not None:
        normal += widened(_along(bias, x, axes, "bias"))
    return normal.astype(x.dtype)


def for_statistics(x: Array) -> Array:
    """x in float32 or wider, behind a barrier so that its mean and deviations see the same values."""
    return rounded(widened(x))


def mean_and_variance(x: Array, axes: Ints) -> tuple[Array, Array]:
    mean = reduce_mean(x, axes, keepdims=True)
    return mean, reduce_mean(xp.square(x - mean), axes, keepdims=True)


def over_root(x: Array, variance: Array, epsilon: float) -> Array:
    """x / sqrt(variance + epsilon).

    XLA fuses a multiplication by rsqrt into every consumer, along with the residual stream before it. A stack of such
    layers then takes several times as long to compile. A division is computed only once.
    """
    return true_divide(x, lax.sqrt(variance + epsilon))


def _checked(epsilon: float) -> float:
    if not epsilon >= 0:
        raise Problem(ArgumentError, f"needs an epsilon of 0 or more, not {epsilon}")
    return epsilon


def _standardized(x: Array, axes: Ints, epsilon: float) -> Array:
    x = for_statistics(x)
    if epsilon != 0:
        mean, variance = mean_and_variance(x, axes)
        return over_root(x - mean, variance, _checked(epsilon))
    # The mean of equal numbers may round away from them, so equality is detected from their range. Dividing by it
    # changes no result, and keeps the squares from overflowing or vanishing.
    fixed = lax.stop_gradient(x)
    least = xp.min(fixed, axes, keepdims=True, initial=math.inf)
    extent = xp.max(fixed, axes, keepdims=True, initial=-math.inf) - least
    flat = extent == 0
    unit = (x - least) / xp.where(flat, 1, extent)
    mean, variance = mean_and_variance(unit, axes)
    return xp.where(flat, 0, over_root(unit - mean, xp.where(flat, 1, variance), 0))


@op("nn", "op.biasadd")
def bias_add(x: Number, bias: Number, nchw: bool = False) -> Array:
    """x plus a vector along its last axis, or along axis 1 with `nchw`."""
    return x + _along(bias, x, _channel_axis(x, nchw), "bias")


@op("math", "op")
def standardize(x: Float, axis: Static[Axes] = None, *, epsilon: float = 0.0) -> Array:
    """(x - mean) / sqrt(variance + epsilon) over the given axes. The variance divides by n.

    Without an epsilon, elements that are all equal give 0, and a gradient of 0.
    """
    return _standardized(x, some_axes(x, axis), epsilon).astype(x.dtype)


@op("nn", "op")
def layer_norm(
    x: Float,
    gain: Float | None = None,
    bias: Float | None = None,
    channels_first: bool = False,
    axis: Ints | Literal["channels"] | None = "channels",
    *,
    epsilon: float = 0.0,
    trailing: bool = False,
) -> Array:
    """standardize(x, axis, epsilon) * gain + bias.

    The gain and bias are vectors along the channels: the last axis, or axis 1 with `channels_first`. By default
    that is also the axis to standardize. As in Java there is no epsilon unless you give one; PyTorch uses 1e-5.
    With `trailing`, all the axes from `axis` on are standardized, and the gain and bias broadcast to x.
    """
    channels = _channel_axis(x, channels_first)
    given = channels if isinstance(axis, str) else axis
    axes = _trailing(x, given) if trailing else some_axes(x, given)
    return _affine(_standardized(x, axes, epsilon), x, None if trailing else channels, gain, bias)


@op("nn", "op")
def rms_norm(
    x: Float, gain: Float | None = None, axis: Axes = (-1,), *, epsilon: float = 1e-5, trailing: bool = False
) -> Array:
    """x / sqrt(mean(x * x) + epsilon) * gain. The mean is over `axis`, and the gain has the sizes of those axes.

    With `trailing`, the mean is over all the axes from `axis` on, and the gain broadcasts to x.
    """
    axes, wide = _trailing(x, axis) if trailing else some_axes(x, axis), widened(x)
    normal = over_root(wide, reduce_mean(wide * wide, axes, keepdims=True), _checked(epsilon))
    return _affine(normal, x, None if trailing else axes, gain, None)


@op("nn", "op")
def group_norm(
    x: Float,
    groups: int | None,
    gain: Float | None = None,
    bias: Float | None = None,
    *,
    channels_first: bool = True,
    epsilon: float = 1e-5,
) -> Array:
    """Each example standardized within `groups` runs of neighbouring channels, times gain, plus bias.

    x is [batch, channels, ...], or [batch, ..., channels] with `channels_first=False`. The gain and bias are
    [channels]. With `groups=None` each channel is a group, which is instance normalisation.
    """
    need_rank(x, 2)
    (axis,) = _channel_axis(x, channels_first)
    if groups is None:
        spatial = tuple(each for each in range(1, x.ndim) if each != axis)
        return _affine(_standardized(x, spatial, epsilon), x, (axis,), gain, bias)
    need_split(x, x.shape[axis], groups)
    grouped = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    within = tuple(each for each in range(1, grouped.ndim) if each != axis)
    return _affine(_standardized(grouped, within, epsilon).reshape(x.shape), x, (axis,), gain, bias)


@op("nn", "op.batchnorm", assigns_with="decay")
def batch_norm(
    x: Float,
    mean: State,
    variance: State,
    gamma: Float | None = None,
    beta: Float | None = None,
    epsilon: float = 1e-5,
    axis: Ints | None = (-1,),
    *,
    decay: float | None = None,
) -> Array:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta. The four parameters have the sizes of x along `axis`.

    `axis` names the channels: 1 for NCHW. None is ONNX's layout: the parameters are for axis 1, if there is one, or
    for each element of an example. With no `decay`, the given mean and variance are always used.

    With one, they are running statistics, and must be stored tensors: make them with `sd.constant`. A training run
    then normalises by the batch's own mean and variance (which divides by n), and stores
    decay * old + (1 - decay) * batch. So a decay of 0.9 is PyTorch's momentum of 0.1.
    """
    wide, stored = widened(x), {"mean": mean, "variance": variance}

    def laid_out(parameter: Array, role: str) -> Array:
        shaped = _per_channel(parameter, x, role) if axis is None else _along(parameter, x, some_axes(x, axis), role)
        return shaped.astype(wide.dtype)

    for role, old in stored.items():
        if old.dtype.kind == "c" or (decay is not None and not is_float(old.dtype)):
            raise dtype_problem(f"needs floats as its {role}, but {{}} is {old.dtype}", old)
    centre, spread = (laid_out(old, role) for role, old in stored.items())
    if decay is not None and not 0 <= decay <= 1:
        raise Problem(ArgumentError, f"needs a decay from 0 to 1, not {decay}")
    if decay is not None and context.is_training() and x.size:  # an empty batch has no statistics to store
        wide = for_statistics(x)
        centre, spread = mean_and_variance(wide, _broadcast_axes(centre))
        for (role, old), batch in zip(stored.items(), (centre, spread), strict=True):
            kept = widened(old)
            context.assign(role, decay * kept + (1 - decay) * batch.reshape(old.shape).astype(kept.dtype))
    scale = lax.rsqrt(spread + _checked(epsilon))
    result = (wide - centre) * (scale if gamma is None else scale * laid_out(gamma, "gain"))
    return (result if beta is None else result + laid_out(beta, "bias")).astype(x.dtype)


def _broadcast_axes(parameter: Array) -> Ints:
    return tuple(axis for axis, size in enumerate(parameter.shape) if size == 1)


@op(results=5)
def training_batch_norm(
    x: Float,
    gain: OwnFloat,
    bias: OwnFloat,
    mean: FloatState,
    variance: FloatState,
    count: State | None = None,
    *,
    epsilon: float = 1e-5,
    decay: float | None = 0.9,
    store: bool = False,
    always: bool = False,
    by_default: bool = True,
    unbiased: bool = False,
    per_example: bool = False,
) -> tuple[Array, ...]:
    """ONNX's `batch_norm` in training mode, which is the default: it uses the batch's statistics.

    The other results are decay * given + (1 - decay) * batch for the mean and the variance, then the batch's two.
    With `store`, a run with `training=True` stores the first two. With `training=False`, it uses the given ones,
    unless `always`, and so it does with `training=None` unless `by_default`.

    The rest is PyTorch's. With `unbiased`, the running variance takes the batch's divided by n - 1. `count` counts
    the updates, which `decay=None` averages. With `per_example`, it is an instance norm: each example is normalised
    by its own statistics, and their means are the batch's.
    """
    if not (always or context.is_training(default=by_default)):
        return batch_norm(x, mean, variance, gain, bias, epsilon, None), mean, variance, mean, variance
    wide = for_statistics(x)
    axes = _broadcast_axes(_per_channel(mean, x, "mean"))
    need_shape(variance, mean.shape, "a variance in the shape of the mean")
    if per_example:
        need_rank(x, 3)
        axes = tuple(range(2, x.ndim))
    found = [each.mean(0) if per_example else each for each in mean_and_variance(wide, axes)]
    found = [each.reshape(mean.shape) for each in found]
    size = math.prod(x.shape[axis] for axis in axes)
    batch = (found[0], found[1] * (size / max(size - 1, 1))) if unbiased else found
    if decay is not None:
        kept: float | Array = decay
    elif count is not None:
        kept = 1 - 1 / (count + 1).astype(wide.dtype)
    else:
        raise Problem(ArgumentError, "needs a count to average over, with decay=None")
    running = [
        kept * old.astype(new.dtype) + (1 - kept) * new for old, new in zip((mean, variance), batch, strict=True)
    ]
    if store and context.is_training() and x.size:
        context.assign("mean", running[0])
        context.assign("variance", running[1])
        if count is not None:
            context.assign("count", count + 1)
    if per_example:
        result = group_norm(x, None, gain, bias, epsilon=epsilon)
    else:
        result = batch_norm(wide, found[0], found[1], gain, bias, epsilon, None).astype(x.dtype)
    running = [running[0].astype(mean.dtype), running[1].astype(variance.dtype)]
    return result, *running, *(each.astype(mean.dtype) for each in found)


@op("op", results=3)
def fused_batch_norm(
    x: Float,
    scale: Float,
    offset: Float,
    mean: Float | None = None,
    variance: Float | None = None,
    *,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    epsilon: float = 1e-3,
) -> tuple[Array, Array, Array]:
    """TensorFlow's batch normalisation of images: the result, a mean and a variance. It stores nothing.

    With `is_training`, whatever the mode of the run, it uses the batch's statistics, and returns them with the
    variance divided by n - 1. Without, it uses and returns the given ones.
    """
    need_rank(x, 4, 4)
    channels = _channel_axis(x, data_format == "NCHW")
    if not is_training and mean is not None and variance is not None:
        return batch_norm(x, mean, variance, scale, offset, epsilon, channels), mean, variance
    if not is_training or mean is not None or variance is not None:
        raise Problem(ArgumentError, "takes a mean and a variance with is_training=False, and neither without")
    others = tuple(axis for axis in range(4) if axis not in channels)
    x = rounded(x)
    mean, variance = (each.ravel() for each in mean_and_variance(widened(x), others))
    count = math.prod(x.shape[axis] for axis in others)
    result = batch_norm(x, mean, variance, scale, offset, epsilon, channels)
    return result, mean.astype(x.dtype), (variance * (count / max(count - 1, 1))).astype(x.dtype)


@op()
def lp_normalize(x: Float, axis: int = -1, *, p: int = 2) -> Array:
    """x over its 1-norm or 2-norm along an axis. Zeros stay zeros."""
    if p not in (1, 2):
        raise Problem(ArgumentError, f"needs 1 or 2 as its p, not {p}")
    axis, wide = one_axis(x, axis), widened(x)
    # Dividing by the greatest magnitude first keeps the squares from overflowing or vanishing.
    greatest = lax.stop_gradient(xp.max(xp.abs(wide), axis, keepdims=True, initial=0))
    limits = xp.finfo(wide.dtype)
    unit = wide / xp.where(xp.isfinite(greatest) & (greatest > 0), xp.minimum(greatest, 1 / limits.tiny), 1)
    norm = xp.sum(xp.abs(unit), axis, keepdims=True) if p == 1 else norm2(unit, (axis,), keepdims=True)
    return ratio(unit, norm).astype(x.dtype)


@op("cnn", "op.lrn")
def local_response_normalization(
    x: Float, *, alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0, depth: int | Ints = 5, axis: int = -1
) -> Array:
    """x / (bias + alpha * sum(x ** 2)) ** beta, summing over the channels up to `depth` away on either side.

    `depth` may also be a pair: (before, after). As in TensorFlow, alpha is not divided by the window's size.
    """
    reach, axis = (depth, depth) if isinstance(depth, int) else depth, one_axis(x, axis)
    if len(reach) != 2 or min(reach) < 0:
        raise Problem(ArgumentError, f"needs a depth of 0 or more, or a pair of them, not {depth}")
    wide, pads = widened(x), [(reach[0], reach[1]) if each == axis else (0, 0) for each in range(x.ndim)]
    kernel = [sum(pad) + 1 for pad in pads]
    squares = lax.reduce_window(wide * wide, np.zeros((), wide.dtype), lax.add, kernel, (1,) * x.ndim, pads)
    return (wide * (bias + alpha * squares) ** -beta).astype(x.dtype)
