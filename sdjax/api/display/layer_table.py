"""A graph as a table of its layers, which are the scopes in its names."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from sdjax.ir.errors import printable
from sdjax.ir.graph import Graph, Node, Value, VariableType
from sdjax.ir.origin import ForeignNode
from sdjax.ir.types import show_shape
from sdjax.ops.inference import type_of
from sdjax.transforms.paths import readers_of

WIDTH = 100
_MAX_ROWS = 45  # with the lines above and below the table, a summary then fits 60
_MIN_ROWS = 8  # fewer say little about a large graph
_MAX_DEPTH = 12
_HEADINGS = ("layer", "op", "output shape", "parameters", "trainable")
_LONGEST_OP, _LONGEST_SHAPE = 18, 24


@dataclass(eq=False)
class _Layer:
    """A scope, one op, or a run of either."""

    name: str
    nodes: list[Node] = field(default_factory=list)
    parts: list[_Layer] = field(default_factory=list)
    scopes: dict[str, _Layer] = field(default_factory=dict)  # those of the parts that are scopes
    is_minor: bool = False  # one op that reads no parameter and gives no output or loss


_Row = tuple[int, _Layer]  # with its indent


def layer_table(
    graph: Graph, ends: Collection[Value], parameters: Collection[Value], trained: Collection[Value], depth: int | None
) -> list[str]:
    """The lines of the table and of its totals.

    Args:
        ends: The outputs and losses, whose ops are always listed at the top level.
        parameters: The stored tensors that are learned, whether or not they are frozen.
        trained: Those that are not.
    """
    reads = _parameters_read(graph, parameters)
    owners = {value: node for node, values in reversed(reads.items()) for value in values}
    root = _tree(graph, reads, ends)
    rows = _fitted_rows(root) if depth is None else list(_rows(root, depth, None))
    inputs = [value for value in graph.of_kind(VariableType.PLACEHOLDER) if not value.body]
    cells = [(v.name, "input", show_shape(v.type.shape), "", "") for v in inputs[: 4 if depth is None else None]]
    if more := len(inputs) - len(cells):
        cells.append((f"and {more:,} more", "input", "", "", ""))
    cells += [_cells(graph, row, reads, owners, trained) for row in rows]
    return [*_aligned([_HEADINGS, *cells]), "", *_totals(graph, parameters, owners, trained)]


def _parameters_read(graph: Graph, parameters: Collection[Value]) -> dict[Node, list[Value]]:
    """The ops to list, with the parameters that each reads, directly or through ops on stored tensors alone."""
    readers, derived = readers_of(graph)
    if not graph.of_kind(VariableType.PLACEHOLDER):
        derived = set()
    nodes = [node for node in graph.nodes if not node.outputs[0].body]
    hidden = {node for node in nodes if node.outputs[0] in derived and any(map(readers.get, node.outputs))}
    reads: dict[Node, list[Value]] = {}
    for node in (node for node in nodes if node not in hidden):
        found, seen = list(dict.fromkeys(node.inputs)), set(node.inputs)
        for value in found:  # which grows
            if value.node is not None and value.node in hidden:
                found += (fresh := [each for each in dict.fromkeys(value.node.inputs) if each not in seen])
                seen.update(fresh)
        reads[node] = [value for value in found if value in parameters]
    return reads


def _path(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split("/") if part) or (name,)


def _name_of(node: Node) -> str:
    """Exporters drop the scope from the name of a model's output, but keep it in the name of its node."""
    origin = node.origin
    return origin.name if isinstance(origin, ForeignNode) and "/" in origin.name else node.outputs[0].name


def _tree(graph: Graph, reads: dict[Node, list[Value]], ends: Collection[Value]) -> _Layer:
    paths = {node: _path(_name_of(node))[: _MAX_DEPTH + 1] for node in reads}
    stored = (_path(value.name)[: _MAX_DEPTH + 1] for value in graph.arrays)
    scopes = {path[:length] for path in (*paths.values(), *stored) for length in range(1, len(path))}
    root = _Layer("")
    for node, path in paths.items():
        layer = root
        for name in path if path in scopes else path[:-1]:  # a layer's result has the name of its scope
            if name not in layer.scopes:
                layer.scopes[name] = _Layer(name)
                layer.parts.append(layer.scopes[name])
            layer = layer.scopes[name]
            layer.nodes.append(node)
        is_minor = not reads[node] and (layer is not root or not any(value in ends for value in node.outputs))
        layer.parts.append(_Layer(path[-1], [node], is_minor=is_minor))
    if root.scopes:  # what an exporter leaves between a model's modules is mostly shape arithmetic
        root.parts = [p for p in root.parts if not (p.is_minor and isinstance(p.nodes[0].origin, ForeignNode))]
    return root


def _rows(parent: _Layer, depth: int, most: int | None, indent: int = 0) -> Iterator[_Row]:
    """The parts of a layer to `depth` levels, with at most `most` rows for those of any one scope."""
    parts = parent.parts
    if indent or (most is not None and len(parts) > most):
        parts = [part for part in parts if not part.is_minor] or parts
    if most is not None and len(parts) > most:
        length = -(-len(parts) // most)
        parts = [_run(parts[start : start + length]) for start in range(0, len(parts), length)]
    for part in parts:
        yield indent, part
        if depth > 1 and part.scopes:
            yield from _rows(part, depth - 1, most, indent + 1)


def _run(parts: Sequence[_Layer]) -> _Layer:
    if len(parts) == 1:
        return parts[0]
    return _Layer(f"{parts[0].name} to {parts[-1].name}", [node for part in parts for node in part.nodes])


def _fitted_rows(root: _Layer) -> list[_Row]:
    """As many levels as fit. Where one level is too long and the one above says too little, rows are merged."""
    depth, rows = 1, list(_rows(root, 1, _MAX_ROWS))
    while depth < _MAX_DEPTH and len(rows) <= _MAX_ROWS:
        deeper = list(_rows(root, depth + 1, None if len(root.parts) <= _MAX_ROWS else _MAX_ROWS))
        if len(deeper) == len(rows) or (len(deeper) > _MAX_ROWS and len(rows) >= _MIN_ROWS):
            break
        depth, rows = depth + 1, deeper
    most = _MAX_ROWS
    while len(rows) > _MAX_ROWS:
        rows, most = list(_rows(root, depth, most)), most - 1
    return rows


def _cells(
    graph: Graph, row: _Row, reads: dict[Node, list[Value]], owners: dict[Value, Node], trained: Collection[Value]
) -> tuple[str, str, str, str, str]:
    indent, layer = row
    weighted = [node for node in layer.nodes if reads[node]]
    main = weighted or layer.nodes
    op = main[0].op if len(main) == 1 and not layer.scopes else f"{len(layer.nodes):,} op{'s' * (len(layer.nodes) > 1)}"
    own = [value for node in weighted for value in reads[node] if owners[value] is node]
    total, trainable = _size(own), _size([value for value in own if value in trained])
    state = "yes" if trainable == total else f"{trainable:,}" if trainable else "no"
    counts = (f"{total:,}", state) if own else ("shared" if weighted else "", "")
    return "  " * indent + layer.name, op, show_shape(type_of(graph, layer.nodes[-1].outputs[0]).shape), *counts


def _size(values: Collection[Value]) -> int:
    return sum(value.type.size or 0 for value in values)


def _totals(
    graph: Graph, parameters: Collection[Value], owners: Collection[Value], trained: Collection[Value]
) -> list[str]:
    total, trainable = _size(parameters), _size(trained)
    text = f"parameters: {total:,}, of which {trainable:,} are trainable"
    if unread := total - _size(owners):
        text += f" and {unread:,} are not used"
    lines = textwrap.wrap(text, WIDTH)
    if others := _size([value for value in graph.arrays if value not in parameters and not value.inline]):
        lines.append(f"other stored numbers, such as statistics and quantised weights: {others:,}")
    return lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    name, op, shape, total, trainable = (max(map(len, column)) for column in zip(*cells, strict=True))
    gaps = 2 * (len(_HEADINGS) - 1)
    if name + op + shape + total + trainable + gaps > WIDTH:
        op, shape = min(op, _LONGEST_OP), min(shape, _LONGEST_SHAPE)
        name = min(name, WIDTH - op - shape - total - trainable - gaps)
    return [
        f"{_clipped(a, name)}  {_clipped(b, op)}  {_clipped(c, shape)}  {d:>{total}}  {e:>{trainable}}".rstrip()
        for a, b, c, d, e in cells
    ]


def _clipped(text: str, width: int) -> str:
    """Text of exactly this width. It is cut in the middle, since names that start alike differ at their ends."""
    if len(text) <= width:
        return text.ljust(width)
    start = (width - 3) // 2
    return f"{text[:start]}...{text[start + 3 - width :]}"
