"""The one place where a traced function is optimised and handed to XLA."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from sdjax.ir.dtypes import bit_width
from sdjax.ir.graph import Value, collector_paused
from sdjax.kernels.native.hints import hinting
from sdjax.lowering.checks import Check
from sdjax.lowering.effects import Update
from sdjax.lowering.optimize.common.hoisting import LEAST_WORK, hoist
from sdjax.lowering.optimize.pipeline import optimise
from sdjax.lowering.optimize.target import MESH, Job, Target, noting
from sdjax.lowering.optimize.trace import Trace, flatten, is_optimisable, size_in_bytes, without_high_primitives
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import Plan
from sdjax.runtime import disk_cache, donation, partition, workspace
from sdjax.runtime.derived import DerivedArguments, DerivedWeights, within_share
from sdjax.runtime.progress import show_progress
from sdjax.runtime.sharding import Layout
from sdjax.runtime.weights import Released, WeightStore

# Derived weights can double a model's memory, so larger models do not get them.
MOST_BYTES_TO_DERIVE_FROM = 2 << 30


@dataclass(eq=False, slots=True, weakref_slot=True)
class Executable:
    """A compiled function from device arrays to device arrays. Its first argument is a list of weights."""

    function: Callable[..., Any]
    derived: DerivedArguments | None = None  # turns the weights into what `function` takes
    traceable: bool = False  # it can be called under JAX's transformations
    plan: Plan | None = None
    folded: dict[Value, Any] = field(default_factory=dict)  # what the host computed while it was traced
    feed_checks: Sequence[Check] = ()  # if it donates, the host checks these before the call
    needs_backup: bool = False  # it donates what must not be lost, and no call has yet succeeded

    def __call__(self, weights: Sequence[Any], *arguments: Any) -> Any:
        return self.function(self.derived.of(weights) if self.derived else weights, *arguments)


@dataclass(eq=False, slots=True)
class StatefulExecutable:
    """An executable `(weights, state, *arguments) -> (state, results)` whose state stays on the device.

    It must be compiled with `donate=(1,)`: each call then updates the state in place, and the old arrays are dead.
    """

    executable: Executable
    weights: Sequence[Any]
    state: Any

    def __call__(self, *arguments: Any) -> Any:
        if self.executable.needs_backup:
            return self._first_call(arguments)
        self.state, results = self.executable(self.weights, self.state, *arguments)
        return results

    def _first_call(self, arguments: Sequence[Any]) -> Any:
        """Wait for the call, and put the state back if it fails. Later ones need the same memory."""
        restore = donation.back_up(self.state)
        try:
            self.state, results = jax.block_until_ready(self.executable(self.weights, self.state, *arguments))
        except BaseException:
            self.state = restore() if donation.is_lost(self.state) else self.state
            raise
        self.executable.needs_backup = False
        return results


class Weights(NamedTuple):
    """Which stored tensors a function's first argument holds, and where to keep what is derived from them.

    With a `store`, that argument may come from its `on_device(values, released=True)`, provided that the executable
    has `derived` arguments. A weight that is then released is replaced in the store and in that list.
    """

    values: Sequence[Value]
    derived: DerivedWeights
    store: WeightStore | None = None


def compile_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: CompileOptions,
    weights: Weights | None = None,
    *,
    donate: tuple[int, ...] = (),
    out_shardings: Any = None,
    keep_memory: bool = False,
    ahead: bool = False,
    check_room: bool = False,
) -> Executable:
    """Optimise and compile `function` for arguments of these types, with JAX's 64-bit types on.

    With `keep_memory`, a function with much temporary memory keeps that between calls.
    With `ahead`, XLA compiles on another thread, which the first call waits for.
    With `check_room`, a CPU program that cannot get its memory is refused.
    """
    derived, values, store = None, weights.values if weights else (), weights.store if weights else None
    build = partial(_compile, options=options, check_room=check_room)
    with jax.enable_x64(True), ExitStack() as stack:
        if options.target is not None:
            with show_progress("tracing"), noting() as notes:
                as_types = store and options.layout is None  # on a mesh, hoisting asks how the weights are sharded
                types = (list(map(_type_of, arguments[0])), *arguments[1:]) if as_types else arguments
                releases = store is not None and not store.is_mapped
                function, hoisted = optimised(function, types, options.target, values, releases)
            if weights:
                weights.derived.rewrites.update(dict.fromkeys(notes))
            if weights and hoisted:
                plain = options._replace(target=None)
                derived = weights.derived.arguments(hoisted, values, partial(compile_function, options=plain), store)
                stored, arguments = arguments[0], (derived.examples(arguments[0]), *arguments[1:])
                if not ahead:
                    build = partial(build, meanwhile=stack.enter_context(derived.preparing(stored)))
        if store and not derived:
            arguments = (store.on_device(values), *arguments[1:])
        if donate and _calls_foreign_code(jax.jit(function).trace(*arguments).jaxpr):
            # It may fail on any data. The state must then be intact, and no failed result may have taken its place.
            undonated = build(function, arguments, (), out_shardings=out_shardings)
            return Executable(lambda *arguments: jax.block_until_ready(undonated(*arguments)), derived)
        if options.layout is None and len(jax.tree.leaves(arguments)) > partition.MOST_ARGUMENTS:
            return Executable(partition.compile_in_parts(function, arguments, donate, build), derived)
        if keep_memory and options.target and _bytes_computed(function, arguments) >= workspace.LEAST_BYTES:

            def with_spares(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
                return build(function, arguments, (*donate, len(arguments) - 1), keep_unused=True)

            compiled = workspace.compile_with_workspace(function, arguments, options.target, with_spares, bool(donate))
            if compiled:
                return Executable(compiled, derived)
        return Executable(build(function, arguments, donate, out_shardings=out_shardings, ahead=ahead), derived)


@collector_paused()
def _bytes_computed(function: Callable[..., Any], arguments: Sequence[Any]) -> int:
    """A bound on its temporary memory. JAX keeps this trace for when the function is compiled."""
    equations = jax.jit(function).trace(*arguments).jaxpr.eqns
    return sum(size_in_bytes(var) for equation in equations for var in equation.outvars)


def _calls_foreign_code(jaxpr: Any) -> bool:
    """Whether it calls Python, or a native kernel that is not sdjax's own."""
    return any(
        each.primitive.name.endswith("callback")
        or (each.primitive.name == "ffi_call" and not each.params["target_name"].startswith("sdjax_"))
        or any(map(_calls_foreign_code, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def _type_of(weight: Any) -> Any:
    """Also for a released weight. Holding on to the array of another would keep it from being freed."""
    return jax.ShapeDtypeStruct(weight.shape, weight.dtype) if type(weight) is Released else jax.typeof(weight)


def _compile(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    donate: tuple[int, ...],
    options: CompileOptions,
    out_shardings: Any = None,
    keep_unused: bool = False,
    ahead: bool = False,
    meanwhile: Callable[[], Any] = lambda: None,
    check_room: bool = False,
) -> Callable[..., Any]:
    placing = {} if out_shardings is None else {"out_shardings": out_shardings}
    if isinstance(options.layout, Layout):
        placing["compiler_options"] = options.layout.compiler_options
    # A program's text, which is its key on disk, would not tell which arguments were dropped.
    jitted = jax.jit(
        function, donate_argnums=donate, keep_unused=keep_unused or options.disk_cache is not None, **placing
    )
    # On a mesh, the shardings of arguments vary, and only jit follows them. Older executables refuse sub-byte arrays.
    needs_jit = options.layout is not None or (
        jax.__version_info__ < (0, 12) and any(bit_width(leaf.dtype) < 8 for leaf in jax.tree.leaves(arguments))
    )
    with show_progress("compiling"):
        with collector_paused():
            traced = jitted.trace(*arguments)
            lowered = traced.lower()
        meanwhile()
        for programs in _recorders.lists:
            programs.append(Program(traced.fun_name, traced.jaxpr, lowered))
        if ahead and options.disk_cache is None and not needs_jit:
            return _compile_on_thread(lowered)
        if options.disk_cache is None or needs_jit:
            compiled = lowered.compile()
        else:
            compiled = disk_cache.compiled(options.disk_cache, traced.jaxpr, lowered, arguments)
    if check_room:
        donation.require_room(compiled)
    if needs_jit:
        compiled = jitted
    elif all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves(arguments)):
        return compiled  # it has no argument that JAX might narrow

    def in_64_bits(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return compiled(*arguments)

    return in_64_bits


def _compile_on_thread(lowered: Any) -> Callable[..., Any]:
    def compile_() -> Any:
        with jax.enable_x64(True):
            return lowered.compile()

    pool = ThreadPoolExecutor(1, "sdjax-compiling")
    compiled = pool.submit(compile_)
    pool.shutdown(wait=False)

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return compiled.result()(*arguments)

    return call


def traceable(function: Callable[..., Any]) -> Executable:
    """`function` for a caller who may transform it, and whose 64-bit setting it follows. It compiles when called."""
    return Executable(jax.jit(function), traceable=True)


@collector_paused()
def optimised(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    target: Target,
    weights: Sequence[Hashable],
    releases: bool = False,
) -> tuple[Callable[..., Any], Trace | None]:
    """`function` after the final passes, which rule out differentiation, and its hoisted work on weights.

    If there is such work, its results take the place of the list of weights.
    """
    with hinting(target.platform == "cpu" and target.kernels is not False, target.rounding):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    if target.platform != MESH:
        closed = without_high_primitives(closed)
    if not is_optimisable(closed, on_mesh=target.platform == MESH):
        return function, None
    trace = flatten(closed, final=True)
    inputs = jax.tree.unflatten(jax.tree.structure(list(arguments)), trace.inputs)
    stored = inputs[0] if weights else []
    trace = optimise(
        replace(trace, weights=_unassigned(stored, weights, shapes), releases=releases), Job(target, final=True)
    )
    if target.platform == MESH and trace.weights:
        trace = within_share(trace, dict(zip(stored, arguments[0], strict=True)))
    hoisted = None
    if sum(var.aval.size for var in trace.weights) >= LEAST_WORK and (parts := hoist(trace)):
        read = parts.rest.uses()
        inputs[0] = [*(var for var in stored if var in read), *parts.derived]
        trace = replace(parts.rest, inputs=jax.tree.leaves(inputs))
        hoisted = replace(parts.once, inputs=stored, outputs=inputs[0])
    structure = jax.tree.structure(shapes)

    def run(*arguments: Any) -> Any:
        return jax.tree.unflatten(structure, trace(*jax.tree.leaves(arguments)))

    run.__name__ = getattr(function, "__name__", "run")
    return run, hoisted


def _unassigned(stored: Sequence[Any], weights: Sequence[Hashable], results: Any) -> frozenset[Any]:
    """The jaxpr's variables for the weights that it does not assign to, and so may derive others from."""
    if sum(map(size_in_bytes, stored)) > MOST_BYTES_TO_DERIVE_FROM:
        return frozenset()
    leaves = jax.tree.leaves(results, is_leaf=lambda each: isinstance(each, Update))
    assigned = {each.value for each in leaves if isinstance(each, Update)}
    return frozenset(var for var, value in zip(stored, weights, strict=True) if value not in assigned)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """One function that was handed to XLA. Its arguments are lists of weights, feeds and the like.

    Attributes:
        name: "forward" for outputs, "backward" for gradients, "step" for a training step, and others for their parts.
        lowered: A `jax.stages.Lowered`, whose `compile()` gives XLA's own text, costs and memory use.
    """

    name: str
    jaxpr: Any
    lowered: Any

    @property
    def stablehlo(self) -> str:
        return self.lowered.as_text()

    def __repr__(self) -> str:
        return f"<Program {self.name}: {len(self.jaxpr.eqns):,} equations>"


class _Recorders(threading.local):
    lists: tuple[list[Program], ...] = ()


_recorders = _Recorders()


@contextmanager
def recording() -> Iterator[list[Program]]:
    """A list that gets each program that this thread compiles."""
    outer, programs = _recorders.lists, list[Program]()
    _recorders.lists = (*outer, programs)
    try:
        yield programs
    finally:
        _recorders.lists = outer
