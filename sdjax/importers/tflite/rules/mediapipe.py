"""The custom ops of MediaPipe's segmenters. Their options are C structs of 32-bit integers."""

import struct
from collections.abc import Sequence
from typing import Any

from sdjax.formats.refusals import choice
from sdjax.importers.tflite.registry import LiteBuilder, rule
from sdjax.importers.tflite.rules.layers import transpose_conv
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value


def _read_convolution(data: bytes) -> dict[str, Any]:
    return dict(zip(("padding", "stride_w", "stride_h"), struct.unpack_from("<3i", data), strict=True))


def _read_pool(data: bytes) -> dict[str, Any]:
    _, *window, activation = struct.unpack_from("<6i", data)  # after the padding: two strides, then two sizes
    return {"window": window, "activation": activation}


def _tile_size(image: Sequence[int | None] | None, window: Sequence[int], activation: int) -> int:
    """The side of a pool's squares, which must cover the larger image exactly, so that padding plays no part."""
    if activation or len(set(window)) != 1 or not image or any(size is None or size % window[0] for size in image[1:3]):
        raise UnsupportedError("with an activation, or with windows that are not squares that tile the image")
    return window[0]


@rule("Convolution2DTransposeBias", read_options=_read_convolution)
def transpose_conv_bias(
    b: LiteBuilder, x: Value, filters: Value, bias: Value, *, padding: int = 0, stride_w: int = 0, stride_h: int = 0
) -> Value:
    if (shape := b.result_shapes[0]) is None or None in shape[1:]:
        raise UnsupportedError("with a result of unknown size")
    sizes = b.builder.operand([b("size_at", x, 0), *shape[1:]], b.origin)
    mode = choice("padding", padding, {1: "SAME", 2: "VALID"})
    return transpose_conv(b, sizes, filters, x, bias, padding=mode, stride_w=stride_w, stride_h=stride_h)


@rule("MaxPoolingWithArgmax2D", read_options=_read_pool)
def max_pool_with_argmax(b: LiteBuilder, x: Value, *, window: Sequence[int] = (), activation: int = 0) -> list[Value]:
    """A position counts within its window. MediaPipe stores it as a float, with 0.1 added."""
    size = _tile_size(b.shapes[0], window, activation)
    windows = b("stack", *b.parts(size**2, "split", b("space_to_depth", x, size, "NHWC"), size**2, axis=-1), axis=-1)
    return [b("reduce_max", windows, -1), b("add", b.typed(b("argmax", windows, axis=-1), 1), 0.1)]


@rule("MaxUnpooling2D", read_options=_read_pool)
def max_unpool(b: LiteBuilder, x: Value, positions: Value, *, window: Sequence[int] = (), activation: int = 0) -> Value:
    if b.type(positions).dtype != b.dtypes[0]:  # TensorFlow Addons has an op of this name
        raise UnsupportedError("with positions that count over the whole image")
    size, positions = _tile_size(b.result_shapes[0], window, activation), b("floor", positions)
    b.budget.add_nodes(size**2)
    parts = [b("where", b("eq", positions, n), x, 0) for n in range(size**2)]
    return b("depth_to_space", b("concat", *parts, axis=-1), size, "NHWC")
