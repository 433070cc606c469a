"""Taking steps on a graph, with as little Python between them as a hand-written loop has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.ir.dtypes import BFLOAT16
from sdjax.ir.errors import NonFiniteError
from sdjax.ir.graph import Value, VariableType
from sdjax.lowering.checks import verify
from sdjax.lowering.compiling import Jitted
from sdjax.lowering.effects import Effects, Update
from sdjax.lowering.feeds import prepare
from sdjax.lowering.frame import Mode
from sdjax.lowering.keys import key_data
from sdjax.lowering.plan import KEY, Plan
from sdjax.lowering.runtime import Inputs, Runtime, program
from sdjax.lowering.sharding import to_host
from sdjax.lowering.stepwise import Stepwise
from sdjax.ops.context import offender
from sdjax.train.config import TrainingConfig
from sdjax.train.health import Replay, is_finite
from sdjax.train.interrupts import InterruptGuard
from sdjax.train.progress import Progress
from sdjax.train.recipe import Clock, Optimizer, Recipe
from sdjax.train.state import Snapshot, UpdaterState
from sdjax.train.step import Step, Stepper, differentiating, frozen_weights, summing, sums
from sdjax.train.watching import Watch, watched_output

_HEALTHY = np.array(True)

Batch = Mapping[str, Any]
Losses = tuple[Value, ...]


@dataclass(slots=True)
class _Ready:
    """All that was looked up for one step, kept for as long as the next batch and the graph look the same."""

    stamp: tuple[Any, ...]
    plan: Plan
    step: Step
    state: UpdaterState
    weights: list[Any]
    frozen: list[Any]
    keys: tuple[str, ...] | None  # of the batches that it serves; None if each must be looked at afresh
    expected: list[tuple[Value, tuple[int, ...]]]  # each feed's placeholder and shape
    replay: Replay  # of the first batch that it served
    ranges: list[tuple[int, int, int]]  # a feed's position, and the bounds on its elements

    def feeds_from(self, batch: Batch, runtime: Runtime, iteration: int) -> list[Any] | None:
        """The step's feeds, or None if this batch is not like the last."""
        if tuple(batch) != self.keys:
            return None
        feeds = []
        for value, shape in self.expected:
            data = key_data(runtime.seed, "training", iteration) if value is KEY else batch[value.name]
            if type(data) is not np.ndarray or data.dtype is not value.type.dtype:
                data = runtime._reachable(value, prepare(value, value.type, data, "the feed"))
            if data.shape != shape:
                return None
            feeds.append(data.copy() if type(data) is np.ndarray else data)
        return feeds


class _Taken(NamedTuple):
    """A step whose health the host has yet to read."""

    healthy: jax.Array
    iteration: int
    replay: Replay
    feeds: list[Any]


class Trainer:
    """After each of its steps, the graph holds the new weights."""

    def __init__(self, runtime: Runtime, resolve: Callable[[Batch], dict[Value, Any]]) -> None:
        self.runtime, self._resolve = runtime, resolve
        self.guard = InterruptGuard()
        self.state: UpdaterState | Snapshot | None = None
        self.progress: Progress | None = None  # of an epoch that is under way or was broken off
        self._checked: Plan | None = None  # what the state is known to suit
        self._ready: _Ready | None = None
        self.check_finite = False
        self._unjudged: _Taken | None = None

    @property
    def score_names(self) -> tuple[str, ...]:
        """What the last step reported after its losses."""
        assert isinstance(self.state, UpdaterState)
        return self.state.optimizer.score_names

    @property
    def _health_at_first(self) -> Any:
        return _HEALTHY if self.check_finite else None

    def snapshot(self) -> Snapshot | None:
        return self.state.snapshot() if isinstance(self.state, UpdaterState) else self.state

    def set_state(self, state: Snapshot | None) -> None:
        self.state, self._ready = state, None

    def regularization_score(self, config: TrainingConfig, losses: Losses) -> float:
        optimizer = Optimizer(config._recipe, self.runtime.graph, self.runtime.plan(losses))
        params = dict(zip(optimizer.names, self.runtime.weights(optimizer.variables), strict=True))
        return float(
            optimizer.reported(jax.numpy.zeros(0), params, Clock(config.iteration_count, config.epoch_count)).sum()
        )

    def step(self, config: TrainingConfig, losses: Losses, batch: Batch) -> jax.Array:
        """Update the weights on one batch, and return its losses without waiting for them."""
        runtime, ready, iteration = self.runtime, self._ready, config.iteration_count
        with runtime.lock:
            stamp = (runtime.writes, runtime.graph.revision, config._recipe, losses, self.check_finite)
            if ready is None or ready.stamp != stamp or (feeds := ready.feeds_from(batch, runtime, iteration)) is None:
                self.judge(config)  # while the graph is still as that step found it
                ready, feeds = self._prepare(stamp, config, losses, batch)
            for position, low, high in ready.ranges:
                if offender(np.asarray(feeds[position]), low, high) is not None:
                    verify(ready.step.feed_checks, dict(zip(ready.plan.feeds, feeds, strict=True)))
            placed = feeds
            if runtime.layout is not None:
                placed = runtime.feeds(ready.plan, dict(zip(ready.plan.feeds, feeds, strict=True)))
            state, before = ready.state, self._unjudged
            with self.guard:
                ready.weights, state.buffers, values, effects, healthy = ready.step.run(
                    ready.weights,
                    state.buffers,
                    ready.frozen,
                    placed,
                    _clock(config),
                    before.healthy if before else self._health_at_first,
                )
                runtime.graph.arrays.update(zip(state.optimizer.variables, ready.weights))  # noqa: B905
                if before is None or np.asarray(before.healthy):
                    if effects is not None:
                        self._commit(effects)
                        ready.weights, ready.frozen = self._weights(ready.plan, state)
                        ready.stamp = (runtime.writes, *stamp[1:])
                    self._unjudged = None if healthy is None else _Taken(healthy, iteration, ready.replay, feeds)
                    vars(config)["iteration_count"] += 1  # past the checks that are meant for users
                    return values
            self.judge(config, quietly=True)
            raise self._failure(before)

    def judge(self, config: TrainingConfig, *, quietly: bool = False) -> None:
        """Wait for the last step. If it was not finite, take back its count, and unless `quietly` say why."""
        taken, self._unjudged = self._unjudged, None
        if taken is not None and not np.asarray(taken.healthy):
            config.iteration_count, self.progress = taken.iteration, None
            if not quietly:
                raise self._failure(taken)

    def _failure(self, taken: _Taken) -> NonFiniteError:
        replay = taken.replay
        feeds = replay.inputs.feeds | dict(zip(replay.plan.feeds, taken.feeds, strict=True))
        return replay._replace(inputs=replay.inputs._replace(feeds=feeds)).error(self.runtime, taken.iteration)

    def watched_step(self, config: TrainingConfig, losses: Losses, batch: Batch, watch: Watch) -> jax.Array:
        """A step in parts, between which listeners get its arrays. Nothing changes until all have had them."""
        runtime = self.runtime
        with runtime.lock:
            self.judge(config)
            fed = self._resolve(batch)
            state = self._state_for(runtime.plan(losses, fed), config._recipe)
            variables = state.optimizer.variables
            plan = runtime.plan((*losses, *watch.activations, *watch.gradients), fed)
            inputs, mode = self._inputs(plan, config, fed)
            values, grads, assigned = self._watched_gradients(plan, inputs, mode, losses, variables, watch)
            with runtime.scope(plan):
                healthy = not self.check_finite or is_finite((values, grads))
            if not healthy:
                raise Replay(plan, inputs, mode, losses, variables).error(runtime, config.iteration_count)
            stepper = Stepper(plan, len(losses), program(plan, inputs.fixed, mode), state)

            def run(part: Callable[..., Any], like: Sequence[Any], donate: tuple[int, ...], *arguments: Any) -> Any:
                purpose = (part.__name__, state.optimizer.recipe, state.layout, mode, len(losses))
                with runtime.scope(plan):
                    jitted = runtime.executables.find(
                        plan, purpose, *inputs, lambda: Jitted(part, **stepper.placing(like, donate))
                    )
                    return jitted(*arguments)

            weights, frozen = self._weights(plan, state)
            by_name = dict(zip(state.optimizer.names, grads, strict=True))
            arguments = (
                weights,
                state.buffers,
                frozen,
                runtime.feeds(plan, inputs.feeds),
                _clock(config),
                values,
                by_name,
            )
            if watch.wants_updates:
                updates, buffers, values, due = run(stepper.propose, (None, state.buffers, None, None), (), *arguments)
                for name, value in zip(by_name, variables, strict=True) if due else ():
                    updates[name] = watch.give_update(value, updates[name])
                weights = runtime.weights(variables)  # a listener may have set some
            self._ready = None
            with self.guard:
                if watch.wants_updates:
                    (weights,), state.buffers = run(stepper.apply, (weights,), (0,), weights, updates), buffers
                else:
                    weights, state.buffers, values = run(stepper.finish, (*arguments[:2], None), (0, 1), *arguments)
                runtime.graph.arrays.update(zip(variables, weights, strict=True))
                self._commit(Effects([], assigned))
                config.iteration_count += 1
        return values

    def _watched_gradients(
        self, plan: Plan, inputs: Inputs, mode: Mode, losses: Losses, variables: list[Value], watch: Watch
    ) -> tuple[Any, list[Any], list[Update]]:
        """The losses, the variables' gradients, and what the run assigns."""
        count, wrt = len(losses), tuple(dict.fromkeys((*variables, *watch.gradients)))
        if watch.op_by_op:
            ops = Stepwise(self.runtime, plan, inputs, watch.observe, wrt)
            results, effects = ops.forward(mode)
            values, assigned = sums(losses, list(map(to_host, results[:count])), np), effects.updates
            watch.give_activations(results[count:])
            grads = ops.backward(dict.fromkeys(losses))
        else:
            backward = differentiating(plan, count, wrt, program(plan, inputs.fixed, mode))
            purpose = ("backward", mode, count, wrt)
            values, others, found, assigned = self.runtime.execute(plan, inputs, purpose, lambda: backward)
            watch.give_activations(others)
            grads = dict(zip(wrt, found, strict=True))
        watch.give_gradients(grads, variables)
        return values, [grads[value] for value in variables], assigned

    def measure(self, losses: Losses, batch: Batch, watch: Watch | None) -> Any:
        """The losses on one batch, with no update."""
        runtime, fed = self.runtime, self._resolve(batch)
        if watch is not None:
            return sums(losses, watched_output(runtime, losses, fed, watch, commit=False), np)
        plan, mode = runtime.plan(losses, fed), runtime.mode()
        inputs = runtime.inputs(plan, fed, mode)
        mode = runtime.counted(plan, inputs, mode)
        inputs.feeds.update({value: _own(feed) for value, feed in inputs.feeds.items()})
        return runtime.execute(
            plan, inputs, ("losses", mode), lambda: summing(plan, program(plan, inputs.fixed, mode)), commit=False
        )

    def _inputs(self, plan: Plan, config: TrainingConfig, fed: Mapping[Value, Any]) -> tuple[Inputs, Mode]:
        runtime = self.runtime
        mode = runtime.mode(training=True, **mode_options(config._recipe))
        inputs = runtime.inputs(plan, fed, mode, key_data(runtime.seed, "training", config.iteration_count))
        inputs.feeds.update({value: _own(feed) for value, feed in inputs.feeds.items()})
        mode = runtime.counted(plan, inputs, mode._replace(reverse=True))
        return inputs, mode._replace(remat=config.remat)

    def _prepare(
        self, stamp: tuple[Any, ...], config: TrainingConfig, losses: Losses, batch: Batch
    ) -> tuple[_Ready, list[Any]]:
        runtime, fed = self.runtime, self._resolve(batch)
        plan = runtime.plan(losses, fed)
        inputs, mode = self._inputs(plan, config, fed)
        feeds, state = [inputs.feeds[value] for value in plan.feeds], self._state_for(plan, config._recipe)
        with runtime.scope(plan):
            (weights, frozen), guarded = self._weights(plan, state), self.check_finite

            def make() -> Step:
                stepper = Stepper(plan, len(losses), program(plan, inputs.fixed, mode), state)
                placed = runtime.feeds(plan, inputs.feeds)
                return stepper.compile(
                    (weights, state.buffers, frozen, placed, _clock(config), self._health_at_first),
                    guarded,
                    mode.target,
                    runtime.derived,
                )

            step = runtime.executables.find(plan, (config._recipe, state.layout, mode, guarded), *inputs, make)
        plain = not (inputs.fixed or plan.stages or plan.unbounded) and all(
            value is KEY
            or (
                value.kind is VariableType.PLACEHOLDER
                and value.name in batch
                and isinstance(feed, np.ndarray | jax.Array)
            )
            for value, feed in zip(plan.feeds, feeds, strict=True)
        )
        expected = [(value, feed.shape) for value, feed in zip(plan.feeds, feeds, strict=True)] if plain else []
        ranges = [(plan.feeds.index(check.feed), *check.bounds[:2]) for check in step.feed_checks]
        self._ready = _Ready(
            stamp,
            plan,
            step,
            state,
            weights,
            frozen,
            tuple(batch) if plain else None,
            expected,
            Replay(plan, inputs, mode, losses, state.optimizer.variables),
            ranges,
        )
        return self._ready, feeds

    def _weights(self, plan: Plan, state: UpdaterState) -> tuple[list[Any], list[Any]]:
        return self.runtime.weights(state.optimizer.variables), self.runtime.weights(frozen_weights(plan, state))

    def _commit(self, effects: Effects) -> None:
        runtime = self.runtime
        runtime.commit(effects, {})
        if runtime.layout is not None:
            runtime.graph.arrays |= {
                each.value: runtime.layout.place(each.array, each.value) for each in effects.updates
            }

    def _state_for(self, plan: Plan, recipe: Recipe) -> UpdaterState:
        """The updater's state, made again if the config, the graph or the devices have changed since the last step."""
        runtime, state = self.runtime, self.state
        if isinstance(state, UpdaterState) and (self._checked, state.optimizer.recipe, state.layout) == (
            plan,
            recipe,
            runtime.layout,
        ):
            return state
        with runtime.scope(plan):
            state = UpdaterState.start(runtime, Optimizer(recipe, runtime.graph, plan), self.snapshot())
        self.state, self._checked, self._ready = state, plan, None
        return state


def mode_options(recipe: Recipe) -> dict[str, Any]:
    return {"autocast": BFLOAT16 if recipe.mixed_precision else None}


def _clock(config: TrainingConfig) -> Any:
    return np.array((config.iteration_count, config.epoch_count), np.int32)


def _own(feed: Any) -> Any:
    """A copy: a step is still running when the data source refills the buffer that it fed."""
    return feed.copy() if type(feed) is np.ndarray else feed
