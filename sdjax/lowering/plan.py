"""The plan for some outputs: the nodes that they need, in order, and which of them the host folds while tracing."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sdjax.ir.graph import GRADIENT, IF, STRUCTURAL, WHILE, Graph, Node, Value, VariableType, ancestors, bodies
from sdjax.ir.origin import SourceLine
from sdjax.ir.types import TensorType
from sdjax.lowering import folding
from sdjax.lowering.folding import is_host_only
from sdjax.lowering.numerics import has_half_statistics, nodes_to_round, nodes_to_widen
from sdjax.ops import OPS
from sdjax.ops.promotion import Weak

_HERE = SourceLine(__file__, 0)
# Random ops read their key from this, which the runtime feeds.
KEY = Value("random key", VariableType.PLACEHOLDER, _HERE, TensorType(np.dtype(np.uint32), (2,)))
# As a fixed value, the driver's tape. As a feed, the numeric results of the host ops on that tape.
TAPE = Value("the course of the run", VariableType.PLACEHOLDER, _HERE, TensorType(is_list=True))

_Wanted = dict[Value, None]


class Step(NamedTuple):
    node: Node
    on_host: bool
    from_host: tuple[bool, ...]  # for each input, whether the step reads the host's copy
    bodies: tuple[tuple[Step, ...], ...] = ()  # the steps that a branch, loop or gradient runs
    rounded: bool = False  # XLA must not merge its results with what reads them
    widened: bool = False  # it computes float16 in float32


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
    fixed: tuple[Value, ...]  # small feeds that decide shapes, whose values the program is specialised to
    placeholders: tuple[Value, ...]  # all that must be fed
    random: bool  # whether it takes KEY
    unbounded: tuple[Node, ...]  # loops whose trips must be counted before they can be differentiated
    differentiates_unbounded: bool  # whether a gradient node of its own goes through one
    uncertain: frozenset[Value]  # values needed on the host that may have to be fetched from the device
    dynamic_shape: Value | None  # the first value outside any control flow that depends on data and decides a shape
    has_strings: bool
    has_control_flow: bool  # if so, tracing may still show that it needs the driver

    @functools.cached_property
    def assigns(self) -> bool:
        """Whether a run may give a stored tensor a new value."""
        return any(folding.assigned(step.node) for step in all_steps(self.steps))

    @property
    def needs_driver(self) -> bool:
        """Whether it is certain that the plan cannot be traced without running it."""
        return self.has_strings or self.dynamic_shape is not None


def make_plan(
    graph: Graph, outputs: Sequence[Value], overridden: frozenset[Value] = frozenset(), *, steered: bool = False
) -> Plan:
    """The plan for `outputs`, where the stored values in `overridden` are fed.

    A static operand, such as a reshape's target, is folded on the host where it follows from shapes,
    constants and shape-like feeds. Otherwise it depends on data, and the driver reads it from the device.
    In a `steered` plan, so is the predicate of a branch.
    """
    nodes = ancestors(outputs)
    analysis = _Analysis(folding.with_bodies(nodes), overridden, steered)
    device, host, is_fed = dict.fromkeys(outputs), _Wanted(), analysis.is_fed
    steps = analysis.walk(nodes, device, host)
    stored = [value for value in device if value.stored and value not in overridden]
    constants = [value for value in host if value.stored and value in analysis.foldable and not is_fed(value)]
    constants += [value for value in stored if value.inline or is_host_only(value)]
    if analysis.foldable.issuperset(host):
        constants += [value for value in folding.behind_scatters(nodes, analysis.foldable) if not is_fed(value)]
    fixed = [value for value in host if value in analysis.foldable and is_fed(value)]
    placeholders = [value for value in (*device, *fixed) if is_fed(value) and value is not KEY]
    feeds = [value for value in device if is_fed(value) and not is_host_only(value)]
    every = list(all_steps(steps))
    has_strings = any(map(is_host_only, outputs)) or any(folding.needs_host(step.node) for step in every)
    statics = (value for step in steps if not step.on_host for value, static, _ in analysis.roles(step.node) if static)
    return Plan(
        outputs=tuple(outputs),
        steps=steps,
        feeds=(*feeds, TAPE) if has_strings else tuple(feeds),
        weights=tuple(value for value in stored if not (value.inline or is_host_only(value))),
        baked={value: _baked(graph, value) for value in constants},
        fixed=tuple(fixed),
        placeholders=tuple(dict.fromkeys(placeholders)),
        random=KEY in device,
        unbounded=_unbounded(steps),
        differentiates_unbounded=bool(_unbounded(step for step in every if step.node.op == GRADIENT)),
        uncertain=frozenset(value for value in host if value not in analysis.foldable),
        dynamic_shape=next((value for value in statics if value not in analysis.knowable), None),
        has_strings=has_strings,
        has_control_flow=any(step.node.regions for step in every),
    )


class _Analysis:
    def __init__(self, nodes: Sequence[Node], overridden: frozenset[Value], steered: bool) -> None:
        self.overridden = overridden
        self.rounded, self.widened = nodes_to_round(nodes), nodes_to_widen(nodes)
        self.foldable = folding.foldable(nodes, overridden, feeds=True)
        self.knowable = folding.knowable(nodes, self.foldable)
        # A condition is folded only if it depends on no feed, or each new value would recompile.
        regions = any(node.regions for node in nodes)
        self.settled = folding.knowable(nodes, folding.foldable(nodes, overridden, feeds=False)) if regions else set()
        self.steering = self.foldable if steered else set()

    def is_fed(self, value: Value) -> bool:
        return value.kind is VariableType.PLACEHOLDER or value in self.overridden

    def roles(self, node: Node) -> Iterable[tuple[Value, bool, bool]]:
        """As `folding.operands`, for any node."""
        if node.op not in STRUCTURAL:
            return folding.operands(node)
        static = ("length", "predicate") if node.op == IF and node.attrs["staged"] else ("length",)
        return [(value, name in static, False) for value, name in zip(node.inputs, node.params, strict=True)]

    def walk(self, nodes: Sequence[Node], device: _Wanted, host: _Wanted) -> tuple[Step, ...]:
        """Walk the nodes in reverse, marking each value as needed on the host, the device or both.

        A value that is needed in both places is computed in both, so that gradients flow through the device's copy.
        """
        steps = []
        for node in reversed(nodes):
            for on_host, wanted in ((False, device), (True, host)):
                if wanted.keys().isdisjoint(node.outputs):
                    continue
                if on_host and not any(value in wanted and value in self.knowable for value in node.outputs):
                    continue
                if node.op in STRUCTURAL:
                    steps += [] if on_host else [self._structural(node, device, host)]
                    continue
                from_host = tuple(static or (on_host and not shape_only) for _, static, shape_only in self.roles(node))
                for value, known in zip(node.inputs, from_host, strict=True):
                    self._want(value, known, device, host)
                device.update(dict.fromkeys(node.after))
                if OPS[node.op].random or has_half_statistics(node):
                    device[KEY] = None
                steps.append(Step(node, on_host, from_host, (), node in self.rounded, node in self.widened))
        return tuple(reversed(steps))

    def _want(self, value: Value, on_host: bool, device: _Wanted, host: _Wanted) -> None:
        if on_host:
            host[value] = None
        if not on_host or value not in self.foldable:  # if folding may fail, the device computes it too
            device[value] = None

    def _structural(self, node: Node, device: _Wanted, host: _Wanted) -> Step:
        for (value, static, _), name in zip(self.roles(node), node.params, strict=True):
            if name != "captured":  # a region's own steps mark where its captures are needed
                known = static or (name in ("predicate", "bound") and value in self.settled)
                known = known or (name == "predicate" and value in self.steering)
                self._want(value, known, device, host)
        device.update(dict.fromkeys((*node.after, *(value for region in node.regions for value in region.results))))
        if node.op == WHILE and (going := node.regions[0].results[0]) in self.settled:
            host[going] = None
        regions, links = bodies(node), list(folding.links(node))
        inner, count = None, -1
        while True:  # to a fixed point: a loop variable needed on the host needs its next value there too
            wanted = [others for value, others in links if value in host and value in self.knowable]
            if inner is not None and len(wanted) == count:
                return Step(node, False, tuple(value in host for value in node.inputs), inner)
            for value in (value for others in wanted for value in others):
                self._want(value, True, device, host)
            inner, count = tuple(self.walk(body, device, host) for body in reversed(regions))[::-1], len(wanted)


def _unbounded(steps: Iterable[Step]) -> tuple[Node, ...]:
    nodes = dict.fromkeys(step.node for step in all_steps(steps))
    return tuple(node for node in nodes if node.op == WHILE and node.attrs["max_iterations"] is None)


def _baked(graph: Graph, value: Value) -> Any:
    array = np.array(graph.arrays[value])
    return Weak(array) if value.type.weak else array
