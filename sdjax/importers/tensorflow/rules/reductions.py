"""Reductions over axes and segments, counting, and sorting."""

import itertools
from collections.abc import Sequence

import ml_dtypes

from sdjax.importers.tensorflow.registry import INT32, TfBuilder, rule, same_as
from sdjax.importers.values import operands
from sdjax.ir.dtypes import INT64, DType, is_float, kind_of
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

same_as(1, L2Loss="l2_loss")


def _reduction(op_type: str, op: str) -> None:
    @rule(op_type)
    def reduce(b: TfBuilder, x: Value, axis: Value, *, T: DType | None = None, keep_dims: bool = False) -> Value:
        options = {"truncate": True} if op == "reduce_mean" and T is not None and kind_of(T) in "iu" else {}
        return b.narrowed(b(op, x, axis=axis, keepdims=keep_dims, **options), T)


def _running(op_type: str, op: str) -> None:
    @rule(op_type)
    def run(b: TfBuilder, x: Value, axis: Value, *, T: DType, exclusive: bool = False, reverse: bool = False) -> Value:
        return b.narrowed(b(op, x, axis=axis, exclusive=exclusive, reverse=reverse), T)


for _name in ("Sum", "Prod", "Mean", "Max", "Min", "All", "Any"):
    _reduction(_name, f"reduce_{_name.lower()}")
_running("Cumsum", "cumsum")
_running("Cumprod", "cumprod")


@rule("EuclideanNorm")
def euclidean_norm(b: TfBuilder, x: Value, axis: Value, *, T: DType, keep_dims: bool = False) -> Value:
    squares = b("reduce_sum", b("square", b("abs", x)), axis=axis, keepdims=keep_dims)
    return b("cast", b.root(b("cast", squares, "float64") if kind_of(T) in "iu" else squares), T)


@rule("ArgMax")
def argmax(b: TfBuilder, x: Value, axis: Value, *, output_type: DType = INT64) -> Value:
    return b.cast(b("argmax", x, axis=axis), output_type)


@rule("ArgMin")
def argmin(b: TfBuilder, x: Value, axis: Value, *, output_type: DType = INT64) -> Value:
    return b.cast(b("argmin", x, axis=axis), output_type)


@rule("TopKV2", "values indices")
def top_k(b: TfBuilder, x: Value, k: Value | int, *, sorted: bool = True, index_type: DType = INT32) -> Sequence[Value]:
    values, indices = b.several("top_k", x, k)  # sorted is one of the orders that TensorFlow may give
    return values, b.cast(indices, index_type)


@rule("TopK", "values indices")
def top_k_1(b: TfBuilder, x: Value, *, k: int, sorted: bool = True) -> Sequence[Value]:
    return top_k(b, x, k)


@rule("InTopKV2")
def in_top_k(b: TfBuilder, predictions: Value, targets: Value, k: Value | int) -> Value:
    """False for a target that is out of range, and for a row with any score that is not finite."""
    classes = b("clip", b("cast", targets, INT64), 0, b("sub", b("size_at", predictions, 1), 1))
    valid = b("logical_and", b("eq", classes, targets), b("reduce_all", b("is_finite", predictions), 1))
    return b("logical_and", valid, b("in_top_k", predictions, classes, k))


@rule("InTopK")
def in_top_k_1(b: TfBuilder, predictions: Value, targets: Value, *, k: int) -> Value:
    return in_top_k(b, predictions, targets, k)


@rule("NthElement")
def nth_element(b: TfBuilder, x: Value, n: Value, *, T: DType, reverse: bool = False) -> Value:
    element = b("nth_element", x, n, reverse)
    if not is_float(T):
        return element
    # Equal elements share the gradient evenly, as they do that of a maximum.
    equals = b("where", b("eq", x, b("expand_dims", element, -1)), x, float("-inf"))
    return b("where", b("is_finite", element), b("reduce_max", equals, -1), element)


@rule("LowerBound")
def lower_bound(b: TfBuilder, sequences: Value, values: Value, *, out_type: DType = INT32) -> Value:
    return b.cast(b("search_sorted", sequences, values), out_type)


@rule("UpperBound")
def upper_bound(b: TfBuilder, sequences: Value, values: Value, *, out_type: DType = INT32) -> Value:
    return b.cast(b("search_sorted", sequences, values, right=True), out_type)


def _by_segment(b: TfBuilder, how: str, data: Value, ids: Value, count: Value, dtype: DType) -> Value:
    """Rows with a negative id are left out: they go to a segment before the first."""
    if b.never_negative(ids):
        return b.narrowed(b(f"unsorted_segment_{how}", data, ids, count), dtype)
    ids, count = b("add", b("maximum", b("cast", ids, "int64"), -1), 1), b("add", count, 1)
    return b.narrowed(b("getitem", b(f"unsorted_segment_{how}", data, ids, count), key=((1, None, None),)), dtype)


def _segments(name: str) -> None:
    how = name.lower()

    @rule(f"Segment{name}")
    def sorted_ids(b: TfBuilder, data: Value, ids: Value, *, T: DType) -> Value:
        result = b(f"segment_{how}", data, ids)
        return b("cast", result, T) if kind_of(T) in "iu" else result

    if name != "Mean":

        @rule(f"UnsortedSegment{name} Segment{name}V2")
        def any_ids(b: TfBuilder, data: Value, ids: Value, count: Value, *, T: DType) -> Value:
            result = _by_segment(b, how, data, ids, count, T)
            if how not in ("max", "min") or not is_float(T):
                return result
            # TensorFlow starts from the extreme finite value, so a segment of masked scores does not give -inf.
            largest = float(ml_dtypes.finfo(T).max)
            return b("maximum", result, -largest) if how == "max" else b("minimum", result, largest)


def _sparse_segments(name: str, how: str) -> None:
    @rule(f"SparseSegment{name} SparseSegment{name}WithNumSegments")
    def reduce(b: TfBuilder, data: Value, indices: Value, ids: Value, count: Value | None = None, *, T: DType) -> Value:
        count = count or b("add", b("maximum", b("reduce_max", ids), -1), 1)
        return b.narrowed(b(f"unsorted_segment_{how}", b("gather", data, b.indices(indices)), ids, count), T)


for _name in ("Sum", "Prod", "Mean", "Max", "Min"):
    _segments(_name)
for _name, _how in {"Sum": "sum", "Mean": "mean", "SqrtN": "sqrt_n"}.items():
    _sparse_segments(_name, _how)


def _bins(b: TfBuilder, size: Value) -> Value:
    """Keras clips the number of bins that the data needs to one value, so that it is a constant after all."""
    outer = operands(size, "minimum")
    for most, raised in itertools.permutations(outer, 2):
        floors = [known for x in operands(raised, "maximum") if (known := b.known(x)) is not None]
        if (limit := b.known(most)) is not None and any(x.shape == limit.shape == () and x >= limit for x in floors):
            return most
    return size


@rule("Bincount")
def bincount(b: TfBuilder, values: Value, size: Value, weights: Value) -> Value:
    return b("count_into_bins", values, weights, _bins(b, size))


@rule("DenseBincount")
def dense_bincount(b: TfBuilder, values: Value, size: Value, weights: Value, *, binary_output: bool = False) -> Value:
    return b("count_into_bins", values, weights, _bins(b, size), by_row=True, binary=binary_output)


@rule("RaggedBincount")
def ragged_bincount(
    b: TfBuilder, splits: Value, values: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    rows, count = b("row_ids", splits, b.length(values)), b("sub", b.length(splits), 1)
    return b("count_into_bins", values, weights, _bins(b, size), rows, count, binary=binary_output)


@rule("HistogramFixedWidth")
def histogram(b: TfBuilder, values: Value, value_range: Value, nbins: Value, *, dtype: DType = INT32) -> Value:
    return b.cast(b("histogram_fixed_width", values, value_range, nbins), dtype)


@rule("Unique", "y idx")
def unique(b: TfBuilder, x: Value, *, out_idx: DType = INT32) -> Sequence[Value]:
    values, places = b.several("unique", x)
    return values, b.cast(places, out_idx)


@rule("UniqueWithCounts", "y idx count")
def unique_with_counts(b: TfBuilder, x: Value, *, out_idx: DType = INT32) -> Sequence[Value]:
    values, *numbers = b.several("unique_with_counts", x)
    return [values, *(b.cast(each, out_idx) for each in numbers)]


@rule("UniqueV2", "y idx")
@rule("UniqueWithCountsV2", "y idx count")
def unique_along(b: TfBuilder, x: Value, axis: Value, *, out_idx: DType = INT32) -> Sequence[Value]:
    if (known := b.known(axis)) is None:
        raise UnsupportedError("with an axis that is not constant")
    along = known.item() if known.size else 0
    labels = b.several("unique", x)[1]  # so that each NaN is distinct
    _, firsts, *numbers = b.several("unique_slices", labels, along, sorted=False)
    results = [b("gather", x, firsts, along), *(b.cast(each, out_idx) for each in numbers)]
    return results[:2] if b.node.source.op == "UniqueV2" else results


@rule("ListDiff", "out idx")
def list_diff(b: TfBuilder, x: Value, y: Value, *, out_idx: DType = INT32) -> Sequence[Value]:
    values, places = b.several("set_difference", x, y)
    return values, b.cast(places, out_idx)
