"""Taking steps on a graph, with as little Python between them as a hand-written loop has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sdjax.ir.errors import GraphError, listing
from sdjax.ir.graph import Value, VariableType
from sdjax.lowering.checks import verify
from sdjax.lowering.feeds import prepare
from sdjax.lowering.keys import key_data
from sdjax.lowering.plan import Plan
from sdjax.lowering.runtime import Runtime, program
from sdjax.ops.context import offender
from sdjax.train.config import TrainingConfig
from sdjax.train.interrupts import InterruptGuard
from sdjax.train.state import UpdaterState
from sdjax.train.step import Step, compile_step, frozen_weights, summing

Batch = Mapping[str, Any]


@dataclass(slots=True)
class _Ready:
    """All that was looked up for one step, kept for as long as the next batch and the graph look the same."""

    stamp: tuple[Any, ...]
    plan: Plan
    step: Step
    state: UpdaterState
    weights: list[Any]
    frozen: list[Any]
    keys: tuple[str, ...]
    expected: list[tuple[Value, tuple[int, ...]]]  # each feed's placeholder and shape
    ranges: list[tuple[int, int, int]]  # a feed's position, and the bounds on its elements

    def feeds_from(self, batch: Batch) -> list[Any] | None:
        """The step's feeds, or None if this batch is not like the last."""
        if tuple(batch) != self.keys or self.plan.fixed or self.plan.random or self.plan.unbounded:
            return None
        feeds = []
        for value, shape in self.expected:
            data = batch[value.name]
            if type(data) is not np.ndarray or data.shape != shape:
                return None
            feeds.append(
                data.copy() if data.dtype is value.type.dtype else _own(prepare(value, value.type, data, "the feed"))
            )
        return feeds


class Trainer:
    """After each of its steps, the graph holds the new weights."""

    def __init__(self, runtime: Runtime, resolve: Callable[[Batch], dict[Value, Any]]) -> None:
        self.runtime, self._resolve = runtime, resolve
        self.guard = InterruptGuard()
        self.state: UpdaterState | None = None
        self._ready: _Ready | None = None

    def step(self, config: TrainingConfig, losses: tuple[Value, ...], batch: Batch) -> jax.Array:
        """Update the weights on one batch, and return its losses without waiting for them."""
        runtime, ready = self.runtime, self._ready
        with runtime.lock:
            stamp = (runtime.graph.revision, runtime.writes, id(config.updater), losses)
            if ready is None or ready.stamp != stamp or (feeds := ready.feeds_from(batch)) is None:
                ready, feeds = self._prepare(stamp, config, losses, batch)
            for position, low, high in ready.ranges:
                if offender(np.asarray(feeds[position]), low, high) is not None:
                    verify(ready.step.feed_checks, dict(zip(ready.plan.feeds, feeds, strict=True)))
            state = ready.state
            with self.guard:
                ready.weights, state.buffers, values, effects = ready.step.run(
                    ready.weights, state.buffers, ready.frozen, feeds
                )
                runtime.graph.arrays.update(zip(state.variables, ready.weights))  # noqa: B905
                if effects is not None:
                    runtime.commit(effects, {})
                vars(config)["iteration_count"] += 1  # past the checks that are meant for users
        return values

    def measure(self, losses: tuple[Value, ...], batch: Batch) -> jax.Array:
        """The losses on one batch, with no update."""
        runtime = self.runtime
        plan = runtime.plan(losses)
        mode = runtime.mode()
        inputs = runtime.inputs(plan, self._resolve(batch), mode)
        mode = runtime.counted(plan, inputs, mode)
        inputs.feeds.update({value: _own(feed) for value, feed in inputs.feeds.items()})
        return runtime.execute(
            plan, inputs, ("losses", mode), lambda: summing(plan, program(plan, inputs.fixed, mode)), commit=False
        )

    def _prepare(
        self, stamp: tuple[Any, ...], config: TrainingConfig, losses: tuple[Value, ...], batch: Batch
    ) -> tuple[_Ready, list[Any]]:
        runtime = self.runtime
        plan = runtime.plan(losses)
        mode = runtime.mode(training=True)
        key = key_data(runtime.seed, "training", config.iteration_count)
        inputs = runtime.inputs(plan, self._resolve(batch), mode, key)
        mode = runtime.counted(plan, inputs, mode._replace(reverse=True))
        feeds = [_own(inputs.feeds[value]) for value in plan.feeds]
        with runtime.scope(plan):
            state = self._state_for(plan, config.updater)
            weights, frozen = runtime.weights(state.variables), runtime.weights(frozen_weights(plan))

            def make() -> Step:
                forward = program(plan, inputs.fixed, mode)
                return compile_step(plan, forward, state, (weights, state.buffers, frozen, feeds))

            step = runtime.executables.find(plan, (state.identity, mode), *inputs, make)
        expected = [(value, feed.shape) for value, feed in zip(plan.feeds, feeds, strict=True)]
        ranges = [(plan.feeds.index(check.feed), *check.bounds[:2]) for check in step.feed_checks]
        self.state = state
        self._ready = _Ready(stamp, plan, step, state, weights, frozen, tuple(batch), expected, ranges)
        return self._ready, feeds

    def _state_for(self, plan: Plan, updater: Any) -> UpdaterState:
        """The updater's state, looked at again if the updater or the graph has changed since the last step."""
        if self._ready is not None and self._ready.plan is plan and self._ready.state.updater is updater:
            return self._ready.state
        trained = set(plan.weights)
        variables = [value for value in self.runtime.graph.of_kind(VariableType.VARIABLE) if value in trained]
        if not variables:
            raise GraphError(
                f"nothing to train: no variable takes part in {listing(loss.name for loss in plan.outputs)}. "
                "Make some with sd.var or sd.convert_to_variables."
            )
        return UpdaterState.start(self.runtime, updater, variables, self.state)


def _own(feed: Any) -> Any:
    """A copy: a step is still running when the data source refills the buffer that it fed."""
    return feed.copy() if type(feed) is np.ndarray else feed
