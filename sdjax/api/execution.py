"""Running a graph on one set of feeds: `output`, `compile` and `as_function`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from sdjax.api.names import Feeds, Names, name_of, read_feeds, read_outputs, requested, top_level_values, usable
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, FeedError, NonFiniteError, listing
from sdjax.ir.graph import Value
from sdjax.listeners.protocol import At, Operation
from sdjax.runtime import fork
from sdjax.runtime.buckets.runner import BucketRunner
from sdjax.runtime.debug.non_finite import NonFiniteTracker, panic
from sdjax.runtime.debug.op_by_op import Observer, run_op_by_op
from sdjax.runtime.function import GraphFunction
from sdjax.runtime.precompile import precompile
from sdjax.runtime.sharding import Layout, Sharding, read_layout
from sdjax.train.frames import by_column, is_frame
from sdjax.train.listener_set import ListenerSet, is_listening, read_listeners
from sdjax.train.optimizer import matching
from sdjax.train.watch import Watch, watched_output

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


@dataclass(slots=True)
class RunState:
    """What a graph keeps between runs, besides its runtime and its trainer."""

    listeners: list[Any] = field(default_factory=list)
    debug_mode: bool = False
    bucket_runner: BucketRunner | None = None
    mesh_depth: int = 0  # the calls in progress that hold the weights where they are
    unconsumed: tuple[object, list[Value]] = (None, [])  # the cache of `default_outputs`, and the version it is for
    layer_scopes: dict[Value, str] = field(default_factory=dict)  # where each layer's variables are, by its result


def output(
    sd: SameDiff,
    feeds: Feeds = None,
    outputs: Names | None = None,
    *,
    training: bool | None = None,
    check_finite: bool = False,
    listeners: Any = None,
    mesh: Any = None,
    sharding: Sharding = None,
    batch_axis: Any = None,
    as_numpy: bool = True,
) -> dict[str, Any]:
    """Run what `outputs` need, and return them as NumPy arrays in the graph's own dtypes, by name.

    Args:
        training: True runs dropout and batch norm as `fit` does, and False as for inference. None follows
            the file that the graph was imported from, and is inference for a graph that was built.
        check_finite: Run op by op, and if an output has NaN, or an infinity that no mask put there, raise
            `NonFiniteError` for the first op at fault.
        listeners: In addition to the graph's own.
        mesh: A `jax.sharding.Mesh` to run on. Feeds are split along their first axis, where that divides.
        sharding: "auto" splits every stored tensor over the mesh. A dict has a `PartitionSpec` for some, by name or
            pattern, and the rest are on every device. Later calls keep it, with or without `mesh`.
        batch_axis: The mesh's axis or axes that feeds are split over. By default, its first.
        as_numpy: False gives `jax.Array`s, without waiting for the device. An index that is out of range on the
            device then makes the results NaN. If some are not floats, the call waits for that check, and raises.
    """
    runtime, state = sd._runtime, sd._state
    if (
        mesh is listeners is sharding is batch_axis is runtime.weights.layout is None
        and as_numpy
        and not state.listeners
    ):
        plain = not (check_finite or state.debug_mode or state.bucket_runner)
        if plain and (inline := runtime.cache.inline) and (results := inline(outputs, feeds, training)):
            return results
        (names, values, kind), fed = read_outputs(sd, outputs), read_feeds(sd._graph, feeds)
        if plain:
            request = (outputs, names) if kind is dict and not sd._builder.bodies else None
            arrays = runtime.output(values, fed, training, request)
        else:
            arrays = run(sd, values, fed, training, None, check_finite)
        return {names[0]: arrays[0]} if len(names) == 1 and kind is dict else kind(zip(names, arrays, strict=True))
    (names, values, kind), fed = read_outputs(sd, outputs), read_feeds(sd._graph, feeds)
    listener_set = listeners_for(sd, [own_listeners(sd), read_listeners(listeners)], Operation.INFERENCE)
    with on_mesh(sd, mesh, sharding, batch_axis), listener_set.running():
        watch = listener_set.watch(At(0, 0, Operation.INFERENCE), {value.name: x for value, x in fed.items()})
        if as_numpy or watch or check_finite or state.debug_mode or state.bucket_runner:
            arrays = run(sd, values, fed, training, watch, check_finite)
            arrays = arrays if as_numpy else runtime.weights.as_results(arrays)
        else:
            arrays = runtime.dispatch(values, fed, training)
        return kind(zip(names, arrays, strict=True))


def call(sd: SameDiff, /, *inputs: Any, **named: Any) -> Any:
    """`output`, with inputs by name, or by their position in `sd.inputs`. One result is an array, several a dict.

    `outputs=`, `training=` and `as_numpy=` are those of `output`, unless an input has that name.
    """
    names = sd.inputs if inputs or "outputs" in named or "training" in named or "as_numpy" in named else []
    options = {key: named.pop(key) for key in ("outputs", "training", "as_numpy") if key in named and key not in names}
    if len(inputs) > len(names):
        raise FeedError(f"got {len(inputs)} inputs by position, but the graph's are {listing(names)}.")
    columns = by_column(inputs[0], sd._graph) if len(inputs) == 1 and is_frame(inputs[0]) else None
    feeds = columns if isinstance(columns, dict) else dict(zip(names, inputs, strict=False))
    if twice := feeds.keys() & named.keys():
        raise FeedError(f"got {min(twice)!r} both by position and by name. The inputs are {listing(names)}.")
    feeds |= named
    try:
        results = sd.output(feeds, **options)
    except FeedError as error:
        undeclared = not sd._graph.outputs and options.get("outputs") is None
        if undeclared and sd._graph.losses and feeds.keys() < set(sd.inputs):
            advice = f"The outputs are {listing(sd.outputs)}. To choose others, set sd.outputs or give outputs=."
            raise FeedError(f"{error}\n{advice}") from None
        raise
    return next(iter(results.values())) if len(results) == 1 else results


def compile(sd: SameDiff, shapes: Any = None, outputs: Names | None = None, *, training: bool | None = None) -> None:
    """Compile `output` ahead of time for some feed shapes. Stored tensors and the random state do not change.

    Args:
        shapes: A dict, or a list of dicts. An input's name takes a shape, or an example as an array. An axis's
            name takes a size or several, and every combination is compiled. An axis that is left open stands for
            all the sizes that `buckets` lists for it.
        outputs, training: As they will be given to `output`.
    """
    values = read_outputs(sd, outputs)[1]
    with on_mesh(sd):
        execute = partial(_run_compiled, sd, values, training=training)
        precompile(sd._runtime, sd._state.bucket_runner, values, shapes, training, execute)


def batch_output(
    sd: SameDiff, feeds: Feeds = None, outputs: Names | None = None, *, output_all: bool = False, listeners: Any = None
) -> dict[str, HostArray]:
    """Java's name for `output` on one batch. With `output_all`, it gives every tensor."""
    if output_all and outputs is not None:
        raise ArgumentError("batch_output takes outputs or output_all=True, not both.")
    names = [value.name for value in top_level_values(sd)] if output_all else outputs
    return sd.output(feeds, names, listeners=listeners)


def as_function(
    sd: SameDiff,
    outputs: Names | None = None,
    *,
    narrow: bool = False,
    training: bool | None = None,
    return_state: bool = False,
    max_iterations: int | None = None,
) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """`(fn, params)`: the graph as a pure `fn(params, feeds) -> {name: jax.Array}`, and its variables.

    `fn` works under `jit`, `grad`, `vmap` and the rest, and later edits to the graph do not reach it.
    It follows the caller's 64-bit setting: where that is off, int64 becomes int32 after a range check.
    An overflow is then an error, or under the caller's `jit` gives NaN.

    Args:
        narrow: Compute a float64 graph in float32 where 64-bit types are off, which is otherwise refused.
        training: As for `output`. With True, a graph with random ops needs `fn(params, feeds, key=key)`;
            otherwise, no key means the same draws at every call.
        return_state: Return `(outputs, state)`, where `state` has the tensors that the run assigned to,
            such as running statistics. Pass it back as `fn(params, feeds, state=state)`.
        max_iterations: A bound for the loops that have none, which reverse mode needs here.
    """
    wanted = requested(sd, outputs)
    with sd._runtime.lock:  # so that constants and variables are from the same training step
        function = GraphFunction(
            sd._runtime,
            wanted,
            partial(name_of, sd._graph),
            narrow=narrow,
            training=training,
            return_state=return_state,
            max_iterations=max_iterations,
        )
        return function, function.initial_params(sd._runtime)


def run(
    sd: SameDiff,
    values: tuple[Value, ...],
    fed: Mapping[Value, Any],
    training: bool | None,
    watch: Watch | None,
    check_finite: bool = False,
) -> list[HostArray]:
    """Run compiled, or op by op where listeners or checks need intermediate tensors."""
    tracker = NonFiniteTracker() if check_finite else None
    check: Observer | None = tracker or (panic if sd._state.debug_mode else None)
    if watch is not None:
        results = watched_output(sd._runtime, values, fed, watch, training, check=check)
    elif check is not None:
        results = run_op_by_op(sd._runtime, values, fed, check, training)
    else:
        return _run_compiled(sd, values, fed, training)
    if tracker is not None and (cause := tracker.first(values, masks=True)):
        raise NonFiniteError(f"an output is not finite: {cause}")
    return results


def _run_compiled(
    sd: SameDiff, values: tuple[Value, ...], fed: Mapping[Value, Any], training: bool | None
) -> list[HostArray]:
    if sd._state.bucket_runner is None:
        return sd._runtime.output(values, fed, training)
    steps = sd._trainer.steps(sd._training_config) if sd._training_config else 0
    return sd._state.bucket_runner.output(
        values, fed, training, (sd._runtime.weights.writes, steps, sd._runtime.options)
    )


def own_listeners(sd: SameDiff) -> list[Any]:
    """The graph's listeners, or none in a call that a listener makes."""
    return [] if is_listening(sd) else read_listeners(sd._state.listeners)


def listeners_for(sd: SameDiff, groups: Sequence[Sequence[Any]], operation: Operation) -> ListenerSet:
    return ListenerSet(sd, groups, operation, partial(usable, sd))


@contextmanager
def on_mesh(
    sd: SameDiff, mesh: Any = None, sharding: Any = None, batch_axis: Any = None, local_batches: bool = False
) -> Iterator[None]:
    """Place the weights on a mesh for the block. Without one: on the mesh of an enclosing call, or as `resting`."""
    runtime, state = sd._runtime, sd._state

    def select(key: Any) -> list[Value]:
        return matching(sd._graph, name_of(sd._graph, key), "sharding")

    given = read_layout(mesh, sharding, batch_axis, local_batches, select, runtime.weights.last_layout)
    fork.require_own_process()  # before the lock, which a thread of the parent may have held
    with runtime.lock:
        outer, nested = runtime.weights.layout, state.mesh_depth > 0
        layout = given or (outer if nested else resting(sd))
        arrange(sd, layout)
        state.mesh_depth += 1
    try:
        # The caller's own set_mesh may have explicit axes, which arrays on automatic ones cannot be used under.
        with nullcontext() if layout is None or jax.sharding.get_abstract_mesh().empty else jax.set_mesh(layout.mesh):
            yield
    finally:
        with runtime.lock:
            state.mesh_depth -= 1
    if nested and given:
        arrange(sd, outer)
    elif given and given.spans_processes:  # to the host, so that each process can go on alone
        arrange(sd, None)


def resting(sd: SameDiff) -> Layout | None:
    """The layout of a call with no mesh. Weights that are split stay so, since no one device may have room for them."""
    layout = sd._runtime.weights.layout
    return layout if layout is not None and layout.splits_weights else None


def arrange(sd: SameDiff, layout: Layout | None) -> None:
    """Move the weights and the updater's state to the host, if they do not lie as `layout` has them."""
    with sd._runtime.lock:
        if layout != sd._runtime.weights.layout:
            if sd._trainer.state is not None and not sd._state.mesh_depth:  # or else a step may be using it
                sd._trainer.set_state(sd._trainer.snapshot().copy())
            sd._runtime.arrange(layout)
