"""Cumulative sums and products."""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import one_axis, some_axes
from sdjax.ops.math.reductions import merge_axes, summable, unmerge_axes
from sdjax.ops.nn.activations import softplus
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Axes, Float, Static, Tensor


def _running(scan: Callable[..., Array], start: int, x: Array, axis: Axes, exclusive: bool, reverse: bool) -> Array:
    x = summable(x)
    axes = some_axes(x, axis)
    rows, along = (widened(x), axes[0]) if len(axes) == 1 else (merge_axes(widened(x), axis)[0], x.ndim - len(axes))
    if exclusive:  # shifted, since undoing each element would fail on inf, and on 0 in a product
        head, rest, most = (rows[(slice(None),) * along + (part,)] for part in np.s_[:1, 1:, :-1])
        edge = xp.full_like(head, start)
        rows = xp.concatenate([rest, edge] if reverse else [edge, most], along)
    totals = scan(rows, along, reverse)
    return (totals if len(axes) == 1 else unmerge_axes(totals, x, axis)).astype(x.dtype)


@op("sd", "op")
def cumsum(x: Tensor, axis: Static[Axes] = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The cumulative sum, in the shape of x and the dtype that `sum` gives.

    Over several axes, or by default all, it runs in their row-major order. `exclusive` leaves each element out of
    its own sum, and `reverse` runs from the end.
    """
    return _running(lax.cumsum, 0, x, axis, exclusive, reverse)


@op("sd", "op")
def cumprod(x: Tensor, axis: Static[Axes] = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The cumulative product, in the shape of x and the dtype that `prod` gives.

    Over several axes, or by default all, it runs in their row-major order. `exclusive` leaves each element out of
    its own product, and `reverse` runs from the end.
    """
    return _running(lax.cumprod, 1, x, axis, exclusive, reverse)


def _log_add_exp(a: Array, b: Array) -> Array:
    """`logaddexp` with a gradient of 0, not NaN, where both are -inf."""
    high, low = xp.where(a > b, a, b), xp.where(a > b, b, a)
    gap = xp.where(xp.isinf(high) & (a == b), -math.inf, low - high)
    return xp.where(xp.isneginf(high) & (a == b), -math.inf, high + softplus(gap))


@op()
def log_cum_sum_exp(x: Float, axis: int = 0) -> Array:
    """ln(cumsum(exp(x))) along an axis, without overflow."""
    return lax.associative_scan(_log_add_exp, widened(x), axis=one_axis(x, axis)).astype(x.dtype)
