"""Convolutions and pools."""

from collections.abc import Sequence
from typing import Any

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

Ints = Sequence[int]


def sliding(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    """The attributes of `conv_nd` and its kin for ONNX's."""
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedError(f"with auto_pad={auto_pad!r}")
    if len(pads) % 2:
        raise ValueError(f"its pads {list(pads)} are not a start and an end for each axis")
    half = len(pads) // 2
    pairs = () if auto_pad == "VALID" else tuple(zip(pads[:half], pads[half:], strict=True))
    padding = auto_pad.lower() if auto_pad.startswith("SAME") else pairs or 0
    return {"stride": strides or 1, "dilation": dilations or 1, "padding": padding}


# The weights have the kernel's shape too, so the convolutions leave `kernel_shape` unread.
@rule("Conv", 1)
def conv(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    return b("conv_nd", x, weights, bias, groups=group, **sliding(auto_pad, pads, strides, dilations))


# The text of version 1 splits an odd padding the other way. That was a slip, which runtimes do not follow.
@rule("ConvTranspose", 1)
def conv_transpose(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    options = sliding(auto_pad, pads, strides, dilations) | {"groups": group, "output_padding": output_padding or 0}
    return b("conv_transpose_nd", x, weights, bias, output_sizes=output_shape or None, **options)


@rule("CausalConvWithState", 27)
def causal_conv_with_state(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Sequence[Value]:
    activation = "swish" if activation == "silu" else activation
    return b.several("streaming_conv1d", x, weights, bias, past, dilation=dilation, activation=activation)


@rule("Col2Im", 18)
def col2im(
    b: NodeBuilder, x: Value, image: Value, block: Value, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    return b("col2im_nd", x, image, block, **sliding("NOTSET", pads, strides, dilations))


@rule("MaxPool", 1)
def max_pool(
    b: NodeBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Sequence[Value]:
    options = sliding(auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    result = b("max_pool_nd", x, kernel_shape, **options)
    if b.result_count == 1:
        return [result]
    return [result, b("argmax_pool_nd", x, kernel_shape, column_major=bool(storage_order), **options)]


@rule("AveragePool", 1)
def average_pool(
    b: NodeBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    options = sliding(auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    return b("avg_pool_nd", x, kernel_shape, count_include_pad=bool(count_include_pad), **options)


@rule("LpPool", 1)
def lp_pool(
    b: NodeBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    options = sliding(auto_pad, pads, strides, dilations)
    return b("lp_pool_nd", x, kernel_shape, ceil_mode=bool(ceil_mode), p=p, **options)


@rule("MaxUnpool", 9)
def max_unpool(
    b: NodeBuilder,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    padding = sliding("NOTSET", pads, strides, ())["padding"]
    return b("max_unpool_nd", x, indices, shape, kernel=kernel_shape, stride=strides or 1, padding=padding)


@rule("GlobalAveragePool", 1)
def global_average_pool(b: NodeBuilder, x: Value) -> Value:
    return b("global_pool", x, "mean")


@rule("GlobalMaxPool", 1)
def global_max_pool(b: NodeBuilder, x: Value) -> Value:
    return b("global_pool", x, "max")


@rule("GlobalLpPool", 1)
def global_lp_pool(b: NodeBuilder, x: Value, *, p: float = 2) -> Value:
    return b("global_pool", x, "norm", p=p)
