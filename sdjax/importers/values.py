"""Inspecting built values without shape inference."""

from collections.abc import Sequence

from sdjax.ir.dtypes import HostArray
from sdjax.ir.graph import IF, Graph, Region, Value, VariableType, skip_identity
from sdjax.ir.origin import Origin
from sdjax.ops import OPS, regions
from sdjax.ops.builder import Builder


def operands(value: Value, op: str) -> list[Value]:
    """The inputs of the node that computes `value`, if it is of that op; otherwise none."""
    node = skip_identity(value).node
    return (
        [skip_identity(each) for each in node.inputs] if node is not None and node.op == op and not node.after else []
    )


def _is_fixed(value: Value) -> bool:
    return value.kind is VariableType.CONSTANT and value.feed_type is None


def constant(graph: Graph, value: Value) -> HostArray | None:
    value = skip_identity(value)
    return graph.arrays.get(value) if _is_fixed(value) else None


def is_settled(value: Value) -> bool:
    """Whether it depends only on constants and shapes, so that the host can fold it while tracing."""
    seen, pending = {value}, [value]
    while pending:
        if (node := (value := pending.pop()).node) is None:
            if not _is_fixed(value):
                return False
            continue
        if (op := OPS.get(node.op)) is None or node.after or op.random or op.infer:
            return False
        for source, name in zip(node.inputs, node.params, strict=True):
            if source not in seen and not ((operand := op.params[name].operand) and operand.shape_only):
                seen.add(source)
                pending.append(source)
    return True


def as_list(value: Value, is_list: bool = True) -> Value:
    """`value`, marked as a tensor array or not."""
    value.type = value.type._replace(is_list=is_list)
    return value


def branch_node(
    builder: Builder, predicate: Value, sides: Sequence[Region], tokens: Sequence[object], origin: Origin
) -> list[Value]:
    inputs = {"predicate": [predicate], "captured": regions.captures(sides, tokens)}
    outputs = regions.structural(builder, IF, inputs, {"staged": False}, len(sides[0].results), origin, None, sides)
    return [as_list(value, like.type.is_list) for value, like in zip(outputs, sides[0].results, strict=True)]
