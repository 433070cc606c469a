"""Weighing each example's loss, for batches of `(features, labels, weights)`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from sdjax.ir.copying import rewired
from sdjax.ir.dtypes import FLOAT32, FLOAT64
from sdjax.ir.errors import GraphError
from sdjax.ir.graph import Graph, Node, Value, VariableType, ancestors
from sdjax.ir.types import TensorType
from sdjax.ops.inference import type_of
from sdjax.ops.options import LossReduce
from sdjax.transforms.losses import PENALTY

SAMPLE_WEIGHTS = "(sample weights)"  # their name in a batch

_REDUCTIONS = {"reduce_mean", "reduce_sum"}
_DIVISORS = {"div": 1, "true_divide": 1, "divide_no_nan": 1, "rdiv": 0}  # their positions among the operands
_ARITHMETIC = {"add", "merge_add", "sub", "rsub", "neg", "sqrt", "identity", "cast"}
SIZES = {"shape_of", "size", "size_at"}


def weighted_losses(graph: Graph, losses: Sequence[Value], rank: int) -> tuple[Value, ...]:
    """The losses, with each example's term multiplied by its weight before the examples are summed or averaged.

    The results have the losses' names, but are not in the graph, which stays as it is. Neither is the placeholder of
    the weights, whose `rank` axes lie along the first ones of each term.
    """
    wide = any(type_of(graph, loss).dtype == FLOAT64 for loss in losses)
    declared = TensorType(FLOAT64 if wide else FLOAT32, (None,) * rank)
    weights = Value(SAMPLE_WEIGHTS, VariableType.PLACEHOLDER, losses[0].origin, declared)
    fed = _computed_from([v for v in graph.of_kind(VariableType.PLACEHOLDER) if v.type.shape != ()], losses)
    learned = _computed_from(graph.of_kind(VariableType.VARIABLE), losses)

    def scaled_term(node: Node) -> int:
        """The operand of a product or a quotient that is the loss. The other, such as a mask's sum, only scales it."""
        if node.op in _DIVISORS:
            terms = [1 - _DIVISORS[node.op]]
        else:
            terms = [n for n in (0, 1) if node.inputs[n] in fed]
            terms = terms if len(terms) == 1 else [n for n in terms if node.inputs[n] in learned]
        if len(terms) != 1 or node.inputs[terms[0]] not in fed or node.inputs[1 - terms[0]] in fed & learned:
            _refuse(node, "which is no sum or mean over the examples")
        return terms[0]

    def with_weighted(node: Node, position: int) -> Value:
        inputs = (weighted(each) if n == position else each for n, each in enumerate(node.inputs))
        return _copy(replace(node, inputs=tuple(inputs)))

    def per_example(terms: Value) -> Value:
        cast = _call("cast", terms, {"x": weights}, dtype=type_of(graph, terms).dtype)
        return _call("broadcast_mul", terms, {"x": terms, "y": cast}, axis=tuple(range(rank)))

    def weighted(value: Value) -> Value:
        node = value.node
        if value not in fed or value.role == PENALTY:
            return value
        if node is not None and (reduction := _unreduced(node)) is not None:
            terms = _copy(replace(node, attrs={**node.attrs, **reduction[0]}))
            return _call(reduction[1], value, {"x": per_example(terms)}, axis=None, keepdims=False)
        shape = type_of(graph, value).shape
        if node is not None and node.op in _REDUCTIONS and (not shape or _reduces_leading(graph, node, rank)):
            return with_weighted(node, 0)
        if node is None or shape != ():
            return per_example(value)
        if node.op == "mul" or node.op in _DIVISORS:
            return with_weighted(node, scaled_term(node))
        if node.op == "cast_like":
            return with_weighted(node, 0)
        if node.op not in _ARITHMETIC:
            _refuse(node, "which is no sum or mean over the examples")
        return _copy(rewired(node, weighted))

    found = tuple(map(weighted, losses))
    if found == tuple(losses):
        raise GraphError("the batch has weights, but no loss depends on its examples.")
    return found


def _computed_from(sources: Iterable[Value], losses: Sequence[Value]) -> set[Value]:
    """The sources, and what depends on their elements and not only on their shapes."""
    found = set(sources)
    for node in ancestors(losses):
        if node.op not in SIZES and not found.isdisjoint(node.inputs[: 1 if node.op == "cast_like" else None]):
            found.update(node.outputs)
    return found


def reduced_axes(graph: Graph, node: Node) -> Any:
    """A reduction's axes, or None if it takes all, or if they are not stored."""
    return next((graph.arrays.get(value) for value in node.given("axis")), node.attrs.get("axis"))


def _reduces_leading(graph: Graph, node: Node, rank: int) -> bool:
    """Whether a reduction takes away an axis that the weights lie along."""
    axes, shape = reduced_axes(graph, node), type_of(graph, node.inputs[0]).shape
    return axes is None or not shape or not np.size(axes) or bool((np.ravel(axes) % len(shape) < rank).any())


def _unreduced(node: Node) -> tuple[dict[str, Any], str] | None:
    """For a loss op that reduces its terms: the attribute that leaves them as they are, and that reduction's op."""
    if node.attrs.get("loss_reduce", LossReduce.NONE) is not LossReduce.NONE:
        is_sum, plain = node.attrs["loss_reduce"] is LossReduce.SUM, not node.given("weights")
        change: dict[str, Any] = {"loss_reduce": LossReduce.NONE}
    elif node.op == "negative_log_likelihood" and node.attrs["reduction"] != "none":
        is_sum, change = node.attrs["reduction"] == "sum", {"reduction": "none"}
        plain = not node.given("class_weights") and node.attrs["ignore_index"] is None
    else:
        return None
    if not (is_sum or plain):
        _refuse(node, "which takes a mean by weights of its own")
    return change, "reduce_sum" if is_sum else "reduce_mean"


def _call(op: str, like: Value, operands: dict[str, Value], **attrs: Any) -> Value:
    return _copy(Node(op, tuple(operands.values()), tuple(operands), attrs, (like,), like.origin))


def _copy(node: Node) -> Value:
    """The result of a node like this one, outside the graph."""
    result = replace(node.outputs[0], node=None)
    result.node = replace(node, outputs=(result,))
    return result


def _refuse(node: Node, reason: str) -> NoReturn:
    raise GraphError(
        f"the batch has weights, but the loss comes from {node!r}, {reason}. Use a placeholder for them in the loss, "
        f"and name it: TrainingConfig(label_masks=[placeholder]).\n  {node.origin}"
    )
