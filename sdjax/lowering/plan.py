"""Deciding what the host must know before a graph is traced, and what is left for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import GRADIENT, IF, STRUCTURAL, WHILE, Graph, Node, Value, VariableType, ancestors, bodies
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
    bodies: tuple[tuple[Step, ...], ...] = ()  # the steps that a branch, loop or gradient runs


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from all_steps(body)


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
    unbounded: tuple[Node, ...]  # loops whose steps must be counted before they can be differentiated
    differentiates_unbounded: bool  # whether a gradient node of its own goes through one
    stages: tuple[Plan, ...] = field(default=())  # earlier programs, which measure some of `fixed`


def make_plan(graph: Graph, outputs: Sequence[Value]) -> Plan:
    """The plan for `outputs`.

    A static operand, such as a reshape's target, is folded on the host where it follows from shapes,
    constants and shape-like feeds. Otherwise it depends on data: an earlier stage then measures it.
    """
    analysis = _Analysis(_with_bodies(ancestors(outputs)))
    plan = analysis.stage(graph, outputs)
    plans = [*(analysis.stage(graph, measured) for measured in analysis.levels()), plan]
    needed = dict.fromkeys(value for each in reversed(plans) for value in each.placeholders)
    return replace(plan, stages=tuple(plans[:-1]), placeholders=tuple(needed), random=any(p.random for p in plans))


def _with_bodies(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, each after those of its regions."""
    found: dict[Node, None] = {}
    for node in nodes:
        for body in bodies(node) if node.regions else ():
            found |= dict.fromkeys(_with_bodies(body))
        found[node] = None
    return list(found)


def _operands(node: Node) -> Iterator[tuple[Value, bool, bool]]:
    """Each input of an op, whether it is static, and whether only its shape is read."""
    params = OPS[node.op].params
    for value, name in zip(node.inputs, node.params, strict=True):
        param = params[name]
        yield value, param.static, param.operand is not None and param.operand.shape_only


def _assigned(node: Node) -> list[Value]:
    params = {} if node.op in STRUCTURAL else OPS[node.op].params
    return [
        value
        for name, param in params.items()
        if param.operand and param.operand.assigned
        for value in node.given(name)
    ]


def _is_pure(node: Node) -> bool:
    return not (node.op in STRUCTURAL or node.after or OPS[node.op].random or OPS[node.op].infer or _assigned(node))


def _foldable(nodes: Sequence[Node], *, feeds: bool) -> set[Value]:
    """The values that the host can compute while it traces. What training or an assignment changes never is."""
    foldable: set[Value] = set()
    changing = {value for node in nodes for value in _assigned(node)}
    for node in nodes:
        for value in node.inputs:
            shape_like = value.kind is VariableType.PLACEHOLDER and value.type.size in range(_SHAPE_LIKE + 1)
            if (feeds and shape_like) or (value.kind is VariableType.CONSTANT and value not in changing):
                foldable.add(value)
        if _is_pure(node) and all(shape_only or value in foldable for value, _, shape_only in _operands(node)):
            foldable.update(node.outputs)
    return foldable


class _Analysis:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.foldable = _foldable(nodes, feeds=True)
        self.settled = _foldable(nodes, feeds=False) if any(node.op == IF for node in nodes) else set()

    def roles(self, node: Node) -> Iterable[tuple[Value, bool, bool]]:
        """As `_operands`, for any node."""
        if node.op not in STRUCTURAL:
            return _operands(node)
        # A branch is chosen while tracing if shapes and constants decide it, or if the branches differ in shape.
        chosen = node.op == IF and (node.attrs["staged"] or node.inputs[0] in self.settled)
        static = ("length", "predicate") if chosen else ("length",)
        return [(value, name in static, False) for value, name in zip(node.inputs, node.params, strict=True)]

    def levels(self) -> list[list[Value]]:
        """The values to measure, grouped so that each group needs only those before it."""
        levels: list[dict[Value, None]] = []
        depth: dict[Value, int] = {}  # how many stages must have run before a value can be computed
        for node in self.nodes:
            needs = max((depth.get(value, 0) for value in node.reads()), default=0)
            for value, static, _ in self.roles(node):
                if static and value not in self.foldable:
                    _require_measurable(node, value)
                    levels += [{}] if (level := depth.get(value, 0)) == len(levels) else []
                    levels[level][value] = None
                    needs = max(needs, level + 1)
            depth.update(dict.fromkeys(node.outputs, needs))
        return [list(level) for level in levels]

    def stage(self, graph: Graph, outputs: Sequence[Value]) -> Plan:
        device, host = dict.fromkeys(outputs), dict[Value, None]()
        steps = self._walk(ancestors(outputs), device, host)
        constants = [value for value in host if value.kind is VariableType.CONSTANT and value in self.foldable]
        constants += [value for value in device if value.inline]
        fixed = [value for value in host if value not in self.foldable or value.kind is VariableType.PLACEHOLDER]
        feeds = [value for value in device if value.kind is VariableType.PLACEHOLDER]
        placeholders = [v for v in feeds + fixed if v.kind is VariableType.PLACEHOLDER and v is not KEY]
        gradients = [step for step in all_steps(steps) if step.node.op == GRADIENT]
        return Plan(
            outputs=tuple(outputs),
            steps=steps,
            feeds=tuple(feeds),
            weights=tuple(value for value in device if value.stored and not value.inline),
            baked={value: _baked(graph, value) for value in constants},
            fixed=tuple(fixed),
            placeholders=tuple(dict.fromkeys(placeholders)),
            random=KEY in device,
            unbounded=_unbounded(steps),
            differentiates_unbounded=bool(_unbounded(gradients)),
        )

    def _walk(self, nodes: Sequence[Node], device: dict[Value, None], host: dict[Value, None]) -> tuple[Step, ...]:
        """Go backward, noting where each value is wanted.

        A value that is wanted in both places is computed in both, so that gradients flow through the device's copy.
        """
        steps = []
        for node in reversed(nodes):
            for on_host, wanted in ((False, device), (True, host)):
                if not any(value in wanted and (value in self.foldable or not on_host) for value in node.outputs):
                    continue
                from_host = tuple(static or (on_host and not shape_only) for _, static, shape_only in self.roles(node))
                for value, name, known in zip(node.inputs, node.params, from_host, strict=True):
                    if name != "captured":  # the steps of a region say where they want what it captures
                        (host if known else device)[value] = None
                device.update(dict.fromkeys(node.after))
                if node.op in STRUCTURAL:
                    device.update(dict.fromkeys(value for region in node.regions for value in region.results))
                    inner = tuple(self._walk(body, device, host) for body in bodies(node))
                    steps.append(Step(node, on_host, from_host, inner))
                    continue
                if OPS[node.op].random:
                    device[KEY] = None
                steps.append(Step(node, on_host, from_host))
        return tuple(reversed(steps))


def _unbounded(steps: Iterable[Step]) -> tuple[Node, ...]:
    nodes = dict.fromkeys(step.node for step in all_steps(steps))
    return tuple(node for node in nodes if node.op == WHILE and node.attrs["max_iterations"] is None)


def _require_measurable(node: Node, value: Value) -> None:
    sources = [value, *(each for earlier in ancestors([value]) for each in earlier.inputs)] if value.body else []
    if any(source.stands_for for source in sources):
        raise UnsupportedError(
            f"{node!r} has a shape that depends on a loop variable, but all steps of a loop share their shapes. "
            f"Give the op or the tensor array a fixed size=, or use a mask.\n  {node.origin}"
        )


def _baked(graph: Graph, value: Value) -> Any:
    array = np.array(graph.arrays[value])
    return Weak(array) if value.type.weak else array
