"""Deciding what the host must know before a graph is traced, and what is left for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sdjax.ir.graph import Graph, Node, Value, VariableType, ancestors
from sdjax.ir.origin import SourceLine
from sdjax.ir.types import TensorType
from sdjax.ops import OPS
from sdjax.ops.promotion import Weak

# A fed tensor of up to this many elements may be a shape, so shape arithmetic may read it directly.
_SHAPE_LIKE = 8


# Random ops read their key from this, which the runtime feeds.
KEY = Value("random key", VariableType.PLACEHOLDER, SourceLine(__file__, 0), TensorType(np.dtype(np.uint32), (2,)))


class Step(NamedTuple):
    node: Node
    on_host: bool
    from_host: tuple[bool, ...]  # for each input, whether the step reads the host's copy


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is needed to compute some outputs. It does not change when the graph does."""

    outputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    feeds: tuple[Value, ...]  # placeholders that are arguments of the executable
    weights: tuple[Value, ...]  # stored values that are arguments of the executable
    baked: dict[Value, Any]  # constants that are part of the program
    fixed: tuple[Value, ...]  # fed or measured values that the program is specialised to
    placeholders: tuple[Value, ...]  # all that must be fed, for this plan and its stages
    random: bool  # whether it or a stage takes KEY
    stages: tuple[Plan, ...] = field(default=())  # earlier programs, which measure some of `fixed`


def make_plan(graph: Graph, outputs: Sequence[Value]) -> Plan:
    """The plan for `outputs`.

    A static operand, such as a reshape's target, is folded on the host where it follows from shapes,
    constants and shape-like feeds. Otherwise it depends on data: an earlier stage then measures it.
    """
    nodes = ancestors(outputs)
    foldable = _foldable(nodes)
    plan = _single_stage(graph, outputs, nodes, foldable)
    stages = [_single_stage(graph, measured, ancestors(measured), foldable) for measured in _levels(nodes, foldable)]
    needed = dict.fromkeys(value for each in (plan, *stages) for value in each.placeholders)
    return replace(
        plan, stages=tuple(stages), placeholders=tuple(needed), random=any(p.random for p in (plan, *stages))
    )


def _roles(node: Node) -> Iterator[tuple[Value, bool, bool]]:
    """Each input, whether it is static, and whether only its shape is read."""
    params = OPS[node.op].params
    for value, name in zip(node.inputs, node.params, strict=True):
        param = params[name]
        yield value, param.static, param.operand is not None and param.operand.shape_only


def _is_pure(node: Node) -> bool:
    op = OPS[node.op]
    return not op.random and not any(param.operand and param.operand.assigned for param in op.params.values())


def _foldable(nodes: Iterable[Node]) -> set[Value]:
    """The values that the host can compute while it traces. Variables never are: they change."""
    foldable: set[Value] = set()
    for node in nodes:
        for value in node.inputs:
            shape_like = value.kind is VariableType.PLACEHOLDER and value.type.size in range(_SHAPE_LIKE + 1)
            if shape_like or value.kind is VariableType.CONSTANT:
                foldable.add(value)
        if _is_pure(node) and all(shape_only or value in foldable for value, _, shape_only in _roles(node)):
            foldable.update(node.outputs)
    return foldable


def _levels(nodes: Iterable[Node], foldable: set[Value]) -> list[list[Value]]:
    """The values to measure, grouped so that each group needs only those before it."""
    levels: list[dict[Value, None]] = []
    depth: dict[Value, int] = {}  # how many stages must have run before a value can be computed
    for node in nodes:
        needs = 0
        for value, static, _ in _roles(node):
            level = depth.get(value, 0)
            if static and value not in foldable:
                levels += [{}] if level == len(levels) else []
                levels[level][value] = None
                level += 1
            needs = max(needs, level)
        depth.update(dict.fromkeys(node.outputs, needs))
    return [list(level) for level in levels]


def _single_stage(graph: Graph, outputs: Sequence[Value], nodes: Sequence[Node], foldable: set[Value]) -> Plan:
    # Walk backward, noting where each value is wanted. A value may be wanted in both places, and is then
    # computed in both, so that gradients still flow through the device's copy.
    device, host = dict.fromkeys(outputs), dict[Value, None]()
    steps = []
    for node in reversed(nodes):
        for on_host, wanted in ((False, device), (True, host)):
            if any(value in wanted and (value in foldable or not on_host) for value in node.outputs):
                from_host = tuple(static or (on_host and not shape_only) for _, static, shape_only in _roles(node))
                for value, known in zip(node.inputs, from_host, strict=True):
                    (host if known else device)[value] = None
                if OPS[node.op].random:
                    device[KEY] = None
                steps.append(Step(node, on_host, from_host))
    constants = [value for value in host if value.kind is VariableType.CONSTANT]
    constants += [value for value in device if value.inline]
    fixed = [value for value in host if value not in foldable or value.kind is VariableType.PLACEHOLDER]
    feeds = [value for value in device if value.kind is VariableType.PLACEHOLDER]
    return Plan(
        outputs=tuple(outputs),
        steps=tuple(reversed(steps)),
        feeds=tuple(feeds),
        weights=tuple(value for value in device if value.stored and not value.inline),
        baked={value: _baked(graph, value) for value in constants},
        fixed=tuple(fixed),
        random=KEY in device,
        placeholders=tuple(
            dict.fromkeys(v for v in feeds + fixed if v.kind is VariableType.PLACEHOLDER and v is not KEY)
        ),
    )


def _baked(graph: Graph, value: Value) -> Any:
    array = np.array(graph.arrays[value])
    return Weak(array) if value.type.weak else array
