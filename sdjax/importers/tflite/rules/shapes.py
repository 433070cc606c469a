"""Making tensors, reading their shapes, rearranging them and indexing them."""

from collections.abc import Sequence
from typing import Any

from sdjax.formats.refusals import choice
from sdjax.importers.tensorflow import rules as _rules  # noqa: F401  (importing them registers them)
from sdjax.importers.tensorflow.registry import RULES as TENSORFLOW_RULES
from sdjax.importers.tflite.registry import LiteBuilder, rule, same_as
from sdjax.importers.values import operands
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

same_as(1, ZEROS_LIKE="zeros_like", WHERE="argwhere", MATRIX_DIAG="matrix_diag")
same_as(2, TRANSPOSE="permute", TILE="tile", BROADCAST_TO="broadcast_to", PAD="pad", GATHER_ND="gather_nd")
same_as(2, MATRIX_SET_DIAG="set_diag")
same_as(3, SPACE_TO_BATCH_ND="space_to_batch_nd", BATCH_TO_SPACE_ND="batch_to_space_nd", SCATTER_ND="scatter_nd")


def _as_in_tensorflow(b: LiteBuilder, op: str, *inputs: Value, **attributes: Any) -> Value:
    """The result of a TensorFlow rule that needs only a plain `NodeBuilder`."""
    return TENSORFLOW_RULES[op][0](b, [b.required(x) for x in inputs], attributes)[0]


@rule("SHAPE", reads="either")
def shape(b: LiteBuilder, x: Value, *, out_type: str = "FLOAT32") -> Value:
    return b.typed(b("shape_of", x))


@rule("RANK", reads="either")
def rank(b: LiteBuilder, x: Value) -> Value:
    return b.typed(b("rank", x))


@rule("BROADCAST_ARGS")
def broadcast_args(b: LiteBuilder, x: Value, y: Value) -> Value:
    return b.typed(b("broadcast_dynamic_shape", x, y))


@rule("FILL")
def fill(b: LiteBuilder, dims: Value, value: Value) -> Value:
    return b("broadcast_to", value, dims)


@rule("RANGE")
def range_(b: LiteBuilder, start: Value, limit: Value, delta: Value) -> Value:
    if b.dtypes[0].kind != "f":
        return b("range", start, limit, delta, b.dtypes[0])
    count = b("cast", b("ceil", b("div", b("sub", limit, start), delta)), "int64")  # rounded as the bounds are
    return b("add", start, b("mul", b("range", 0, count, 1, b.dtypes[0]), delta))


@rule("ONE_HOT")
def one_hot(b: LiteBuilder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    return b("where", b("one_hot", indices, b("reshape", depth, ()), axis, True, False, "bool"), on, off)


@rule("RESHAPE")
def reshape(b: LiteBuilder, x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...] = ()) -> Value:
    """The input counts if it is a vector. In the option, old files write a scalar's shape as [0]."""
    known = b.known(shape)
    if shape is None or (known is not None and known.ndim != 1):
        return b("reshape", x, () if new_shape == (0,) else new_shape)
    return _as_in_tensorflow(b, "Reshape", x, shape)


@rule("EXPAND_DIMS")
def expand_dims(b: LiteBuilder, x: Value, axis: Value) -> Value:
    return b("expand_dims", x, axis=axis)


@rule("SQUEEZE")
def squeeze(b: LiteBuilder, x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    return b("squeeze", x, tuple(dict.fromkeys(squeeze_dims)) or None)


@rule("CONCATENATION")
def concatenation(b: LiteBuilder, *inputs: Value, axis: int = 0) -> Value:
    if axis == 0 and len(inputs) == 3 and (found := _replaced_row(b, inputs[0], inputs[2])) and b.size(1, 0) == 1:
        return b("scatter_update", found[0], b("reshape", found[1], (1,)), inputs[1])
    return b("concat", *inputs, axis=axis)


def _replaced_row(b: LiteBuilder, before: Value, after: Value) -> tuple[Value, Value] | None:
    """x and i, for x[:i] and x[i + 1:]. That is how a loop writes to a tensor list, which would have to be unrolled."""
    first, last = operands(before, "slice"), operands(after, "slice")
    if len(first) != 3 or len(last) != 3 or first[0] is not last[0]:
        return None

    def is_all(value: Value, number: int) -> bool:
        return (known := b.known(value)) is not None and bool((known == number).all())

    def leading(vector: Value, rest: int) -> Value | None:
        parts = operands(vector, "concat")
        scalar = operands(parts[0], "reshape") if len(parts) == 2 and is_all(parts[1], rest) else []
        return scalar[0] if scalar and b.type(scalar[0]).shape == () else None

    index, following = leading(first[2], -1), leading(last[1], 0)
    terms = operands(following, "add") if following else []
    is_next = bool(terms) and terms[0] is index and is_all(terms[1], 1)
    return (first[0], index) if index and is_next and is_all(first[1], 0) and is_all(last[2], -1) else None


@rule("DILATE")
def dilate(b: LiteBuilder, x: Value, factors: Value, padding: Value) -> Value:
    for axis in range(b.rank(0)):
        factor = b("cast", b("gather", factors, axis), "int64")
        places = b("range", 0, b("add", b("mul", b("sub", b("size_at", x, axis), 1), factor), 1))
        kept = b("reshape", b("eq", b("floor_mod", places, factor), 0), (-1, *[1] * (b.rank(0) - axis - 1)))
        x = b("where", kept, b("gather", x, b("floor_div", places, factor), axis), padding)
    return x


@rule("RANDOM_UNIFORM")
def random_uniform(b: LiteBuilder, shape: Value) -> Value:
    return b("random_uniform", 0.0, 1.0, b.dtypes[0], shape=shape)


@rule("RANDOM_STANDARD_NORMAL")
def random_normal(b: LiteBuilder, shape: Value) -> Value:
    return b("random_normal", 0.0, 1.0, b.dtypes[0], shape=shape)


@rule("MULTINOMIAL")
def multinomial(b: LiteBuilder, logits: Value, count: Value) -> Value:
    if (known := b.known(count)) is None:
        raise UnsupportedError("with a number of samples that is computed")
    return b("draw_classes", logits, known.item(), b.dtypes[0])


@rule("PACK")
def pack(b: LiteBuilder, *inputs: Value, values_count: int = 0, axis: int = 0) -> Value:
    return b("stack", *inputs, axis=axis)


@rule("UNPACK")
def unpack(b: LiteBuilder, x: Value, *, num: int = 0, axis: int = 0) -> Sequence[Value]:
    return b.parts(b.result_count, "unstack", x, axis, b.result_count)


@rule("SPLIT")
def split(b: LiteBuilder, axis: Value, x: Value, *, num_splits: int = 0) -> Sequence[Value]:
    return b.parts(b.result_count, "split", x, b.result_count, axis=axis)


@rule("SPLIT_V")
def split_v(b: LiteBuilder, x: Value, sizes: Value, axis: Value, *, num_splits: int = 0) -> Sequence[Value]:
    return b.parts(b.result_count, "split", x, b.result_count, axis=axis, sizes=sizes)


@rule("PADV2")
def pad(b: LiteBuilder, x: Value, paddings: Value, constant: Value | None = None) -> Value:
    return b("pad_axes", x, b("reshape", b("permute", paddings, (1, 0)), (-1,)), constant)


@rule("MIRROR_PAD")
def mirror_pad(b: LiteBuilder, x: Value, paddings: Value, *, mode: str = "REFLECT") -> Value:
    return b("pad", x, paddings, choice("mode", mode, {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}))


@rule("REVERSE_V2")
def reverse(b: LiteBuilder, x: Value, axis: Value) -> Value:
    return b("reverse", x, axis=axis)


@rule("REVERSE_SEQUENCE")
def reverse_sequence(b: LiteBuilder, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return b("reverse_sequence", x, lengths, seq_dim, batch_dim)


@rule("SPACE_TO_DEPTH")
def space_to_depth(b: LiteBuilder, x: Value, *, block_size: int = 0) -> Value:
    return b("space_to_depth", x, block_size, "NHWC")


@rule("DEPTH_TO_SPACE")
def depth_to_space(b: LiteBuilder, x: Value, *, block_size: int = 0) -> Value:
    return b("depth_to_space", x, block_size, "NHWC")


@rule("SLICE")
def slice_(b: LiteBuilder, x: Value, begin: Value, size: Value) -> Value:
    return _as_in_tensorflow(b, "Slice", x, begin, size)


@rule("STRIDED_SLICE")
def strided_slice(
    b: LiteBuilder,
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
    offset: bool = False,
) -> Value:
    masks = {"begin": begin_mask, "end": end_mask, "ellipsis": ellipsis_mask, "new_axis": new_axis_mask}
    given = {f"{name}_mask": mask for name, mask in masks.items()} | {"shrink_axis_mask": shrink_axis_mask}
    if offset:  # `end` counts from `begin`
        if any(given.values()):
            raise UnsupportedError("with both an offset and masks")
        sizes = b("shape_of", x, end=b.size(1, 0))
        end = b("add", b("where", b("lt", begin, 0), b("add", begin, sizes), begin), end)
    return _as_in_tensorflow(b, "StridedSlice", x, begin, end, strides, **given)


@rule("GATHER")
def gather(b: LiteBuilder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    if batch_dims:
        return b("batched_gather", x, indices, axis=axis, batch_dims=batch_dims)
    return b("gather", x, indices, axis=axis)


@rule("EMBEDDING_LOOKUP")
def embedding_lookup(b: LiteBuilder, indices: Value, table: Value) -> Value:
    return b.typed(b("gather", table, indices))


@rule("SPARSE_TO_DENSE")
def sparse_to_dense(b: LiteBuilder, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    rows = b("reshape", indices, [-1, b("size", shape)])
    updates = b("broadcast_to", values, b("shape_of", rows, end=1))
    return b("scatter_nd_update", b("broadcast_to", default, shape), rows, updates)


@rule("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: LiteBuilder, x: Value, update: Value, starts: Value) -> Value:
    """The starts are clamped so that the update fits. They decide no shape, so a loop around this compiles once."""
    inside, count = b.constant(True), b.rank(0)
    for axis in range(count):
        whole, part = b("size_at", x, axis), b("size_at", update, axis)
        start = b("clip", b("cast", b("gather", starts, axis), "int64"), 0, b("sub", whole, part))
        places = b("sub", b("range", 0, whole), start)
        nearest = b("clip", places, 0, b("sub", part, 1))
        update = b("gather", update, nearest, axis)
        inside = b("logical_and", inside, b("reshape", b("eq", places, nearest), (-1, *[1] * (count - axis - 1))))
    return b("where", inside, update, x)
