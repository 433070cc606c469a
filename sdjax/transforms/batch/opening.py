"""Opening an axis of the inputs that an exporter fixed, such as a batch of 1.

The graph is rebuilt node by node. Each tensor is either shared by all rows, or has a `Layout` that says where its rows
are. A node is copied only if the rows lie on one of its parallel axes, so the rebuilt graph cannot mix them. Shape
queries go on giving the fixed sizes, and the entries of static operands that hold the batch are replaced.

With a batch of 1, a reshape does not say which axis of its result has the rows, and exporters turn transposes into
reshapes. So the layout is then a guess, and the rows are moved where a later op needs them. An op whose parallel axes
are unknown runs in a scan over the rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sdjax.ir.copying import reachable
from sdjax.ir.errors import ArgumentError, ShapeError, UnknownNameError, UnsupportedError, did_you_mean, listing
from sdjax.ir.graph import IF, SCAN, WHILE, Graph, Node, Region, Value, VariableType, ancestors, bodies
from sdjax.ir.stored import StoredModel
from sdjax.ir.types import Shape, as_shape, show_shape
from sdjax.ops import OPS, regions
from sdjax.ops.inference import type_of
from sdjax.transforms.batch.layouts import (
    MIXES,
    STACKED,
    Blocked,
    Layout,
    Rows,
    Tensor,
    after_reshape,
    evaluate,
    unit_for_rows,
)
from sdjax.transforms.batch.parallel_axes import RULES, SIZE, Call, Parallel, Unknown, shape_of

# With a batch of 1, these may pick "the" row without mixing any.
_PICKING = ("gather", "gather_nd", "gather_elements", "strided_slice", "getitem", "dynamic_slice")


def set_input_shapes(model: StoredModel, shapes: Mapping[str, Any]) -> None:
    """Give inputs other shapes. The first axis that changes in each input is one batch, the second another."""
    if not isinstance(shapes, Mapping):
        raise ArgumentError(f"shapes must be a dict by input, such as {{'x': (None, 3)}}, not {shapes!r}.")
    wanted = {_input(model.graph, name): as_shape(shape) for name, shape in shapes.items()}
    changed = {value: _changed_axes(value, shape) for value, shape in wanted.items()}
    for turn in range(max(map(len, changed.values()), default=0)):
        axes = {value: each[turn] for value, each in changed.items() if turn < len(each)}
        model.graph = _Rebatcher(model.graph, axes).rebuilt()
        for value, axis in axes.items():
            sizes, names = list(value.type.shape or ()), list(value.axis_names)
            names = names or [None] * len(sizes)
            sizes[axis], names[axis] = None, f"batch_{turn}" if turn else "batch"
            value.type, value.axis_names = value.type._replace(shape=tuple(sizes)), tuple(names)
    for value, shape in wanted.items():
        value.type = value.type._replace(shape=shape)
        value.axis_names = tuple(name if n is None else None for name, n in zip(value.axis_names, shape, strict=False))
    model.graph.edited()


def _input(graph: Graph, name: Any) -> Value:
    names = [value.name for value in graph.of_kind(VariableType.PLACEHOLDER)]
    if (value := graph.get(name)) is None or value.kind is not VariableType.PLACEHOLDER:
        hint = did_you_mean(str(name), names) or f" The inputs are {listing(names)}."
        raise UnknownNameError(f"shapes has {name!r}, which is not an input.{hint}")
    if value.type.is_list or value.type.optional or value.type.keys is not None:
        raise ArgumentError(f"shapes has {name!r}, which is not a plain tensor.")
    return value


def _changed_axes(value: Value, shape: Shape) -> list[int]:
    if (old := value.type.shape) is None:
        return []
    if len(old) != len(shape):
        raise ShapeError(f"{value.name!r} has the shape {show_shape(old)}, so it cannot get {len(shape)} axes.")
    return [axis for axis, size in enumerate(old) if size not in (None, shape[axis])]


class _Again(Exception):
    """A loop's variable has turned out to have rows."""


class _Rebatcher(Rows):
    def __init__(self, graph: Graph, axes: Mapping[Value, int]) -> None:
        first, axis = next(iter(axes.items()))
        sizes = {value.name: shape_of(graph, value)[axis] for value, axis in axes.items()}
        if len(set(sizes.values())) > 1 or not (batch := sizes[first.name]):
            raise ShapeError(f"the axes that shapes opens together must have one size above 0, but have {sizes}.")
        self.axes, self.label, self.first = axes, f"axis {axis} of {first.name!r}", Tensor(first, Layout(axis))
        super().__init__(graph, batch, self.first)
        self.outputs = set(graph.outputs or graph.unconsumed())
        self._is_mapping = False  # within the scan over rows, where each step draws for itself

    def rebuilt(self) -> Graph:
        old, new = self.old, self.new
        new.reserved, new.attachments = {*(value.name for value in old.values), *old.aliases}, old.attachments
        for value in (value for value in old.values if value.kind is not VariableType.ARRAY):
            new.add_value(value, old.arrays.get(value))
            self.tensors[value] = Tensor(value, Layout(self.axes[value]) if value in self.axes else None)
        ends = [*old.unconsumed(), *old.outputs, *old.losses]
        writes = [node.outputs[0] for node in old.nodes if node.op == "assign_variable"]
        needed = reachable([*(old.outputs or ends), *old.losses, *writes])
        for node in ancestors(value for value in old.values if value.body is None):
            try:
                if all(value in self.tensors for value in (*node.inputs, *node.after)):
                    with new.transaction():
                        self._translate(node)
            except Blocked as blocked:
                if not needed.isdisjoint(node.outputs):
                    culprit = blocked.node or node
                    advice = "" if culprit.outputs[0].body else " With outputs=[...], what comes before it may open."
                    raise UnsupportedError(
                        f"cannot open {self.label}: {culprit!r} {blocked.reason}.{advice}\n  {culprit.origin}"
                    ) from None
        found = {value: tensor.value for value, tensor in self.tensors.items() if new.get(value.name) is tensor.value}
        new.outputs, new.losses = ([found[value] for value in each] for each in (old.outputs, old.losses))
        new.automatic_losses = {found[value] for value in old.automatic_losses if value in found}
        new.aliases, new.reserved = {name: found[value] for name, value in old.aliases.items() if value in found}, set()
        used = reachable(found[value] for value in (*ends, *writes) if value in found)
        new.replace_nodes({node: None for node in new.nodes if used.isdisjoint(node.outputs)})
        new.values = [value for value in new.values if value in used or not value.stands_for]
        return new

    def _translate(self, node: Node) -> None:
        inputs = [self.tensors[value] for value in node.inputs]
        plain = (x for x in inputs if x.layout and x.layout.is_plain and not x.value.type.is_list)
        self.source = source = next(plain, self.first)
        self.origin, start = node.origin, len(self.new.values)
        try:
            with self.new.transaction():
                results = self._results(node, inputs)
        except Unknown:
            self.source, self.origin = source, node.origin
            results = self._row_by_row(node, inputs)
        fresh = set(self.new.values[start:])
        for old, (value, layout) in zip(node.outputs, results, strict=True):
            if layout and old in self.outputs and self._hides_rows(old, layout):
                value, layout = self._stacked(Tensor(value, layout), shape_of(self.old, old)), STACKED
            if layout == STACKED and (type_of(self.old, old).shape or ())[:1] == (1,):
                value, layout = self._call("squeeze", value, 1), Layout(0, certain=False)
            elif value not in fresh:
                value = self._call("identity", value)
            fresh.discard(value)
            value.role, value.type = old.role, old.type._replace(shape=None) if layout else old.type
            self.new.rename(value, old.name)
            self.tensors[old] = Tensor(value, layout)

    def _hides_rows(self, old: Value, layout: Layout) -> bool:
        """For a batch of 1, whether a caller would look for the rows of an output elsewhere than they are."""
        found = type_of(self.old, old)
        if self.batch > 1 or not found.shape or found.is_list or (layout.axis, layout.outer) == (0, 1):
            return False
        return not layout.is_plain or (found.shape[0] == 1 and not layout.certain)

    def _results(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if node.regions:
            return self._branch(node) if node.op == IF else self._loop(node)
        rows = {param for param, x in zip(node.params, inputs, strict=True) if x.layout} - {"like"}
        op = OPS.get(node.op)
        if op and not rows and (op.random or node.op.startswith("seeded_")) and not self._is_mapping:
            return self._draw(node, inputs)
        if not rows or node.op in ("rank", "list_size"):
            if node.op == "rank" and inputs[0].layout == STACKED:
                return [Tensor(self._call("sub", self._call("rank", inputs[0].value), 1))]
            return [Tensor(value) for value in self._copy(node, [x.value for x in inputs])]
        if op is None or op.measured or any(op.params[param].static for param in rows):
            raise Blocked("has a result whose shape depends on the data" if op else MIXES, node)
        if node.op in ("shape_of", "size", "size_at"):
            return [Tensor(self._fixed_sizes(node, inputs[0]))]
        call, layout = Call(self.old, node), inputs[0].layout
        if node.op == "ensure_shape":
            return inputs
        if layout and node.op in ("reshape", "as_matrix"):
            return [self._reshape(call, inputs[0], layout)]
        if node.op == "squeeze" and call.entries("axis") is None:  # which must not look at the new batch
            if None in call.shape():
                raise Unknown
            units = tuple(axis for axis, size in enumerate(call.shape()) if size == 1)
            call = Call(self.old, node := replace(node, attrs={"axis": units}))
        if layout and self.batch == 1 and (stacked := self._without_rows_axis(call, inputs[0], layout)):
            return [Tensor(stacked, STACKED)]
        if node.op in ("gather", "gather_nd") and layout and (found := self._gather_own_rows(call, inputs, layout)):
            return [found]
        return self._on_parallel_axis(call, inputs)

    def _copy(self, node: Node, inputs: Sequence[Value], **changes: Any) -> Sequence[Value]:
        """`changes` are new static operands."""
        given = [(param, value) for param, value in zip(node.params, inputs, strict=True) if param not in changes]
        attrs = {name: each for name, each in node.attrs.items() if name not in changes}
        for name, each in changes.items():
            if isinstance(each, Value) or any(isinstance(item, Value) for item in each):
                given.append((name, self.builder.operand(each, self.origin)))
            else:
                attrs[name] = tuple(each)
        given.sort(key=lambda pair: list(OPS[node.op].params).index(pair[0]) if changes else 0)
        params, values = [param for param, _ in given], [value for _, value in given]
        made = self.builder.add(node.op, values, params, attrs, node.origin, len(node.outputs))
        if node.after:
            self.new.nodes[-1] = made = replace(made, after=tuple(self.tensors[value].value for value in node.after))
            for value in made.outputs:
                value.node = made
        return made.outputs

    def _changed(self, call: Call, param: str, position: int, entry: Any) -> Any:
        """A static operand with one entry replaced."""
        entries = list(call.entries(param))
        for n in (n for n, each in enumerate(entries) if each is None and n != position):
            entries[n] = self._call("gather", self.tensors[call.node.given(param)[0]].value, n)
        entries[position] = entry
        return entries

    def _fixed_sizes(self, node: Node, x: Tensor) -> Value:
        """The result of a shape query, as it is for the fixed batch."""
        assert x.layout is not None
        shape, axis = list(shape_of(self.old, node.inputs[0])), x.layout.axis
        if axis is not None and x.layout.outer and x.layout.inner:
            shape[axis] = x.layout.outer * self.batch * x.layout.inner
        sizes = self._sizes(x.value, tuple(shape), axis is None)
        if axis is not None and shape[axis] is None:
            sizes[axis] = self._call("mul", self._call("floor_div", sizes[axis], self._count()), self.batch)
        vector = self._call("cast", sizes, "int64")
        if node.op == "shape_of":
            return self._call("getitem", vector, key=((node.attrs["start"], node.attrs["end"], None),))
        return (
            self._call("reduce_prod", vector) if node.op == "size" else self._call("gather", vector, node.attrs["axis"])
        )

    def _draw(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each row gets its own random numbers."""
        call, values = Call(self.old, node), [x.value for x in inputs]
        if call.result[:1] != (self.batch,):
            if "shape" not in OPS[node.op].params:  # such as dropout on weights
                return [Tensor(value) for value in self._copy(node, values)]
            if self.batch == 1:
                raise Unknown
            raise Blocked("draws random numbers that may be for all rows or for each", node)
        if "shape" in OPS[node.op].params:
            results = self._copy(node, values, shape=self._changed(call, "shape", 0, self._count()))
        else:
            results = self._copy(node, [self._repeated(node.inputs[0], Layout(0)), *values[1:]])
        return [Tensor(value, Layout(0, certain=self.batch > 1)) for value in results]

    def _reshape(self, call: Call, x: Tensor, layout: Layout) -> Tensor:
        old, new = call.shape(), call.result
        if self.batch == 1 and (unit := unit_for_rows(old, new, layout)) is not None:
            stacked = self._call("reshape", self._stacked(x, old), (-1, *new))
            return self._unstacked(stacked, new, Layout(unit, certain=False))
        found = after_reshape(old, new, layout, self.batch)
        if found is None:
            if self.batch > 1:
                raise Blocked("splits the rows over several axes, or its sizes are unknown", call.node)
            if None in new:
                raise Unknown
            return Tensor(self._call("reshape", self._stacked(x, old), (-1, *new)), STACKED)
        assert found.axis is not None
        sizes: list[Any] = [-1 if axis == found.axis else size for axis, size in enumerate(new)]
        if None in sizes:  # the other open sizes are read off the fixed reshape of a tensor that is never computed
            query = replace(call.node, op="shape_of", attrs={"start": 0, "end": None})
            blank = self._call("fill", self._fixed_sizes(query, x), "float32", 0)
            (fixed,) = self._copy(call.node, [blank, *(self.tensors[value].value for value in call.node.inputs[1:])])
            sizes = self._sizes(fixed, tuple(sizes))
        return Tensor(self._call("reshape", x.value, sizes), found)

    def _without_rows_axis(self, call: Call, x: Tensor, layout: Layout) -> Value | None:
        """For a batch of 1, the stacked result of an op that only drops its axis, or only changes the rank after it."""
        op = call.node.op
        if op == "expand_dims" and layout.axis is None:
            return self._call("expand_dims", x.value, [axis + 1 for axis in call.axes(rank=len(call.result))])
        picks = op == "gather" and not call.rank("indices") and call.entries("indices") in ((0,), (-1,))
        drops = (picks or op in ("squeeze", "unstack")) and layout.is_plain and layout.axis in call.axes()
        if drops or (op == "squeeze" and layout.axis is None):
            return self._call("squeeze", self._stacked(x, call.shape()), [axis + 1 for axis in call.axes()])
        return None

    def _gather_own_rows(self, call: Call, inputs: Sequence[Tensor], layout: Layout) -> Tensor | None:
        """`x[arange(batch), ...]` with the indices folded into a constant, as transformers' masks have it."""
        is_nd, node = call.node.op == "gather_nd", call.node
        if layout.axis is None or not (layout.outer and layout.inner) or node.attrs.get("batch_dims"):
            return None
        if inputs[1].layout or (not is_nd and call.axes() != [layout.axis]):
            return None
        if (given := evaluate(self.old, node.inputs[1])) is None or given.ndim <= is_nd or len(given) != self.batch:
            return None
        if is_nd and given.shape[-1] <= layout.axis:
            return None
        indices = np.array(given if is_nd else given[..., None], np.int64)
        column, sizes = layout.axis * is_nd, (layout.outer, self.batch, layout.inner)
        outer, rows, inner = np.unravel_index(indices[..., column] % math.prod(sizes), sizes)
        indices[..., column], unit = inner, np.eye(indices.shape[-1], dtype=np.int64)[column]
        if (np.arange(self.batch) != rows.T).any() or (indices != indices[:1]).any() or (outer != outer[:1]).any():
            return None
        count, spread = self._count(), (-1, *[1] * (indices.ndim - 1))
        places = self._call("reshape", self._call("range", 0, count, 1, "int64"), spread)
        places = self._call("add", places, self._call("mul", outer[:1, ..., None].astype(np.int64), count))
        moved = self._call("add", self._call("mul", places, unit * layout.inner), indices[:1])
        moved = moved if is_nd else self._call("squeeze", moved, -1)
        (result,) = self._copy(node, [inputs[0].value, moved, *(x.value for x in inputs[2:])])
        return Tensor(result, Layout(0 if is_nd else layout.axis, certain=self.batch > 1))

    def _on_parallel_axis(self, call: Call, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        node = call.node
        if node.op not in RULES:
            raise Unknown
        rows = {p: x.layout for p, x in enumerate(inputs) if x.layout and node.params[p] != "like"}
        every = list(RULES[node.op](call))
        fitting = [
            each
            for each in every
            if all(p in each.operands and (each.operands[p] == own.axis or not own.certain) for p, own in rows.items())
        ]
        if not fitting:
            # The rules take some operands to be shared, such as a convolution's filters.
            own_weights = any(p and every and all(p not in each.operands for each in every) for p in rows)
            may_be_apart = own_weights or node.op in _PICKING or not all(own.certain for own in rows.values())
            if self.batch == 1 and may_be_apart:
                raise Unknown
            raise Blocked(MIXES, node)
        chosen = max(fitting, key=lambda each: sum(each.operands[p] == own.axis for p, own in rows.items()))
        try:
            return self._along(call, chosen, rows)
        except Blocked as blocked:
            raise Blocked(blocked.reason, node) from None

    def _along(self, call: Call, parallel: Parallel, rows: Mapping[int, Layout]) -> list[Tensor]:
        node, values = call.node, [self.tensors[value].value for value in call.node.inputs]
        sizes = {p: (type_of(self.old, node.inputs[p]).shape or ())[a : a + 1] for p, a in parallel.operands.items()}
        size = next((each[0] for each in sizes.values() if each not in ((1,), (), (None,))), None)
        if parallel.broadcasts and parallel.results[0] is not None:
            size = call.result[parallel.results[0]]
        elif size is None and (1,) in sizes.values():
            size = 1
        there = [own for p, own in rows.items() if own.axis == parallel.operands[p] and sizes[p] in ((size,), (None,))]
        layout = there[0] if there else Layout(0, 1, size, certain=False)
        if not there and (self.batch > 1 or size is None):
            raise Unknown
        for p, axis in parallel.operands.items():
            if p in rows or not (parallel.broadcasts and sizes[p] == (1,)):
                values[p] = self._placed(node.inputs[p], layout._replace(axis=axis))
        changes = {}
        for param, (position, entry) in parallel.changes.items():
            if entry == SIZE:
                entry = self._call("size_at", values[min(rows)], parallel.operands[min(rows)])
            changes[param] = self._changed(call, param, position, entry)
        if parallel.copies != 1:
            if layout.outer is None or (outer := layout.outer * parallel.copies).denominator != 1:
                raise Unknown
            layout = layout._replace(outer=int(outer))
        layout = layout._replace(certain=any(own.certain for own in there))
        results = []
        for n, (old, value) in enumerate(zip(node.outputs, self._copy(node, values, **changes), strict=True)):
            place = parallel.results[min(n, len(parallel.results) - 1)]
            results.append(Tensor(value, None if place is None else layout._replace(axis=place)))
            if place is not None and not there and not layout.is_plain:  # so that an output's rows are easy to find
                results[-1] = Tensor(self._stacked(results[-1], shape_of(self.old, old)), STACKED)
        return results

    def _row_by_row(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A scan that runs the node as it is, once for each row."""
        inner = [
            node,
            *(each.node for each in reachable(r for region in node.regions for r in region.results) if each.node),
        ]
        assigns = any(each.op in OPS and OPS[each.op].assigned(each.attrs) for each in inner)
        has_lists = any(type_of(self.old, value).is_list for value in (*node.inputs, *node.outputs))
        if self.batch > 1 or assigns or has_lists:
            raise Blocked("is not known to treat each row on its own", node)
        mapped = list(dict.fromkeys(old for old, x in zip(node.inputs, inputs, strict=True) if x.layout))
        try:
            xs = [self._stacked(self.tensors[old], shape_of(self.old, old)) for old in mapped]
        except Unknown:
            raise Blocked("has an input whose rank is unknown", node) from None
        xs = xs or [self._call("range", 0, self._count(), 1, "int64")]
        outside, self.tensors, self._is_mapping = self.tensors, dict(self.tensors), True
        try:
            with regions.body(self.builder, f"{node.outputs[0].name}/rows") as token:
                params = [regions.parameter(self.builder, x, node.origin, one_row=True) for x in xs]
                self.tensors |= {old: Tensor(param) for old, param in zip(mapped, params, strict=False)}
                results = self._results(node, [self.tensors[value] for value in node.inputs])
        finally:
            self.tensors, self._is_mapping = outside, False
        step = Region(tuple(params), tuple(x.value for x in results))
        given, attrs = {"xs": xs, "captured": regions.captures([step], [token])}, {"length": None, "reverse": False}
        found = regions.structural(self.builder, SCAN, given, attrs, len(results), node.origin, None, [step])
        return [Tensor(value, STACKED) for value in found]

    def _region(
        self, region: Region, nodes: Sequence[Node], starts: Sequence[Tensor], finish: Callable[[], Sequence[Value]]
    ) -> tuple[Region, list[Value]]:
        """A copy of a region whose parameters stand for `starts`, and what it captures. `finish` gives its results."""
        with regions.body(self.builder, "body") as token:
            for old, (start, layout) in zip(region.params, starts, strict=True):
                assert old.stands_for is not None
                param = replace(old, body=token, stands_for=(start, old.stands_for[1]))
                self.tensors[old] = Tensor(self.new.add_value(param), layout)
            source, origin = self.source, self.origin
            for node in nodes:
                self._translate(node)
            self.source, self.origin = source, origin
            made = Region(tuple(self.tensors[old].value for old in region.params), tuple(finish()))
        return made, regions.captures([made], [token])

    def _as(self, old: Value, layout: Layout | None) -> Value:
        return self._placed(old, layout) if layout else self.tensors[old].value

    def _structural(self, node: Node, given: Mapping[str, Sequence[Value]], parts: Sequence[Any]) -> Sequence[Value]:
        inputs = {param: [self.tensors[v].value for v in node.given(param)] for param in node.params} | dict(given)
        inputs.pop("captured", None)
        inputs["captured"] = list(dict.fromkeys(value for _, captured in parts for value in captured))
        made = [region for region, _ in parts]
        return regions.structural(self.builder, node.op, inputs, node.attrs, len(node.outputs), node.origin, None, made)

    def _until_settled(self, build: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        outer = self.source, self.origin
        while True:  # each turn gives one more variable a layout
            try:
                with self.new.transaction():
                    return build()
            except _Again:
                continue
            finally:  # a body's own tensors cannot give the number of rows outside it
                self.source, self.origin = outer

    def _joined(self, layouts: list[Layout | None], results: Sequence[Value]) -> list[Value]:
        """The results in their layouts. One that has rows for the first time sets its own."""
        before = list(layouts)
        layouts[:] = [layout or self.tensors[old].layout for layout, old in zip(before, results, strict=True)]
        if layouts != before:
            raise _Again
        return [self._as(old, layout) for old, layout in zip(results, layouts, strict=True)]

    def _branch(self, node: Node) -> Sequence[Tensor]:
        if self.tensors[node.inputs[0]].layout:
            raise Unknown
        layouts: list[Layout | None] = [None] * len(node.outputs)

        def build() -> Sequence[Tensor]:
            parts = [
                self._region(region, nodes, (), partial(self._joined, layouts, region.results))
                for region, nodes in zip(node.regions, bodies(node), strict=True)
            ]
            return list(map(Tensor, self._structural(node, {}, parts), layouts))

        return self._until_settled(build)

    def _loop(self, node: Node) -> Sequence[Tensor]:
        init, step = node.given("init"), node.regions[-1]
        layouts, rows = [self.tensors[old].layout for old in init], list[Tensor]()
        if any(self.tensors[old].layout for old in (*node.given("length"), *node.given("bound"))):
            raise Unknown
        for old in node.given("xs"):
            if (layout := self.tensors[old].layout) and not layout.axis:
                if layout.certain:
                    raise Blocked("goes through the rows one after another", node)
                if len(shape := shape_of(self.old, old)) < 2:
                    raise Unknown
                layout = Layout(1, 1, shape[1], certain=False)
            rows.append(Tensor(self._as(old, layout), layout and layout._replace(axis=(layout.axis or 0) - 1)))

        def test() -> list[Value]:
            if (going := self.tensors[node.regions[0].results[0]]).layout:
                raise Unknown
            return [going.value]

        def results() -> list[Value]:
            others = [self.tensors[old].value for old in step.results[len(init) :]]
            return self._joined(layouts, step.results[: len(init)]) + others

        def build() -> Sequence[Tensor]:
            starts = [Tensor(self._as(old, layout), layout) for old, layout in zip(init, layouts, strict=True)]
            parts = [self._region(node.regions[0], bodies(node)[0], starts, test)] if node.op == WHILE else []
            parts.append(self._region(step, bodies(node)[-1], starts + rows, results))
            found = self._structural(node, {"init": [x.value for x in starts], "xs": [x.value for x in rows]}, parts)
            tensors = list(map(Tensor, found, layouts))
            for old, value in zip(step.results[len(init) :], found[len(init) :], strict=True):
                if (layout := self.tensors[old].layout) == STACKED:
                    value = self._call("move_axis", value, 1, 0)
                elif layout and layout.axis is not None:
                    layout = layout._replace(axis=layout.axis + 1)
                tensors.append(Tensor(value, layout))
            return tensors

        def may_have_rows(old: Value) -> bool:
            found = type_of(self.old, old)
            return not found.is_list and (found.shape or ())[:1] == (self.batch,) and self._is_uniform(old, Layout(0))

        try:
            return self._until_settled(build)
        except Blocked:
            # A state that starts alike in all rows, as zeros do, may meet them before a step shows that it has rows.
            late = [n for n, old in enumerate(init) if self.batch > 1 and not layouts[n] and may_have_rows(old)]
            if not late:
                raise
        for n in late:
            layouts[n] = Layout(0)
        return self._until_settled(build)
