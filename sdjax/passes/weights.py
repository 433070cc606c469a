"""Telling a model's weights from its other stored tensors, by how the graph uses them."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sdjax.ir.dtypes import is_float
from sdjax.ir.graph import Graph, Node, Value
from sdjax.ops import OPS

# Ops that hand their operand's elements on, so that it is what comes after them that counts.
_CARRIERS = {"identity", "cast", "cast_like", "permute", "reshape", "as_matrix", "expand_dims", "squeeze"}
_CARRIERS |= {"slice_axes", "split", "broadcast_to", "tile"}
_LAYERS = {"mmul", "gemm", "linear", "trailing_layer_norm"}
_ELEMENTWISE = {"add", "mul", "concat", "gather"}

_MASKING = -1e4  # what BERT adds to the scores that it hides; later models add less


def find_weights(graph: Graph, candidates: Iterable[Value]) -> list[Value]:
    """The candidates that training should change: not scalars, masks, or what only shapes are made from."""
    uses: dict[Value, list[Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if node.op in OPS):
        for value, name in zip(node.inputs, node.params, strict=True):
            if (operand := OPS[node.op].params[name].operand) is not None and not operand.shape_only:
                uses[value].append(node)
    return [v for v in candidates if is_float(v.type.dtype) and v.type.shape and _is_weight(graph, v, uses)]


def _is_weight(graph: Graph, value: Value, uses: dict[Value, list[Node]]) -> bool:
    users, pending = set[Node](), [value]
    while pending:
        fresh = [node for node in uses[pending.pop()] if node not in users]
        users.update(fresh)
        pending += [result for node in fresh if node.op in _CARRIERS for result in node.outputs]
    if any(node.op in _LAYERS for node in users):
        return True
    if value.type.size == 1:  # a scalar in all but shape, unless it is the bias of a layer with one output
        return any(node.op == "add" and any(v.node and v.node.op in _LAYERS for v in node.inputs) for node in users)
    return any(node.op in _ELEMENTWISE for node in users) and not _is_mask(graph.arrays[value])


def _is_mask(array: np.ndarray) -> bool:
    """Whether it holds both of two values that keep and hide. All ones or all zeros is an untrained weight."""
    if array.size == 0:
        return True
    least, greatest = float(array.min()), float(array.max())
    return least <= _MASKING or ((least, greatest) == (0, 1) and bool(((array == 0) | (array == 1)).all()))
