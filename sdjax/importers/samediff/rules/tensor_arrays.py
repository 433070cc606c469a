"""Tensor arrays. Java changes them in place, and orders the ops by "flow" tensors.

Here the handle and all its flows are one `_Array`, and each op sees the writes that it depends on.
"""

from dataclasses import dataclass
from typing import Any

from sdjax.importers.dataflow.state import Variable
from sdjax.importers.dataflow.values import as_list
from sdjax.importers.samediff.flat import Family
from sdjax.importers.samediff.reading import Reading, reads
from sdjax.ir.dtypes import DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

_VALUE_POSITIONS = {"write_list": 2, "scatter_list": 2, "split_list": 1}


@dataclass(eq=False)
class _Array:
    variable: Variable
    size: Value | None  # as declared; only an array that no loop uses can outgrow it
    grows: bool


def _uses(n: Reading) -> tuple[DType, bool]:
    """The dtype of what is written to a new array, and whether a loop uses it. The node states neither."""
    dtype, looped, names = n.dtypes[-1], False, list(n.node.outputs)
    seen = set(names)
    for name in names:  # which grows
        for node in n.graph.readers.get(name, ()):
            looped |= node.op == "enter"
            if node.op in _VALUE_POSITIONS:
                dtype = n.graph.variables[node.inputs[_VALUE_POSITIONS[node.op]]].dtype
            if node.op in _VALUE_POSITIONS or node.op == "identity" or node.family == Family.LOGIC:
                names += [each for each in node.outputs if each not in seen]
                seen.update(node.outputs)
    return dtype, looped


@reads("create_list")
def _create(n: Reading) -> Any:
    dtype, looped = _uses(n)
    size = n.input(0)
    if looped and size is None:
        raise UnsupportedError("without a size, in a loop")
    return [_Array(Variable(as_list(n.call("list_new", dtype, size if looped else None))), size, not looped)] * 2


def _array(n: Reading) -> tuple[_Array, Value]:
    if not isinstance(array := n.inputs[0], _Array):
        raise UnsupportedError("on a tensor array that is fed")
    return array, n.flow.read(array.variable)


def _put(n: Reading, indices: Any, rows: Value) -> _Array:
    array, items = _array(n)
    n.flow.write(array.variable, as_list(n.call("list_put" if array.grows else "list_scatter", items, indices, rows)))
    return array


@reads("write_list")
def _write(n: Reading) -> Any:
    array, items = _array(n)
    if not array.grows:  # a loop turns this form into the stacked rows of a scan
        n.flow.write(array.variable, as_list(n.call("list_write", items, *n.inputs[1:3])))
        return array
    index = n.call("reshape", n.inputs[1], 1)
    if (known := n.known(n.inputs[1])) is not None and known.item() < 0:  # -1 appends
        index = n.call("add", index, n.call("add", n.call("list_size", items), 1))
    return _put(n, index, n.call("expand_dims", n.inputs[2], 0))


@reads("scatter_list")
def _scatter(n: Reading) -> Any:
    """Each index takes the row of its own number, and -1 stands for all."""
    _, indices, rows = n.inputs[:3]
    if (known := n.known(indices)) is not None and known.tolist() in (-1, [-1]):
        return _put(n, n.call("range", 0, n.call("size_at", rows, 0)), rows)
    return _put(n, indices, n.call("gather", rows, indices))


@reads("split_list")
def _split(n: Reading) -> Any:
    array, _ = _array(n)
    n.flow.write(array.variable, as_list(n.call("list_split", *n.inputs[1:3])))
    return array


@reads("read_list")
def _read(n: Reading) -> Any:
    array, items = _array(n)
    return n.call("list_gather", items, n.call("reshape", n.inputs[1], ()) if array.grows else n.inputs[1])


@reads("gather_list")
def _gather(n: Reading) -> Any:
    """One index, whichever it is, stands for all."""
    if (known := n.known(n.inputs[1])) is not None and (known.size == 1 or (known < 0).any()):
        return n.call("list_stack", _array(n)[1])
    return n.call("list_gather", _array(n)[1], n.inputs[1])


@reads("stack_list")
def _concat(n: Reading) -> Any:
    return n.call("list_concat", _array(n)[1])


@reads("size_list")
def _size(n: Reading) -> Any:
    array, items = _array(n)
    size = n.call("list_size", items)
    return size if array.size is None else n.call("maximum", size, array.size)
