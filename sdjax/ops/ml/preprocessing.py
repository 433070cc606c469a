"""Pre- and post-processing for classical models: lookup, scaling and transforms."""

import math
from typing import Literal

import jax
from jax import lax
from jax.scipy.special import ndtri

from sdjax.ir.dtypes import FLOAT32, INT32
from sdjax.ops.context import index_dtype, require, widened, xp
from sdjax.ops.geometry import need_rank, need_sizes
from sdjax.ops.math.arithmetic import rounded, true_divide
from sdjax.ops.math.distances import norm1, norm2
from sdjax.ops.math.reductions import reduce_max
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index, Ordered, Real
from sdjax.ops.tensor.creation import one_hot
from sdjax.ops.tensor.pad import pad_axes
from sdjax.ops.tensor.shapes import as_rows

_FEW_KEYS = 32


@op()
def position_in(x: Ordered, keys: Ordered) -> Array:
    """The int64 index of each element of x in a vector of keys, or the number of keys if it is absent.

    NaN matches NaN, and of equal keys the last counts.
    """
    need_rank(keys, 1, 1)
    if keys.size == 0:
        return xp.zeros(x.shape, index_dtype())
    x, keys = lax.stop_gradient(x), lax.stop_gradient(keys)
    if isinstance(keys.size, int) and keys.size <= _FEW_KEYS:  # no sort and no loop, so it fuses with its readers
        column = x[..., None]
        matches = (column == keys[(None,) * x.ndim]) | ((column != column) & (keys != keys)[(None,) * x.ndim])
        last = xp.where(matches, lax.broadcasted_iota(INT32, matches.shape, x.ndim), -1).max(-1)
        return xp.where(last < 0, len(keys), last).astype(index_dtype())
    order = xp.argsort(keys, stable=True).astype(index_dtype())
    place = xp.take(order, xp.searchsorted(xp.take(keys, order, mode="clip"), x, "right") - 1, mode="wrap")
    key = xp.take(keys, place, mode="clip")
    return xp.where((key == x) | ((key != key) & (x != x)), place, len(keys))


@op()
def mark_categories(positions: Index, count: int, *, allow_unknown: bool = True) -> Array:
    """Float32 one-hot rows for positions among `count` categories. Any other gives zeros, or fails the run."""
    need_sizes([count])
    if not allow_unknown:
        require(positions < count, "got a category that it does not know")
    return one_hot(positions, count)


@op()
def fit_columns(x: Real, width: int) -> Array:
    """x as a float32 matrix with a row for each example, truncated or zero-padded to `width` columns."""
    rows = as_rows(x)
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return pad_axes(rows.astype(FLOAT32), (0, 0, 0, width - rows.shape[1]))


@op()
def normalize_rows(x: Float, norm: Literal["max", "l1", "l2"]) -> Array:
    """Each row divided by its greatest element or its norm, unless that is 0."""
    need_rank(x, 1, 2)
    divisor = {"max": reduce_max, "l1": norm1, "l2": norm2}[norm](x, (-1,), keepdims=True)
    return true_divide(x, xp.where(divisor == 0, 1, divisor))


@op()
def transform_scores(x: Float, how: Literal["softmax", "logistic", "softmax_zero", "probit"]) -> Array:
    """Apply a link function to rows of scores. "softmax_zero" skips scores of 0, and "probit" is Phi^-1."""
    need_rank(x, 1)
    scores = widened(x)
    if how in ("logistic", "probit"):
        return (jax.nn.sigmoid if how == "logistic" else ndtri)(scores).astype(x.dtype)
    counted = xp.abs(scores) > 1e-7 if how == "softmax_zero" else None
    return jax.nn.softmax(rounded(scores), -1, where=counted).astype(x.dtype)
