"""Running a graph: from outputs and feeds to a plan, and from there to an executable or the driver."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from sdjax.ir.dtypes import FLOAT32, STRING, HostArray, is_float
from sdjax.ir.errors import FeedError, UnsupportedError
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.lowering.checks import marked, verify
from sdjax.lowering.effects import Effects
from sdjax.lowering.folding import is_host_only
from sdjax.lowering.interpreter import program
from sdjax.lowering.optimize.target import MESH, target_for
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import KEY, TAPE, Plan, make_plan
from sdjax.lowering.tape import NotStaticError, Tape, concrete, fingerprint, signature
from sdjax.ops.containers import unpacked
from sdjax.ops.tensor_list import TensorList
from sdjax.runtime import fork
from sdjax.runtime.cache import LRU, ExecutableCache
from sdjax.runtime.derived import DerivedWeights
from sdjax.runtime.driver import Driver, Replay
from sdjax.runtime.executable import Executable, Weights, compile_function
from sdjax.runtime.feeds import key_data, prepare_feeds
from sdjax.runtime.inline_cache import specialise
from sdjax.runtime.sharding import Layout
from sdjax.runtime.steering import Steering
from sdjax.runtime.weights import WeightStore, fetch

_JAX_PRECISION = jax.default_matmul_precision


class Call(NamedTuple):
    """One use of a plan, with all that its program depends on."""

    plan: Plan
    options: CompileOptions
    feeds: dict[Value, Any]
    fixed: dict[Value, Any]  # the values that the program is specialised to, and the driver's tape

    @staticmethod
    def of(plan: Plan, options: CompileOptions, feeds: dict[Value, Any]) -> "Call":
        return Call(plan, options, feeds, {value: np.array(concrete(value, feeds[value])) for value in plan.fixed})

    def signature(self) -> tuple[Hashable, ...]:
        feeds = [self.feeds[value] for value in self.plan.feeds]
        return (
            *[(x.shape, x.dtype) if type(x) is np.ndarray else signature(x) for x in feeds],
            *[fingerprint(self.fixed[value]) for value in self.plan.fixed],
            self.fixed[TAPE].key if TAPE in self.fixed else None,
        )

    def program(self) -> Callable[..., tuple[list[Any], Effects]]:
        return program(self.plan, self.fixed, self.options)


class Transform(Protocol):
    """Makes the function to compile from a plan's program. It is part of the cache key, so it must be hashable.

    The function takes `(weights, feeds, *more)` and returns `(results, effects)`.
    """

    def __call__(self, plan: Plan, forward: Callable[..., Any], /) -> Callable[..., Any]: ...


class Runtime:
    """Runs one graph in its own dtypes, whatever the caller's 64-bit setting is."""

    def __init__(self, graph: Graph, seed: int, device: Any, options: CompileOptions) -> None:
        self.graph, self.seed, self.options = graph, seed, options
        self.draws = 0  # how many runs have drawn random numbers
        self.weights, self.derived, self.cache = WeightStore(graph, device), DerivedWeights(), ExecutableCache()
        self.lock = self.weights.lock
        self._plans, self._revision = LRU(64), graph.revision
        self._drivers: weakref.WeakKeyDictionary[Plan, Driver] = weakref.WeakKeyDictionary()
        self._steering: weakref.WeakKeyDictionary[Plan, Steering] = weakref.WeakKeyDictionary()
        self._static = LRU(1024)  # the calls with control flow that were found to need no driver
        self._settings = 0  # counts changes to `options`: a call's own key holds this, which hashes faster
        self._last_run = 0  # the id of the executable that `output` last found
        weakref.finalize(self, self.cache.invalidate)  # the results of `as_function` share it, and may live on

    def output(
        self,
        outputs: tuple[Value, ...],
        fed: Mapping[Value, Any],
        training: bool | None = False,
        request: tuple[Any, Sequence[str]] | None = None,
    ) -> list[HostArray]:
        """The values of `outputs`, as NumPy arrays that belong to the caller.

        Args:
            request: The `outputs` argument of `sd.output` and its results' keys, for a call that may be cached inline.
        """
        # On a small graph, preparing a call takes longer than running it. So an executable that takes NumPy feeds as
        # they are gets a second key, made of the call's own arguments.
        types = [(value, x.shape, x.dtype) if type(x) is np.ndarray else None for value, x in fed.items()]
        if fork.forked:  # before the lock, which a thread of the parent may have held
            fork.require_own_process()
        with self.lock:
            key = (outputs, training, self._settings, self.graph.revision, _JAX_PRECISION.value, *types)
            executable = None if self.weights.layout else self.cache.find(key)
            if executable and (plan := executable.plan):
                weights = self.weights.on_device(plan.weights, executable.derived is not None) if plan.weights else []
                results, effects = executable(weights, [fed[value] for value in plan.feeds])
                if effects and effects.updates:
                    self.commit(effects, fed)
                elif request and self._last_run == id(executable):
                    self.cache.inline = specialise(plan, executable, self.weights, fed, training, *request)
                self._last_run = id(executable)
        if executable is None:
            return self._prepared_output(outputs, fed, training, key, request)
        if effects:
            verify(effects.checks, fed)
        return [np.asarray(results[0]).copy()] if len(results) == 1 else fetch(results)

    def _prepared_output(
        self,
        outputs: tuple[Value, ...],
        fed: Mapping[Value, Any],
        training: bool | None,
        key: Hashable,
        request: tuple[Any, Sequence[str]] | None,
    ) -> list[HostArray]:
        plan, options = self.plan(outputs, fed), self.options_for(training)
        if plan.differentiates_unbounded:
            return fetch(self.run(self.bind(plan, fed, options)))
        call = self.prepare(plan, fed, options)
        as_given = not options.layout and call.feeds.keys() <= fed.keys()
        as_given = as_given and all(_is_as_given(x, call.feeds.get(value, x)) for value, x in fed.items())
        if (found := None if plan.needs_driver else self._run_whole(call)) is None:
            if not (as_given and request and Replay.suits(plan)):
                return fetch(self.drive(call))
            with self.lock:
                results = self.drive(call, replay=(replay := Replay()))
                if None not in replay.course:
                    self.cache.inline = specialise(plan, replay, self.weights, fed, training, *request)
            return fetch(results)
        call, results = found
        if as_given and all(isinstance(result, jax.Array) for result in results):
            with self.lock:
                executable, plan = self.executable(call), call.plan
                if not plan.fixed:
                    self.cache.add(key, executable)
                elif request and self._last_run == id(executable) and not plan.assigns:
                    self.cache.inline = specialise(plan, executable, self.weights, fed, training, *request)
                self._last_run = id(executable) if plan.fixed else self._last_run
        return fetch(results)

    def _run_whole(self, call: Call, transform: Transform | None = None) -> tuple[Call, list[Any]] | None:
        """The call that one executable serves, which may be a steered one, and its results. None needs the driver."""
        if not (plan := call.plan).has_control_flow:
            with suppress(NotStaticError):
                return None if plan in self._drivers else (call, self.run(call, transform))
            return None
        with self.lock:
            steering = self._steering.get(plan) or self._steering.setdefault(plan, Steering(plan))
            steering.is_preferred &= not self.cache.is_expecting  # what `compile` prepares must serve every flag
        for steers in (steering.is_preferred, not steering.is_preferred):
            try:
                if not steers and not steering.is_needed and plan not in self._drivers:
                    return call, self.run(call, transform)
                with self.lock:
                    if not steers or (steered := steering.plan_for(self.graph, plan, call.feeds)) is None:
                        continue
                    self.weights.baked.update(steered.baked)
                return (fixed := Call.of(steered, call.options, call.feeds)), self.run(fixed, transform)
            except NotStaticError:
                steering.is_possible &= not steers
                steering.is_needed |= not steers
        return None

    def dispatch(self, outputs: tuple[Value, ...], fed: Mapping[Value, Any], training: bool | None) -> list[Any]:
        """As `output`, but the results stay on the device, and may not be ready. Only the driver waits."""
        plan, options = self.plan(outputs, fed), self.options_for(training)
        if plan.needs_driver or plan.has_strings:
            return self.weights.as_results(self.output(outputs, fed, training))
        call = (self.bind if plan.differentiates_unbounded else self.prepare)(plan, fed, options)
        # The caller may refill a NumPy feed while the device still reads it.
        feeds = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, list(call.feeds.values()))
        call = call._replace(feeds=dict(zip(call.feeds, feeds, strict=True)))
        marking = _Marking(frozenset(value for value, x in call.feeds.items() if isinstance(x, np.ndarray)))
        found = (call, self.run(call, marking)) if plan.differentiates_unbounded else self._run_whole(call, marking)
        if found is None:
            return self.weights.as_results(fetch(self.drive(call)))
        return [unpacked(result, lambda x: x) for result in found[1]]

    def compile(self, plan: Plan, fed: Mapping[Value, Any], training: bool | None) -> None:
        """Compile what `output` needs for a plan that needs no driver, and run nothing."""
        with self.lock:
            self.executable(self.prepare(plan, fed, self.options_for(training), key_data(self.seed, "run", 0)))

    def plan(self, outputs: tuple[Value, ...], fed: Iterable[Value] = ()) -> Plan:
        """The plan for `outputs`. It depends on `fed` only where that has stored values."""
        fork.require_own_process()
        overridden = frozenset([value for value in fed if value.kind is not VariableType.PLACEHOLDER])
        with self.lock:
            if self._revision != self.graph.revision:
                self.invalidate()
            plan = self._plans.get_or_make((outputs, overridden), lambda: make_plan(self.graph, outputs, overridden))
            self.weights.baked.update(plan.baked)
            return plan

    def options_for(self, training: bool | None = False, **changes: Any) -> CompileOptions:
        """The options of one call. A mesh gets no kernels, since XLA cannot split them."""
        layout = changes.get("layout", self.weights.layout)
        options = self.options if layout is None else self.options._replace(kernels=False)
        return options._replace(
            precision=options.precision or _JAX_PRECISION.value,
            autocast=None if training else options.autocast,
            training=training,
            target=target_for(self.weights.platform if layout is None else MESH, options.optimize, options.kernels),
            tuner=self.weights.tuner() if layout is None else None,
            layout=layout,
        )._replace(**changes)

    def prepare(self, plan: Plan, fed: Mapping[Value, Any], options: CompileOptions, key: Any = None) -> Call:
        """A call with its feeds converted. Nothing runs. `key` is for random ops, which by default get a new one."""
        feeds = prepare_feeds(plan.placeholders, fed)
        for value in fed:
            if value not in feeds and (value in plan.baked or value in plan.weights):
                raise FeedError(f"{value.name!r} is stored, and this call cannot feed it. Make it a placeholder.")
        for value, array in feeds.items():
            if type(array) is not np.ndarray:
                feeds[value] = jax.tree.map(functools.partial(self.weights.reachable, value), array)
        if plan.random and key is None:
            with self.lock:
                self.draws += 1
                key = key_data(self.seed, "run", self.draws)
        return Call.of(plan, options, feeds | {KEY: key} if plan.random else feeds)

    def bind(self, plan: Plan, fed: Mapping[Value, Any], options: CompileOptions, key: Any = None) -> Call:
        """A call that can be traced as one program, which a gradient or a training step must be.

        Where data decides shapes or control flow, the driver first runs the graph, and the program replays its tape.
        Where reverse mode must go through unbounded loops, their trips are counted first.
        """
        call = self.prepare(plan, fed, options, key)
        forward = options._replace(reverse=False, counting=plan.differentiates_unbounded, remat=False)
        if plan.needs_driver or (plan.has_control_flow and not self._is_static(call._replace(options=forward))):
            tape = call.fixed[TAPE] = Tape(texts={v: x for v, x in call.feeds.items() if is_host_only(v)})
            self.drive(call._replace(options=forward), for_tape=True)
            call.feeds[TAPE] = TensorList(FLOAT32, items=tuple(tape.numbers))
        if not (plan.differentiates_unbounded or (options.reverse and plan.unbounded)):
            return call
        trips = self.run(call._replace(options=forward._replace(counting=True)), _trip_counts)
        trips = [0] * len(plan.unbounded) if trips is None else np.asarray(trips).tolist()
        # Powers of two, so that a few executables serve all counts.
        return call._replace(options=options._replace(bounds=tuple(1 << max(n - 1, 0).bit_length() for n in trips)))

    def executable(self, call: Call, transform: Transform | None = None, *more: Any) -> Executable:
        """The executable for a call, and for any `more` arguments that its transform takes. Call this with the lock."""

        def compile_() -> Executable:
            plan, forward = call.plan, call.program()
            function = _with_packed_effects(transform(plan, forward) if transform else forward)
            store = self.weights
            arguments = store.on_device(plan.weights, released=True), store.feeds(plan, call.feeds), *more
            weights = Weights(plan.weights, self.derived, store)
            return compile_function(function, arguments, call.options, weights, keep_memory=True)

        return self.cached(call, (transform, more and signature(more)), compile_)

    def cached(self, call: Call, purpose: object, compile_: Callable[[], Executable]) -> Executable:
        """The cache's entry for a call and a purpose, compiled now if there is none."""
        key = (call.plan, call.options, purpose, found := call.signature())
        if (executable := self.cache.find(key)) is None:
            self.cache.count_compile(call.plan, key[1:3], found)
            try:
                with self.on_device():
                    executable = self.cache.add(key, replace(compile_(), plan=call.plan))
            except NotStaticError as error:
                # `bind` has traced the forward pass, so a branch that fails now has refused its gradient.
                if call.options.reverse and isinstance(error.__cause__, UnsupportedError):
                    raise error.__cause__ from None
                raise
        return executable

    def run(self, call: Call, transform: Transform | None = None, *more: Any, commit: bool = True) -> Any:
        """The results of one executable, on the device."""
        with self.lock:
            executable = self.executable(call, transform, *more)
            weights = self.weights.on_device(call.plan.weights, executable.derived is not None)
            results, effects = executable(weights, self.weights.feeds(call.plan, call.feeds), *more)
            if effects and effects.updates and commit:
                self.commit(effects, call.feeds)
                return results
        if effects:
            verify(effects.checks, call.feeds)  # this waits for the device, and other threads need not
        return results

    def drive(self, call: Call, *, for_tape: bool = False, replay: Replay | None = None) -> list[Any]:
        """The results of jitted segments that Python calls. With `for_tape`, it only fills the call's tape."""
        plan = call.plan
        with self.lock, jax.enable_x64(True), self.on_device():
            if (driver := self._drivers.get(plan)) is None:
                driver = self._drivers[plan] = Driver(plan, self.cache, self.derived)
            arguments = {value: self.weights.for_driver(feed) for value, feed in call.feeds.items()}
            arguments |= zip(plan.weights, self.weights.on_device(plan.weights), strict=True)
            results, effects = driver.run(plan, arguments, call.fixed, call.options, for_tape=for_tape, replay=replay)
            if not for_tape:
                self.commit(effects, call.feeds)
        return results

    def commit(self, effects: Effects, feeds: Mapping[Value, Any]) -> None:
        """Store what a run assigned, unless it fails, or one of its checks does."""
        verify(effects.checks, feeds)
        jax.block_until_ready([update.array for update in effects.updates])
        self.weights.commit(effects.updates)

    def on_device(self) -> AbstractContextManager[Any]:
        """Makes the graph's device JAX's default, for programs that have no weights to follow."""
        return jax.default_device(self.weights.device or jax.default_device.value)

    def configure(self, **settings: Any) -> None:
        """Change some of the options. What was compiled under the old ones stays in the cache."""
        with self.lock:
            self.options = self.options._replace(**settings)
            self._settings += 1
            self.cache.inline = None

    def arrange(self, layout: Layout | None) -> None:
        """Lay the weights out on a mesh, or on the device. Nothing derived from them stays where they were."""
        with self.lock:
            if layout != self.weights.layout:
                self.weights.arrange(layout)
                self.derived.free()

    def move(self, device: Any) -> None:
        with self.lock:
            self.weights.move(device)
            self.derived.free()
            self.invalidate()

    def invalidate(self) -> None:
        """Drop every plan and executable."""
        with self.lock:
            for each in (self._plans, self._static, self.weights.baked, self.weights.kept, self.derived.rewrites):
                each.clear()
            self.cache.invalidate()
            self._revision = self.graph.revision

    def _is_static(self, call: Call) -> bool:
        """Whether the call can be traced without running it."""

        def trace() -> bool:
            plan = call.plan
            weights = [
                jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.weights.on_device(plan.weights, released=True)
            ]
            jax.eval_shape(call.program(), weights, self.weights.feeds(plan, call.feeds))
            return True

        with self.lock, jax.enable_x64(True):
            try:
                key = (call.plan, call.options, call.signature())
                return call.plan not in self._drivers and self._static.get_or_make(key, trace)
            except NotStaticError:
                return False


def _is_as_given(fed: Any, prepared: Any) -> bool:
    """Whether a feed needs no conversion. Strings are copied all the same, and the inline cache checks them."""
    return type(fed) is np.ndarray and (
        prepared is fed or (type(prepared) is np.ndarray and fed.dtype == prepared.dtype == STRING)
    )


@dataclass(frozen=True)
class _Marking:
    """A transform whose float results are NaN after a bad index, so that the host need not wait for its checks.

    The host still checks the feeds that it has, and all of a run that assigns or whose results cannot be NaN.
    """

    on_host: frozenset[Value]

    def __call__(self, plan: Plan, program: Callable[..., Any]) -> Callable[..., Any]:
        def forward(weights: list[Any], feeds: list[Any]) -> Any:
            results, effects = program(weights, feeds)
            if effects.updates or not all(isinstance(x, jax.Array) and is_float(x.dtype) for x in results):
                return results, effects
            left = [check for check in effects.checks if check.feed in self.on_host]
            own = [check for check in effects.checks if check.feed not in self.on_host]
            results = marked(results, own, dict(zip(plan.feeds, feeds, strict=True)), whole=True)
            return results, effects._replace(checks=left)

        return forward


def _with_packed_effects(function: Callable[..., Any]) -> Callable[..., Any]:
    """Most programs have no effects, and return None for them, which costs nothing to rebuild after a call."""

    @functools.wraps(function)
    def packed(*arguments: Any) -> Any:
        results, effects = function(*arguments)
        return results, effects.packed() if effects.checks or effects.updates else None

    return packed


def _trip_counts(plan: Plan, forward: Callable[..., Any]) -> Callable[..., Any]:
    def count(weights: list[Any], feeds: list[Any]) -> Any:
        return forward(weights, feeds)[1].trips, Effects([], [])

    return count
