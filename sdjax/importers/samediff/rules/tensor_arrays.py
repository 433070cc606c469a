"""Tensor arrays. Java changes them in place, and orders the ops by "flow" tensors.

Here the handle and all its flows are one `_Array`, and each op sees the writes that it depends on.
"""

from dataclasses import dataclass
from typing import Any

from sdjax.importers.dataflow.state import Variable
from sdjax.importers.samediff.flat import Family
from sdjax.importers.samediff.registry import JavaBuilder, rule
from sdjax.importers.values import as_list
from sdjax.ir.dtypes import DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

_VALUE_POSITIONS = {"write_list": 2, "scatter_list": 2, "split_list": 1}


@dataclass(eq=False)
class _Array:
    variable: Variable
    size: Value | None  # as declared; only an array outside loops can outgrow it
    grows: bool


def _uses(b: JavaBuilder) -> tuple[DType, bool]:
    """The dtype of what is written to a new array, and whether a loop uses it. The node states neither."""
    dtype, looped, names = b.dtypes[-1], False, list(b.node.outputs)
    seen = set(names)
    for name in names:  # extended during iteration
        for node in b.flat.readers.get(name, ()):
            looped |= node.op == "enter"
            if node.op in _VALUE_POSITIONS:
                dtype = b.flat.variables[node.inputs[_VALUE_POSITIONS[node.op]]].dtype
            if node.op in _VALUE_POSITIONS or node.op == "identity" or node.family == Family.LOGIC:
                names += [each for each in node.outputs if each not in seen]
                seen.update(node.outputs)
    return dtype, looped


@rule("create_list")
def _create(b: JavaBuilder) -> Any:
    dtype, looped = _uses(b)
    size = b.input(0)
    if looped and size is None:
        raise UnsupportedError("without a size, in a loop")
    return [_Array(Variable(as_list(b("list_new", dtype, size if looped else None))), size, not looped)] * 2


def _array(b: JavaBuilder) -> tuple[_Array, Value]:
    if not isinstance(array := b.inputs[0], _Array):
        raise UnsupportedError("on a tensor array that is fed")
    return array, b.flow.read(array.variable)


def _put(b: JavaBuilder, indices: Any, rows: Value) -> _Array:
    array, items = _array(b)
    b.flow.write(array.variable, as_list(b("list_put" if array.grows else "list_scatter", items, indices, rows)))
    return array


@rule("write_list")
def _write(b: JavaBuilder) -> Any:
    array, items = _array(b)
    if not array.grows:  # a loop turns this form into the stacked rows of a scan
        b.flow.write(array.variable, as_list(b("list_write", items, *b.inputs[1:3])))
        return array
    index = b("reshape", b.inputs[1], 1)
    if (known := b.known(b.inputs[1])) is not None and known.item() < 0:  # -1 appends
        index = b("add", index, b("add", b("list_size", items), 1))
    return _put(b, index, b("expand_dims", b.inputs[2], 0))


@rule("scatter_list")
def _scatter(b: JavaBuilder) -> Any:
    """Each index takes the row of its own number, and -1 stands for all."""
    _, indices, rows = b.inputs[:3]
    if (known := b.known(indices)) is not None and known.tolist() in (-1, [-1]):
        return _put(b, b("range", 0, b("size_at", rows, 0)), rows)
    return _put(b, indices, b("gather", rows, indices))


@rule("split_list")
def _split(b: JavaBuilder) -> Any:
    array, _ = _array(b)
    b.flow.write(array.variable, as_list(b("list_split", *b.inputs[1:3])))
    return array


@rule("read_list")
def _read(b: JavaBuilder) -> Any:
    array, items = _array(b)
    return b("list_gather", items, b("reshape", b.inputs[1], ()) if array.grows else b.inputs[1])


@rule("gather_list")
def _gather(b: JavaBuilder) -> Any:
    """One index, whichever it is, stands for all."""
    if (known := b.known(b.inputs[1])) is not None and (known.size == 1 or (known < 0).any()):
        return b("list_stack", _array(b)[1])
    return b("list_gather", _array(b)[1], b.inputs[1])


@rule("stack_list")
def _concat(b: JavaBuilder) -> Any:
    return b("list_concat", _array(b)[1])


@rule("size_list")
def _size(b: JavaBuilder) -> Any:
    array, items = _array(b)
    size = b("list_size", items)
    return size if array.size is None else b("maximum", size, array.size)
