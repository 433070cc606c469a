"""Running training steps on a graph, and keeping the state that outlives a call of `fit`."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.errors import GraphError, OutOfMemoryError, SdjaxError
from sdjax.ir.graph import Value, VariableType
from sdjax.listeners.losses import Loss
from sdjax.lowering.checks import verify
from sdjax.lowering.effects import Update
from sdjax.lowering.plan import KEY, TAPE, Plan
from sdjax.runtime.debug.op_by_op import OpByOp
from sdjax.runtime.donation import is_lost
from sdjax.runtime.executable import Executable, StatefulExecutable, Weights, compile_function
from sdjax.runtime.feeds import key_data, prepare
from sdjax.runtime.runtime import Call, Runtime
from sdjax.runtime.weights import to_host
from sdjax.train.batches import Batch, own_copy
from sdjax.train.config import TrainingConfig
from sdjax.train.interrupts import InterruptGuard
from sdjax.train.non_finite import all_finite_on_host, diagnose, updater_recovered
from sdjax.train.optax_adapter import Counters, Tree
from sdjax.train.optimizer import MASTER, Optimizer
from sdjax.train.progress import EpochProgress
from sdjax.train.snapshot import Snapshot
from sdjax.train.state import UpdaterState
from sdjax.train.step import State, StepPrograms, sum_losses, validation_step
from sdjax.train.watch import UNWATCHED, Watch, watched_output
from sdjax.transforms.sample_weights import SAMPLE_WEIGHTS, weighted_losses

Feeds = Mapping[str, Any]
Losses = tuple[Value, ...]

# A small step takes no longer than the Python around it, or than one wait for the device. So small steps are
# dispatched in bursts, and their status is read only when several are pending.
_SMALL_BYTES, _BURST, _MOST_PENDING = 1 << 20, 16, 8
_JAX_PRECISION = jax.default_matmul_precision


@dataclass(slots=True)
class _BoundStep:
    """The fused step with its arguments looked up, for as long as the graph and the batches' shapes stay the same."""

    stamp: tuple[Any, ...]
    executable: weakref.ref[Executable]  # only the runtime's cache keeps it alive
    run: StatefulExecutable
    state: UpdaterState
    call: Call  # of the first batch
    frozen: list[Value]
    keys: list[str] | None  # of the batches that it serves; None if each batch must be bound afresh
    types: list[tuple[Value, Any, tuple[int, ...]]]  # each feed's placeholder, dtype and shape
    small: bool

    def feeds_from(self, batch: Feeds, runtime: Runtime, steps: int, copy: bool) -> list[Any] | None:
        """The step's feeds, or None if this batch is not like the first."""
        if [*batch] != self.keys:
            return None
        feeds = []
        for value, dtype, shape in self.types:
            data = key_data(runtime.seed, "training", steps) if value is KEY else batch[value.name]
            if type(data) is not np.ndarray or data.dtype is not dtype:
                try:
                    data = own_copy(runtime.weights.reachable(value, prepare(value, value.type, data, "the feed")))
                except SdjaxError:
                    return None  # binding it afresh raises, once the steps before it are accounted for
            elif copy:
                data = data.copy()
            if data.shape != shape:
                return None
            feeds.append(data)
        return feeds


@dataclass(slots=True)
class _Pending:
    """A step whose status the host has not read."""

    status: jax.Array
    iteration: int
    epoch: int
    bound: _BoundStep
    feeds: list[Any]

    def batch(self) -> Feeds:
        feeds = self.bound.call.feeds | dict(zip(self.bound.call.plan.feeds, self.feeds, strict=True))
        return {value.name: feed for value, feed in feeds.items() if value not in (KEY, TAPE)}


class Trainer:
    """Trains one graph, which holds the new weights whenever the runtime's lock is free."""

    def __init__(self, runtime: Runtime, resolve: Callable[[Feeds], dict[Value, Any]]) -> None:
        self.runtime, self._read_feeds = runtime, resolve
        self.guard = InterruptGuard()
        self.check_finite: bool | None = None  # as `fit` takes it
        self.validates = False  # whether the last `fit` was given validation data
        self.had_gradient: set[Value] = set()  # and the variables that `fit` has named for having none
        self.earlier = Counters(0, 0)  # of other configs: random numbers follow the counts of all configs together
        self.progress: EpochProgress | None = None  # of an epoch that is running or was interrupted
        self.state: UpdaterState | None = None  # of the variables that the last step trained
        self._inactive = Snapshot()  # the state of all other variables, and of other configs
        self._bound: _BoundStep | None = None
        self._pending: list[_Pending] = []
        self._weighted: tuple[Any, Losses] = (None, ())

    @property
    def burst(self) -> int:
        """How many batches `run_steps` would like at a time."""
        return _BURST if self._bound and self._bound.small else 1

    def losses_for(self, losses: Losses, batch: Feeds) -> Losses:
        """The losses, weighted if the batch has sample weights."""
        if SAMPLE_WEIGHTS not in batch:
            return losses
        graph, rank = self.runtime.graph, np.ndim(batch[SAMPLE_WEIGHTS])
        if self._weighted[0] != (key := (losses, rank, graph.version)):
            self._weighted = key, weighted_losses(graph, losses, rank)
        return self._weighted[1]

    def run_steps(
        self,
        config: TrainingConfig,
        losses: Losses,
        batches: Sequence[Batch],
        record: Callable[[Batch, jax.Array], Loss],
        *,
        defer_checks: bool = False,
        copy: bool = True,
    ) -> list[Loss]:
        """Train on the first batch and on those right after it that have its shapes, without waiting for them.

        Args:
            record: Takes each batch and its losses. Ctrl-C cannot come between a step and this call.
            defer_checks: A NaN or a bad index may be detected a few steps late, and not by the next one.
            copy: The batches' arrays may be overwritten before the steps have finished.
        """
        runtime, store, pending = self.runtime, self.runtime.weights, self._pending
        with runtime.lock:
            bound, executable, feeds = self._bound_step(config, losses, batches[0].prefetched or batches[0], copy)
            plan, run, first, unread = bound.call.plan, bound.run, config.iteration_count, len(pending)
            if not defer_checks:  # so that no listener hears of a batch with a bad label
                verify(executable.feed_checks, dict(zip(plan.feeds, feeds, strict=True)))
            status = pending[-1].status if pending else self._status(config, len(bound.state.optimizer.variables))
            steps = self.steps(config)
            taken: list[tuple[Any, ...]] = []
            with self.guard:
                try:
                    for batch in batches:
                        if taken:
                            found = bound.feeds_from(batch.prefetched or batch, runtime, steps + len(taken), copy)
                            if found is None:
                                break
                            feeds = found
                        placed = store.feeds(plan, dict(zip(plan.feeds, feeds, strict=True))) if store.layout else feeds
                        values, assigned, status = run(placed, status)
                        taken.append((batch, values, status, feeds))
                        if assigned:
                            self._store(bound.state, run.state)
                            store.commit(assigned)
                            run.weights, run.state = self._arguments(bound.frozen, bound.state)
                            bound.stamp = self._stamp(config, losses)
                finally:
                    self._store(bound.state, run.state)
                    config.__dict__["iteration_count"] += len(taken)  # setattr would validate it
                    recorded = []
                    for iteration, (batch, values, status, feeds) in enumerate(taken, first):
                        pending.append(_Pending(status, iteration, config.epoch_count, bound, feeds))
                        recorded.append(record(batch, values))
            # Only earlier steps are waited for, so that the device always has work.
            if unread and (len(pending) >= _MOST_PENDING or not (defer_checks and bound.small)):
                if _is_healthy(pending[unread - 1]):
                    del pending[:unread]
                else:
                    self.check_pending(config)
        return recorded

    def watched_step(self, config: TrainingConfig, losses: Losses, batch: Feeds, watch: Watch) -> jax.Array:
        """A step in parts, between which listeners get its arrays. Nothing changes until all have returned."""
        runtime = self.runtime
        with runtime.lock:
            self.check_pending(config)
            state, call, programs = self._prepare(config, losses, batch, watch)
            values, grads, assigned, finite = self._watched_gradients(state, call, programs, watch)
            variables, frozen = state.optimizer.variables, programs.frozen
            arguments = runtime.weights.feeds(call.plan, call.feeds), self._status(config), values, grads
            plain = call._replace(options=call.options._replace(target=None))  # there is no matmul to optimise

            def compute_updates() -> Any:
                given = *self._arguments(frozen, state), *arguments
                return self._executable(plain, programs, programs.compute_updates, given, given[1][1])(*given)

            if self.check_finite is not False and not finite:
                recovered = self.check_finite is None and not all_finite_on_host(grads)
                if recovered:
                    buffers, (updates, _, _) = compute_updates()
                    recovered = updater_recovered(state.buffers, buffers, updates)
                if not recovered:
                    raise diagnose(runtime, call, losses, variables, config.iteration_count)
                assigned = [each for each in assigned if all_finite_on_host(each.array)]
            function: Callable[..., Any] = programs.update
            buffers, rest = state.buffers, list(arguments)
            if watch.wants_updates:
                buffers, (updates, values, due) = jax.block_until_ready(compute_updates())
                for value in variables if due else ():
                    updates[value.name] = watch.report_update(value, updates[value.name])
                function, rest = programs.apply_updates, [updates]
            weights, (trained, _) = self._arguments(frozen, state)  # only now, since a listener may have set some
            donated = trained, buffers
            executable = self._executable(plain, programs, function, (weights, donated, *rest), donated, donate=True)
            run, self._bound = StatefulExecutable(executable, weights, donated), None
            with self.guard:
                try:
                    reported = run(*rest)
                except BaseException:
                    self._store(state, (run.state[0], run.state[1] if buffers is state.buffers else state.buffers))
                    raise
                self._store(state, run.state)
                runtime.weights.commit(assigned)
                config.iteration_count += 1
        return values if reported is None else reported

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Say what a failure on the device has left of the weights."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if isinstance(error, SdjaxError) and not isinstance(error, OutOfMemoryError):
                raise
            with self.runtime.lock:
                if is_lost([*self.runtime.graph.arrays.values(), self.state and self.state.buffers]):
                    self._pending.clear()
                    self.set_state(self._inactive)
                    self.progress = None
                    raise GraphError(
                        "a step failed while it was updating the weights in place, so they and the updater's state "
                        f"are lost. Load a checkpoint, or call load_weights, to go on. The cause: {error}"
                    ) from error
            if isinstance(error, OutOfMemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
                raise OutOfMemoryError(
                    "fit ran out of memory, and the weights are those of the last finished step. Call it again with "
                    f"smaller batches, and maybe the config's accumulation_steps= or remat=True. The cause: {error}"
                ) from error
            raise

    def validate(self, losses: Losses, batch: Feeds, watch: Watch | None) -> Any:
        """The losses on one batch, with no update."""
        runtime, fed = self.runtime, self._resolve(losses, batch)
        if watch is not None:
            return sum_losses(losses, watched_output(runtime, losses, fed, watch, commit=False), np)
        call = runtime.bind(runtime.plan(losses, fed), fed, runtime.options_for())
        return runtime.run(_with_own_feeds(call), validation_step, commit=False)

    def regularization_score(self, config: TrainingConfig, losses: Losses) -> float:
        runtime = self.runtime
        with runtime.lock:
            optimizer = Optimizer(config._step_options, runtime.graph, plan := runtime.plan(losses))
            arguments = runtime.weights.on_device(optimizer.variables), self._status(config)

            def score(weights: list[Any], status: Any) -> Any:
                params = dict(zip(optimizer.names, weights, strict=True))
                return optimizer.with_scores(jnp.zeros(0), params, Counters(*status[:2])).sum()

            key = ("score", plan, optimizer.options, options := runtime.options_for(target=None))
            found = runtime.cache.find(key) or runtime.cache.add(key, compile_function(score, arguments, options))
            return float(found(*arguments))

    def check_pending(self, config: TrainingConfig, *, replay: bool = True) -> None:
        """Wait for the last step, and roll back the count of skipped steps. Replaying those raises, or trains."""
        skipped, progress = self._skipped(), self.progress
        if self._pending:
            last = self._pending[-1]
            self.had_gradient.update(compress(last.bound.state.optimizer.variables, np.asarray(last.status)[3:]))
        self._pending.clear()
        if not skipped:
            return
        config.iteration_count = skipped[0].iteration
        recorded = [] if progress is None else progress.rewind(self.steps(config))
        for position, each in enumerate(skipped if replay else ()):
            values = self.watched_step(config, each.bound.call.plan.outputs, each.batch(), UNWATCHED)
            if progress is not None and position < len(recorded):
                recorded[position]._values = values
                progress.losses.add(recorded[position])

    def position(self, config: TrainingConfig) -> tuple[Counters, EpochProgress | None]:
        """The counters, and the progress within an epoch, that match the weights: skipped steps are not in them."""
        skipped, progress = self._skipped(), self.progress and self.progress.copy()
        iteration = skipped[0].iteration if skipped else config.iteration_count
        if progress is not None:
            progress.rewind(self.earlier.iteration + iteration)
            if progress.finished:  # only its listeners have yet to return
                return Counters(iteration, config.epoch_count + 1), None
        return Counters(iteration, config.epoch_count), progress

    def steps(self, config: TrainingConfig) -> int:
        """The batches that the graph has trained on, under any config."""
        return self.earlier.iteration + config.iteration_count

    def epochs(self, config: TrainingConfig) -> int:
        return self.earlier.epoch + config.epoch_count

    def change_config(self, old: TrainingConfig | None, new: TrainingConfig | None) -> None:
        """Carry the total counts over, so that the new config does not replay the old one's random numbers."""
        done = self.earlier if old is None else Counters(self.steps(old), self.epochs(old))
        own = (0, 0) if new is None else (new.iteration_count, new.epoch_count)
        self.earlier, self._bound = Counters(max(done.iteration - own[0], 0), max(done.epoch - own[1], 0)), None

    def snapshot(self) -> Snapshot:
        """All updater state, on the host. Its arrays may be views or `Streamed`, which the next step invalidates."""
        kept = self._inactive if self.state is None else self.state.merged_into(self._inactive)
        return kept.without_masters(self.runtime.weights.overwritten)

    def set_state(self, state: Snapshot) -> None:
        """Replace all updater state, with one that matches the weights as they are now."""
        self.state, self._inactive, self._bound = None, state, None
        self.runtime.weights.overwritten.clear()

    def _resolve(self, losses: Losses, batch: Feeds) -> dict[Value, Any]:
        if SAMPLE_WEIGHTS not in batch:
            return self._read_feeds(batch)
        fed = self._read_feeds({name: data for name, data in batch.items() if name != SAMPLE_WEIGHTS})
        needed = self.runtime.plan(losses, fed).placeholders
        return fed | {value: batch[SAMPLE_WEIGHTS] for value in needed if value.name == SAMPLE_WEIGHTS}

    def _stamp(self, config: TrainingConfig, losses: Losses) -> tuple[Any, ...]:
        runtime = self.runtime
        return (
            runtime.weights.writes,
            runtime.graph.revision,
            runtime.options,
            _JAX_PRECISION.value,
            config._step_options,
            losses,
            self.check_finite,
        )

    def _bound_step(
        self, config: TrainingConfig, losses: Losses, batch: Feeds, copy: bool
    ) -> tuple[_BoundStep, Executable, list[Any]]:
        """The step for a batch, its executable, which the caller must hold while it runs, and the batch's feeds."""
        bound, last = self._bound, self._pending[-1] if self._pending else None
        if (
            bound is not None
            and bound.stamp == self._stamp(config, losses)
            and (last is None or (last.iteration + 1, last.epoch) == (config.iteration_count, config.epoch_count))
            and (executable := bound.executable()) is not None
            and self.runtime.cache.touch(executable)
            and (feeds := bound.feeds_from(batch, self.runtime, self.steps(config), copy)) is not None
        ):
            return bound, executable, feeds
        self.check_pending(config)  # while the graph is still as those steps found it
        return self._bind(config, losses, batch)

    def _bind(self, config: TrainingConfig, losses: Losses, batch: Feeds) -> tuple[_BoundStep, Executable, list[Any]]:
        state, call, programs = self._prepare(config, losses, batch, UNWATCHED)
        plan, (weights, donated) = call.plan, self._arguments(programs.frozen, state)
        arguments = (
            weights,
            donated,
            self.runtime.weights.feeds(plan, call.feeds),
            self._status(config, len(donated[0])),
        )
        executable = self._executable(call, programs, programs.step, arguments, donated, donate=True)
        feeds = {value: call.feeds[value] for value in plan.feeds}
        reusable = not (call.fixed or plan.unbounded) and all(
            value.kind is VariableType.PLACEHOLDER and value.name in batch and isinstance(x, np.ndarray | jax.Array)
            for value, x in feeds.items()
            if value is not KEY
        )
        self._bound = _BoundStep(
            self._stamp(config, losses),
            weakref.ref(executable),
            StatefulExecutable(cast(Executable, weakref.proxy(executable)), weights, donated),
            state,
            call,
            programs.frozen,
            keys=[*batch] if reusable else None,
            types=[(value, value.type.dtype, x.shape) for value, x in feeds.items()] if reusable else [],
            small=reusable and sum(x.nbytes for x in (*weights, *donated[0], *feeds.values())) <= _SMALL_BYTES,
        )
        return self._bound, executable, list(feeds.values())

    def _prepare(
        self, config: TrainingConfig, losses: Losses, batch: Feeds, watch: Watch
    ) -> tuple[UpdaterState, Call, StepPrograms]:
        runtime, fed = self.runtime, self._resolve(losses, batch)
        state = self._state_for(runtime.plan(losses, fed), config)
        optimizer, trained = state.optimizer, set(state.optimizer.variables)
        probed = tuple(value for value in watch.gradients if value not in trained)
        plan = runtime.plan((*losses, *watch.activations, *probed), fed)
        options = runtime.options_for(training=True, reverse=True, **optimizer.compile_options)
        call = _with_own_feeds(runtime.bind(plan, fed, options, key_data(runtime.seed, "training", self.steps(config))))
        guarded, platform = self.check_finite is not False, runtime.weights.platform
        return (
            state,
            call,
            StepPrograms(plan, call.program(), optimizer, state.packing, guarded, platform, probed, state.layout),
        )

    def _state_for(self, plan: Plan, config: TrainingConfig) -> UpdaterState:
        """The updater's state, rebuilt if the config, the graph or the devices have changed since the last step."""
        runtime, state, options = self.runtime, self.state, config._step_options
        if (
            state is not None
            and (state.optimizer.plan, state.config, state.optimizer.options) == (plan, config, options)
            and state.layout == runtime.weights.layout
            and runtime.weights.overwritten.isdisjoint(state.optimizer.members.get(MASTER, {}).values())
        ):
            return state
        optimizer = Optimizer(options, runtime.graph, plan)
        self.set_state(self.snapshot().copy() if state and state.layout else self.snapshot())
        del state  # so that the device need not hold two states, and the old config can be collected
        self.state, self._inactive = UpdaterState.start(runtime, optimizer, config, self._inactive)
        return self.state

    def _watched_gradients(
        self, state: UpdaterState, call: Call, programs: StepPrograms, watch: Watch
    ) -> tuple[Any, Tree, list[Update], bool]:
        """The losses, the variables' gradients, what the run assigns, and whether the first two are finite."""
        runtime, losses, variables = self.runtime, state.optimizer.losses, state.optimizer.variables
        if watch.op_by_op:
            ops = OpByOp(runtime, call, watch.observe, (*variables, *programs.probed))
            outputs, effects = ops.forward()
            values = sum_losses(losses, list(map(to_host, outputs[: len(losses)])), np)
            watch.report_activations(outputs[len(losses) :])
            by_value = _op_by_op_gradients(ops, state.optimizer, programs.probed)
            grads = {value.name: by_value[value] for value in variables}
            finite = all_finite_on_host((values, grads))
        else:
            arguments = *self._arguments(programs.frozen, state), runtime.weights.feeds(call.plan, call.feeds)
            backward = self._executable(call, programs, programs.backward, arguments)
            (values, grads, probes, activations, effects), flag = backward(*arguments)
            finite = bool(flag)  # this raises if the program failed, before its results can reach the weights
            verify(effects.checks, call.feeds)
            watch.report_activations(activations)
            by_value = {v: grads[v.name] for v in variables} | dict(zip(programs.probed, probes, strict=True))
        watch.report_gradients(by_value, variables)
        self.had_gradient.update([v for v in variables if v not in self.had_gradient and to_host(by_value[v]).any()])
        return values, grads, effects.updates, finite

    def _executable(
        self,
        call: Call,
        programs: StepPrograms,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        like: Any = None,
        *,
        donate: bool = False,
    ) -> Executable:
        """One of `programs`, from the runtime's cache. On a mesh, its first result is sharded as `like` is."""
        runtime = self.runtime

        def compile_() -> Executable:
            layout, shardings = runtime.weights.layout, None
            if layout is not None and like is not None:
                rest: Any = layout.sharding(None)
                if function == programs.compute_updates:
                    rest = {value.name: layout.sharding(value) for value in programs.optimizer.variables}, rest, rest
                shardings = jax.tree.map(lambda x: x.sharding, like), rest
            weights, donated = Weights(programs.frozen, runtime.derived), (1,) if donate else ()
            keeps = function == programs.step and not call.options.remat
            compiled = compile_function(
                function,
                arguments,
                call.options,
                weights,
                donate=donated,
                out_shardings=shardings,
                keep_memory=keeps,
                check_room=programs.platform == "cpu",
            )
            return replace(compiled, feed_checks=programs.feed_checks, needs_backup=donate)

        optimizer, guarded = programs.optimizer, programs.check_finite and function == programs.step
        purpose = function.__name__, optimizer.options, optimizer.losses, programs.packing.key, programs.probed, guarded
        return runtime.cached(call, purpose, compile_)

    def _arguments(self, frozen: list[Value], state: UpdaterState) -> tuple[list[Any], State]:
        store = self.runtime.weights
        return store.on_device(frozen), (store.on_device(state.optimizer.variables), state.buffers)

    def _store(self, state: UpdaterState, new: State) -> None:
        weights, state.buffers = new
        self.runtime.graph.arrays.update(zip(state.optimizer.variables, weights))  # noqa: B905 (`strict` is slow)

    def _status(self, config: TrainingConfig, flags: int = 0) -> Any:
        status = np.array([config.iteration_count, config.epoch_count, True, *[False] * flags], np.int32)
        layout = self.runtime.weights.layout
        return status if layout is None else layout.place(status)

    def _skipped(self) -> list[_Pending]:
        if not self._pending or _is_healthy(self._pending[-1]):
            return []
        return [each for each in self._pending if not _is_healthy(each)]


def _op_by_op_gradients(ops: OpByOp, optimizer: Optimizer, probed: Sequence[Value]) -> dict[Value, Any]:
    found, variables = dict[Value, Any](), dict(zip(optimizer.names, optimizer.variables, strict=True))
    for objective in optimizer.objectives:
        seeds = dict.fromkeys(optimizer.losses[position] for position in objective.losses)
        own = ops.backward(seeds, retain=objective is not optimizer.objectives[-1])
        found |= {variables[name]: own[variables[name]] for name in objective.names}
        with jax.enable_x64(True):
            found |= {value: found[value] + own[value] if value in found else own[value] for value in probed}
    return found


def _is_healthy(step: _Pending) -> bool:
    return bool(np.asarray(step.status)[2])


def _with_own_feeds(call: Call) -> Call:
    return call._replace(feeds={value: own_copy(feed) for value, feed in call.feeds.items()})
