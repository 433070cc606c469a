"""Checking the structure of an ONNX graph, and finding the nodes that some tensors need."""

from collections.abc import Iterator, Sequence

import onnx

from sdjax.ir.errors import ModelFileError, UnknownNameError, did_you_mean


def needed_nodes(
    graph: onnx.GraphProto, wanted: Sequence[str], *, asked: bool
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that `wanted` need, in an order in which they can run, and the tensors that they touch.

    Args:
        asked: The names come from the user and not from the file, so an unknown one is the user's mistake.
    """
    nodes = list(graph.node)
    producers = _producers(graph, nodes)
    for name in wanted:
        if name not in producers:
            if asked:
                raise UnknownNameError(f"the model has no tensor {name!r}.{did_you_mean(str(name), producers)}")
            raise ModelFileError(f"nothing in the model computes its output {name!r}.")
    touched, order = set(wanted), []
    finished: dict[int, bool] = {}
    stack = [(index, False) for name in reversed(wanted) if (index := producers[name]) is not None]
    while stack:
        index, leaving = stack.pop()
        node = nodes[index]
        if leaving:
            finished[index] = True
            order.append(node)
        elif index not in finished:
            finished[index] = False
            stack.append((index, True))
            reads = [*filter(None, node.input), *(name for name in _captures(node) if name in producers)]
            touched.update(reads, node.output)
            for name in reversed(reads):
                if name not in producers:
                    raise ModelFileError(
                        f"the {node.op_type} node {node.name!r} reads {name!r}, which nothing defines."
                    )
                if (source := producers[name]) is not None:
                    stack.append((source, False))
        elif not finished[index]:
            raise ModelFileError(f"the model has a cycle through the {node.op_type} node {node.name!r}.")
    return order, touched


def _producers(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, int | None]:
    """For each tensor, the position of its node; None for inputs and initializers."""
    producers: dict[str, int | None] = {}
    stored = [t.name for t in graph.initializer] + [t.values.name for t in graph.sparse_initializer]
    known = set(stored)
    leaves = stored + [info.name for info in graph.input if info.name not in known]
    results = [(name, index) for index, node in enumerate(nodes) for name in node.output if name]
    for name, index in [(name, None) for name in leaves] + results:
        if not isinstance(name, str) or not name:
            raise ModelFileError(f"the model has a tensor whose name, {name!r}, is empty or not text.")
        if name in producers:
            raise ModelFileError(f"the model defines the tensor {name!r} twice.")
        producers[name] = index
    return producers


def _captures(node: onnx.NodeProto) -> Iterator[str]:
    """The names that the node's subgraphs read, their own among them."""
    pending = [node]
    while pending:
        for attribute in pending.pop().attribute:
            for graph in (attribute.g, *attribute.graphs):
                pending += graph.node
                yield from (name for inner in graph.node for name in inner.input)
                yield from (info.name for info in graph.output)
