"""Reductions. Their axes moved from an attribute to an input, and no axes means all of them."""

from collections.abc import Sequence
from typing import Any

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.graph import Value


def _reduction(op_type: str, axes_input_since: int, op: str, **fixed: Any) -> None:
    @rule(op_type, axes_input_since)
    def reduce(
        b: NodeBuilder, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        if b.is_empty(axes):
            axes = () if noop_with_empty_axes else None
        return b(op, x, axis=axes, keepdims=bool(keepdims), **fixed)

    @rule(op_type, 1)
    def reduce_1(b: NodeBuilder, x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return reduce(b, x, axes, keepdims=keepdims)


def _position(op_type: str, op: str) -> None:
    @rule(op_type, 1)
    def find(b: NodeBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        return b(op, x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


_reduction("ReduceMax", 18, "reduce_max")
_reduction("ReduceMean", 18, "reduce_mean", truncate=True)
_reduction("ReduceMin", 18, "reduce_min")
_reduction("ReduceProd", 18, "reduce_prod")
_reduction("ReduceSum", 13, "reduce_sum")
_position("ArgMax", "argmax")
_position("ArgMin", "argmin")
