"""A graph as a table of text."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sdjax.api.display.costs import bytes_of, dummy_feeds, flops_of, show_bytes
from sdjax.api.display.layer_table import WIDTH, layer_table
from sdjax.ir.errors import SdjaxError, printable
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.ir.types import show_shape
from sdjax.lowering.tape import NotStaticError
from sdjax.ops import OPS
from sdjax.ops.inference import type_of
from sdjax.runtime.runtime import Runtime

_STORED = (VariableType.VARIABLE, VariableType.CONSTANT)
_NEEDS_FEEDS = "they depend on the feeds, so call summary(feeds)"


class Text(str):
    """A string that a notebook or the REPL shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def headline(graph: Graph, frozen: Collection[Value] = ()) -> str:
    counts = Counter(value.kind for value in graph.values if not value.inline)
    parameters = sum(value.type.size or 0 for value in graph.of_kind(VariableType.VARIABLE) if value not in frozen)
    kinds = VariableType.PLACEHOLDER, VariableType.CONSTANT, VariableType.VARIABLE
    parts = [_counted(len(graph.nodes), "op"), *(_counted(counts[kind], str(kind)) for kind in kinds)]
    return f"{', '.join(parts)} with {_counted(parameters, 'trainable parameter')}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def columns(rows: Iterable[Iterable[str]]) -> list[str]:
    """The lines of a table, with control characters escaped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def memory(graph: Graph) -> str:
    sizes = {kind: sum(bytes_of(graph, v) for v in graph.of_kind(kind) if not v.inline) for kind in _STORED}
    return ", ".join(f"{show_bytes(size)} of {kind}s" for kind, size in sizes.items())


def layer_summary(
    runtime: Runtime,
    outputs: Sequence[Value],
    losses: Sequence[Value],
    fed: Mapping[Value, Any] | None,
    parameters: Collection[Value],
    frozen: Collection[Value],
    depth: int | None,
) -> Text:
    graph, (first, *lists, size, flops) = runtime.graph, _heading(runtime, outputs, losses, fed, frozen)
    trained = set(graph.of_kind(VariableType.VARIABLE)).difference(frozen)
    lists = [line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..." for line in lists]
    heading = [part for line in (first, *lists, size, flops) for part in textwrap.wrap(line, WIDTH)]
    return Text(
        "\n".join([*heading, "", *layer_table(graph, {*outputs, *losses, *graph.losses}, parameters, trained, depth)])
    )


def tensor_summary(
    runtime: Runtime,
    outputs: Sequence[Value],
    losses: Sequence[Value],
    fed: Mapping[Value, Any] | None,
    frozen: Collection[Value],
) -> Text:
    graph = runtime.graph
    rows = [("name", "kind", "shape", "dtype", "computed by")]
    for value in graph.values:
        if not _shown_in_place(value):
            inferred = type_of(graph, value)
            rows.append((value.name, value.kind, show_shape(inferred.shape), str(inferred.dtype), call(graph, value)))
    return Text("\n".join([*_heading(runtime, outputs, losses, fed, frozen), "", *columns(rows)]))


def _heading(
    runtime: Runtime,
    outputs: Sequence[Value],
    losses: Sequence[Value],
    fed: Mapping[Value, Any] | None,
    frozen: Collection[Value],
) -> list[str]:
    graph = runtime.graph
    lists = {"outputs": outputs, "losses": losses}
    ends = [f"{label}: {', '.join(printable(v.name) for v in values) or 'none'}" for label, values in lists.items()]
    costs = [f"memory: {memory(graph)}", f"FLOPs: {_flops(runtime, tuple(outputs), fed)}"]
    return [f"SameDiff: {headline(graph, frozen)}", *ends, *costs]


def _flops(runtime: Runtime, outputs: tuple[Value, ...], fed: Mapping[Value, Any] | None) -> str:
    if fed is not None:
        flops, where = flops_of(runtime, runtime.plan(outputs, fed), fed, real=True), " for these feeds"
    else:
        try:
            plan = runtime.plan(outputs)
            if (fed := dummy_feeds(plan)) is None:
                return _NEEDS_FEEDS
            flops = flops_of(runtime, plan, fed, real=False)
        except (SdjaxError, NotStaticError):  # sizes of 1 do not suit every graph
            return _NEEDS_FEEDS
        where = ", with each open size as 1" if any(value.type.size is None for value in fed) else ""
    loops = ", and one step of each while loop" if flops.looped else ""
    return f"{flops.total:,} in matrix products and convolutions{where}{loops}"


def _shown_in_place(value: Value) -> bool:
    return value.inline and value.type.size == 1


def call(graph: Graph, value: Value) -> str:
    """The op that computes a value, with its operands; empty if none does."""
    if (node := value.node) is None:
        return ""
    defaults = {name: param.default for name, param in OPS[node.op].params.items()} if node.op in OPS else {}
    inputs = [str(np.asarray(graph.arrays[v])) if _shown_in_place(v) else printable(v.name) for v in node.inputs]
    attrs = [f"{key}={attr!s:.200}" for key, attr in node.attrs.items() if not _is_default(attr, defaults.get(key))]
    return f"{node.op}({', '.join(inputs + attrs)})"


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default
