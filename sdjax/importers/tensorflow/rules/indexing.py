"""Slices, gathers and scatters."""

from collections.abc import Sequence

from sdjax.formats.refusals import choice
from sdjax.importers.rule_tables import with_attributes_of
from sdjax.importers.tensorflow.registry import TfBuilder, rule
from sdjax.importers.values import is_settled, operands
from sdjax.ir.dtypes import DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value, skip_identity


def refuses_bad_indices(policy: str) -> None:
    choice("bad_indices_policy", policy, dict.fromkeys(("", "DEFAULT", "ERROR")))


@rule("Slice")
def slice_(b: TfBuilder, x: Value, begin: Value, size: Value) -> Value:
    sizes, starts = _known_items(b, size), _known_items(b, begin)
    # A size of -1 depends on `begin`, unless that is 0.
    fixed = sizes and all(n not in (None, -1) or starts[axis : axis + 1] == [0] for axis, n in enumerate(sizes))
    return b("dynamic_slice" if fixed and is_settled(size) and not is_settled(begin) else "slice", x, begin, size)


def _known_items(b: TfBuilder, vector: Value) -> list[int | None]:
    """The elements of a constant or a stack, as far as they are constants."""
    if (known := b.known(vector)) is not None:
        return known.ravel().tolist()
    return [None if (item := b.known(each)) is None else item.item() for each in operands(vector, "stack")]


@rule("StridedSlice")
def strided_slice(
    b: TfBuilder,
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
    # An index that comes from data or a loop's counter, as in x[:, t], is a gather. A slice bound must be static.
    picked = [item for item, start in enumerate(starts) if indexed >> item & 1 and not is_settled(start)]
    if not picked or len(stops) != len(starts):
        return b("strided_slice", x, begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, indexed)
    ellipsis = ellipsis_mask.bit_length() - 1 if ellipsis_mask else len(starts)
    for item in picked:
        before = sum(not new_axis_mask >> other & 1 for other in range(item))
        rest = sum(not new_axis_mask >> other & 1 for other in range(item, len(starts)))
        x = _gather_keepdims(b, x, starts[item], before if item < ellipsis else -rest)
    bounds = (
        [n if item in picked else each for item, each in enumerate(side)] for n, side in enumerate((starts, stops))
    )
    return b("strided_slice", x, *bounds, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, indexed)


def _gather_keepdims(b: TfBuilder, x: Value, index: Value, axis: int) -> Value:
    """Gather one index of an axis, keeping that axis with size 1."""
    return b("expand_dims", b("gather", x, index, axis=axis), axis)


@rule("GatherV2")
def gather(b: TfBuilder, x: Value, indices: Value, axis: Value | int, *, batch_dims: int = 0) -> Value:
    if batch_dims:
        return b("batched_gather", x, indices, axis=axis, batch_dims=batch_dims)
    known = b.known(axis) if isinstance(axis, Value) else None
    return b("gather", x, b.indices(skip_identity(indices)), axis=axis if known is None else known.item())


@rule("Gather ResourceGather")
def gather_rows(b: TfBuilder, x: Value, indices: Value, *, batch_dims: int = 0, dtype: DType | None = None) -> Value:
    if batch_dims < 0:
        raise UnsupportedError(f"with batch_dims={batch_dims}")
    return gather(b, x, indices, batch_dims, batch_dims=batch_dims)


@rule("GatherNd ResourceGatherNd")
def gather_nd(
    b: TfBuilder, x: Value, indices: Value, *, bad_indices_policy: str = "", dtype: DType | None = None
) -> Value:
    refuses_bad_indices(bad_indices_policy)
    return b("gather_nd", x, b.indices(indices))


@rule("ScatterNd")
def scatter_nd(
    b: TfBuilder, indices: Value, updates: Value, shape: Value, *, T: DType, bad_indices_policy: str = ""
) -> Value:
    refuses_bad_indices(bad_indices_policy)
    if T.kind == "b":
        return b("scatter_slices", b("fill", shape, T), b.indices(indices), updates, "add")
    return b("scatter_nd", b.indices(indices), updates, shape)


def scattered(b: TfBuilder, how: str, x: Value, indices: Value, updates: Value) -> Value:
    if how in ("max", "min"):
        return b("scatter_slices", x, b.indices(indices), updates, how)
    return b(f"scatter_nd_{how}", x, b.indices(indices), updates)


def _tensor_scatter(name: str) -> None:
    @rule(f"TensorScatter{name}")
    def scatter(b: TfBuilder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
        refuses_bad_indices(bad_indices_policy)
        return scattered(b, name.lower(), x, indices, updates)


for _name in ("Update", "Add", "Sub", "Max", "Min"):
    _tensor_scatter(_name)


def slice_assigned(b: TfBuilder, x: Value, bounds: Sequence[Value], update: Value, masks: dict[str, int]) -> Value:
    """x with a strided slice replaced. The same slice of the flat positions says where the new elements go."""
    shape = b("shape_of", x)
    begin, end, strides = bounds
    places = strided_slice(b, b("reshape", b("range", 0, b("size", x)), shape), begin, end, strides, **masks)
    updates = b("broadcast_to", update, b("shape_of", places))
    return b("reshape", b("scatter_update", b("reshape", x, (-1,)), places, updates), shape)


@rule("TensorStridedSliceUpdate")
@with_attributes_of(strided_slice)
def strided_slice_update(
    b: TfBuilder, x: Value, begin: Value, end: Value, strides: Value, update: Value, **masks: int
) -> Value:
    return slice_assigned(b, x, (begin, end, strides), update, masks)


@rule("DynamicPartition")
def dynamic_partition(b: TfBuilder, x: Value, partitions: Value, *, num_partitions: int) -> Sequence[Value]:
    return b.parts(num_partitions, "dynamic_partition", x, partitions, num_partitions)


@rule("DynamicStitch ParallelDynamicStitch")
def dynamic_stitch(b: TfBuilder, *inputs: Value) -> Value:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    greatest = [b("reduce_max", each) for each in indices]  # so that the host can compute the size from known indices
    size = b("add", b("reduce_max", [*greatest, b.constant(-1, "int32")]), 1)
    return b("dynamic_stitch", list(indices), *parts, size=size)
