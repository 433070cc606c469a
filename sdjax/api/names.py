"""Name resolution: from the names and variables that users pass to the graph's values, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax

from sdjax.api.variable import SDVariable
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.errors import ArgumentError, DTypeError, FeedError, GraphError
from sdjax.ir.graph import IF, Graph, Value, VariableType, bodies
from sdjax.ops.inference import type_of
from sdjax.runtime.feeds import unknown_feed
from sdjax.train.frames import by_column, check_columns, is_frame

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


SD = TypeVar("SD", bound="SameDiff")  # `Self`, for a function that is bound as a method
Name: TypeAlias = str | SDVariable
Names: TypeAlias = Name | Iterable[Name]
Feeds: TypeAlias = Mapping[Any, Any] | None

_PLACEHOLDER = VariableType.PLACEHOLDER


def flatten_names(names: Any) -> list[Any]:
    """One name, or any nesting of several, as a list."""
    if isinstance(names, str | SDVariable) or not isinstance(names, Iterable):
        return [names]
    return [name for item in names for name in flatten_names(item)]


def value_of(graph: Graph, name: Any) -> Value:
    if isinstance(name, str):
        return graph[name]
    if not isinstance(name, SDVariable):
        raise ArgumentError(f"expected a name or an SDVariable, not a {type(name).__name__}.")
    if graph.get(name.name) is not name._value:
        raise GraphError(f"{name.name!r} belongs to another graph.\n  it was {name._value.origin}")
    return name._value


def name_of(graph: Graph, name: Any) -> str:
    return name if isinstance(name, str) else value_of(graph, name).name


def handle_of(sd: SameDiff, value: Value) -> SDVariable:
    """The one `SDVariable` of a value."""
    if (handle := sd._handles.get(value)) is None:
        handle = sd._handles[value] = SDVariable(sd, value)
    return handle


def usable(sd: SameDiff, name: Any) -> Value:
    """The value of a name, which must not be local to a finished branch or loop body."""
    value = value_of(sd._graph, name)
    if value.body is not None and value.body not in sd._builder.bodies:
        raise GraphError(
            f"{value.name!r} exists only inside a branch or a loop: return it from there.\n  {value.origin}"
        )
    return value


def resolve(sd: SameDiff, names: Any) -> dict[str, Value]:
    """The values of any nesting of names, each under the name or alias that was given."""
    return {name_of(sd._graph, name): usable(sd, name) for name in flatten_names(names)}


def resolve_floats(sd: SameDiff, names: Any, use: str) -> list[Value]:
    """Distinct values that must be floats. `use` completes the error message."""
    values = list(dict.fromkeys(resolve(sd, names).values()))
    for value in values:
        # Inference is not forced here: an imported graph is checked when it is traced.
        known = type_of(sd._graph, value) if value.node is None else sd._graph.inferred.get(value)
        if known is not None and known.dtype is not None and not is_float(known.dtype):
            raise DTypeError(f"{value.name!r} is {known.dtype}, and only floats can be {use}.\n  {value.origin}")
    return values


def read_feeds(graph: Graph, feeds: Feeds) -> dict[Value, Any]:
    if type(feeds) is not dict and not isinstance(feeds, Mapping | None):
        if is_frame(feeds) and isinstance(columns := by_column(feeds, graph), dict):
            return read_feeds(graph, columns)
        example = next((value.name for value in graph.of_kind(_PLACEHOLDER)), "x")
        raise FeedError(f"feeds must be a dict such as {{{example!r}: array}}, not a {type(feeds).__name__}.")
    fed = {}
    for key, data in feeds.items() if feeds else ():
        value = graph.get(name := key if type(key) is str else name_of(graph, key))
        if value is None or not (value.kind is _PLACEHOLDER or value.feed_type):
            raise unknown_feed(name, [value.name for value in graph.of_kind(_PLACEHOLDER)])
        if value.columns:
            check_columns(value, data)
        fed[value] = data
    return fed


def default_outputs(sd: SameDiff) -> list[Value]:
    """The declared outputs, or else the results that no op reads."""
    graph, state = sd._graph, sd._state
    if graph.outputs or not graph.nodes:
        return graph.outputs
    if state.unconsumed[0] != (version := (graph.revision, graph.nodes[-1])):
        state.unconsumed = version, graph.unconsumed()
    return state.unconsumed[1]


def requested(sd: SameDiff, outputs: Names | None) -> dict[str, Value]:
    """What an `outputs=` argument asks for, by name."""
    if outputs is not None:
        return resolve(sd, outputs)
    if not (values := default_outputs(sd)):
        raise GraphError("the graph has no ops yet, so name the outputs that you want.")
    return {value.name: value for value in values}


def read_outputs(sd: SameDiff, outputs: Any) -> tuple[Sequence[str], tuple[Value, ...], Any]:
    """The keys of a run's results, their values, and the type of their dict."""
    only = outputs[0] if type(outputs) is list and len(outputs) == 1 else outputs
    if type(only) is str and (value := sd._graph.get(only)) is not None and value.body is None:
        return (only,), (value,), dict
    if outputs is None and len(values := default_outputs(sd)) == 1:
        return (values[0].name,), (values[0],), dict
    if type(only) is SDVariable:
        return (only._value.name,), (usable(sd, only),), _Results
    asked = None if outputs is None else flatten_names(outputs)
    wanted = requested(sd, asked)
    return tuple(wanted), tuple(wanted.values()), dict_type(asked)


def top_level_values(sd: SameDiff) -> list[Value]:
    """The tensors that every run can give: those outside branches, loop bodies and the sides of a switch."""
    graph = sd._graph
    sides = {
        value for node in graph.nodes if node.op == IF for body in bodies(node) for n in body for value in n.outputs
    }
    return [v for v in graph.values if not (v.body or v.inline or v.type.is_list or v in sides)]


def _name(key: Any) -> Any:
    return key.name if isinstance(key, SDVariable) else key


@jax.tree_util.register_pytree_node_class
class _Results(dict[str, HostArray]):
    """Results that were asked for by variable: keyed by name, and found by the variable too."""

    def __getitem__(self, key: Name) -> HostArray:
        return super().__getitem__(_name(key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(_name(key))

    def get(self, key: Name, default: Any = None) -> Any:
        return super().get(_name(key), default)

    def tree_flatten(self) -> tuple[list[HostArray], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[HostArray]) -> _Results:
        return cls(zip(names, arrays, strict=True))


def dict_type(asked: list[Any] | None) -> type[dict[str, HostArray]]:
    return _Results if asked and any(isinstance(name, SDVariable) for name in asked) else dict


def keyed(names: Iterable[str], arrays: Iterable[HostArray], asked: list[Any] | None) -> dict[str, HostArray]:
    return dict_type(asked)(zip(names, arrays, strict=True))
