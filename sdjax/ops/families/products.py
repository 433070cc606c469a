"""Matrix products. They take their precision from the graph's `precision` option."""

import numpy as np

from sdjax.ir.dtypes import FLOAT64, is_float
from sdjax.ops.context import available, xp
from sdjax.ops.geometry import clash, need_rank, stretches_to
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Number


def _transposed(x: Array, flag: bool) -> Array:
    return xp.swapaxes(x, -1, -2) if flag and x.ndim > 1 else x


@op("sd", "linalg", "linalg.matmul", "var")
def mmul(
    x: Number, y: Number, transpose_x: bool = False, transpose_y: bool = False, transpose_z: bool = False
) -> Array:
    """x @ y as in NumPy: leading axes broadcast, and a vector acts as a row or a column.

    The flags swap the last two axes of x, of y and of the result.
    """
    need_rank(x, 1)
    need_rank(y, 1)
    left, right = _transposed(x, transpose_x), _transposed(y, transpose_y)
    inner, other = left.shape[-1], right.shape[-2 if right.ndim > 1 else 0]
    if reason := f"{inner} != {other}" if inner != other else clash(x.shape[:-2], y.shape[:-2]):
        raise shape_problem(f"cannot multiply {{}} by {{}}: {reason}", x, y)
    return _transposed(xp.matmul(left, right), transpose_z)


@op("nn")
def linear(x: Number, weights: Number, bias: Number | None = None) -> Array:
    """x @ weights + bias, for weights of shape (in, out)."""
    need_rank(weights, 2, 2)
    return gemm(x, weights, bias)


@op()
def gemm(
    x: Number,
    y: Number,
    bias: Number | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Array:
    """alpha * (x @ y) + beta * bias. As in BLAS, a beta of 0 leaves the bias unread."""
    product = mmul(x, y, transpose_x, transpose_y)
    if bias is None or beta == 0:
        return _scaled(product, alpha).astype(x.dtype)
    stretches_to(bias, product)
    product, bias = _scaled(product, alpha), _scaled(bias, beta)
    common = np.promote_types(product.dtype, bias.dtype)
    return (product.astype(common) + bias.astype(common)).astype(x.dtype)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else (x if is_float(x.dtype) else x.astype(available(FLOAT64))) * factor
