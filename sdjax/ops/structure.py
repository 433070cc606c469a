"""The types of what branches, loops and gradients take and give."""

from collections.abc import Callable

from sdjax.ir.graph import GRADIENT, IF, WHILE, Node, Value
from sdjax.ir.types import TensorType


def parameter_type(source: TensorType, one_row: bool) -> TensorType:
    """The type of a loop variable that starts as `source`, or that takes its rows in turn."""
    shape = source.shape[1:] if one_row and source.shape is not None else source.shape
    return TensorType(source.dtype, shape, is_list=source.is_list)


def result_types(node: Node, type_of: Callable[[Value], TensorType]) -> list[TensorType]:
    if node.op == GRADIENT:
        return [parameter_type(type_of(value), False) for value in node.given("wrt")]
    if node.op == IF:
        return [_either(*map(type_of, pair)) for pair in zip(*(r.results for r in node.regions), strict=True)]
    results = [type_of(value) for value in node.regions[-1].results]
    starts = [type_of(value) for value in node.given("init")]
    # A tensor array may get its elements' shape from the first write, in the body.
    carried = [parameter_type(b if a.is_list else a, False) for a, b in zip(starts, results, strict=False)]
    if node.op == WHILE:
        return carried
    sizes = [shape[0] for value in node.given("xs") if (shape := type_of(value).shape)]
    length = next((size for size in (node.attrs["length"], *sizes) if size is not None), None)
    return carried + [
        TensorType(t.dtype, None if t.shape is None else (length, *t.shape)) for t in results[len(starts) :]
    ]


def _either(a: TensorType, b: TensorType) -> TensorType:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return TensorType(a.dtype, is_list=a.is_list)
    return TensorType(
        a.dtype, tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)), is_list=a.is_list
    )
