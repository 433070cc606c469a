"""Normalisation layers, as they run outside training."""

import functools
import operator
from collections.abc import Sequence

from sdjax.exporters.onnx.idioms import Idioms
from sdjax.exporters.onnx.registry import rule
from sdjax.exporters.onnx.rules.arithmetic import square
from sdjax.exporters.onnx.rules.reductions import norm2
from sdjax.exporters.onnx.wires import Wire
from sdjax.ir.dtypes import FLOAT32, FLOAT64
from sdjax.ir.errors import UnsupportedError
from sdjax.ops.signature import Axes, Ints

rule("bias_add")(lambda b, x, bias, nchw: x + b.along(bias, x, [1 if nchw else -1]))


def _moments(b: Idioms, x: Wire, axes: Sequence[int] | None) -> tuple[Wire, Wire, Wire]:
    """The mean, x minus the mean, and the variance."""
    mean = b.mean(x, axes, True)
    return mean, (centred := b.wide(x) - mean), b.mean(b("Pow", centred, 2), axes, True)


def affine(b: Idioms, x: Wire, axes: Sequence[int] | None, gain: Wire | None, bias: Wire | None) -> Wire:
    """The gain and the bias lie along `axes`, or with None they broadcast."""
    gain, bias = (y and (y.to(x.dtype) if axes is None else b.along(y.to(x.dtype), x, axes)) for y in (gain, bias))
    x = x * gain if gain else x
    return x + bias if bias else x


def _axes_from(x: Wire, axis: int) -> range:
    return range(axis, 0 if axis < 0 else x.rank)


@rule()
def standardize(b: Idioms, x: Wire, axis: Sequence[int] | None, epsilon: float) -> Wire:
    x = b.wide(x)
    if epsilon:
        _, centred, variance = _moments(b, x, axis)
        return centred / b("Sqrt", variance + epsilon)
    least = b.reduce("Min", x, axis, True)
    extent = b.reduce("Max", x, axis, True) - least
    _, centred, variance = _moments(b, (x - least) / extent, axis)
    return b.where(extent.eq(0), 0, centred / b("Sqrt", variance))


@rule()
def layer_norm(
    b: Idioms,
    x: Wire,
    gain: Wire | None,
    bias: Wire | None,
    channels_first: bool,
    axis: Axes | str,
    epsilon: float,
    trailing: bool,
) -> Wire:
    channels = [1 if channels_first else -1]
    axes = channels if isinstance(axis, str) else axis
    if not trailing and x.shape and x.axes(axes) == x.axes(channels) == [x.rank - 1]:
        gain, bias, axes, trailing = gain and b.along(gain, x, [-1]), bias and b.along(bias, x, [-1]), [-1], True
    if not (trailing and axes):
        return affine(b, standardize(b, x, axes, epsilon), channels, gain, bias)
    if gain and epsilon and b.opset >= 17 and x.dtype != FLOAT64:  # whose statistics it would take in float32
        return b("LayerNormalization", x, gain, bias, axis=axes[0], epsilon=epsilon)
    return affine(b, standardize(b, x, _axes_from(x, axes[0]), epsilon), None, gain, bias)


@rule()
def rms_norm(b: Idioms, x: Wire, gain: Wire | None, axis: Axes, epsilon: float, trailing: bool) -> Wire:
    x, axes = b.wide(x), _axes_from(x, axis[0]) if trailing and axis else axis
    normal = x / b("Sqrt", b.mean(square(x), axes, True) + epsilon)
    return affine(b, normal, None if trailing else axis or x.axes(axis), gain, None)


@rule()
def group_norm(
    b: Idioms, x: Wire, groups: int | None, gain: Wire | None, bias: Wire | None, channels_first: bool, epsilon: float
) -> Wire:
    sizes, axis = b.sizes(x), 1 if channels_first else x.rank - 1
    if groups is None:
        spatial = [each for each in range(1, x.rank) if each != axis]
        return affine(b, standardize(b, x, spatial, epsilon), [axis], gain, bias)
    grouped = b.reshape(x, [*sizes[:axis], groups, sizes[axis] // groups, *sizes[axis + 1 :]])
    normal = standardize(b, grouped, [each for each in range(1, x.rank + 1) if each != axis], epsilon)
    return affine(b, b.reshape(normal, sizes), [axis], gain, bias)


@rule()
def batch_norm(
    b: Idioms,
    x: Wire,
    mean: Wire,
    variance: Wire,
    gamma: Wire | None,
    beta: Wire | None,
    epsilon: float,
    axis: Ints | None,
    decay: float | None = None,
) -> Wire:
    if axis is None and (x.rank < 2 or mean.rank > 1 or (x.shape and x.shape[1] not in (None, mean.fixed(0)))):
        raise UnsupportedError("with parameters that are not one for each channel")
    x, axis = b.wide(x), (1,) if axis is None else axis
    mean, variance = mean.to(x.dtype), variance.to(x.dtype)
    vectors = all(each.rank == 1 for each in (mean, variance, gamma, beta) if each)
    if len(axis) == 1 and x.dtype == FLOAT32 and x.shape and x.axis(axis[0]) and vectors:
        # With the channels first, as convolutions have them, so that a runtime can fold it into one.
        with b.baking():
            gamma = gamma.to(x.dtype) if gamma else b.full(b.shape(mean), 1, x.dtype)
            beta = beta.to(x.dtype) if beta else b.full(b.shape(mean), 0, x.dtype)
        result = b("BatchNormalization", b.move(x, axis[0], 1), gamma, beta, mean, variance, epsilon=epsilon)
        return b.move(result, 1, axis[0])
    normal = (x - b.along(mean, x, axis)) / b("Sqrt", b.along(variance, x, axis) + epsilon)
    return affine(b, normal, axis, gamma, beta)


@rule()
def fused_batch_norm(
    b: Idioms,
    x: Wire,
    scale: Wire,
    offset: Wire,
    mean: Wire | None,
    variance: Wire | None,
    data_format: str,
    is_training: bool,
    epsilon: float,
) -> Sequence[Wire]:
    channel = data_format.index("C")
    if mean and variance:
        return batch_norm(b, x, mean, variance, scale, offset, epsilon, (channel,)), mean, variance
    others = [axis for axis in range(4) if axis != channel]
    mean, centred, variance = _moments(b, x, others)
    count = b.number(b.count(x, others), mean.dtype)
    result = affine(b, centred / b("Sqrt", variance + epsilon), [channel], scale, offset)
    return result, b.flat(mean), b.flat(variance) * (count / b.maximum(count - 1, 1))


@rule()
def local_response_normalization(
    b: Idioms, x: Wire, alpha: float, beta: float, bias: float, depth: int | Ints, axis: int
) -> Wire:
    x, size, reach = b.wide(x), b.size(x, axis), (depth, depth) if isinstance(depth, int) else depth
    squares = b.pad(square(x), [reach if each == x.axis(axis) else (0, 0) for each in range(x.rank)])
    total = functools.reduce(operator.add, (b.part(squares, at, size + at, axis) for at in range(sum(reach) + 1)))
    return x * b("Pow", total * alpha + bias, -beta)


@rule()
def training_batch_norm(
    b: Idioms,
    x: Wire,
    gain: Wire,
    bias: Wire,
    mean: Wire,
    variance: Wire,
    count: Wire | None,
    epsilon: float,
    decay: float | None,
    store: bool,
    by_default: bool,
    unbiased: bool,
    per_example: bool,
) -> Sequence[Wire]:
    return batch_norm(b, x, mean, variance, gain, bias, epsilon, None), mean, variance, mean, variance


@rule()
def lp_normalize(b: Idioms, x: Wire, axis: int, p: int) -> Wire:
    unit = b.ratio(x := b.wide(x), b.reduce("Max", abs(x), [axis], True))
    return b.ratio(unit, b.sum(abs(unit), [axis], True) if p == 1 else norm2(b, unit, (axis,), True))


@rule()
def normalize_rows(b: Idioms, x: Wire, norm: str) -> Wire:
    divisor = b.reduce(norm.title(), x, [-1], True)
    return x / b.where(divisor.eq(0), 1, divisor)
