"""Reading shapes, and moving elements into other shapes."""

from collections.abc import Sequence

import numpy as np

from sdjax.exporters.onnx.idioms import END, Idioms
from sdjax.exporters.onnx.registry import rule
from sdjax.exporters.onnx.rules.arithmetic import floor_mod
from sdjax.exporters.onnx.rules.lists import widest_shape
from sdjax.exporters.onnx.wires import Extent, Wire
from sdjax.ir.dtypes import BOOL, INT64, NARROW, DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ops.signature import Axes, Ints, Scalar
from sdjax.ops.tensor.rearranging import PadMode

rule("identity", "stop_gradient")(lambda b, x: x)
rule("refuse_gradient")(lambda b, x, arguments, source, reason="", vjp="": x)
rule("check_numerics")(lambda b, x, message: x)
rule("assert_all")(lambda b, condition, message: condition)
rule("non_negative")(lambda b, indices: indices)
rule("switch")(lambda b, x, predicate, when: x)
rule("assign", "overwrite")(lambda b, x, y: b.expand(y, b.shape(x)) if y else x)
rule("shapes_of")(lambda b, inputs: [b.shape(x) for x in inputs])
rule("size")(lambda b, x: b.constant(b.count(x)))
rule("size_at")(lambda b, x, axis: b.constant(b.size(x, axis)))
rule("rank")(lambda b, x: b("Size", b.shape(x)) if x.shape is None else b.constant(x.rank))
rule("is_numeric_tensor")(lambda b, x: b.constant(x.dtype != BOOL))
rule("as_matrix")(lambda b, x, axis: b("Flatten", x, axis=axis + x.rank if axis < 0 else axis))
rule("permute")(lambda b, x, axes: b("Transpose", x) if axes is None else b.transpose(x, [a % len(axes) for a in axes]))
rule("concat")(lambda b, inputs, axis: b.concat(inputs, axis))
rule("stack")(lambda b, inputs, axis: b.stack(inputs, axis))
rule("parallel_stack")(lambda b, inputs: b.stack(inputs, 0))
rule("parallel_concat")(lambda b, inputs: b.concat(inputs, 0))
rule("reverse")(lambda b, x, axis: b.flip(x, x.axes(None) if axis is None else axis))


@rule()
def cast(b: Idioms, x: Wire, dtype: DType | None) -> Wire:
    """Floats beyond an integer dtype's range saturate and NaN gives 0, where ONNX's Cast is undefined."""
    if not x.is_float or dtype is None or dtype.kind not in "iu":
        return x.to(dtype)
    x, limits = b.wide(x), np.iinfo(dtype)
    beyond = np.array(float(limits.max + 1), x.dtype)
    clipped = b.clip(x, limits.min, float(np.nextafter(beyond, np.zeros_like(beyond))))
    if b.opset < 9:  # which has no Where
        return clipped.to(dtype)
    return b.where(x < float(beyond), clipped.to(dtype), b.where(b("IsNaN", x), b.constant(0, dtype), limits.max))


@rule()
def cast_like(b: Idioms, x: Wire, like: Wire) -> Wire:
    return cast(b, x, like.dtype)


@rule()
def shape_of(b: Idioms, x: Wire, start: int, end: int | None) -> Wire:
    if x.is_list:  # that of its elements stacked
        return b.part(b.vector([b("SequenceLength", x), widest_shape(b, x)]), start, END if end is None else end, 0)
    if x.shape is not None and None not in x.shape[start:end]:
        return b.constant(x.shape[start:end], INT64)
    return b.shape(x) if (start, end) == (0, None) else b.part(b.shape(x), start, END if end is None else end, 0)


@rule()
def reshape(b: Idioms, x: Wire, shape: Wire | Ints, zero_copies: bool) -> Wire:
    return b("Reshape", x, b.vector(shape)) if zero_copies else b.reshape(x, shape)


@rule()
def expand_dims(b: Idioms, x: Wire, axis: Wire | Ints) -> Wire:
    return b("Unsqueeze", x, axes=b.vector(axis)) if isinstance(axis, Wire) else b.unsqueeze(x, axis)


@rule()
def squeeze(b: Idioms, x: Wire, axis: Axes) -> Wire:
    return b("Squeeze", x) if axis is None else b.squeeze(x, axis)


@rule()
def flatten(b: Idioms, inputs: Sequence[Wire], order: str) -> Wire:
    return b.concat([b.flat(x if order == "c" else b("Transpose", x)) for x in inputs], 0)


@rule()
def unstack(b: Idioms, x: Wire, axis: int, num: int | None) -> Sequence[Wire]:
    return [b.take(x, position, axis) for position in range(b.result_count)]


@rule("split", "split_v")
def split(
    b: Idioms, x: Wire, num_split: int, axis: int, sizes: Wire | Ints | None, ragged: bool = False
) -> Sequence[Wire]:
    total, parts = b.size(x, axis), b.result_count
    if sizes is None and not ragged:
        return b.split(x, parts, axis)
    if sizes is None:
        step = (total + (parts - 1)) // parts
        return [b.part(x, step * position, step * (position + 1), axis) for position in range(parts)]
    if isinstance(sizes, Wire):
        sizes = b.vector(sizes)
        counts = b.where(sizes < 0, total - 1 - b.sum(sizes), sizes)
    else:
        counts = b.vector([total - (sum(sizes) + 1) if size == -1 else size for size in sizes])
    return b.several(parts, "Split", x, split=counts, axis=x.axis(axis))


@rule()
def broadcast_to(b: Idioms, x: Wire, shape: Wire | Ints, both_ways: bool) -> Wire:
    return b.expand(x, shape)


@rule()
def broadcast_dynamic_shape(b: Idioms, x_shape: Wire, y_shape: Wire) -> Wire:
    length = max(x_shape.fixed(0), y_shape.fixed(0))
    first, second = (b.pad(each.to(INT64), [(length - each.fixed(0), 0)], 1) for each in (x_shape, y_shape))
    return b.where(first.eq(1), second, first)


@rule()
def reduction_shape(b: Idioms, shape: Wire, axis: Axes, keepdims: bool) -> Wire:
    sizes = b.items(shape)
    reduced = range(len(sizes)) if axis is None else [each % len(sizes) for each in axis]
    return b.vector([1 if at in reduced else size for at, size in enumerate(sizes) if keepdims or at not in reduced])


@rule()
def meshgrid(b: Idioms, inputs: Sequence[Wire], cartesian: bool) -> Sequence[Wire]:
    axes = list(range(len(inputs)))
    axes[:2] = axes[1::-1] if cartesian else axes[:2]
    shape = [b.size(inputs[axis], 0) for axis in axes]
    return [b.expand(b.unsqueeze(x, range(1, len(axes) - axis)), shape) for x, axis in zip(inputs, axes, strict=True)]


@rule()
def tile(b: Idioms, x: Wire, repeat: Wire | Ints) -> Wire:
    return b("Tile", x, b.vector(repeat))


def repeated(b: Idioms, x: Wire, times: Extent, axis: int) -> Wire:
    return b.take(x, b.arange(b.size(x, axis) * times) / b.at_least(times, 1), axis)


@rule()
def repeat(b: Idioms, x: Wire, repeats: Wire | Ints, axis: int | None) -> Wire:
    x, axis = (b.flat(x), 0) if axis is None else (x, axis)
    if not isinstance(repeats, Wire):
        if len(repeats) == 1:
            return repeated(b, x, repeats[0], axis)
        return b.take(x, np.repeat(np.arange(len(repeats)), repeats), axis)
    counts = b.expand(b.vector(repeats), [b.size(x, axis)])
    passed = b.unsqueeze(b.arange(b.sum(counts)), [1]) >= b("CumSum", counts, 0)
    return b.take(x, b.sum(passed, [1]), axis)


@rule()
def reverse_sequence(b: Idioms, x: Wire, seq_lengths: Wire, seq_axis: int, batch_axis: int) -> Wire:
    order = x.axes([seq_axis, batch_axis])
    order += [axis for axis in range(x.rank) if axis not in order]
    lengths = seq_lengths.to(INT64)
    return b.transpose(b("ReverseSequence", b.transpose(x, order), lengths), np.argsort(order).tolist())


@rule()
def roll(b: Idioms, x: Wire, shift: Wire, axis: Axes) -> Wire:
    if axis is None:
        return b.reshape(roll(b, b.flat(x), shift, (0,)), b.shape(x))
    for each, places in zip(axis, b.items(b.expand(b.vector(shift), [len(axis)])), strict=True):
        size = b.size(x, each)
        x = b.take(x, floor_mod(b, b.arange(size) - places, b.constant(b.at_least(size, 1))), each)
    return x


@rule("pad", "mirror_pad")
def pad(b: Idioms, x: Wire, padding: Wire | Sequence[Ints], mode: PadMode, constant: Scalar = 0) -> Wire:
    counts = (
        b.items(padding, 2 * x.rank) if isinstance(padding, Wire) else [count for pair in padding for count in pair]
    )
    pairs = list(zip(counts[::2], counts[1::2], strict=True))
    if mode is not PadMode.SYMMETRIC:
        return b.pad(x, pairs, constant, mode.value)
    for axis, (before, after) in enumerate(pairs):
        if (before, after) != (0, 0):
            mirrored, size = b.flip(x, [axis]), b.size(x, axis)
            x = b.concat([b.part(mirrored, size - before, END, axis), x, b.part(mirrored, 0, after, axis)], axis)
    return x


rule("move_axis")(lambda b, x, source, destination: b.move(x, source, destination))
rule("as_rows")(lambda b, x: b.unsqueeze(x, [0]) if x.rank == 1 else x)


@rule()
def narrow_cast(b: Idioms, x: Wire, like: Wire | None, dtype: DType | None, saturate: bool, rounding: str) -> Wire:
    if (dtype := like.dtype if like and dtype is None else dtype) in NARROW and dtype != x.dtype:
        raise UnsupportedError(f"to {dtype}")
    return x.to(dtype)


@rule()
def pad_axes(b: Idioms, x: Wire, pads: Wire | Ints, constant: Wire | None, axes: Axes, mode: str) -> Wire:
    if mode == "wrap":
        b.require_opset(19)
    chosen = x.axes(axes)
    counts = b.items(pads, 2 * len(chosen))
    pairs = dict(zip(chosen, zip(counts, counts[len(chosen) :], strict=False), strict=True))
    fill = b.scalar(constant) if constant and constant.shape != (0,) else 0
    return b.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], fill, mode)


@rule()
def axes_or_all(b: Idioms, x: Wire, axes: Wire, of_size_one: bool) -> Wire:
    if axes.fixed(0):
        return axes
    return b.constant([axis for axis in range(x.rank) if not of_size_one or x.fixed(axis) == 1], INT64)


@rule()
def ensure_shape(b: Idioms, x: Wire, shape: tuple[int | None, ...]) -> Wire:
    x.shape = shape if x.shape is None else x.shape
    return x
