"""Looking into the subgraphs of a source node, and renaming within them."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from ([attribute.g] if attribute.HasField("g") else attribute.graphs)


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs at any depth."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += (inner for graph in subgraphs_of(node) for inner in graph.node)


def tensors_of(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    """Those in its attributes, and the initializers of its subgraphs."""
    for attribute in node.attribute:
        yield from ([attribute.t] if attribute.HasField("t") else attribute.tensors)
    for graph in subgraphs_of(node):
        yield from graph.initializer


def captures_of(node: onnx.NodeProto) -> list[str]:
    """The names that the node's subgraphs read from outside."""
    found: dict[str, None] = {}
    for graph in subgraphs_of(node):
        read = [name for inner in graph.node for name in (*inner.input, *captures_of(inner))]
        own = set(_defined(graph))
        found |= {name: None for name in [*read, *(info.name for info in graph.output)] if name and name not in own}
    return list(found)


def rename_within(node: onnx.NodeProto, outer: Mapping[str, str], claim: Callable[[str], str]) -> None:
    """Give what the subgraphs read from outside its new name, and what they define a name that is free."""
    for graph in subgraphs_of(node):
        names = {**outer, **{name: claim(name) for name in dict.fromkeys(_defined(graph))}}
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            item.name = names.get(item.name, item.name)
        for inner in graph.node:
            inner.input[:] = [names.get(name, name) for name in inner.input]
            inner.output[:] = [names.get(name, name) for name in inner.output]
            rename_within(inner, names, claim)


def forget_shapes(node: onnx.NodeProto) -> None:
    """Open the sizes that the subgraphs declare."""
    for graph in (graph for inner in nodes_within([node]) for graph in subgraphs_of(inner)):
        del graph.value_info[:]
        for info in (*graph.input, *graph.output):
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (item.name for item in (*graph.input, *graph.initializer))
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)
