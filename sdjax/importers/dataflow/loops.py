"""Building a loop as a scan if its trip count is static, else as a while loop.

A scan is reverse-differentiable under any caller's `grad`. The rows that it reads and writes at its counter become its
`xs` and `ys`, whose gradients cost one row per step and not a whole array.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sdjax.importers.values import as_list, constant, is_settled, operands
from sdjax.ir.copying import rewired
from sdjax.ir.graph import SCAN, WHILE, Node, Region, Value, VariableType, ancestors, skip_identity
from sdjax.ir.origin import Origin
from sdjax.ops import regions
from sdjax.ops.builder import Builder

_COMPARISONS = {"lt": (0, 0), "lte": (0, 1), "gt": (1, 0), "gte": (1, 1)}  # the counter's position, and the slack
_RESIZING = frozenset(("concat", "pad", "pad_axes", "tile", "slice", "strided_slice", "argwhere", "range", "unique"))
_LAYERS = frozenset(("mmul", "einsum", "conv1d", "conv2d", "conv3d", "lstm_cell", "gru_cell"))


class _Bound(NamedTuple):
    """The test `counter < limit + slack`."""

    counter: Value
    limit: Value
    slack: int


class Draft:
    """A loop under construction. Its condition and step share the open body and its parameters until `finish`."""

    def __init__(self, builder: Builder, origin: Origin) -> None:
        self.builder, self.graph, self.origin = builder, builder.graph, origin
        self.token = builder.body
        self.starts: dict[Value, Value] = {}  # by parameter
        self.updates: dict[Value, Value] = {}
        self._first_node, self._first_value = len(self.graph.nodes), len(self.graph.values)

    def variable(self, start: Value) -> Value:
        param = self._parameter(start, self.token)
        self.starts[param] = start
        return param

    def end_condition(self, going: Value) -> None:
        self.going, self._tested = going, set(self.graph.values[self._first_value :])

    def finish(self, updates: Mapping[Value, Value]) -> dict[Value, Value]:
        """The final value of each variable, given its value after one step. Call it once the body is closed."""
        same = {
            param: start for param, start in self.starts.items() if skip_identity(updates.get(param, param)) is param
        }
        self.updates = {param: value for param, value in updates.items() if param not in same}
        self._substitute(same)
        for param in same:
            self._drop_param(param)
        if not self.updates:
            return same
        tests = self._conjuncts(self.going)
        bounds = [bound for test in tests if (bound := self._bound(test))]
        counts = [self._call("maximum", self._count(bound), 0) for bound in bounds]
        length = functools.reduce(functools.partial(self._call, "minimum"), counts) if counts else None
        for param, update in self.updates.items():
            param.varies = self._may_change_shape(update)
        finals = self._scan(length) if length and len(bounds) == len(tests) else self._while(length)
        return same | finals

    def _call(self, op: str, *args: Any, **kwargs: Any) -> Value:
        return self.builder.call(op, self.origin, *args, **kwargs)

    def _parameter(self, source: Value, token: object, *, one_row: bool = False) -> Value:
        param = regions.parameter(self.builder, source, self.origin, one_row=one_row)
        param.body = token
        return as_list(param, source.type.is_list and not one_row)

    def _drop_param(self, param: Value) -> None:
        """Turn an unused loop parameter into a plain copy of its initial value."""
        node = Node("identity", (self.starts[param],), ("x",), {}, (param,), self.origin, self.graph.next_serial())
        param.node, param.stands_for, param.kind = node, None, VariableType.ARRAY
        self.graph.nodes.append(node)

    def _substitute(self, others: Mapping[Value, Value], among: set[Value] | None = None) -> None:
        """Replace values throughout the loop, or only in the nodes that compute `among`."""
        if not others:
            return

        def new(value: Value) -> Value:
            return others.get(value, value)

        for position, node in enumerate(self.graph.nodes[self._first_node :], self._first_node):
            if (among is None or node.outputs[0] in among) and not others.keys().isdisjoint(node.reads()):
                self.graph.nodes[position] = node = rewired(node, new)
                for value in node.outputs:
                    value.node = node
        for value in self.graph.values[self._first_value :]:
            if value.stands_for and (among is None or value in among):
                value.stands_for = new(value.stands_for[0]), value.stands_for[1]
        self.going = new(self.going)
        if among is None:
            self.updates = {param: new(value) for param, value in self.updates.items()}

    def _own_nodes(self, values: Iterable[Value]) -> list[Node]:
        return ancestors(values, regions.Outside(self.token))

    def _varies(self, value: Value) -> bool:
        nodes = self._own_nodes([value])
        read = (value, *(each for node in nodes for each in node.inputs))
        return any(each in self.updates for each in read) or any(node.regions for node in nodes)

    def _hoisted(self, value: Value) -> Value:
        """Hoist the nodes that compute the loop-invariant `value` out of the loop."""
        for node in self._own_nodes([value]):
            for result in node.outputs:
                result.body = self.builder.body
        return value

    def _conjuncts(self, test: Value) -> list[Value]:
        found, pending = [], [test]
        while pending:
            parts = operands(test := pending.pop(), "logical_and")
            pending += parts
            found += [] if parts else [test]
        return found

    def _stride(self, param: Value) -> int | None:
        """What each step adds to a variable, if it is a counter."""
        terms = operands(self.updates[param], "add") if param in self.updates else []
        if param not in terms or not is_settled(self.starts[param]):
            return None
        other = terms[terms[0] is param]
        stride = constant(self.graph, other) if other.inline else None  # any other may be assigned to
        return (
            int(stride) if stride is not None and not stride.ndim and stride.dtype.kind == "i" and stride > 0 else None
        )

    def _bound(self, test: Value) -> _Bound | None:
        for op, (position, slack) in _COMPARISONS.items():
            if sides := operands(test, op):
                counter, limit = sides[position], sides[1 - position]
                if self._stride(counter) and is_settled(limit) and not self._varies(limit):
                    return _Bound(counter, limit, slack)
        return None

    def _count(self, bound: _Bound) -> Value:
        limit, start = (
            self._call("cast", v, "int64") for v in (self._hoisted(bound.limit), self.starts[bound.counter])
        )
        stride = self._stride(bound.counter) or 1
        distance = self._call("add", self._call("sub", limit, start), bound.slack + stride - 1)
        return self._call("reshape", self._call("floor_div", distance, stride), ())

    def _may_change_shape(self, update: Value) -> bool:
        """Whether a loop variable's shape may change between steps. A layer fixes its own output size."""
        seen, pending = set[Node](), [update]
        while pending:
            if (node := (value := pending.pop()).node) and value.body is self.token and node not in seen:
                if node.op in _RESIZING or node.regions:
                    return True
                seen.add(node)
                pending += () if node.op in _LAYERS else node.inputs
        return False

    def _while(self, bound: Value | None) -> dict[Value, Value]:
        token = object()
        for value in self._tested:
            if value.body is self.token and value not in self.starts:
                value.body = token
        own = {param: self._parameter(self.starts[param], token) for param in self.updates}
        for param, other in own.items():
            other.varies = param.varies
        self._substitute(own, self._tested)
        parts = [Region(tuple(own.values()), (self.going,)), Region(tuple(own), tuple(self.updates.values()))]
        inputs = {"bound": [bound] if bound else [], "captured": regions.captures(parts, [token, self.token])}
        return self._node(WHILE, inputs, {"max_iterations": None}, parts)[0]

    def _scan(self, length: Value) -> dict[Value, Value]:
        positions = {}
        for param in self.updates:
            if stride := self._stride(param):
                steps = self._call("mul", self._call("range", 0, length, 1, "int64"), stride)
                positions[param] = self._call("add", steps, self.starts[param])
        rows: dict[Value, Value] = {}
        for node in self._own_nodes(self.updates.values()):
            if (xs := self._rows_read(node, positions)) is not None or (xs := self._projected(node, rows)) is not None:
                rows[node.outputs[0]] = self._parameter(xs, self.token, one_row=True)
        self._substitute(rows)
        writes = self._row_writes(positions)
        for param in writes:
            del self.updates[param]
            self._drop_param(param)
        ys = [node.given("items")[0] for node in writes.values()]
        step = Region((*self.updates, *rows.values()), (*self.updates.values(), *ys))
        sources = [row.stands_for[0] for row in rows.values() if row.stands_for]
        finals, stacked = self._scan_node(step, sources, length)
        for (param, node), items in zip(writes.items(), stacked, strict=True):
            if node.op == "list_append":
                finals[param] = as_list(self._call("list_append", self.starts[param], items, stacked=True))
            else:
                where = positions[skip_identity(node.given("indices")[0])]
                reach = where if node.given("reach") else None
                finals[param] = as_list(self._call("list_write", self.starts[param], where, items, reach))
        return finals

    def _rows_read(self, node: Node, positions: Mapping[Value, Value]) -> Value | None:
        """All the rows that a node reads in turn, if it reads a fixed array at a counter."""
        by_row = node.op == "list_gather" or (node.op == "gather" and node.attrs.get("axis") == 0)
        if not by_row or node.after or len(node.inputs) != 2:
            return None
        array, counter = map(skip_identity, node.inputs)
        if array.body is self.token or counter not in positions:
            return None
        tensor = operands(array, "list_unstack")
        return self._call("gather" if tensor else node.op, *(tensor or [array]), positions[counter])

    def _projected(self, node: Node, rows: Mapping[Value, Value]) -> Value | None:
        """The results of all the steps as one matmul, if the node is a fixed dense layer on the row that each reads."""
        if node.op != "linear" or node.attrs["transpose_x"] or node.after:
            return None
        row, others = rows.get(skip_identity(node.inputs[0])), node.inputs[1:]
        if row is None or row.stands_for is None or any(value.body is self.token for value in others):
            return None
        return self._call("linear", row.stands_for[0], *others, **node.attrs)

    def _row_writes(self, positions: Mapping[Value, Value]) -> dict[Value, Node]:
        """The tensor arrays that each step only writes one row to, with the nodes that do so."""
        nodes = [node for node in self._own_nodes(self.updates.values()) if node.op != "identity" or node.after]
        uses = Counter(
            map(skip_identity, (*self.updates.values(), *(value for node in nodes for value in node.inputs)))
        )
        writes = {}
        for param, update in self.updates.items():
            node = skip_identity(update).node
            if node is None or node.op not in ("list_write", "list_append") or node.after or node.attrs.get("stacked"):
                continue
            at_counter = all(
                skip_identity(index) in positions for index in (*node.given("indices"), *node.given("reach"))
            )
            if (
                at_counter
                and skip_identity(node.inputs[0]) is param
                and uses[param] == uses[skip_identity(update)] == 1
            ):
                writes[param] = node
        return writes

    def _scan_node(self, step: Region, xs: list[Value], length: Value) -> tuple[dict[Value, Value], Sequence[Value]]:
        inputs = {"xs": xs, "length": [length], "captured": regions.captures([step], [self.token])}
        return self._node(SCAN, inputs, {"length": None, "reverse": False}, [step])

    def _node(
        self, op: str, inputs: Mapping[str, Sequence[Value]], attrs: Mapping[str, Any], parts: Sequence[Region]
    ) -> tuple[dict[Value, Value], Sequence[Value]]:
        """The final values of the variables that are left, and the node's other results."""
        inputs = {"init": [self.starts[param] for param in self.updates], **inputs}
        count = len(parts[-1].results)
        outputs = regions.structural(self.builder, op, inputs, attrs, count, self.origin, None, parts)
        # Nodes hoisted while finishing the loop go before it, to keep the graph in topological order.
        outer, nodes, values = (None, self.builder.body), self.graph.nodes, self.graph.values
        nodes[self._first_node : -1] = sorted(
            nodes[self._first_node : -1], key=lambda n: n.outputs[0].body not in outer
        )
        values[self._first_value : -count] = sorted(
            values[self._first_value : -count],
            key=lambda value: (value.body not in outer, not value.stands_for or value.stands_for[0].body not in outer),
        )
        finals = {
            param: as_list(value, param.type.is_list) for param, value in zip(self.updates, outputs, strict=False)
        }
        return finals, outputs[len(finals) :]
