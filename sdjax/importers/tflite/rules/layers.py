"""Matmuls, convolutions, pools, normalisation and resizing. Images have their channels last."""

from typing import Any

from sdjax.formats.refusals import choice
from sdjax.importers.rule_tables import with_attributes_of
from sdjax.importers.tflite.registry import LiteBuilder, rule
from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

_LEAST_NORM = 1e-6  # what L2_NORMALIZATION divides a vector of zeros by


def _window(
    *,
    padding: str = "SAME",
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    filter_height: int = 0,
    filter_width: int = 0,
    fused_activation_function: str = "NONE",
    depth_multiplier: int = 0,  # which follows from the shapes
    quantized_bias_type: str = "FLOAT32",  # which the bias declares too
) -> dict[str, Any]:
    """The arguments of a three-dimensional window."""
    return {
        "stride": (stride_d, stride_h, stride_w),
        "dilation": (dilation_d_factor, dilation_h_factor, dilation_w_factor),
        "padding": choice("padding", padding, {"SAME": "same", "VALID": "valid"}),
        "data_format": "NDHWC",
    }


def _window_2d(options: dict[str, Any]) -> dict[str, Any]:
    window = _window(**options)
    return window | {"stride": window["stride"][1:], "dilation": window["dilation"][1:], "data_format": "NHWC"}


def _finish(b: LiteBuilder, x: Value, options: dict[str, Any], bias: Value | None = None) -> Value:
    return b.activated(b("bias_add", x, bias) if bias else x, options.get("fused_activation_function", "NONE"))


@rule("FULLY_CONNECTED", layer=(0, 1, 2))
def fully_connected(
    b: LiteBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str = "NONE",
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    quantized_bias_type: str = "FLOAT32",
) -> Value:
    depth = b.size(1, -1)
    if not keep_num_dims and not (depth and b.size(0, -1) == depth and b.rank(0) == 2):
        x = b("reshape", x, [-1, depth or b("size_at", weights, -1)])
    return b.activated(b.times(x, weights, bias), fused_activation_function)


@rule("BATCH_MATMUL")
def batch_matmul(
    b: LiteBuilder,
    x: Value,
    y: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    if not is_float(b.dtypes[0]):  # 8-bit integers are summed in the result's 32 bits
        if is_float(b.type(x).dtype):
            raise UnsupportedError("with a scale on only some of its integer tensors")
        x, y = b.typed(x), b.typed(y)
    return b("mmul", x, y, adj_x, adj_y)


@rule("CONV_2D", layer=(0, 1, 2))
@with_attributes_of(_window)
def conv_2d(b: LiteBuilder, x: Value, filters: Value, bias: Value | None = None, **options: Any) -> Value:
    channels, inputs = b.size(0, -1), b.size(1, -1)
    groups = max(channels // inputs, 1) if channels and inputs else 1  # if that is wrong, the op refuses its shapes
    return _finish(
        b, b("conv2d", x, filters, bias, **_window_2d(options), weights_format="OYXI", groups=groups), options
    )


@rule("DEPTHWISE_CONV_2D", layer=(0, 1, 2))
@with_attributes_of(_window)
def depthwise_conv_2d(b: LiteBuilder, x: Value, filters: Value, bias: Value | None = None, **options: Any) -> Value:
    """The filters are [1, height, width, channels * multiplier]."""
    height, width = (b.size(1, axis) or b("size_at", filters, axis) for axis in (1, 2))
    filters = b("reshape", filters, [height, width, b.size(0, -1) or b("size_at", x, -1), -1])
    return _finish(b, b("depthwise_conv2d", x, filters, bias, **_window_2d(options)), options)


@rule("TRANSPOSE_CONV", layer=(2, 1, 3))
@with_attributes_of(_window)
def transpose_conv(
    b: LiteBuilder, shape: Value, filters: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    filters = b("permute", filters, (1, 2, 0, 3))
    return _finish(b, b("deconv2d_tf", shape, filters, x, **_window_2d(options)), options, bias)


@rule("CONV_3D")
@with_attributes_of(_window)
def conv_3d(b: LiteBuilder, x: Value, filters: Value, bias: Value | None = None, **options: Any) -> Value:
    return _finish(b, b("conv3d", x, filters, bias, **_window(**options)), options)


@rule("CONV_3D_TRANSPOSE")
@with_attributes_of(_window)
def conv_3d_transpose(
    b: LiteBuilder, shape: Value, filters: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    return _finish(b, b("deconv3d_tf", shape, filters, x, **_window(**options)), options, bias)


def _pool(b: LiteBuilder, op: str, x: Value, options: dict[str, Any]) -> Value:
    return b(op, x, (options.get("filter_height", 0), options.get("filter_width", 0)), **_window_2d(options))


@rule("MAX_POOL_2D")
@with_attributes_of(_window)
def max_pool_2d(b: LiteBuilder, x: Value, **options: Any) -> Value:
    return _finish(b, _pool(b, "max_pooling2d", x, options), options)


@rule("AVERAGE_POOL_2D")
@with_attributes_of(_window)
def average_pool_2d(b: LiteBuilder, x: Value, **options: Any) -> Value:
    return _finish(b, _pool(b, "avg_pooling2d", x, options), options)


@rule("L2_POOL_2D")
@with_attributes_of(_window)
def l2_pool_2d(b: LiteBuilder, x: Value, **options: Any) -> Value:
    return _finish(b, b("sqrt", _pool(b, "avg_pooling2d", b("square", x), options)), options)


@rule("L2_NORMALIZATION")
def l2_normalization(b: LiteBuilder, x: Value) -> Value:
    squares = b("reduce_sum", b("square", x), -1, keepdims=True)
    return b("mul", x, b("rsqrt", b("maximum", squares, _LEAST_NORM**2)))


@rule("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: LiteBuilder, x: Value, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Value:
    return b("local_response_normalization", x, alpha=alpha, beta=beta, bias=bias, depth=radius)


def _resizing(op: str) -> None:
    @rule(op.upper())
    def resize(
        b: LiteBuilder, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Value:
        if op == "resize_bilinear" and b.dtypes[0].kind != "f":
            raise UnsupportedError("of integers that have no scale")
        return b(op, x, size, align_corners, half_pixel_centers)


_resizing("resize_bilinear")
_resizing("resize_nearest_neighbor")
