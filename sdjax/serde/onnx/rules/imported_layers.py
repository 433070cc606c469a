"""The layers that the ONNX importer emits, for a node that was edited or copied into another graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdjax.ir.dtypes import BOOL, FLOAT32, FLOAT64
from sdjax.ir.errors import UnsupportedError
from sdjax.ops.families.lstm_options import LSTMActivations
from sdjax.ops.signature import Axes, Ints
from sdjax.ops.windows import PaddingMode, margin_pairs, window_of
from sdjax.serde.onnx.idioms import Idioms
from sdjax.serde.onnx.registry import rule
from sdjax.serde.onnx.rules.activations import gelu
from sdjax.serde.onnx.rules.arithmetic import square
from sdjax.serde.onnx.rules.indexing import fitted
from sdjax.serde.onnx.rules.normalization import affine, batch_norm, standardize
from sdjax.serde.onnx.rules.recurrent import PLAIN
from sdjax.serde.onnx.rules.reductions import is_max, norm2, reduce_max
from sdjax.serde.onnx.rules.windows import sliding
from sdjax.serde.onnx.wires import Extent, Wire

rule("scaled_elu")(lambda b, x, alpha, gamma: b("Selu", x, alpha=alpha, gamma=gamma))
rule("celu")(lambda b, x, alpha: b.where(x > 0, x, (b("Exp", x / alpha) - 1) * alpha))
rule("broadcast_prelu")(lambda b, x, slope: b("PRelu", x, slope) if x.is_float else b.where(x < 0, slope * x, x))
rule("hard_swish")(lambda b, x: x * b("HardSigmoid", x, alpha=1 / 6, beta=0.5))
rule("scaled_swish")(lambda b, x, alpha: x * b("Sigmoid", x * alpha))
rule("log_sum")(lambda b, x, axis, keepdims: b("Log", b.sum(b.floating(x), axis, keepdims)))
rule("hardmax")(lambda b, x, axis, trailing: is_max(b, x, tuple(range(x.axis(axis), x.rank)) if trailing else (axis,)))


@rule()
def gated_linear_unit(b: Idioms, gate: Wire, x: Wire, activation: str, alpha: float) -> Wire:
    if activation == "swish":
        return gate * b("Sigmoid", gate * alpha) * x
    return gelu(b, gate, "none" if activation == "gelu" else "tanh") * x


@rule()
def shrink(b: Idioms, x: Wire, threshold: float, bias: float) -> Wire:
    x = b.floating(x)
    return b.where(x < -threshold, x + bias, b.where(x > threshold, x - bias, 0))


@rule()
def switched_dropout(b: Idioms, x: Wire, rate: Wire, active: Wire) -> Sequence[Wire]:
    if active.array is not None and not active.array.any():
        return x, b.full(b.shape(x), True, BOOL)
    return b.several(2, "Dropout", x, ratio=b.scalar(rate), training_mode=b.scalar(active))


@rule()
def frozen_batch_norm(b: Idioms, x: Wire, gain: Wire, bias: Wire, mean: Wire, variance: Wire, epsilon: float) -> Wire:
    if x.rank < 2 or mean.rank > 1 or (x.shape and x.shape[1] not in (None, mean.fixed(0))):
        raise UnsupportedError("with parameters that are not one for each channel")
    return batch_norm(b, x, mean, variance, gain, bias, epsilon, (1,))


@rule()
def instance_norm(b: Idioms, x: Wire, gain: Wire, bias: Wire, groups: int | None, epsilon: float) -> Wire:
    sizes = b.sizes(x)
    grouped = x if groups is None else b.reshape(x, [sizes[0], groups, sizes[1] // groups, *sizes[2:]])
    result = affine(b, standardize(b, grouped, range(2, grouped.rank), epsilon), [1], gain, bias)
    return result if groups is None else b.reshape(result, sizes)


@rule()
def trailing_rms_norm(b: Idioms, x: Wire, gain: Wire, axis: int, epsilon: float) -> Sequence[Wire]:
    x = b.wide(x)
    root = b("Sqrt", b.mean(square(x), range(axis, 0 if axis < 0 else x.rank), True) + epsilon)
    return (x / root).to(gain.dtype) * gain, 1 / root


@rule()
def mean_variance_norm(b: Idioms, x: Wire, axis: Axes, epsilon: float) -> Wire:
    centred = b.wide(x) - b.mean(x, axis, True)
    return centred / (b("Sqrt", b.mean(square(centred), axis, True)) + epsilon)


@rule()
def lp_normalize(b: Idioms, x: Wire, axis: int, p: int) -> Wire:
    unit = b.ratio(x := b.wide(x), b.reduce("Max", abs(x), [axis], True))
    return b.ratio(unit, b.sum(abs(unit), [axis], True) if p == 1 else norm2(b, unit, (axis,), True))


@rule()
def cross_channel_norm(b: Idioms, x: Wire, size: int, alpha: float, beta: float, bias: float) -> Wire:
    x, channels = b.wide(x), b.size(x, 1)
    squares = b.pad(square(x), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    total = functools.reduce(operator.add, (b.part(squares, at, channels + at, 1) for at in range(size)))
    return x * b("Pow", total * (alpha / size) + bias, -beta)


def _sliding(
    b: Idioms, x: Wire, kernel: Ints, stride: Ints, dilation: Ints, padding: Any, fill: float, *, pool: bool = False
) -> tuple[Wire, dict[str, Any]]:
    window = window_of(len(kernel), kernel, stride, dilation, PaddingMode.SAME if isinstance(padding, str) else padding)
    return sliding(b, x, window, fill, pool=pool, lower=padding == "same_lower")


def _kernel(weights: Wire) -> Ints:
    return tuple(weights.fixed(axis) for axis in range(2, weights.rank))


@rule()
def conv_nd(
    b: Idioms, x: Wire, weights: Wire, bias: Wire | None, stride: Ints, dilation: Ints, padding: Any, groups: int
) -> Wire:
    x, attributes = _sliding(b, x, _kernel(weights), stride, dilation, padding, 0)
    return b("Conv", x, weights, bias, group=groups, **attributes)


@rule()
def conv_transpose_nd(
    b: Idioms,
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    stride: Ints,
    dilation: Ints,
    padding: Any,
    groups: int,
    output_padding: Ints,
    output_sizes: Ints | None,
) -> Wire:
    count, same = weights.rank - 2, isinstance(padding, str)
    window = window_of(count, _kernel(weights), stride, dilation, (0,) if same else padding)
    attributes = {"strides": window.stride, "dilations": window.dilation, "group": groups}
    extra = output_padding * (count // len(output_padding))
    if output_sizes is None and not same:
        pads = [pair[side] for side in (0, 1) for pair in window.pads(())]
        return b("ConvTranspose", x, weights, bias, pads=pads, output_padding=extra, **attributes)
    whole = b("ConvTranspose", x, weights, output_padding=extra, **attributes)
    stretched = list(map(operator.mul, b.sizes(x)[2:], window.stride))
    sizes = stretched if output_sizes is None else output_sizes * (count // len(output_sizes))
    surplus = list(map(operator.sub, b.sizes(whole)[2:], sizes))
    whole = b.pad(whole, [(0, 0), (0, 0), *((0, b.at_least(-n, 0)) for n in surplus)])
    starts = [(b.at_least(n, 0) + int(padding != "same_upper")) // 2 for n in surplus]
    return affine(
        b, b.slice(whole, starts, list(map(operator.add, starts, sizes)), range(2, count + 2)), [1], None, bias
    )


def _pooled(
    b: Idioms, op_type: str, x: Wire, window: tuple[Ints, Ints, Ints, Any], ceil_mode: bool, fill: float, **more: Any
) -> Wire:
    padded, attributes = _sliding(b, x, *window, fill, pool=True)
    ceil_mode = ceil_mode and not isinstance(window[-1], str)
    if padded is not x and (ceil_mode or more.get("count_include_pad") == 0):
        raise UnsupportedError("with padding that ONNX's pools cannot take")
    return b(op_type, padded, ceil_mode=1 if ceil_mode else None, **attributes, **more)


@rule()
def max_pool_nd(b: Idioms, x: Wire, kernel: Ints, stride: Ints, dilation: Ints, padding: Any, ceil_mode: bool) -> Wire:
    x = x if x.is_float or np.dtype(x.dtype).itemsize > 4 else x.to(FLOAT64)
    return _pooled(b, "MaxPool", x, (kernel, stride, dilation, padding), ceil_mode, -math.inf)


@rule()
def avg_pool_nd(
    b: Idioms,
    x: Wire,
    kernel: Ints,
    stride: Ints,
    dilation: Ints,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Wire:
    window = kernel, stride, dilation, padding
    if ceil_mode and count_include_pad and not isinstance(padding, str):
        if np.any(margin_pairs(padding, len(kernel), "padding")):
            raise UnsupportedError("with ceil_mode and count_include_pad, on which runtimes differ")
        count_include_pad = False  # there is none, and ONNX Runtime would count what hangs over the end
    return _pooled(b, "AveragePool", x, window, ceil_mode, 0, count_include_pad=int(count_include_pad))


@rule()
def global_pool(b: Idioms, x: Wire, kind: str, p: float) -> Wire:
    axes = tuple(range(2, x.rank))
    if kind == "norm":
        return b("Pow", b.sum(b("Pow", abs(b.wide(x)), p), axes, True), 1 / p)
    return b.mean(x, axes, True) if kind == "mean" else reduce_max(b, x, axes, True)


@rule()
def resample(
    b: Idioms,
    x: Wire,
    scales: Wire | Sequence[float] | None,
    sizes: Wire | Ints | None,
    axes: Axes,
    method: str,
    alignment: str,
    rounding: str,
    aspect: str,
    antialias: bool,
    cubic_a: float,
    exclude_outside: bool,
) -> Wire:
    if rounding == "legacy" and method == "nearest":
        if isinstance(scales, Wire) or min(scales or [0]) < 1:
            raise UnsupportedError("with the rounding of opset 10, unless all its scales are known to enlarge")
        rounding = "floor"
    if not x.is_float and method != "nearest":
        raise UnsupportedError(f"on {x.dtype}, which runtimes round otherwise")
    if isinstance(scales, Wire) and sizes:
        raise UnsupportedError("with both computed scales and sizes")
    unused = np.zeros(0, np.float32) if b.opset < 13 else None
    return b(
        "Resize",
        x,
        roi=unused,
        scales=b.constant(scales, FLOAT32) if scales else unused,
        sizes=b.vector(sizes) if sizes else None,
        axes=axes and [*map(x.axis, axes)],
        mode=method,
        coordinate_transformation_mode=alignment,
        nearest_mode=rounding if method == "nearest" else None,
        keep_aspect_ratio_policy=None if aspect == "stretch" else aspect,
        antialias=1 if antialias and method != "nearest" else None,
        cubic_coeff_a=cubic_a,
        exclude_outside=int(exclude_outside and (method == "cubic" or antialias)),
    )


def _recurrent(op_type: str, gates: int) -> Callable[..., Sequence[Wire]]:
    def write(
        b: Idioms,
        x: Wire,
        weights: Wire,
        recurrent_weights: Wire,
        bias: Wire | None,
        lengths: Wire | None,
        initial_h: Wire | None,
        direction: str,
        batch_first: bool,
        activations: Sequence[LSTMActivations],
        alphas: Sequence[float | None],
        betas: Sequence[float | None],
        clip: float | None,
        initial_c: Wire | None = None,
        peepholes: Wire | None = None,
        coupled: bool = False,
        reset_after: bool = False,
    ) -> Sequence[Wire]:
        def swapped(each: Wire) -> Wire:  # ONNX Runtime has no kernel for layout=1
            return b.transpose(each, [1, 0, 2]) if batch_first else each

        if not set(activations) <= set(PLAIN):
            raise UnsupportedError("with activations other than sigmoid, tanh and relu")
        sequence, *states = b.several(
            b.result_count,
            op_type,
            swapped(x),
            weights,
            recurrent_weights,
            bias,
            lengths and lengths.to("int32"),
            initial_h and swapped(initial_h),
            initial_c=initial_c and swapped(initial_c),
            P=peepholes,
            hidden_size=recurrent_weights.fixed(2),
            direction=direction,
            activations=([PLAIN[kind] for kind in activations] * 2)[: gates * (1 + (direction == "bidirectional"))],
            clip=clip,
            input_forget=1 if coupled else None,
            linear_before_reset=1 if reset_after else None,
        )
        return [b.transpose(sequence, [2, 0, 1, 3]) if batch_first else sequence, *map(swapped, states)]

    return write


rule("rnn_sequence")(_recurrent("RNN", 1))
rule("gru_sequence")(_recurrent("GRU", 2))
rule("lstm_sequence")(_recurrent("LSTM", 3))


@rule()
def grid_sample(b: Idioms, x: Wire, grid: Wire, method: str, border: str, align_corners: bool) -> Wire:
    mode = method if b.opset >= 20 or method == "nearest" else f"bi{method}"
    return b("GridSample", x, grid.to(x.dtype), mode=mode, padding_mode=border, align_corners=int(align_corners))


@rule()
def affine_grid(b: Idioms, theta: Wire, shape: Wire | Ints, align_corners: bool) -> Wire:
    return b("AffineGrid", theta, b.vector(shape), align_corners=int(align_corners))


@rule()
def batched_non_max_suppression(
    b: Idioms,
    boxes: Wire,
    scores: Wire,
    limit: Extent,
    iou_threshold: Wire | None,
    score_threshold: Wire | None,
    centred: bool,
) -> Wire:
    floats = [each and each.to(FLOAT32) for each in (boxes, scores, iou_threshold, score_threshold)]
    operands = *floats[:2], b.vector(limit), *floats[2:]
    return b("NonMaxSuppression", *operands, center_point_box=int(centred))


@rule()
def non_max_suppression(
    b: Idioms,
    boxes: Wire,
    scores: Wire,
    max_out_size: Extent,
    iou_threshold: float,
    score_threshold: float,
    size: Wire | Ints | None,
) -> Wire:
    """ONNX keeps only scores above its threshold, so that goes one step down."""
    least = np.nextafter(np.float32(score_threshold), np.float32(-np.inf))
    found = batched_non_max_suppression(
        b,
        b.unsqueeze(boxes, [0]),
        b.unsqueeze(scores, [0, 1]),
        max_out_size,
        b.constant(iou_threshold, FLOAT32),
        b.constant(least) if least > -np.inf else None,
        False,
    )
    return fitted(b, b.take(found, 2, 1), size, -1)


@rule()
def transform_scores(b: Idioms, x: Wire, how: str) -> Wire:
    if how not in ("softmax", "logistic"):
        raise UnsupportedError(f"with how={how!r}")
    return b.softmax(x) if how == "softmax" else b("Sigmoid", x)


@rule()
def normalize_rows(b: Idioms, x: Wire, norm: str) -> Wire:
    divisor = b.reduce(norm.title(), x, [-1], True)
    return x / b.where(divisor.eq(0), 1, divisor)


@rule()
def fit_columns(b: Idioms, x: Wire, width: int) -> Wire:
    return fitted(b, b("Flatten", x.to(FLOAT32), axis=int(x.rank > 1)), (width,), 0, 1)
