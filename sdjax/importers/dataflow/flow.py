"""Building blocks, branches and loops, with the writes to variables threaded through them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from sdjax.formats.limits import Budget
from sdjax.importers.dataflow.loops import Draft
from sdjax.importers.dataflow.nodes import Block, Branch, FlowNode, Loop, Passing, Ref
from sdjax.importers.dataflow.state import State, Variable, Write, checks_of, joined, variables_of
from sdjax.importers.values import branch_node
from sdjax.ir.errors import ModelFileError, UnsupportedError
from sdjax.ir.graph import Region, Value
from sdjax.ir.origin import Origin
from sdjax.ops import regions
from sdjax.ops.builder import Builder

# A node's inputs and results are `Value`s, `Variable`s, or any other handles, which control flow just passes on.
Emit: TypeAlias = Callable[[FlowNode, Sequence[Any]], Sequence[Any]]
Side: TypeAlias = Callable[[], Sequence[Any]]
Body: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Tensors:
    """The results of one block's nodes, chained to those of the enclosing blocks."""

    def __init__(self, given: Mapping[str, Sequence[Any]], outer: Tensors | None) -> None:
        self.results, self.outer = dict(given), outer
        self.states: dict[str, State] = {}

    def of(self, name: str) -> Sequence[Any]:
        if name not in self.results and self.outer is None:
            raise ModelFileError(f"the node {name!r} is read outside the branch or loop that computes it.")
        return self.results[name] if name in self.results or self.outer is None else self.outer.of(name)

    def __getitem__(self, ref: Ref) -> Any:
        if not 0 <= ref[1] < len(results := self.of(ref[0])):
            raise ModelFileError(f"the model reads result {ref[1]} of the node {ref[0]!r}, which has {len(results)}.")
        return results[ref[1]]


class Flow:
    """Builds control flow into a graph. `state` holds the effects that precede the current node."""

    def __init__(self, builder: Builder, budget: Budget | None = None) -> None:
        self.builder, self.budget = builder, budget or Budget(None, "the model")
        self.state: State = {}
        self.waited: list[Any] = []  # the first results of that node's control dependencies
        self.loop_depth = 0
        self._outside: Callable[[Variable], Value] = lambda variable: variable.stored

    def read(self, item: Any) -> Any:
        """The current value of a variable. Anything else is returned unchanged."""
        if not isinstance(item, Variable):
            return item
        return self.state[item].value if item in self.state else self._outside(item)

    def write(self, variable: Variable, value: Value) -> None:
        self.state = {**self.state, variable: Write(value, self.state.get(variable))}

    def check(self, value: Value) -> None:
        """Make everything that depends on the current node also compute `value`."""
        self.state = {**self.state, value: Write(value)}

    def after(self, value: Value, others: Sequence[Value], origin: Origin) -> Value:
        """A copy of `value` with a control dependency on `others`."""
        node = self.builder.add("identity", [value], ["x"], {}, origin)
        self.builder.graph.nodes[-1] = node.outputs[0].node = replace(node, after=tuple(others))
        return node.outputs[0]

    def run(
        self,
        block: Block,
        emit: Emit,
        given: Mapping[str, Sequence[Any]] | None = None,
        finish: Emit = lambda node, results: results,
        outer: Tensors | None = None,
    ) -> Tensors:
        """Build a block, and leave in `state` the effects that precede its results and ends.

        Args:
            emit: Builds a node of the kind "op" or "identity" from its inputs, and returns its results.
            given: The results of the names that stand for no node.
            finish: Gets the results of every node, merges and exits too, and returns them or others. It may name them.
        """
        tensors, start = Tensors(given or {}, outer), self.state

        def wait(*names: str) -> None:
            self.state = joined([start, *(tensors.states.get(name, {}) for name in names)])

        def inner(block: Block, given: Mapping[str, Sequence[Any]] | None = None) -> list[Any]:
            return list(map(self.run(block, emit, given, finish, tensors).__getitem__, block.results))

        for step in block.steps:
            if isinstance(step, Branch | Loop):
                wait(*step.waits)
                made = (
                    self._merges(step, tensors, inner)
                    if isinstance(step, Branch)
                    else self._exits(step, tensors, inner)
                )
            elif isinstance(step, Passing):
                wait(*step.node.sources())
                made = {step.node: [tensors[ref] for ref in step.inputs]}
            else:
                wait(*step.sources())
                self.waited = [each for name in step.after for each in tensors.of(name)[:1]]
                inputs = [tensors[ref] for ref in step.inputs]
                made = {step: self._unmerged(step, *inputs) if step.kind == "switch" else emit(step, inputs)}
            state = self.state
            for node, results in made.items():
                self.state = state
                tensors.results[node.name] = finish(node, results)
                tensors.states[node.name] = self.state
        wait(*(name for name, _ in block.results), *block.ends)
        return tensors

    def _unmerged(self, node: FlowNode, data: Any, predicate: Any) -> list[Any]:
        """Build a switch that no merge joins. Using its untaken side is a runtime error."""
        if not isinstance(data, Value) or data.type.is_list:
            return [data] * (node.sides or 2)
        call, predicate = self.builder.call, self.read(predicate)
        if node.sides is None:
            return [call("switch", node.origin, data, predicate, when=when) for when in (False, True)]
        taken = (call("eq", node.origin, predicate, side) for side in range(node.sides))
        return [call("switch", node.origin, data, each, when=True) for each in taken]

    def _merges(self, step: Branch, tensors: Tensors, inner: Callable[..., list[Any]]) -> dict[FlowNode, Sequence[Any]]:
        origin = step.merges[0].origin

        def side(number: int) -> list[Any]:
            positions = [self.builder.literal(np.int32(each[number]), origin) for each in step.positions.values()]
            return inner(step.sides[number]) + positions

        sides = [functools.partial(side, number) for number in range(len(step.sides))]
        predicate = self.read(tensors[step.predicate])
        if step.indexed:
            results = self.case(predicate, sides, origin)
        else:
            results = self.branch(predicate, sides[1], sides[0], origin)
        positions = dict(zip(step.positions, results[len(step.merges) :], strict=True))
        pairs = zip(step.merges, results, strict=False)
        return {node: [each, positions[node.name]] if node.name in positions else [each] for node, each in pairs}

    def _exits(self, step: Loop, tensors: Tensors, inner: Callable[..., list[Any]]) -> dict[FlowNode, Sequence[Any]]:
        def body(block: Block) -> Body:
            return lambda items: inner(block, {name: [item] for name, item in zip(step.variables, items, strict=True)})

        starts, origin = [self.read(tensors[ref]) for ref in step.starts], step.exits[0][0].origin
        results = self.loop(starts, body(step.condition), body(step.step), origin, step.unchanged)
        return {node: [results[position]] for node, position in step.exits}

    @contextmanager
    def _region(self, outside: Callable[[Variable], Value]) -> Iterator[None]:
        """A block that starts with no writes of its own, and reads variables through `outside`."""
        self.budget.require("max_nesting", len(self.builder.bodies))
        before = self.state, self._outside
        self.state, self._outside = {}, outside
        try:
            yield
        finally:
            self.state, self._outside = before

    def _reader(self) -> Callable[[Variable], Value]:
        """A snapshot of `read` in the current state."""
        state, outside = self.state, self._outside
        return lambda variable: state[variable].value if variable in state else outside(variable)

    def _marker(self, origin: Origin, checks: Sequence[Value] = ()) -> Value:
        """A dummy result that keeps a region's checks alive."""
        marker = self.builder.literal(np.True_, origin)
        return self.after(marker, checks, origin) if checks else marker

    def branch(self, predicate: Value, if_true: Side, if_false: Side, origin: Origin) -> list[Any]:
        """Build a conditional that runs only one of two functions, and return its results."""
        outside, scope = self._reader(), self.builder.prefix or "branch"
        returned, states, markers, tokens = [], [], [], []
        for side in (if_true, if_false):
            with regions.body(self.builder, scope) as token, self._region(outside):
                returned.append(side())
                states.append(self.state)
                markers.append(self._marker(origin, checks_of(self.state)))
            tokens.append(token)
        if len(returned[0]) != len(returned[1]):
            raise ModelFileError(f"the sides of a branch have different numbers of results.\n  {origin}")

        def final(item: Any, state: State) -> Any:
            return (state[item].value if item in state else outside(item)) if isinstance(item, Variable) else item

        written = variables_of(*states)
        chosen = [position for position, (a, b) in enumerate(zip(*returned, strict=True)) if a is not b]
        sides = [
            [final(item, state) for item in (*(items[p] for p in chosen), *written)] + [marker]
            for items, state, marker in zip(returned, states, markers, strict=True)
        ]
        sides = sides if checks_of(*states) else [side[:-1] for side in sides]
        if not all(isinstance(item, Value) for side in sides for item in side):
            raise UnsupportedError(f"a branch chooses between resources.\n  {origin}")
        parts = [Region((), tuple(side)) for side in sides]
        outputs = iter(branch_node(self.builder, predicate, parts, tokens, origin) if sides[0] else ())
        results = [next(outputs) if p in chosen else item for p, item in enumerate(returned[0])]
        self._absorb(written, outputs)
        return results

    def _absorb(self, written: Sequence[Variable], outputs: Iterator[Value]) -> None:
        for variable in written:
            self.write(variable, next(outputs))
        for marker in outputs:
            self.check(marker)

    def case(self, index: Value, sides: Sequence[Side], origin: Origin) -> list[Any]:
        """The results of `sides[index]`, or of the last side for an index out of range."""
        if len(sides) == 1:
            return list(sides[0]())
        call = self.builder.call
        chosen = call("where", origin, call("lt", origin, index, 0), len(sides), index)
        return list(self._bisect_sides(chosen, sides, 0, len(sides), origin))

    def _bisect_sides(self, index: Value, sides: Sequence[Side], low: int, high: int, origin: Origin) -> Sequence[Any]:
        """Select a side by binary search, so that many sides do not nest deeply."""
        if (middle := (low + high) // 2) == low:
            return sides[low]()
        return self.branch(
            self.builder.call("lt", origin, index, middle),
            lambda: self._bisect_sides(index, sides, low, middle, origin),
            lambda: self._bisect_sides(index, sides, middle, high, origin),
            origin,
        )

    def loop(
        self, starts: Sequence[Any], condition: Body, step: Body, origin: Origin, unchanged: Container[int] = ()
    ) -> list[Any]:
        """The variables after `while condition(variables): variables = step(variables)`.

        Args:
            unchanged: The positions of variables that the step is known to pass through unchanged.
        """
        outside = self._reader()
        carried = [p for p, item in enumerate(starts) if isinstance(item, Value) and p not in unchanged]
        self.loop_depth += 1
        try:
            with regions.body(self.builder, self.builder.prefix or "loop"):
                draft = Draft(self.builder, origin)
                params = [draft.variable(item) if p in carried else item for p, item in enumerate(starts)]
                param_of = functools.cache(lambda variable: draft.variable(outside(variable)))
                with self._region(param_of):
                    (going,) = map(self.read, condition(params))
                    if variables_of(self.state):
                        raise UnsupportedError(f"a loop's condition assigns to a variable.\n  {origin}")
                    going = self.after(going, checks_of(self.state), origin) if self.state else going
                draft.end_condition(going)
                with self._region(param_of):
                    returned = step(params)
                    if len(returned) != len(starts):
                        raise ModelFileError(f"a loop's step does not return all its variables.\n  {origin}")
                    updates = {params[p]: self.read(returned[p]) for p in carried}
                    written = variables_of(self.state)
                    updates |= {param_of(each): self.read(each) for each in written}
                    if checks := checks_of(self.state):
                        updates[draft.variable(self._marker(origin))] = self._marker(origin, checks)
        finally:
            self.loop_depth -= 1
        swapped = any(not isinstance(old, Value) and new is not old for old, new in zip(starts, returned, strict=True))
        if swapped or not all(isinstance(item, Value) for item in (going, *updates.values())):
            raise UnsupportedError(f"a loop swaps its resources.\n  {origin}")
        finals = draft.finish(updates)
        outputs = (finals[param] for param in updates)
        results = [next(outputs) if p in carried else item for p, item in enumerate(starts)]
        self._absorb(written, outputs)
        return results
