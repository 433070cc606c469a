"""The builder that import rules use. A format's subclass adds only what is specific to that format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sdjax.formats.limits import Budget
from sdjax.importers.values import constant
from sdjax.ir.dtypes import HostArray
from sdjax.ir.graph import IF, SCAN, WHILE, Region, Value, VariableType
from sdjax.ir.origin import Origin
from sdjax.ir.types import MAX_RANK, TensorType
from sdjax.ops import OPS, regions
from sdjax.ops.builder import Builder
from sdjax.ops.inference import type_of


class Closure(NamedTuple):
    """A branch or a loop body, and the outer values that it captures."""

    region: Region
    captured: list[Value]


@dataclass
class NodeBuilder:
    """Adds the nodes that stand for one node of a source model: `b("add", x, y)` is the result of an `add`."""

    builder: Builder
    budget: Budget
    origin: Origin
    result_count: int  # how many of the source node's results the model uses

    def __call__(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        return self.several(op, *args, **kwargs)[0]

    def several(self, op: str, /, *args: Any, **kwargs: Any) -> Sequence[Value]:
        """All the results of an op."""
        return self.builder.node(OPS[op], args, kwargs, self.origin).outputs

    def parts(self, count: int, op: str, /, *args: Any, **kwargs: Any) -> Sequence[Value]:
        """The `count` results of an op, where the file states that number. Each counts against the node limit."""
        self.budget.add_nodes(count)
        return self.builder.node(replace(OPS[op], results=count), args, kwargs, self.origin).outputs

    def constant(self, data: Any, dtype: Any = None) -> Value:
        array, name = np.asarray(data, dtype), self.builder.name(None, "constant")
        return self.builder.stored(name, VariableType.CONSTANT, array, self.origin, inline=array.size == 1)

    def known(self, value: Any) -> HostArray | None:
        """The array of a constant that no feed can replace; otherwise None."""
        return constant(self.builder.graph, value) if isinstance(value, Value) else None

    def type(self, value: Value) -> TensorType:
        """The inferred type. Inference is slow, and the shape may be unknown or only one of several."""
        return type_of(self.builder.graph, value)

    def required(self, value: Value | None) -> Value:
        """An input that must be present, where no op's signature checks that."""
        if value is None:
            raise ValueError("it leaves out an input that it needs")
        return value

    def widened(self, x: Value) -> Value:
        """x in float32, or in float64 where that is needed to hold it. Promotion spares inferring its dtype."""
        return self("mul", x, np.float32(1))

    def axes_from(self, x: Value, axis: int) -> Value | tuple[int, ...]:
        """`axis` and all later axes of x, whatever its rank. An axis that x lacks stays, for the op to refuse."""
        if abs(axis) > MAX_RANK:
            raise ValueError(f"no tensor has an axis {axis}")
        return tuple(range(axis, 0)) if axis < 0 else self("range", axis, self("maximum", self("rank", x), axis + 1))

    def closure(
        self,
        label: str,
        build: Callable[..., Sequence[Value]],
        state: Sequence[Value] = (),
        xs: Sequence[Value] = (),
        varying: bool = False,
    ) -> Closure:
        """The region that `build(*state, *rows of xs)` makes. With `varying`, the state may change its shapes."""
        with regions.body(self.builder, self.builder.prefix + label) as token:
            params = [regions.parameter(self.builder, value, self.origin, varying=varying) for value in state]
            params += [regions.parameter(self.builder, value, self.origin, one_row=True) for value in xs]
            region = Region(tuple(params), tuple(build(*params)))
        return Closure(region, regions.captures([region], [token]))

    def if_cond(self, predicate: Value, true: Closure, false: Closure) -> list[Value]:
        if len(true.region.results) != len(false.region.results):
            raise ValueError(f"its branches give {len(true.region.results)} and {len(false.region.results)} results")
        return self._structural(IF, {"predicate": [predicate]}, {"staged": False}, true, false)

    def switch(self, index: Value, branches: Sequence[Any], build: Callable[[Any], list[Value]]) -> list[Value]:
        """The results of `build(branches[index])`. An index out of range picks the last branch."""

        def starting_at(n: int) -> list[Value]:
            if n == len(branches) - 1:
                return build(branches[n])
            taken = self.closure("branch", lambda: build(branches[n]))
            return self.if_cond(self("eq", index, n), taken, self.closure("otherwise", lambda: starting_at(n + 1)))

        return starting_at(0)

    def while_loop(self, test: Closure, step: Closure, state: Sequence[Value], bound: Value | None) -> list[Value]:
        """The last state, then the step's further results, stacked. `bound` is a trip count that `test` respects."""
        inputs = {"init": state, "bound": [bound] if bound else []}
        return self._structural(WHILE, inputs, {"max_iterations": None}, test, step)

    def scan(
        self,
        step: Closure,
        state: Sequence[Value],
        xs: Sequence[Value] = (),
        length: Value | None = None,
        reverse: bool = False,
    ) -> list[Value]:
        """As `while_loop`, with one step for each row of `xs`, or with `length` steps."""
        if len(step.region.results) < len(state):
            raise ValueError(f"its body gives {len(step.region.results)} results for {len(state)} variables")
        inputs = {"init": state, "xs": xs, "length": [length] if length else []}
        return self._structural(SCAN, inputs, {"length": None, "reverse": reverse}, step)

    def _structural(self, op: str, inputs: dict[str, Any], attrs: dict[str, Any], *closures: Closure) -> list[Value]:
        inputs["captured"] = list(dict.fromkeys(value for closure in closures for value in closure.captured))
        bodies = [closure.region for closure in closures]
        count = len(bodies[-1].results)
        return list(regions.structural(self.builder, op, inputs, attrs, count, self.origin, None, bodies))
