"""The part of `SameDiff` that builds branches, loops and tensor arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax

from sdjax.api.tensor_array import TensorArray
from sdjax.api.tensors import Tensors, own_array
from sdjax.api.variable import SDVariable
from sdjax.ir.dtypes import BOOL, DType, as_dtype
from sdjax.ir.errors import ArgumentError, DTypeError, GraphError, ShapeError, count
from sdjax.ir.graph import IF, SCAN, WHILE, Region, Value, VariableType, ancestors, between
from sdjax.ir.origin import caller
from sdjax.ir.types import TensorType, differ, show_shape
from sdjax.ops import OPS
from sdjax.ops.inference import type_of
from sdjax.ops.regions import body as open_body
from sdjax.ops.regions import captures, parameter, structural

_Item = SDVariable | TensorArray
_T = TypeVar("_T")


class _Reshaped(Exception):
    """A loop's body changes the shapes of the variables at these positions, which it was built to take as fixed."""


class ControlFlow(Tensors):
    """A base of `SameDiff`.

    The functions that these methods take are called once, while building. They may use any outer tensor, and
    return tensors, numbers or tensor arrays, alone or in tuples, lists and dicts. A function whose first
    parameter is named `sd` gets the graph there, as in Java.
    """

    def if_cond(
        self, condition: Any, true_body: Callable[..., Any], false_body: Callable[..., Any], *, name: str | None = None
    ) -> Any:
        """What `true_body()` returns if the condition holds, and otherwise what `false_body()` does.

        Only the branch that is taken runs, and only it affects gradients. The condition is one boolean, or a
        function that builds one.
        """
        with self._graph.transaction():
            stem = self._builder.name(name, IF)
            with self._builder.scope(stem, absolute=True):
                predicate = self._condition(self._call(condition) if callable(condition) else condition)
            sides, tokens = [], []
            for scope, body in (("true", true_body), ("false", false_body)):
                with self._body(f"{stem}/{scope}") as token:
                    sides.append(self._flatten(self._call(body)))
                tokens.append(token)
            (yes, structure), (no, other) = sides
            if structure != other or not yes:
                raise ArgumentError(f"if_cond's branches must return alike, not {structure} and {other}.\n  {caller()}")
            pairs = [(self._item(a, b), self._item(b, a)) for a, b in zip(yes, no, strict=True)]
            regions = [Region((), tuple(_value(pair[side]) for pair in pairs)) for side in (0, 1)]
            results = self._branch(predicate, regions, captures(regions, tokens), stem)
            return structure.unflatten(self._wrap(results, [a for a, _ in pairs]))

    def while_loop(
        self,
        loop_vars: Any,
        condition: Callable[..., Any],
        body: Callable[..., Any],
        *,
        max_iterations: int | None = None,
        varying: bool = False,
        name: str | None = None,
    ) -> Any:
        """The loop variables after `while condition(*variables): variables = body(*variables)`.

        Each keeps its dtype. In Java's form, `f(sd, variables)`, the functions get them as one list.

        Args:
            max_iterations: A bound, which reverse mode needs under `as_function`. To exceed it is an error.
            varying: The variables' sizes are not known in the body, and any may change. Without this, open sizes
                may change, and so may those that the body plainly changes: it is then called a second time.
        """
        bound = None if max_iterations is None else count(max_iterations, "max_iterations", least=0)
        several = isinstance(loop_vars, list | tuple)
        with self._graph.transaction():
            stem = self._builder.name(name, WHILE)
            starts, structure = self._loop_variables(list(loop_vars) if several else [loop_vars])

            def build(varies: Container[int]) -> Sequence[Value]:
                with self._body(f"{stem}/condition") as first:
                    params = self._parameters(starts, varies)
                    going = self._condition(self._call(condition, *structure.unflatten(params), listed=True))
                    test = Region(tuple(map(_value, params)), (going,))
                with self._body(f"{stem}/body") as second:
                    params = self._parameters(starts, varies)
                    returned = self._call(body, *structure.unflatten(params), listed=True)
                    step = Region(tuple(map(_value, params)), self._next_state(params, self._flatten(returned)[0]))
                inputs = {"init": list(map(_value, starts)), "captured": captures([test, step], [first, second])}
                return self._structural(WHILE, inputs, {"max_iterations": bound}, len(starts), stem, [test, step])

            results = self._settled(build, range(len(starts) if varying else 0))
            final = structure.unflatten(self._wrap(results, starts))
            return tuple(final) if several else final[0]

    def scan(
        self,
        body: Callable[..., Any],
        init: Any,
        xs: Any = None,
        *,
        length: Any = None,
        reverse: bool = False,
        varying: bool = False,
        name: str | None = None,
    ) -> tuple[Any, Any]:
        """`(carry, ys)`, from `carry, y = body(carry, x)` for each row x of `xs`, with the y stacked, as in JAX.

        Args:
            length: The number of steps, a number or a variable. It is needed if there are no `xs`.
            reverse: Go through the rows backward. The `ys` still line up with the `xs`.
            varying: As for `while_loop`.
        """
        with self._graph.transaction():
            stem = self._builder.name(name, SCAN)
            starts, structure = self._loop_variables(init)
            leaves, rows_structure = self._flatten(xs)
            sequences = [self._typed(x, None) for x in leaves]
            if not sequences and length is None:
                raise ArgumentError(f"scan needs xs or a length.\n  {caller()}")

            def build(varies: Container[int]) -> tuple[Region, object, list[SDVariable], Any]:
                with self._body(f"{stem}/body") as token:
                    params, rows = self._parameters(starts, varies), self._parameters(sequences, one_row=True)
                    returned = self._call(body, structure.unflatten(params), rows_structure.unflatten(rows))
                    if not isinstance(returned, tuple | list) or len(returned) != 2:
                        raise ArgumentError(f"the body of scan must return (carry, y); y may be None.\n  {caller()}")
                    carried = self._next_state(params, self._flatten(returned[0])[0])
                    leaves, ys_structure = self._flatten(returned[1])
                    ys = [self._typed(y, None) for y in leaves]
                return (
                    Region(tuple(map(_value, [*params, *rows])), (*carried, *map(_value, ys))),
                    token,
                    ys,
                    ys_structure,
                )

            region, token, ys, ys_structure = self._settled(build, range(len(starts) if varying else 0))
            variable = isinstance(length, SDVariable)
            inputs = {
                "init": list(map(_value, starts)),
                "xs": list(map(_value, sequences)),
                "length": [self._usable(length)] if variable else [],
                "captured": captures([region], [token]),
            }
            attrs = {
                "length": None if variable or length is None else count(length, "length", 0),
                "reverse": bool(reverse),
            }
            results = self._wrap(
                self._structural(SCAN, inputs, attrs, len(region.results), stem, [region]), starts + ys
            )
            return structure.unflatten(results[: len(starts)]), ys_structure.unflatten(results[len(starts) :])

    def tensor_array(self, dtype: Any = "float32", size: Any = None, *, element_shape: Any = None) -> TensorArray:
        """An empty list of tensors.

        Args:
            size: A number or a variable. Without it the array grows, and its elements may differ in shape, but a
                loop that writes to it is unrolled.
            element_shape: Needed only where the array is read before anything can have been written to it.
        """
        handle = self._build(OPS["list_new"], (dtype, size, None if size is None else element_shape), {}, None)
        return TensorArray(self, handle, as_dtype(dtype), growing=size is None)

    def switch_op(self, x: Any, predicate: Any, *, name: Sequence[str] | None = None) -> tuple[SDVariable, SDVariable]:
        """`(x if the predicate is false, x if it is true)`. Build on each, and join the two with `merge`."""
        names = (None, None) if name is None else (name, f"{name}:1") if isinstance(name, str) else name
        with self._graph.transaction():
            chosen = self._handle(self._condition(predicate))
            false, true = (
                self._build(OPS["switch"], (x, chosen), {"when": bool(side)}, names[side]) for side in (0, 1)
            )
        return false, true

    def merge(self, x: SDVariable, y: SDVariable, *, name: str | None = None) -> SDVariable:
        """Whichever of two tensors lies on the live side of a `switch_op`. The other side does not run."""
        ends = self._usable(x), self._usable(y)
        switches = [[node for node in ancestors([end]) if node.op == "switch"] for end in ends]
        first, second = ({(node.inputs[1], node.attrs["when"]): None for node in nodes} for nodes in switches)
        opposed = [(predicate, when) for predicate, when in first if (predicate, not when) in second]
        if not opposed:
            raise GraphError(f"merge needs one tensor from each side of a switch_op.\n  {caller()}")
        predicate, when = opposed[-1]
        captured: dict[Value, None] = {}
        for end, nodes in zip(ends, switches, strict=True):
            entries = [node for node in nodes if node.inputs[1] is predicate]
            inside = entries + between([node.outputs[0] for node in entries], [end])
            own = {value for node in inside for value in node.outputs}
            captured |= {value: None for node in inside for value in (*node.inputs, *node.after) if value not in own}
        regions = [Region((), (end,)) for end in (ends if when else ends[::-1])]
        with self._graph.transaction():
            return self._handle(self._branch(predicate, regions, list(captured), self._builder.name(name, "merge"))[0])

    def _branch(self, predicate: Value, regions: list[Region], captured: list[Value], name: str) -> Sequence[Value]:
        pairs = [[self._type(value) for value in pair] for pair in zip(*(r.results for r in regions), strict=True)]
        for a, b in pairs:
            if a.is_list != b.is_list or _other_dtype(a, b):
                raise DTypeError(f"one branch of {name!r} gives {_show(a)} and the other {_show(b)}.\n  {caller()}")
        attrs = {"staged": any(differ(a.shape, b.shape) for a, b in pairs)}
        return self._structural(IF, {"predicate": [predicate], "captured": captured}, attrs, len(pairs), name, regions)

    def _structural(
        self,
        op: str,
        inputs: Mapping[str, Sequence[Value]],
        attrs: Mapping[str, Any],
        results: int,
        name: str | Sequence[str] | None,
        regions: Sequence[Region] = (),
    ) -> Sequence[Value]:
        return structural(self._builder, op, inputs, attrs, results, caller(), name, regions)

    def _body(self, scope: str) -> AbstractContextManager[object]:
        return open_body(self._builder, scope)

    def _call(self, function: Any, *arguments: Any, listed: bool = False) -> Any:
        if not callable(function):
            raise ArgumentError(f"expected a function, such as `lambda: x + 1`, not {function!r}.\n  {caller()}")
        try:
            names = list(inspect.signature(function).parameters)
        except ValueError:  # a built-in function with no signature
            names = []
        if names[:1] != ["sd"]:
            return function(*arguments)
        return function(self, list(arguments)) if listed and len(names) == 2 else function(self, *arguments)

    def _flatten(self, tree: Any) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(tree)
        for leaf in leaves:
            if isinstance(leaf, _Item):
                self._usable(leaf._handle if isinstance(leaf, TensorArray) else leaf)
        return leaves, structure

    def _typed(self, data: Any, dtype: DType | None) -> SDVariable:
        """A variable as it is, or data as a constant of `dtype`."""
        if isinstance(data, SDVariable):
            return data
        name = self._builder.name(None, "literal")
        array = own_array(name, data, dtype)
        return self._handle(self._builder.stored(name, VariableType.CONSTANT, array, caller(), inline=array.size == 1))

    def _item(self, data: Any, counterpart: Any = None) -> _Item:
        """A number takes the dtype of the tensor that it is an alternative to."""
        dtype = counterpart.dtype if isinstance(counterpart, SDVariable) else None
        return data if isinstance(data, TensorArray) else self._typed(data, dtype)

    def _type(self, value: Value) -> TensorType:
        return type_of(self._graph, value)

    def _condition(self, data: Any) -> Value:
        found = self._type(value := self._usable(self._typed(data, BOOL)))
        if _other_dtype(found, TensorType(BOOL)) or found.size not in (None, 1):
            error = ShapeError if found.dtype == BOOL else DTypeError
            raise error(f"a condition is one boolean, but {value.name!r} is {_show(found)}.\n  {caller()}")
        return value

    def _loop_variables(self, tree: Any) -> tuple[list[_Item], Any]:
        leaves, structure = self._flatten(tree)
        return [self._item(leaf) for leaf in leaves], structure

    def _settled(self, build: Callable[[Container[int]], _T], varies: Iterable[int]) -> _T:
        """`build(positions of the variables whose shapes vary)`, again for as long as it finds more of them."""
        found = set(varies)
        while True:
            try:
                with self._graph.transaction():
                    return build(found)
            except _Reshaped as error:
                found.update(error.args)

    def _parameters(
        self, sources: Sequence[_Item], varies: Container[int] = (), *, one_row: bool = False
    ) -> list[_Item]:
        values = []
        for position, source in enumerate(sources):
            value = parameter(self._builder, _value(source), caller(), one_row=one_row, varying=position in varies)
            # What the body may have relied on, which the run then holds it to.
            value.type = TensorType(shape=self._type(value).shape)
            values.append(value)
        return self._wrap(values, sources)

    def _next_state(self, params: Sequence[_Item], returned: Sequence[Any]) -> tuple[Value, ...]:
        if len(returned) != len(params):
            raise ArgumentError(
                f"the loop has {len(params)} variables, but its body returns {len(returned)}.\n  {caller()}"
            )
        state = tuple(_value(self._item(new, old)) for new, old in zip(returned, params, strict=True))
        reshaped = []
        for position, (old, new) in enumerate(zip(map(_value, params), state, strict=True)):
            a, b = self._type(old), self._type(new)
            if a.is_list != b.is_list or _other_dtype(a, b) or (differ(a.shape, b.shape) and (old.varies or a.is_list)):
                error = DTypeError if _other_dtype(a, b) else ShapeError
                raise error(
                    f"loop variable {position} must keep its rank and dtype, but the body turns {_show(a)} into "
                    f"{_show(b)}.\n  {new.origin}"
                )
            reshaped += [position] if differ(a.shape, b.shape) else []
        if reshaped:
            raise _Reshaped(*reshaped)
        return state

    def _wrap(self, values: Sequence[Value], like: Sequence[_Item]) -> list[_Item]:
        pairs = zip(map(self._handle, values), like, strict=True)
        return [other._like(handle) if isinstance(other, TensorArray) else handle for handle, other in pairs]


def _value(item: _Item) -> Value:
    return (item._handle if isinstance(item, TensorArray) else item)._value


def _other_dtype(a: TensorType, b: TensorType) -> bool:
    return a.dtype is not None and b.dtype is not None and a.dtype != b.dtype


def _show(t: TensorType) -> str:
    return f"a tensor array of {t.dtype}" if t.is_list else f"{show_shape(t.shape)} {t.dtype}"
