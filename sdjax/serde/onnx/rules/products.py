"""Matrix products and attention."""

import math
from collections.abc import Sequence

from sdjax.ir.dtypes import BOOL
from sdjax.ops.signature import Ints
from sdjax.serde.onnx.idioms import END, Idioms
from sdjax.serde.onnx.registry import rule
from sdjax.serde.onnx.rules.activations import relu
from sdjax.serde.onnx.rules.creation import offsets
from sdjax.serde.onnx.wires import Extent, Wire


def _transposed(b: Idioms, x: Wire, flag: bool = True) -> Wire:
    return b.move(x, -1, -2) if flag and x.rank > 1 else x


@rule()
def mmul(
    b: Idioms, x: Wire, y: Wire, transpose_x: bool = False, transpose_y: bool = False, transpose_z: bool = False
) -> Wire:
    return _transposed(b, b("MatMul", _transposed(b, x, transpose_x), _transposed(b, y, transpose_y)), transpose_z)


@rule()
def gemm(
    b: Idioms,
    x: Wire,
    y: Wire,
    bias: Wire | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Wire:
    if bias and beta and x.is_float and x.shape and y.shape and x.rank == y.rank == 2:
        return b("Gemm", x, y, bias, alpha=alpha, beta=beta, transA=int(transpose_x), transB=int(transpose_y))
    result = mmul(b, x, y, transpose_x, transpose_y)
    if (alpha, beta) != (1, 1):
        result, bias = b.floating(result), bias and b.floating(bias)
    return result * alpha + bias * beta if bias and beta else result * alpha


@rule()
def batch_mmul(
    b: Idioms, inputs_a: Sequence[Wire], inputs_b: Sequence[Wire], transpose_a: bool, transpose_b: bool
) -> Sequence[Wire]:
    return [mmul(b, x, y, transpose_a, transpose_b) for x, y in zip(inputs_a, inputs_b, strict=True)]


@rule()
def tensor_mmul(
    b: Idioms, x: Wire, y: Wire, axes_x: Ints, axes_y: Ints, transpose_x: bool, transpose_y: bool, transpose_z: bool
) -> Wire:
    x, y = (b("Transpose", each) if flag else each for each, flag in ((x, transpose_x), (y, transpose_y)))
    inner_x, inner_y = x.axes(axes_x), y.axes(axes_y)
    outer_x, outer_y = ([a for a in range(z.rank) if a not in inner] for z, inner in ((x, inner_x), (y, inner_y)))
    left = b("Flatten", b.transpose(x, outer_x + inner_x), axis=len(outer_x))
    right = b("Flatten", b.transpose(y, inner_y + outer_y), axis=len(inner_y))
    result = b.reshape(mmul(b, left, right), [b.size(x, a) for a in outer_x] + [b.size(y, a) for a in outer_y])
    return b("Transpose", result) if transpose_z else result


@rule()
def cross(net: Idioms, a: Wire, b: Wire) -> Wire:
    a1, a2, b1, b2 = (net.take(x, order, -1) for x in (a, b) for order in ([1, 2, 0], [2, 0, 1]))
    return a1 * b2 - a2 * b1


def _scaled(b: Idioms, scores: Wire, features: Extent) -> Wire:
    if isinstance(features, int):
        return scores * (1 / math.sqrt(max(features, 1)))
    return scores / b("Sqrt", b.maximum(features, 1).to(scores.dtype))


@rule()
def dot_product_attention(b: Idioms, queries: Wire, keys: Wire, values: Wire, mask: Wire | None, scaled: bool) -> Wire:
    scores = mmul(b, b.wide(queries), b.wide(keys), transpose_x=True)
    scores = _scaled(b, scores, b.size(queries, -2)) if scaled else scores
    if mask:
        scores += b.unsqueeze(mask.to(scores.dtype) - 1, range(1, queries.rank - 1)) * 1e9
    return mmul(b, b.wide(values), b.softmax(scores), transpose_y=True)


@rule()
def multi_head_dot_product_attention(
    b: Idioms,
    queries: Wire,
    keys: Wire,
    values: Wire,
    wq: Wire,
    wk: Wire,
    wv: Wire,
    wo: Wire,
    mask: Wire | None,
    scaled: bool,
) -> Wire:
    q, k, v = (mmul(b, w, b.unsqueeze(x, [1])) for w, x in ((wq, queries), (wk, keys), (wv, values)))
    attended = dot_product_attention(b, q, k, v, mask, scaled).to(wo.dtype)
    return mmul(b, wo, b.reshape(attended, [b.size(queries, 0), b.size(wo, 0), b.size(queries, 2)]), transpose_x=True)


@rule()
def scaled_dot_product_attention(
    b: Idioms, queries: Wire, keys: Wire, values: Wire, mask: Wire | None, causal: bool, scale: float | None
) -> Wire:
    heads, groups = b.size(queries, 1), b.size(keys, 1)
    if heads != groups:  # which holds too where either is open
        keys, values = (b.take(x, b.arange(heads) / (heads // groups), 1) for x in (keys, values))
    scores = mmul(b, b.wide(queries), b.wide(keys), transpose_y=True)
    scores = _scaled(b, scores, b.size(queries, -1)) if scale is None else scores * scale
    if mask:
        scores = b.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.to(scores.dtype)
    if causal:
        scores = b.where(offsets(b, b.size(queries, 2), b.size(keys, 2)) > 0, -math.inf, scores)
    weights = b.softmax(scores)
    if mask:  # a query that sees no key gives zeros
        weights = b.where(b.reduce("Max", scores, [-1], True).eq(-math.inf), 0, weights)
    return mmul(b, weights, b.wide(values))


@rule()
def rotary_embedding(
    b: Idioms, x: Wire, positions: Wire | None, base: float, interleaved: bool, rotary_size: int | None
) -> Wire:
    x, size = b.wide(x), b.size(x, -1) if rotary_size is None else rotary_size
    positions = (positions or b.arange(b.size(x, -2))).to(x.dtype)
    if positions.rank == 2:
        positions = b.unsqueeze(positions, range(1, x.rank - 2))
    exponents = b.arange(size // 2).to(x.dtype) * -2 / b.number(size, x.dtype)
    angles = b.unsqueeze(positions, [-1]) * b("Pow", base, exponents)
    return rotated(b, x, b("Cos", angles), b("Sin", angles), size, interleaved)


def rotated(b: Idioms, x: Wire, cos: Wire, sin: Wire, size: Extent, interleaved: bool) -> Wire:
    """x with its first `size` features turned in pairs."""
    if interleaved:
        first, second = (b.slice(x, [start], [size], [-1], [2]) for start in (0, 1))
    else:
        first, second = b.part(x, 0, size // 2, -1), b.part(x, size // 2, size, -1)
    turned = b.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    turned = b.reshape(turned, [*b.sizes(x)[:-1], size])
    return turned if size == b.size(x, -1) else b.concat([turned, b.part(x, size, END, -1)], -1)


@rule()
def low_rank_update(b: Idioms, weights: Wire, left: Wire, right: Wire, scale: float) -> Wire:
    """For factors that are fed. Stored ones are merged into the weights."""
    return weights + b.reshape(mmul(b, left, right) * scale, b.shape(weights))


rule("linear")(lambda b, x, weights, bias: gemm(b, x, weights, bias))
rule("relu_layer")(lambda b, x, weights, bias: relu(b, gemm(b, x, weights, bias)))
rule("einsum")(lambda b, equation, inputs: b("Einsum", *inputs, equation=equation.replace(" ", "")))
rule("matrix_determinant")(lambda b, x: b("Det", b.wide(x)))
