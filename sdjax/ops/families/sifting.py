"""More ops whose results' sizes depend on the data. `size=` is as in `selection.py`."""

from jax import lax

from sdjax.ops.context import index_dtype, settle, xp
from sdjax.ops.families.selection import argwhere, boolean_mask
from sdjax.ops.geometry import need_rank, one_axis
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Mask, Ordered, Size, Tensor


@op(strings=True)
def nonzero(x: Tensor, *, size: Size = None) -> Array:
    """The int64 coordinates of the elements that are not zero, as [rank, count]."""
    return argwhere(xp.atleast_1d(x), size=size).T[: x.ndim]


@op()
def compress(x: Tensor, condition: Mask, axis: int | None = None, *, size: Size = None) -> Array:
    """The slices of x along an axis, or its elements, where a vector is true. Those past its end are left out."""
    need_rank(condition, 1, 1)
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(x, axis))
    common = min(len(condition), x.shape[axis])
    return boolean_mask(lax.slice_in_dim(x, 0, common, axis=axis), condition[:common], axis, size=size)


def _at(x: Array, positions: Array) -> Array:
    return (
        x.at[positions].get(mode="fill", fill_value=0) if len(x) else xp.zeros(positions.shape + x.shape[1:], x.dtype)
    )


def _lexical_order(rows: Array) -> Array:
    """The stable order of a matrix's rows, by one stable sort for each column from the last to the first."""

    def by_column(order: Array, column: Array) -> tuple[Array, None]:
        return _at(order, xp.argsort(_at(column, order), stable=True)), None

    return lax.scan(by_column, xp.arange(len(rows), dtype=index_dtype()), rows.T, reverse=True)[0]


@op(results=4)
def unique_slices(
    x: Ordered, axis: int | None = None, *, sorted: bool = True, size: Size = None
) -> tuple[Array, Array, Array, Array]:
    """The distinct slices of x along an axis, or its distinct elements: `sorted`, or in order of first appearance.

    Also gives, as int64, where each first appears, which of them each slice of x is, and how often each occurs.
    All NaN count as one value.
    """
    slices = x.ravel() if axis is None else xp.moveaxis(x, one_axis(x, axis), 0)
    total = len(slices)
    rows = lax.stop_gradient(slices).reshape(total, slices.size // max(total, 1))
    order = _lexical_order(rows)
    ordered = _at(rows, order)
    earlier = xp.roll(ordered, 1, 0)
    same = (ordered == earlier) | ((ordered != ordered) & (earlier != earlier))
    starts = ~same.all(1) | (xp.arange(total) == 0)
    (count,) = settle(xp.count_nonzero(starts), size)
    groups = xp.cumsum(starts, dtype=order.dtype) - 1
    first = xp.full(count, total, order.dtype).at[groups].min(order, mode="drop")
    counts = xp.zeros(count, order.dtype).at[groups].add(1, mode="drop")
    inverse = _at(groups, xp.argsort(order))
    if not sorted:
        appearance = xp.argsort(first)
        first, counts = _at(first, appearance), _at(counts, appearance)
        inverse = _at(xp.argsort(appearance).astype(order.dtype), inverse)
    return xp.moveaxis(_at(slices, first), 0, axis or 0), first, inverse, counts
