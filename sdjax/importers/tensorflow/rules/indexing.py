"""Slices, gathers and scatters, and sparse and ragged tensors."""

from collections.abc import Sequence

from sdjax.importers.dataflow.values import is_settled, operands, plain
from sdjax.importers.tensorflow.registry import NodeBuilder, choice, rule
from sdjax.ir.dtypes import INT64, DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value


def refuses_bad_indices(policy: str) -> None:
    choice("bad_indices_policy", policy, dict.fromkeys(("", "DEFAULT", "ERROR")))


@rule("Slice")
def slice_(b: NodeBuilder, x: Value, begin: Value, size: Value) -> Value:
    sizes, starts = _known_items(b, size), _known_items(b, begin)
    # A size of -1 depends on its begin, unless that is 0.
    fixed = sizes and all(n not in (None, -1) or starts[axis : axis + 1] == [0] for axis, n in enumerate(sizes))
    return b("dynamic_slice" if fixed and is_settled(size) and not is_settled(begin) else "slice", x, begin, size)


def _known_items(b: NodeBuilder, vector: Value) -> list[int | None]:
    """The elements of a constant or a stack, as far as they are constants."""
    if (known := b.known(vector)) is not None:
        return known.ravel().tolist()
    return [None if (item := b.known(each)) is None else item.item() for each in operands(vector, "stack")]


@rule("StridedSlice")
def strided_slice(
    b: NodeBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    starts, stops = operands(begin, "stack"), operands(end, "stack")
    indexed = shrink_axis_mask & ~(ellipsis_mask | new_axis_mask)
    # An index that comes from data or a loop's counter, as in x[:, t], is a gather. As a bound it would be a shape.
    picked = [item for item, start in enumerate(starts) if indexed >> item & 1 and not is_settled(start)]
    if not picked or len(stops) != len(starts):
        return b("strided_slice", x, begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, indexed)
    ellipsis = ellipsis_mask.bit_length() - 1 if ellipsis_mask else len(starts)
    for item in picked:
        before = sum(not new_axis_mask >> other & 1 for other in range(item))
        rest = sum(not new_axis_mask >> other & 1 for other in range(item, len(starts)))
        x = _kept(b, x, starts[item], before if item < ellipsis else -rest)
    bounds = (
        [n if item in picked else each for item, each in enumerate(side)] for n, side in enumerate((starts, stops))
    )
    return b("strided_slice", x, *bounds, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, indexed)


def _kept(b: NodeBuilder, x: Value, index: Value, axis: int) -> Value:
    """x at one index of an axis, which stays with a size of 1."""
    return b("expand_dims", b("gather", x, index, axis=axis), axis)


@rule("GatherV2")
def gather(b: NodeBuilder, x: Value, indices: Value, axis: Value | int, *, batch_dims: int = 0) -> Value:
    if batch_dims:
        return b("batched_gather", x, indices, axis=axis, batch_dims=batch_dims)
    known = b.known(axis) if isinstance(axis, Value) else None
    return b("gather", x, b.indices(plain(indices)), axis=axis if known is None else known.item())


@rule("Gather ResourceGather")
def gather_rows(b: NodeBuilder, x: Value, indices: Value, *, batch_dims: int = 0, dtype: DType | None = None) -> Value:
    if batch_dims < 0:
        raise UnsupportedError(f"with batch_dims={batch_dims}")
    return gather(b, x, indices, batch_dims, batch_dims=batch_dims)


@rule("GatherNd ResourceGatherNd")
def gather_nd(
    b: NodeBuilder, x: Value, indices: Value, *, bad_indices_policy: str = "", dtype: DType | None = None
) -> Value:
    refuses_bad_indices(bad_indices_policy)
    return b("gather_nd", x, b.indices(indices))


@rule("ScatterNd")
def scatter_nd(
    b: NodeBuilder, indices: Value, updates: Value, shape: Value, *, T: DType, bad_indices_policy: str = ""
) -> Value:
    refuses_bad_indices(bad_indices_policy)
    if T.kind == "b":
        return b("scatter_slices", b("fill", shape, T), b.indices(indices), updates, "add")
    return b("scatter_nd", b.indices(indices), updates, shape)


def scattered(b: NodeBuilder, how: str, x: Value, indices: Value, updates: Value) -> Value:
    if how in ("max", "min"):
        return b("scatter_slices", x, b.indices(indices), updates, how)
    return b(f"scatter_nd_{how}", x, b.indices(indices), updates)


def _tensor_scatter(name: str) -> None:
    @rule(f"TensorScatter{name}")
    def scatter(b: NodeBuilder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
        refuses_bad_indices(bad_indices_policy)
        return scattered(b, name.lower(), x, indices, updates)


for _name in ("Update", "Add", "Sub", "Max", "Min"):
    _tensor_scatter(_name)


def slice_assigned(b: NodeBuilder, x: Value, bounds: Sequence[Value], update: Value, masks: dict[str, int]) -> Value:
    """x with a strided slice replaced. The same slice of the flat positions says where the new elements go."""
    shape = b("shape_of", x)
    begin, end, strides = bounds
    places = strided_slice(b, b("reshape", b("range", 0, b("size", x)), shape), begin, end, strides, **masks)
    updates = b("broadcast_to", update, b("shape_of", places))
    return b("reshape", b("scatter_update", b("reshape", x, (-1,)), places, updates), shape)


@rule("TensorStridedSliceUpdate")
def strided_slice_update(
    b: NodeBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    update: Value,
    **masks: int,
) -> Value:
    return slice_assigned(b, x, (begin, end, strides), update, masks)


@rule("DynamicPartition")
def dynamic_partition(b: NodeBuilder, x: Value, partitions: Value, *, num_partitions: int) -> Sequence[Value]:
    return b.parts(num_partitions, "dynamic_partition", x, partitions, num_partitions)


@rule("DynamicStitch ParallelDynamicStitch")
def dynamic_stitch(b: NodeBuilder, *inputs: Value) -> Value:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    greatest = [b("reduce_max", each) for each in indices]  # so that the host can tell the size from known indices
    size = b("add", b("reduce_max", [*greatest, b.constant(-1, "int32")]), 1)
    return b("dynamic_stitch", list(indices), *parts, size=size)


@rule("SparseToDense")
def sparse_to_dense(b: NodeBuilder, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    coordinates = b("reshape", b.indices(indices), [b.constant(-1, INT64), b.length(shape)])
    return b("scatter_nd_update", b("broadcast_to", default, shape), coordinates, values)


@rule("SparseTensorDenseAdd")
def sparse_dense_add(b: NodeBuilder, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    return b("scatter_nd_add", dense, b.indices(indices), values)


@rule("SparseTensorDenseMatMul")
def sparse_dense_matmul(
    b: NodeBuilder,
    indices: Value,
    values: Value,
    shape: Value,
    dense: Value,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Value:
    rows, columns = (b("gather", b.indices(indices), int(side != adjoint_a), 1) for side in (False, True))
    values = b("conjugate", values) if adjoint_a else values
    dense = b("conjugate", b("permute", dense)) if adjoint_b else dense
    terms = b("mul", b("expand_dims", values, 1), b("gather", dense, columns))
    return b("unsorted_segment_sum", terms, rows, b("gather", shape, int(adjoint_a)))


@rule("SparseReshape", "output_indices output_shape")
def sparse_reshape(b: NodeBuilder, indices: Value, shape: Value, wanted: Value) -> Sequence[Value]:
    open_size = b("lt", wanted, 0)
    given = b("maximum", b("reduce_prod", b("where", open_size, 1, wanted)), 1)
    sizes = b("where", open_size, b("floor_div", b("reduce_prod", shape), given), wanted)
    old, new = (b("cumprod", b("maximum", each, 1), exclusive=True, reverse=True) for each in (shape, sizes))
    flat = b("reduce_sum", b("mul", indices, old), 1, keepdims=True)
    return b("floor_mod", b("floor_div", flat, new), b("maximum", sizes, 1)), sizes


@rule("SparseFillEmptyRows", "output_indices output_values empty_row_indicator reverse_index_map")
def sparse_fill_empty_rows(
    b: NodeBuilder, indices: Value, values: Value, shape: Value, default: Value
) -> Sequence[Value]:
    rows = b("gather", indices, 0, 1)
    empty = b("eq", b("unsorted_segment_sum", b("ones_like", rows), rows, b("gather", shape, 0)), 0)
    added = b("mul", b("argwhere", empty), b("one_hot", b.constant(0, INT64), b.length(shape), dtype=INT64))
    indices = b("concat", indices, added, axis=0)
    values = b("concat", values, b("broadcast_to", default, [b.length(added)]), axis=0)
    order = b("argsort", b("gather", indices, 0, 1))
    moved = b("slice", b("argsort", order), (0,), [b.length(rows)])
    return b("gather", indices, order), b("gather", values, order), empty, moved


@rule("RaggedRange", "rt_nested_splits rt_dense_values")
def ragged_range(
    b: NodeBuilder, starts: Value, limits: Value, deltas: Value, *, Tsplits: DType = INT64
) -> Sequence[Value]:
    splits, values = b.several("ragged_range", starts, limits, deltas)
    return b.cast(splits, Tsplits), values


@rule("RaggedTensorToTensor")
def ragged_to_tensor(
    b: NodeBuilder,
    shape: Value,
    values: Value,
    default: Value,
    *partitions: Value,
    num_row_partition_tensors: int,
    row_partition_types: tuple[str, ...],
) -> Value:
    kinds = {"ROW_SPLITS": "splits", "FIRST_DIM_SIZE VALUE_ROWIDS": "row_ids"}
    kind = choice("row_partition_types", " ".join(dict.fromkeys(row_partition_types)), kinds)
    count, inner = b.length(values), b("shape_of", values, start=1)
    places, sizes = b.several("ragged_places", list(partitions), b("reshape", shape, (-1,)), count, kind=kind)
    # One row more takes the values that do not fit.
    room = b("concat", b("add", b("reduce_prod", sizes, keepdims=True), 1), inner, axis=0)
    rows = b("scatter_update", b("broadcast_to", default, room), places, values)
    return b("reshape", b("getitem", rows, key=((None, -1, None),)), b("concat", sizes, inner, axis=0))
