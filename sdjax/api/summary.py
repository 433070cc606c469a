"""A graph as a table of text."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sdjax.ir.errors import printable
from sdjax.ir.graph import Graph, Node, Value, VariableType
from sdjax.ir.types import show_shape
from sdjax.ops import OPS
from sdjax.ops.inference import type_of


class Text(str):
    """A string that a notebook or the REPL shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def headline(graph: Graph) -> str:
    counts = Counter(value.kind for value in graph.values if not value.inline)
    parameters = sum(value.type.size or 0 for value in graph.of_kind(VariableType.VARIABLE))
    return (
        f"{len(graph.nodes):,} ops, {counts[VariableType.PLACEHOLDER]:,} placeholders, "
        f"{counts[VariableType.CONSTANT]:,} constants, {counts[VariableType.VARIABLE]:,} variables "
        f"with {parameters:,} trainable parameters"
    )


def summary(graph: Graph, outputs: Sequence[Value]) -> Text:
    rows = [("name", "kind", "shape", "dtype", "computed by")]
    for value in graph.values:
        if not _shown_in_place(value):
            inferred = type_of(graph, value)
            call = "" if value.node is None else _call(graph, value.node)
            rows.append((printable(value.name), value.kind, show_shape(inferred.shape), str(inferred.dtype), call))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    lists = {"outputs": outputs, "losses": graph.losses}
    ends = [f"{label}: {', '.join(printable(v.name) for v in values) or 'none'}" for label, values in lists.items()]
    return Text("\n".join([f"SameDiff: {headline(graph)}", *ends, "", *table]))


def _shown_in_place(value: Value) -> bool:
    return value.inline and value.type.size == 1


def _call(graph: Graph, node: Node) -> str:
    defaults = {name: param.default for name, param in OPS[node.op].params.items()} if node.op in OPS else {}
    inputs = [str(np.asarray(graph.arrays[v])) if _shown_in_place(v) else printable(v.name) for v in node.inputs]
    attrs = [f"{key}={value}" for key, value in node.attrs.items() if not _is_default(value, defaults.get(key))]
    return f"{node.op}({', '.join(inputs + attrs)})"


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default
