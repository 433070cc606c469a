"""Ops that make, cut and join tensors."""

from typing import Any

from sdjax.importers.samediff.flat import FORTRAN
from sdjax.importers.samediff.reading import Reading, reads
from sdjax.ir.dtypes import INT64, is_float

_ORDERS = (-ord("c"), -FORTRAN)


@reads("reshape")
def _reshape(n: Reading) -> Any:
    """The first number is the order in memory, which does not change the result. Older files lack it."""
    ints = n.node.ints
    return n.call(
        "reshape", n.inputs[0], n.inputs[1] if len(n.inputs) > 1 else ints[bool(ints) and ints[0] in _ORDERS :]
    )


@reads("concat")
def _concat(n: Reading) -> Any:
    """Empty constants are left out, whatever their shape."""
    axis = n.inputs.pop() if n.flag(0) else n.integer(0)
    filled = [k for k, x in enumerate(n.inputs) if (array := n.known(x)) is None or array.size]
    return n.call("concat", *map(n.as_result, filled or [0]), axis=axis)


@reads("flatten")
def _flatten(n: Reading) -> Any:
    return n.call("flatten", *n.inputs, order="f" if n.integer(0) == FORTRAN else "c")


@reads("unstack")
def _unstack(n: Reading) -> Any:
    return n.plain(num=len(n.dtypes))


@reads("split")
def _split(n: Reading) -> Any:
    """With two inputs, the axis may be either."""
    x, axis = n.inputs if len(n.inputs) > 1 else (n.inputs[0], n.integer(1))
    if (first := n.known(x)) is not None and len(n.inputs) > 1 and first.size == 1 and not is_float(first.dtype):
        x, axis = axis, x
    return n.build("split", x, len(n.dtypes), axis=n.integer(1) if len(n.node.ints) > 1 else axis)


@reads("split_v")
def _split_v(n: Reading) -> Any:
    return n.plain(num_split=len(n.dtypes), **{"axis": n.integer(0)} if n.node.ints else {})


@reads("slice")
def _slice(n: Reading) -> Any:
    half = len(n.node.ints) // 2
    return n.call("slice", n.inputs[0], *n.inputs[1:] or (n.node.ints[:half], n.node.ints[half:]))


@reads("strided_slice")
def _strided_slice(n: Reading) -> Any:
    begin, ellipsis, end, new_axis, shrink, *rest = n.node.ints
    third = len(rest) // 3
    bounds = [rest[k * third : (k + 1) * third] for k in range(3)] if rest or len(n.inputs) == 1 else n.inputs[1:]
    masks = {"begin": begin, "end": end, "ellipsis": ellipsis, "new_axis": new_axis, "shrink_axis": shrink}
    return n.call("strided_slice", n.inputs[0], *bounds, **{f"{key}_mask": mask for key, mask in masks.items()})


@reads("repeat")
def _repeat(n: Reading) -> Any:
    *repeats, axis = n.node.ints
    return n.call("repeat", n.inputs[0], repeats or n.inputs[1], axis)


@reads("embedding_lookup")
def _embedding_lookup(n: Reading) -> Any:
    """Several tables are stacked rows."""
    *tables, indices = n.inputs
    return n.call("gather", tables[0] if len(tables) == 1 else n.call("stack", *tables, axis=0), indices)


@reads("fill")
def _fill(n: Reading) -> Any:
    if len(n.inputs) == 1:
        return n.plain(value=n.real(0) if is_float(n.dtype) else int(n.real(0)))
    return n.call("broadcast_to", n.call("reshape", n.as_result(1), ()), n.inputs[0])


@reads("pad")
def _pad(n: Reading) -> Any:
    if len(n.inputs) < 3 or n.integer(0):
        return n.plain(constant=0 if n.integer(0) else n.real(0) if is_float(n.dtype) else int(n.real(0)))
    inside = n.call("pad", n.call("ones_like", n.inputs[0], "bool"), n.inputs[1])
    return n.call("where", inside, *n.plain(constant=0), n.as_result(2))


@reads("mirror_pad")
def _mirror_pad(n: Reading) -> Any:
    return n.call("mirror_pad", *n.inputs, "symmetric" if n.integer(0) else "reflect")


@reads("onehot")
def _one_hot(n: Reading) -> Any:
    """An index out of range gives a row that is all off."""
    indices = n.inputs[0] if n.input_dtypes[0].kind in "iu" else n.call("cast", n.inputs[0], INT64)
    depth = n.integer(1) if len(n.node.ints) > 1 else n.inputs[1]
    if len(n.inputs) < 4:
        return n.plain(indices=indices, depth=depth)
    hot = n.call("one_hot", indices, depth, n.integer(0, -1), dtype="bool")
    return n.call("where", hot, n.as_result(2), n.as_result(3))


@reads("sequence_mask")
def _sequence_mask(n: Reading) -> Any:
    """The mask grows to the greatest length, and a negative length counts as 0."""
    lengths, least = n.call("maximum", n.inputs[0], 0), n.inputs[1] if len(n.inputs) > 1 else n.integer(0)
    return n.call("sequence_mask", lengths, n.call("maximum", n.call("reduce_max", lengths), least), n.dtype)


@reads("range")
def _range(n: Reading) -> Any:
    bounds = n.inputs or n.node.ints or n.node.floats
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return n.call("range_to_magnitude", start, stop, step, n.dtype)


@reads("linspace_random", "linspace")
def _linspace(n: Reading) -> Any:
    return n.plain() if n.inputs else n.plain(number=n.node.properties["length"])


@reads("eye")
def _eye(n: Reading) -> Any:
    if n.node.ints:
        rows, *rest = n.node.ints[n.node.ints[0] in _ORDERS :]
        return n.call("eye", rows, rest[0] if rest and rest[0] >= 0 else None, n.dtype, rest[1:])
    return n.call("eye", n.inputs[0], n.input(1), n.dtype, n.input(2) or ())


@reads("dynamic_stitch")
def _stitch(n: Reading) -> Any:
    half = len(n.inputs) // 2
    return n.call("dynamic_stitch", n.inputs[:half], *n.inputs[half:])
