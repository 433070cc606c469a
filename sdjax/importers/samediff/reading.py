"""One node of a file while it is read: its arguments, and the means to build what it computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sdjax.importers.dataflow import Flow
from sdjax.importers.dataflow.values import constant
from sdjax.importers.rule_tables import registering
from sdjax.importers.samediff.entries import slots
from sdjax.importers.samediff.flat import EVERY_AXIS, Family, FlatGraph, FlatNode
from sdjax.importers.samediff.table import entry_for
from sdjax.ir.dtypes import DType, HostArray, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ir.origin import Origin
from sdjax.ops import OPS

_HAS_AXES = frozenset(range(Family.REDUCE_FLOAT, Family.SCALAR)) | {Family.REDUCE_3, Family.SUMMARYSTATS}

Rule: TypeAlias = Callable[["Reading"], Any]  # gives a result, or a sequence of them
RULES: dict[str, Rule] = {}


def reads(*names: str) -> Callable[[Rule], Rule]:
    """Register how to read Java's ops of these names. It goes before their entries in the table."""
    return registering(RULES, *names)


@dataclass
class Reading:
    node: FlatNode
    inputs: list[Any]
    input_dtypes: list[DType]
    dtypes: list[DType]  # of its results, as the file declares them
    graph: FlatGraph
    flow: Flow
    origin: Origin

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    def read(self) -> list[Any]:
        results = RULES.get(self.node.op, Reading.plain)(self)
        return list(results) if isinstance(results, Sequence) else [results]

    def build(self, op: str, /, *args: Any, **kwargs: Any) -> Sequence[Value]:
        """The results of one of our ops."""
        return self.flow.builder.node(OPS[op], args, kwargs, self.origin).outputs

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        return self.build(op, *args, **kwargs)[0]

    def input(self, position: int) -> Any:
        """An input, or None if the node has no such."""
        return self.inputs[position] if position < len(self.inputs) else None

    def as_result(self, position: int) -> Value:
        """An input in the dtype of the result, which is what Java computes in."""
        value = self.inputs[position]
        return value if self.input_dtypes[position] == self.dtype else self.call("cast", value, self.dtype)

    def integer(self, position: int, default: int = 0) -> int:
        return self.node.ints[position] if position < len(self.node.ints) else default

    def real(self, position: int, default: float = 0.0) -> float:
        return self.node.floats[position] if position < len(self.node.floats) else default

    def flag(self, position: int, default: bool = False) -> bool:
        return self.node.bools[position] if position < len(self.node.bools) else default

    def known(self, value: Any) -> HostArray | None:
        """The array of a constant."""
        return constant(self.flow.builder.graph, value) if isinstance(value, Value) else None

    def number(self, value: Any, role: str) -> Any:
        """A Python number for an attribute that cannot be a tensor."""
        if (array := self.known(value) if isinstance(value, Value) else value) is None:
            raise UnsupportedError(f"with a {role} that is not a constant")
        return array.item() if hasattr(array, "item") else array

    def reduced(self) -> dict[str, Any]:
        """The axes of a legacy reduction."""
        axes = tuple(axis for axis in self.node.dimensions if axis != EVERY_AXIS)
        return {"axis": axes or None, "keepdims": self.flag(0, bool(self.node.properties.get("keepDims")))}

    def arguments(self) -> tuple[str, dict[str, Any]]:
        """Our op and its arguments, by the node's entry in the table."""
        node, entry = self.node, entry_for(self.node.op, self.node.family)
        assert entry is not None
        params, inputs = OPS[entry.op].params, list(self.inputs)
        roles = [slot.name for slot in slots(entry.inputs) for _ in range(len(inputs) if slot.length else 1)]
        for position, role in enumerate(roles[: len(inputs)]):
            if is_float(self.dtype) and (operand := params[role].operand) and operand.shared:
                inputs[position] = self.as_result(position)
        if node.scalar is not None and len(inputs) == 1:
            inputs.append(node.scalar.reshape(()))
        found = self.reduced() if node.family in _HAS_AXES else {}
        found |= entry.read(inputs, ints=node.ints, floats=node.floats, bools=node.bools)
        if node.family == Family.BROADCAST and "axis" in params:
            axes = node.dimensions or node.properties.get("dimension")
            found["axis"] = tuple(sorted(axes)) if axes else None
        elif node.family == Family.CUSTOM and (axes := self.known(found.get("axis"))) is not None and not axes.size:
            found["axis"] = None  # only a legacy op takes no axes to mean none
        if "dtype" in params:
            found.setdefault("dtype", self.dtype)
        for name, value in found.items():
            if name in params and not params[name].operand and not params[name].static and name in roles[1:]:
                found[name] = self.number(value, name)
        return entry.op, found

    def plain(self, **changes: Any) -> Sequence[Value]:
        """The results of the op in the node's entry, with some arguments changed."""
        op, found = self.arguments()
        found |= changes
        rest = [found.pop(name) for name, param in OPS[op].params.items() if param.variadic]
        return self.build(op, *rest, **found)
