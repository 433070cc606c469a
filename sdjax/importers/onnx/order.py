"""Checking the structure of an ONNX graph, and finding the nodes that some tensors need."""

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from sdjax.ir.errors import ModelFileError, UnknownNameError, did_you_mean

_GRADIENT = ("ai.onnx.preview.training", "Gradient")  # its attributes name tensors


def needed_nodes(
    nodes: Sequence[onnx.NodeProto],
    leaves: Iterable[str],
    wanted: Sequence[str],
    outer: Container[str] = (),
    *,
    asked: bool = False,
) -> tuple[list[int], set[str]]:
    """The positions of the nodes that `wanted` need, in an order in which they can run, and the tensors they touch.

    Args:
        leaves: The names of the inputs and initializers.
        outer: The names that the graphs around this one define.
        asked: The names come from the user and not from the file, so an unknown one is the user's mistake.
    """
    producers = _producers(leaves, nodes)
    for name in wanted:
        if name not in producers and name not in outer:
            if asked:
                raise UnknownNameError(f"the model has no tensor {name!r}.{did_you_mean(str(name), producers)}")
            raise ModelFileError(f"nothing in the model computes its output {name!r}.")
    touched, order = set(wanted), []
    finished: dict[int, bool] = {}
    stack = [(index, False) for name in reversed(wanted) if (index := producers.get(name)) is not None]
    while stack:
        index, leaving = stack.pop()
        node = nodes[index]
        if leaving:
            finished[index] = True
            order.append(index)
        elif index not in finished:
            finished[index] = False
            stack.append((index, True))
            touched.update(reads := list(_reads(node)), node.output)
            for name in reversed(reads):
                if (source := producers.get(name)) is not None:
                    stack.append((source, False))
                elif name not in producers and name not in outer and name in node.input:
                    raise ModelFileError(
                        f"the {node.op_type} node {node.name!r} reads {name!r}, which nothing defines."
                    )
        elif not finished[index]:
            raise ModelFileError(f"the model has a cycle through the {node.op_type} node {node.name!r}.")
    return order, touched


def leaves_of(graph: onnx.GraphProto) -> list[str]:
    """The names of a graph's initializers, and of those inputs that are none."""
    stored = [t.name for t in graph.initializer] + [t.values.name for t in graph.sparse_initializer]
    known = set(stored)
    return stored + [info.name for info in graph.input if info.name not in known]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _producers(leaves: Iterable[str], nodes: Sequence[onnx.NodeProto]) -> dict[str, int | None]:
    """For each tensor, the position of its node; None for inputs and initializers."""
    producers: dict[str, int | None] = {}
    results = [(name, index) for index, node in enumerate(nodes) for name in node.output if name]
    for name, index in [(name, None) for name in leaves] + results:
        if not isinstance(name, str) or not name:
            raise ModelFileError(f"the model has a tensor whose name, {name!r}, is empty or not text.")
        if name in producers:
            raise ModelFileError(f"the model defines the tensor {name!r} twice.")
        producers[name] = index
    return producers


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, and those that its subgraphs take from outside."""
    pending: list[tuple[onnx.NodeProto, tuple[set[str], ...]]] = [(node, ())]
    while pending:
        node, scopes = pending.pop()
        names = list(node.input)
        if (node.domain, node.op_type) == _GRADIENT:
            names += [text.decode(errors="replace") for each in node.attribute for text in (each.s, *each.strings)]
        yield from (name for name in names if name and not any(name in own for own in scopes))
        for graph in subgraphs(node):
            inner = (*scopes, {*leaves_of(graph), *(name for each in graph.node for name in each.output)})
            pending += [(each, inner) for each in graph.node]
            yield from (info.name for info in graph.output if not any(info.name in own for own in inner))
