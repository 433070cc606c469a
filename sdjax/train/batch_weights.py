"""How much a batch counts in its epoch's loss, so that every example counts the same.

A loss that is a mean counts by the batch's rows. One that is a sum over the rows has that weight in it already.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from sdjax.ir.graph import Graph, Node, VariableType
from sdjax.lowering.plan import Plan
from sdjax.ops.inference import type_of
from sdjax.transforms.sample_weights import SIZES, reduced_axes

_SUMS = {"reduce_sum", "norm1", "squared_norm", "l2_loss", "count_non_zero"}
_AVERAGES = {"reduce_mean", "reduce_max", "reduce_min", "variance", "standard_deviation"}
_DIVISIONS = {"true_divide", "div", "divide_no_nan"}


class _Growth(IntEnum):
    """What more rows in the batch do to a tensor."""

    NONE = 0
    TOTAL = 1  # its values grow
    ROWS = 2  # it gets more elements


class BatchWeights:
    def __init__(self, graph: Graph, plan: Plan, labels: Sequence[str]) -> None:
        self._graph, self._losses = graph, plan.outputs
        self._summed: set[str] | None = None
        axes = {
            value.name: (value.type.shape or (None,)).index(None)
            for value in graph.of_kind(VariableType.PLACEHOLDER)
            if value in plan.placeholders and not value.type.is_list
            if value.type.shape is None or None in value.type.shape
        }
        self._axes = sorted(axes.items(), key=lambda item: (item[1], item[0] not in labels))

    def rows(self, batch: Mapping[str, Any]) -> int:
        """The size of the first open axis of the labels, or else of another feed."""
        for name, axis in self._axes:
            data = batch.get(name, 0)
            if len(shape := data.shape if type(data) is np.ndarray else np.shape(data)) > axis:
                return shape[axis]
        return 1

    def weights(self, names: Sequence[str], share: float) -> dict[str, float]:
        """The weights of the losses of a batch that has `share` times the rows of the first."""
        if self._summed is None:
            growth = dict.fromkeys((self._graph[name] for name, _ in self._axes), _Growth.ROWS)
            for node in self._graph.nodes:
                inputs = [growth.get(value, _Growth.NONE) for value in node.inputs]
                growth |= dict.fromkeys(node.outputs, _growth(self._graph, node, inputs))
            self._summed = {loss.name for loss in self._losses if growth.get(loss)}
        return {name: share for name in names if name not in self._summed}


def _growth(graph: Graph, node: Node, inputs: list[_Growth]) -> _Growth:
    most = max(inputs, default=_Growth.NONE)
    if node.op in _DIVISIONS and inputs[1] is _Growth.TOTAL:
        return _Growth.NONE
    if most is not _Growth.ROWS:
        return most
    if node.op in SIZES:
        return _Growth.TOTAL
    if node.op in _SUMS | _AVERAGES:
        axes = reduced_axes(graph, node)
        if axes is None or 0 in np.ravel(axes) or type_of(graph, node.outputs[0]).shape == ():
            return _Growth.TOTAL if node.op in _SUMS else _Growth.NONE
    reduction = str(node.attrs.get("loss_reduce", node.attrs.get("reduction", ""))).lower()
    return _Growth.NONE if reduction.startswith("mean") else _Growth.TOTAL if reduction == "sum" else most
