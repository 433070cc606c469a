"""Tracing a function with open sizes, and making a graph of it."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from sdjax.formats.limits import Budget
from sdjax.importers.jax.translation import JaxBuilder, is_open
from sdjax.ir.copying import copy_into, reachable
from sdjax.ir.dtypes import FLOAT64, DType, as_dtype, is_float
from sdjax.ir.errors import ArgumentError, ShapeError, listing
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.ir.origin import Origin
from sdjax.ir.types import Shape, TensorType
from sdjax.ops.builder import Builder

# Ways to name the open axis `axis` of operand `n`, from the one that assumes least. One name means one size.
# A name may have a factor, as in "8*height".
Naming = Callable[[int, int], str]
NAMINGS: tuple[Naming, ...] = (
    lambda n, axis: f"size{n}_{axis}",
    lambda n, axis: f"size{n}_{axis}" if axis else "batch",
    lambda n, axis: f"size{axis}" if axis else "batch",
    lambda n, axis: "size" if axis else "batch",
    lambda n, axis: "size",
)
_MOST_JOINED = 6  # axes with a shared name, of which each pair costs a trace


def new_builder(origin: Origin) -> JaxBuilder:
    return JaxBuilder(Builder(Graph()), Budget(None, "the function"), origin, 1)


def traced(
    trace: Callable[[list[Any]], Any], types: Sequence[TensorType], namings: Iterable[Naming] = NAMINGS
) -> tuple[list[Any], Any]:
    """Abstract operands of these types, and `trace` of them, under the first naming of open axes that it accepts."""
    axes = [(n, axis) for n, each in enumerate(types) for axis, size in enumerate(each.shape or ()) if size is None]
    failures: dict[str, Exception] = {}

    def attempt(names: dict[tuple[int, int], str]) -> tuple[list[Any], Any] | None:
        if str(names) in failures:
            return None
        scope, operands = jax.export.SymbolicScope(), []
        for n, each in enumerate(types):
            text = ",".join(str(names.get((n, axis), size)) for axis, size in enumerate(each.shape or ()))
            shape = jax.export.symbolic_shape(text, scope=scope) if text else ()
            operands.append(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(each.dtype)))
        try:
            return operands, trace(operands)
        except Exception as error:  # JAX has no one class for sizes that it cannot show to be equal
            failures[str(names)] = error
            return None

    for naming in namings:
        if found := attempt(names := {place: naming(*place) for place in axes}):
            break
    else:
        raise list(failures.values())[-1]
    # The naming may join more than it must: a source and its mask, but also the target and its mask.
    joined = [place for place in axes if place[1] and list(names.values()).count(names[place]) > 1]
    for pair in itertools.combinations(joined if len(joined) <= _MOST_JOINED else (), 2):
        name = names[pair[0]]
        if name == names[pair[1]] and list(names.values()).count(name) > 2:
            apart = names | dict.fromkeys(pair, f"{name}_{pair[0][0]}_{pair[0][1]}")
            if freer := attempt(apart):
                names, found = apart, freer
    return found


def multiples(naming: Naming, factor: int) -> Naming:
    """`naming`, where each size but the batch's is a multiple of `factor`."""
    return lambda n, axis: f"{factor}*{naming(n, axis)}" if axis else naming(n, axis)


def jaxpr_of(function: Callable[..., Any], *arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The trace for lists of anything with a shape and a dtype, and the result's pytree of shapes and dtypes."""
    abstract = [
        [jax.ShapeDtypeStruct(tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype)) for x in each]
        for each in arguments
    ]
    return jax.make_jaxpr(function, return_shape=True)(*abstract)


def tagged(x: Any, tag: str) -> Any:
    """x, marked so that the builder's `on_name` is called for it."""
    return checkpoint_name(x, tag)


def has_64_bits() -> bool:
    return bool(jax.enable_x64.value)


def bind(b: JaxBuilder, value: Value, operand: Any) -> Value:
    """`value` as the trace saw it: in the dtype of `operand`, and with one size for each name of an open axis."""
    result = value
    for axis, size in enumerate(operand.shape):
        if not is_open(size):
            continue
        factor, _, name = str(size).rpartition("*")
        if is_new := name not in b.symbols:
            length = b("size_at", value, axis)
            b.symbols[name] = b("floor_div", length, int(factor)) if factor else length
        if factor or not is_new:  # a split into one part refuses any other size, where arithmetic would broadcast a 1
            label = f"axis_{axis}_must_be_a_multiple_of_{factor}" if is_new else f"axis_{axis}_must_match_other_inputs"
            with b.builder.scope(f"{value.name}/{label}"):
                result = b("split", result, 1, axis, sizes=[b.size(size)])
    return result if value.type.dtype == operand.dtype else b("cast", result, np.dtype(operand.dtype))


def placeholder(b: JaxBuilder, name: str, dtype: DType | None, shape: Shape | None) -> Value:
    return b.builder.graph.add_value(Value(name, VariableType.PLACEHOLDER, b.origin, TensorType(dtype, shape)))


def stored(b: JaxBuilder, name: str, array: Any, trainable: bool) -> Value:
    """A variable, if it is trainable and holds floats, and otherwise a constant."""
    array = np.array(array, jax.dtypes.canonicalize_dtype(np.asarray(array).dtype))
    kind = VariableType.VARIABLE if trainable and is_float(array.dtype) else VariableType.CONSTANT
    return b.builder.stored(name, kind, array, b.origin)


def pruned(graph: Graph, kept: Iterable[Value]) -> Graph:
    """A copy with the outputs, the losses, `kept`, and no more than these need."""
    result, copies = Graph(), dict[Value, Value]()
    wanted = reachable([*kept, *graph.outputs, *graph.losses])
    graph.arrays, arrays = {}, graph.arrays  # which move, since a copy would double the memory
    copy_into(result, graph, wanted, copies, lambda value: value.name)
    result.arrays = {copies[value]: array for value, array in arrays.items() if value in copies}
    result.outputs, result.losses = ([copies[value] for value in each] for each in (graph.outputs, graph.losses))
    result.automatic_losses = set(result.losses)
    return result


def _with_leaves(tree: Any, positions: Iterable[int], given: Sequence[Any]) -> Any:
    """`tree` with new leaves at `positions`. The others, such as strings and functions, stay as they are."""
    (leaves, structure), replaced = jax.tree.flatten(tree), dict(zip(positions, given, strict=True))
    return jax.tree.unflatten(structure, [replaced.get(position, leaf) for position, leaf in enumerate(leaves)])


def _paths_of(params: Any, library: str, kind: str) -> set[tuple[Any, ...]]:
    """Where the tree has instances of a library's class. Whoever has one has imported the library."""
    wanted = getattr(sys.modules.get(library), kind, ())
    nodes = jax.tree.leaves_with_path(params, lambda node: isinstance(node, wanted))
    return {path for path, node in nodes if isinstance(node, wanted)}


def _stored_leaves(params: Any) -> Iterator[tuple[int, str, Any, bool]]:
    """The position, name, array and trainability of each leaf that the graph holds."""
    modules = _paths_of(params, "equinox", "Module")  # whose Python floats are settings, such as a temperature
    statistics = _paths_of(params, "flax.nnx", "BatchStat") | {(jax.tree_util.DictKey("batch_stats"),)}
    for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        within = {path[:end] for end in range(len(path) + 1)}
        is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
        is_key = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if (is_array and not is_key) or (isinstance(leaf, float) and within.isdisjoint(modules)):
            name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
            yield position, name, leaf, within.isdisjoint(statistics)


def import_function(function: Callable[..., Any], params: Any, feeds: Mapping[str, Any], origin: Origin) -> Graph:
    """The graph of `function(params, feeds)`, whose batch axis is open if the function can be traced that way."""
    if not isinstance(feeds, Mapping) or not all(isinstance(name, str) for name in feeds):
        raise ArgumentError("feeds must be a dict from names to example arrays.")
    b, weights = new_builder(origin), dict[int, Value]()
    graph = b.builder.graph
    graph.reserved = set(feeds)
    for position, name, leaf, trainable in _stored_leaves(params):
        weights[position] = stored(b, graph.unique_name(name), leaf, trainable)
    examples = [x if hasattr(x, "shape") and hasattr(x, "dtype") else np.asarray(x) for x in feeds.values()]
    fixed = [TensorType(as_dtype(jax.dtypes.canonicalize_dtype(x.dtype)), tuple(x.shape)) for x in examples]
    batch = next((x.shape[0] for x in examples if x.shape), None)
    types = [t._replace(shape=(None, *t.shape[1:])) if t.shape and t.shape[0] == batch else t for t in fixed]

    def call(arrays: list[Any], given: list[Any]) -> Any:
        return function(_with_leaves(params, weights, arrays), dict(zip(feeds, given, strict=True)))

    def trace(operands: list[Any]) -> Any:
        return jaxpr_of(call, [graph.arrays[value] for value in weights.values()], operands)

    try:
        operands, (jaxpr, results) = traced(trace, types, NAMINGS[:2])
    except Exception:  # it needs the number of rows; any other mistake is raised again below
        operands = None
    if operands is None:
        operands, (jaxpr, results) = traced(trace, types := fixed)
    if not isinstance(results, Mapping) or not all(
        isinstance(name, str) and hasattr(result, "shape") for name, result in results.items()
    ):
        raise ArgumentError('the function must return a dict from names to arrays, such as {"logits": logits}.')
    if taken := [name for name in results if name in feeds or graph.get(name)]:
        raise ArgumentError(f"the results {listing(taken)} have the names of feeds or parameters.")
    graph.reserved |= set(results)
    inputs = [placeholder(b, name, each.dtype, each.shape) for name, each in zip(feeds, types, strict=True)]
    values = b.inline(jaxpr, [*weights.values(), *map(lambda x, seen: bind(b, x, seen), inputs, operands)])
    names = [path[0].key for path, _ in jax.tree.leaves_with_path(results)]
    graph.outputs = [name_result(b, value, name) for name, value in zip(names, values, strict=True)]
    return pruned(graph, [*inputs, *weights.values()])


def name_result(b: JaxBuilder, value: Value, name: str) -> Value:
    """A tensor of its own for a result, since one value may be several results, or an operand."""
    return b.builder.add("identity", [value], ["x"], {}, b.origin, name=name).outputs[0]


def call_function(
    builder: Builder,
    function: Callable[..., Any],
    operands: Sequence[Any],
    tensors: Mapping[int, tuple[Value, TensorType]],
    name: str | None,
    origin: Origin,
) -> tuple[list[Value], Any]:
    """Append `function(*operands)` to a graph. Returns the leaves of its result, and their tree structure.

    Args:
        tensors: The leaves of `operands` that are tensors of the graph, by position.
    """
    types = [found for _, found in tensors.values()]
    for value, found in tensors.values():
        if found.shape is None or found.dtype is None or found.is_list:
            raise ShapeError(f"call needs the rank and the dtype of {value.name!r}, which are unknown.\n  {origin}")
    b = new_builder(origin)

    def call(given: list[Any]) -> Any:
        return function(*_with_leaves(tuple(operands), tensors, given))

    inputs = [placeholder(b, f"operand_{n}", found.dtype, found.shape) for n, found in enumerate(types)]
    # The trace has inferred sizes built in, and inference only guesses.
    checked = [
        b("ensure_shape", x, found.shape) if value.kind is VariableType.ARRAY else x
        for x, (value, found) in zip(inputs, tensors.values(), strict=True)
    ]
    with jax.enable_x64(has_64_bits() or any(found.dtype == FLOAT64 for found in types)):  # some rules trace too
        seen, (jaxpr, results) = traced(lambda given: jaxpr_of(call, given), types)
        values = b.inline(jaxpr, [bind(b, x, operand) for x, operand in zip(checked, seen, strict=True)])
    values = [name_result(b, value, b.builder.name(None, "result")) for value in values]
    graph, copies = builder.graph, {x: value for x, (value, _) in zip(inputs, tensors.values(), strict=True)}
    scope = graph.unique_name(builder.prefix + "call") if name is None else builder.name(name)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(results)]
    names = {value: f"{scope}/{path}" if path else scope for value, path in zip(values, paths, strict=True)}

    def named(value: Value) -> str:
        if value in names:
            return graph.unique_name(names[value]) if name is None else names[value]
        return graph.unique_name(f"{scope}/ops/{value.name}")

    copy_into(graph, b.builder.graph, reachable(values), copies, named, builder.body)
    return [copies[value] for value in values], jax.tree.structure(results)
