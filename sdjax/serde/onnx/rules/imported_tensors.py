"""The ops on plain tensors that the ONNX importer emits, for a node that was edited or copied."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdjax.ir.dtypes import BOOL, FLOAT32, INT64, NARROW, DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ops.signature import Axes, Ints
from sdjax.serde.onnx.idioms import Idioms
from sdjax.serde.onnx.registry import rule
from sdjax.serde.onnx.rules.creation import offsets, random_normal, random_uniform
from sdjax.serde.onnx.rules.indexing import nonzero
from sdjax.serde.onnx.rules.products import rotated
from sdjax.serde.onnx.rules.scattering import COMBINATIONS, by_coordinates
from sdjax.serde.onnx.wires import Extent, Wire, element_type

rule("move_axis")(lambda b, x, source, destination: b.move(x, source, destination))
rule("as_rows")(lambda b, x: b.unsqueeze(x, [0]) if x.rank == 1 else x)
rule("gather_elements")(lambda b, x, indices, axis: b("GatherElements", x, indices.to(INT64), axis=axis))
rule("nonzero")(lambda b, x: b.part(nonzero(b, b.flat(x)), 0, 0, 0) if x.shape == () else nonzero(b, x))
rule("compress")(lambda b, x, condition, axis: b("Compress", x, condition, axis=axis and x.axis(axis)))
rule("quantize_dynamically")(lambda b, x: b.several(3, "DynamicQuantizeLinear", x.to(FLOAT32)))
rule("normal_like")(lambda b, x, mean, stddev, dtype: random_normal(b, mean, stddev, dtype or x.dtype, b.shape(x)))
rule("uniform_like")(lambda b, x, low, high, dtype: random_uniform(b, low, high, dtype or x.dtype, b.shape(x)))


@rule()
def narrow_cast(b: Idioms, x: Wire, like: Wire | None, dtype: DType | None, saturate: bool, rounding: str) -> Wire:
    if (dtype := like.dtype if like and dtype is None else dtype) in NARROW and dtype != x.dtype:
        raise UnsupportedError(f"to {dtype}")
    return x.to(dtype)


@rule()
def pad_axes(b: Idioms, x: Wire, pads: Wire | Ints, constant: Wire | None, axes: Axes, mode: str) -> Wire:
    if mode == "wrap":
        b.require_opset(19)
    chosen = x.axes(axes)
    counts = b.items(pads, 2 * len(chosen))
    pairs = dict(zip(chosen, zip(counts, counts[len(chosen) :], strict=False), strict=True))
    fill = b.scalar(constant) if constant and constant.shape != (0,) else 0
    return b.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], fill, mode)


@rule()
def triangle(b: Idioms, x: Wire, diagonal: Wire | None, upper: bool) -> Wire:
    above, edge = offsets(b, b.size(x, -2), b.size(x, -1)), b.extent(diagonal or 0)
    return b.where(above >= edge if upper else above <= edge, x, 0)


@rule()
def eye_like(b: Idioms, x: Wire, diagonal: int, dtype: DType | None) -> Wire:
    return offsets(b, b.size(x, 0), b.size(x, 1)).eq(diagonal)


@rule()
def one_hot_of_values(b: Idioms, indices: Wire, depth: Extent, values: Wire, axis: int) -> Wire:
    size, places = b.extent(b.number(depth, INT64)), b.unsqueeze(indices.to(INT64), [-1])
    hits = b.where(places < 0, places + size, places).eq(b.arange(size))
    return b.where(b.move(hits, -1, axis), b.take(values, 1), b.take(values, 0))


@rule()
def axes_or_all(b: Idioms, x: Wire, axes: Wire, of_size_one: bool) -> Wire:
    if axes.fixed(0):
        return axes
    return b.constant([axis for axis in range(x.rank) if not of_size_one or x.fixed(axis) == 1], INT64)


@rule()
def scatter_elements(b: Idioms, x: Wire, indices: Wire, updates: Wire, axis: int, reduction: str) -> Wire:
    _require_reduction(b, reduction)
    return b(
        "ScatterElements",
        x,
        indices.to(INT64),
        updates,
        axis=axis,
        reduction=None if reduction == "none" else reduction,
    )


@rule()
def scatter_slices(b: Idioms, x: Wire, indices: Wire, updates: Wire, reduction: str) -> Wire:
    _require_reduction(b, reduction)
    return by_coordinates(b, COMBINATIONS["update" if reduction == "none" else reduction], x, indices, updates)


def _require_reduction(b: Idioms, reduction: str) -> None:
    if reduction == "mean":
        raise UnsupportedError("with reduction='mean'")
    if reduction in ("max", "min"):
        b.require_opset(18)


@rule()
def unique_slices(b: Idioms, x: Wire, axis: int | None, sorted: bool) -> Sequence[Wire]:
    return b.several(4, "Unique", x if x.is_float else x.to(INT64), axis=axis, sorted=int(sorted))


def _layout(scale: Wire, axis: int, block_size: int) -> dict[str, Any]:
    return {} if scale.shape in ((), (1,)) else {"axis": axis, "block_size": block_size or None}


@rule()
def quantize_linear(
    b: Idioms,
    x: Wire,
    scale: Wire,
    zero_point: Wire | None,
    axis: int,
    block_size: int,
    dtype: DType | None,
    precision: DType | None,
) -> Wire:
    scale = scale if precision is None else scale.to(precision)
    wanted = None if zero_point or dtype is None else element_type(dtype)
    return b(
        "QuantizeLinear", x.to(scale.dtype), scale, zero_point, output_dtype=wanted, **_layout(scale, axis, block_size)
    )


@rule()
def dequantize_linear(
    b: Idioms, x: Wire, scale: Wire, zero_point: Wire | None, axis: int, block_size: int, dtype: DType | None
) -> Wire:
    return b("DequantizeLinear", x, scale.to(FLOAT32), zero_point, **_layout(scale, axis, block_size))


@rule()
def integer_matmul(b: Idioms, x: Wire, y: Wire, x_zero_point: Wire | None, y_zero_point: Wire | None) -> Wire:
    if x_zero_point and x_zero_point.shape not in ((), (1,)):
        raise UnsupportedError("with a zero point for each row, which ONNX Runtime does not take")
    return b("MatMulInteger", x, y, x_zero_point, y_zero_point)


def _unpacked(b: Idioms, x: Wire, heads: int) -> Wire:
    if x.rank == 4:
        return x
    batch, steps, features = b.sizes(x)
    return b.transpose(b.reshape(x, [batch, steps, heads, features // heads]), [0, 2, 1, 3])


@rule()
def split_heads(
    b: Idioms, queries: Wire, keys: Wire | None, values: Wire | None, bias: Wire | None, heads: int, key_heads: int
) -> Sequence[Wire]:
    parts, counts = [each for each in (queries, keys, values) if each], [heads, key_heads, key_heads]
    if len(parts) < 3:
        if parts[-1].rank != 3:
            raise UnsupportedError("with parts that are packed along an axis of their own")
        shares = counts[len(parts) - 1 :]
        packed = _unpacked(b, parts.pop(), sum(shares))
        split = b.several(len(shares), "Split", packed, split=shares, axis=1)
    else:
        split = []
    results = [*(_unpacked(b, part, count) for part, count in zip(parts, counts, strict=False)), *split]
    start: Extent = 0
    for at, result in enumerate(results if bias else ()):
        count, features = b.size(result, 1), b.size(result, 3)
        if bias and (at >= len(parts) or parts[at].rank == 3):
            share = b.part(bias.to(result.dtype), start, start + count * features, 0)
            results[at] = result + b.reshape(share, [count, 1, features])
        start += count * features
    return results


@rule()
def merge_heads(b: Idioms, x: Wire, like: Wire) -> Wire:
    batch, heads, steps, features = b.sizes(x)
    return x if like.rank == 4 else b.reshape(b.transpose(x, [0, 2, 1, 3]), [batch, steps, heads * features])


def _each_example(b: Idioms, numbers: Wire) -> Wire:
    return b.reshape(numbers.to(INT64), [-1, 1, 1, 1])


@rule("attention_mask")
def attention_mask(
    b: Idioms,
    queries: Wire,
    keys: Wire,
    mask: Wire | None,
    lengths: Wire | None,
    offsets: Wire | None,
    before: int | None,
    after: int | None,
    pad_mask: bool,
) -> Wire:
    places, seen = b.arange(steps := b.size(keys, 2)), b.constant(np.ones((1, 1, 1, 1), bool))
    if lengths:
        seen &= places < _each_example(b, lengths)
    ahead = places - b.unsqueeze(b.arange(b.size(queries, 2)), [1])
    ahead = ahead - _each_example(b, offsets) if offsets else ahead
    for distance, most in ((-ahead, before), (ahead, after)):
        seen = seen if most is None else seen & (distance <= most)
    if mask is None:
        return seen
    mask = mask if mask.is_float or mask.dtype == BOOL else mask.to(FLOAT32)
    hidden = -math.inf if mask.is_float else 0
    if pad_mask and mask.rank:
        mask = b.pad(mask, [*[(0, 0)] * (mask.rank - 1), (0, b.at_least(steps - b.size(mask, -1), 0))], hidden)
    return b.where(seen, mask, hidden)


@rule()
def key_padding_bias(b: Idioms, padding: Wire, keys: Wire, fill: float) -> Wire:
    if padding.rank > 1:
        kept = b.unsqueeze(padding > 0, range(1, 5 - padding.rank))
    else:
        batch, places = b.size(keys, 0), b.arange(b.size(keys, 2))
        starts = b.part(b.vector([padding, b.full([batch], 0, INT64)]), batch, batch * 2, 0)
        starts *= b.constant(b.size(padding, 0)).eq(batch * 2).to(INT64)
        kept = (places < _each_example(b, b.part(padding, 0, batch, 0))) & (places >= _each_example(b, starts))
    return b.where(kept, b.constant(0.0), fill)


@rule()
def rotate_by_tables(
    b: Idioms,
    x: Wire,
    cos: Wire,
    sin: Wire,
    positions: Wire | None,
    heads: int,
    interleaved: bool,
    rotary_size: int | None,
) -> Wire:
    size = b.size(cos, -1) * 2 if rotary_size is None else rotary_size
    wide = b.wide(_unpacked(b, x, heads or (x.rank == 3 and x.fixed(2) // (rotary_size or 2 * cos.fixed(-1)))))
    if positions:
        if positions.rank < 2:
            positions = b.reshape(positions.to(INT64), [-1, 1]) + b.arange(b.size(wide, 2))
        cos, sin = b.take(cos, positions), b.take(sin, positions)
    cos, sin = (b.unsqueeze(b.part(table, 0, size // 2, 2).to(wide.dtype), [1]) for table in (cos, sin))
    return merge_heads(b, rotated(b, wide, cos, sin, size, interleaved), x)
