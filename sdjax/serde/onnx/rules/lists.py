"""Tensor arrays as ONNX's sequences. The shape of such a wire, if it has one, is its length."""

from sdjax.ir.dtypes import INT64, DType
from sdjax.ops.signature import Ints
from sdjax.serde.onnx.idioms import END, Idioms
from sdjax.serde.onnx.registry import rule
from sdjax.serde.onnx.wires import Extent, Wire, element_type

rule("list_unstack")(lambda b, x: b("SplitToSequence", x, keepdims=0))
rule("list_stack")(lambda b, array: b("ConcatFromSequence", array, axis=0, new_axis=1))
rule("list_concat")(lambda b, array: b("ConcatFromSequence", array, axis=0))
rule("list_size")(lambda b, array: b("SequenceLength", array))


@rule()
def list_new(b: Idioms, dtype: DType, size: Extent | None, element_shape: Wire | Ints | None) -> Wire:
    if size is None:
        empty = b("SequenceEmpty", dtype=element_type(dtype))
        empty.shape = (0,)
        return empty
    stand_ins = b("SplitToSequence", b.full([b.extent(size)], 0, dtype), keepdims=0)
    # An element of another rank comes and goes, or ONNX's inference would take all later ones to be scalars too.
    return b("SequenceErase", b("SequenceInsert", stand_ins, b.constant([0], dtype)))


@rule()
def list_split(b: Idioms, x: Wire, lengths: Wire | Ints) -> Wire:
    return b("SplitToSequence", x, b.vector(lengths))


def _replaced(b: Idioms, array: Wire, position: Extent, x: Wire) -> Wire:
    return b("SequenceInsert", b("SequenceErase", array, position), x, position)


@rule()
def list_scatter(b: Idioms, array: Wire, indices: Wire, rows: Wire) -> Wire:
    def step(turn: Extent, array: Wire) -> list[Wire]:
        return [_replaced(b, array, b.take(indices.to(INT64), turn), b.take(rows, turn))]

    return (step(0, array) if indices.shape == (1,) else b.loop(b.size(indices, 0), [array], step))[0]


@rule()
def list_put(b: Idioms, array: Wire, positions: Wire | Ints, rows: Wire) -> Wire:
    for turn, position in enumerate(b.items(positions)):
        row = b.take(rows, turn)
        if isinstance(position, int) and array.shape == (position,):
            array = b("SequenceInsert", array, row)
            array.shape = (position + 1,)
        else:
            missing = b.maximum(position + 1 - b("SequenceLength", array), 0)
            (array,) = b.loop(missing, [array], lambda _, array, row=row: [b("SequenceInsert", array, row)])
            array = _replaced(b, array, position, row)
    return array


@rule()
def list_gather(b: Idioms, array: Wire, indices: Wire) -> Wire:
    if indices.rank == 0:
        return b("SequenceAt", array, indices.to(INT64))
    flat = b.flat(indices.to(INT64))
    (rows,) = b.loop(b.count(indices), [], lambda turn: [b("SequenceAt", array, b.take(flat, turn))])
    return (
        rows if indices.rank == 1 else b.reshape(rows, b.vector([b.shape(indices), b.part(b.shape(rows), 1, END, 0)]))
    )


rule("sequence_empty")(lambda b, dtype: b("SequenceEmpty", dtype=element_type(dtype)))
rule("sequence_of")(lambda b, items: b("SequenceConstruct", *items))
rule("sequence_length")(lambda b, sequence, others: b("SequenceLength", sequence))
rule("sequence_join")(
    lambda b, sequence, axis, new_axis: b("ConcatFromSequence", sequence, axis=axis, new_axis=int(new_axis))
)


@rule()
def sequence_insert(b: Idioms, sequence: Wire, x: Wire, position: Extent | None) -> Wire:
    return b("SequenceInsert", sequence, x, position and b.extent(position))


@rule()
def sequence_erase(b: Idioms, sequence: Wire, position: Extent) -> Wire:
    return b("SequenceErase", sequence, b.extent(position))


@rule()
def sequence_at(b: Idioms, sequence: Wire, position: Extent) -> Wire:
    return b("SequenceAt", sequence, b.extent(position))


@rule()
def sequence_split(b: Idioms, x: Wire, lengths: Wire | Ints | int | None, axis: int, keepdims: bool) -> Wire:
    return b("SplitToSequence", x, lengths, axis=axis, keepdims=int(keepdims or lengths is not None))
