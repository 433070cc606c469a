"""Matmuls, convolutions and pools."""

import math
import string
from collections.abc import Sequence
from typing import Any

from sdjax.importers.jax.shapes import padded
from sdjax.importers.jax.translation import JaxBuilder, ints, is_open, rule
from sdjax.ir.dtypes import is_float
from sdjax.ir.graph import Value


@rule("dot_general")
def dot_general(b: JaxBuilder, x: Value, y: Value, *, dimension_numbers: Any) -> Value:
    if b.dtype_of(0) == b.dtype_of(1) and b.dtype_of(0).itemsize > b.dtype.itemsize:  # only the result is rounded
        return b("cast", _contracted(b, x, y, dimension_numbers), b.dtype)
    return _contracted(b, b.converted(x, 0), b.converted(y, 1), dimension_numbers)


def _contracted(b: JaxBuilder, x: Value, y: Value, dimension_numbers: Any) -> Value:
    (x_summed, y_summed), (x_batch, y_batch) = ((ints(left), ints(right)) for left, right in dimension_numbers)
    x_rank, y_rank = len(b.shape_of(0)), len(b.shape_of(1))
    if not x_batch and x_summed == (x_rank - 1,) and y_rank == 2 and len(y_summed) == 1:
        return b("mmul", x, y, transpose_y=y_summed == (1,))
    left = string.ascii_letters[:x_rank]
    shared = {ours: left[theirs] for theirs, ours in zip(x_summed + x_batch, y_summed + y_batch, strict=True)}
    right = "".join(shared.get(axis, string.ascii_letters[x_rank + axis]) for axis in range(y_rank))
    result = [left[axis] for axis in x_batch] + [letter for letter in left + right if letter not in shared.values()]
    return b("einsum", f"{left},{right}->{''.join(result)}", x, y)


def _with_margins(
    b: JaxBuilder, x: Value, order: Sequence[int], fill: Any, padding: Sequence[Any], dilation: Sequence[int]
) -> tuple[Value, tuple[tuple[int, ...], ...]]:
    """The first operand with its axes in `order`, and the padding of its last axes that is left for the op to add."""
    x = b.permuted(x, order)
    if set(dilation) <= {1} and not any(is_open(count) or count < 0 for pair in padding for count in pair):
        return x, tuple(map(ints, padding))
    config = [(*pair, step - 1) for pair, step in zip(padding, dilation, strict=True)]
    config = [(0, 0, 0)] * (len(order) - len(config)) + config
    shape = [b.shape_of(0)[axis] for axis in order]
    return padded(b, x, shape, b.constant(fill, b.dtype), config), ((0, 0),) * len(padding)


@rule("conv_general_dilated")
def convolution(
    b: JaxBuilder,
    x: Value,
    weights: Value,
    *,
    window_strides: Sequence[int],
    padding: Sequence[Any],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> Value:
    if batch_group_count != 1 or not window_strides:
        raise b.refusal("with batch groups, or without a spatial axis")
    x_order, weights_order, result_order = dimension_numbers
    x, margins = _with_margins(b, b.converted(x, 0), x_order, 0, padding, lhs_dilation)
    result = b(
        "conv_nd",
        x,
        b.permuted(b.converted(weights, 1), weights_order),
        stride=ints(window_strides),
        dilation=ints(rhs_dilation),
        padding=margins,
        groups=int(feature_group_count),
    )
    return b.permuted(result, [result_order.index(axis) for axis in range(len(result_order))])


@rule("reduce_window_max reduce_window_min reduce_window_sum")
def pool(
    b: JaxBuilder,
    x: Value,
    *,
    window_dimensions: Sequence[Any],
    window_strides: Sequence[int],
    padding: Sequence[Any],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Value:
    kind, axes = b.equation.primitive.name.rpartition("_")[2], range(len(b.shape))
    if not is_float(b.dtype) or any(map(is_open, window_dimensions)):
        raise b.refusal("of integers, or with a window of an open size")
    windows = zip(window_dimensions, window_strides, base_dilation, map(tuple, padding), strict=True)
    idle = [axis for axis, window in enumerate(windows) if window == (1, 1, 1, (0, 0))]
    if len(idle) == len(axes):
        return x
    outer = idle if len(idle) <= 2 else [idle[0], idle[-1]]  # as the batch and the channels
    spatial, missing = [axis for axis in axes if axis not in outer], list(range(2 - len(outer)))
    kernel, stride, dilation, pads, spread = (
        [each[axis] for axis in spatial]
        for each in (window_dimensions, window_strides, window_dilation, padding, base_dilation)
    )
    x = b("neg", x) if kind == "min" else x
    x, margins = _with_margins(b, x, outer + spatial, 0 if kind == "sum" else -math.inf, pads, spread)
    x = b("expand_dims", x, missing) if missing else x
    window = {"stride": ints(stride), "dilation": ints(dilation), "padding": margins}
    if kind == "sum":
        x = b("mul", b("avg_pool_nd", x, ints(kernel), count_include_pad=True, **window), math.prod(ints(kernel)))
    else:
        x = b("max_pool_nd", x, ints(kernel), **window)
    x = b("squeeze", x, missing) if missing else x
    return b.permuted(b("neg", x) if kind == "min" else x, [(outer + spatial).index(axis) for axis in axes])
