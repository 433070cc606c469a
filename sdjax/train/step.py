"""One training step as one jitted function, which takes over the memory of the weights it replaces."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sdjax.ir.errors import GraphError, listing
from sdjax.ir.graph import Value, VariableType
from sdjax.lowering.checks import Check, verify
from sdjax.lowering.gradients import float_dtype
from sdjax.lowering.plan import Plan
from sdjax.lowering.runtime import Inputs, Runtime, program
from sdjax.train.config import TrainingConfig
from sdjax.train.interrupts import InterruptGuard
from sdjax.train.state import UpdaterState


class _Compiled(NamedTuple):
    step: Any
    feed_checks: list[Check]


class Trainer:
    """Takes steps on a graph. After each, the graph holds the new weights."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.guard = InterruptGuard()
        self.state: UpdaterState | None = None
        self._plan: Plan | None = None
        self._frozen: list[Value] = []

    def step(self, config: TrainingConfig, losses: tuple[Value, ...], fed: Mapping[Value, Any]) -> jax.Array:
        """Update the weights on one batch, and return its losses without waiting for them."""
        runtime = self.runtime
        plan = runtime.plan(losses)
        inputs = runtime.inputs(plan, fed)
        feeds = own_feeds(plan, inputs)
        with runtime.lock, runtime.scope(plan):
            state = self._state_for(plan, config.updater)
            arguments = runtime.weights(state.variables), state.leaves, runtime.weights(self._frozen), feeds
            compiled = runtime.executables.find(
                plan, state.identity, *inputs, lambda: self._compile(plan, inputs, state, arguments)
            )
            verify(compiled.feed_checks, inputs.feeds)
            with self.guard:
                params, state.leaves, values, checks = compiled.step(*arguments)
                runtime.graph.arrays.update(zip(state.variables, params, strict=True))
                verify(checks, inputs.feeds)  # if one fails, the step has returned the weights unchanged
                config.iteration_count += 1
        return values

    def measure(self, losses: tuple[Value, ...], fed: Mapping[Value, Any]) -> jax.Array:
        """The losses on one batch, with no update."""
        plan = self.runtime.plan(losses)
        inputs = self.runtime.inputs(plan, fed)
        inputs.feeds.update(zip(plan.feeds, own_feeds(plan, inputs), strict=True))

        def make() -> Any:
            forward = program(plan, inputs.fixed, self.runtime.precision)

            def summed(weights: list[Any], feeds: list[Any]) -> Any:
                results, checks = forward(weights, feeds)
                return _sums(losses, results), checks

            return summed

        return self.runtime.execute(plan, inputs, "losses", make)

    def _state_for(self, plan: Plan, updater: Any) -> UpdaterState:
        """The updater's state, made anew if the updater or the graph has changed since the last step."""
        if self.state is None or self.state.updater is not updater or plan is not self._plan:
            trained = set(plan.weights)
            variables = [v for v in self.runtime.graph.of_kind(VariableType.VARIABLE) if v in trained]
            if not variables:
                raise GraphError(
                    f"nothing to train: no variable takes part in {listing(loss.name for loss in plan.outputs)}. "
                    "Make some with sd.var or sd.convert_to_variables."
                )
            self.state = UpdaterState.start(self.runtime, updater, variables, self.state)
            self._plan, self._frozen = plan, [v for v in plan.weights if v.kind is VariableType.CONSTANT]
        return self.state

    def _compile(self, plan: Plan, inputs: Inputs, state: UpdaterState, arguments: Any) -> _Compiled:
        forward = program(plan, inputs.fixed, self.runtime.precision)
        variables, frozen, names, structure = state.variables, self._frozen, state.names, state.structure
        updater = optax.with_extra_args_support(state.updater)
        feed_checks: list[Check] = []

        def step(weights: list[Any], leaves: list[Any], constants: list[Any], feeds: list[Any]) -> Any:
            def objective(params: dict[str, Any]) -> Any:
                stored = dict(zip((*variables, *frozen), (*(params[n] for n in names), *constants), strict=True))
                results, checks = forward([stored[value] for value in plan.weights], feeds)
                values = _sums(plan.outputs, results)
                return values.sum(), (values, checks)

            params = dict(zip(names, weights, strict=True))
            (total, (values, checks)), grads = jax.value_and_grad(objective, has_aux=True)(params)

            def update() -> Any:
                # Line searches and plateau schedules ask for the extra arguments; other updaters ignore them.
                extra = {"value": total, "grad": grads, "value_fn": lambda params: objective(params)[0]}
                updates, new_state = updater.update(grads, structure.unflatten(leaves), params, **extra)
                new_params = optax.apply_updates(params, updates)
                # A 64-bit schedule must not widen the state: it could not be donated, and would compile again.
                pairs = zip(jax.tree.leaves(new_state), leaves, strict=True)
                return [new_params[name] for name in names], [jnp.asarray(new, old.dtype) for new, old in pairs]

            feed_checks[:] = [check for check in checks if check.feed is not None]
            computed = [check for check in checks if check.feed is None]
            if not computed:
                return *update(), values, computed
            valid = jnp.stack([check.holds() for check in computed]).all()
            return *jax.lax.cond(valid, update, lambda: (weights, leaves)), values, computed

        jitted = jax.jit(step, donate_argnums=(0, 1))
        jitted.trace(*arguments)  # finds the feeds to check before the first step; the call reuses the trace
        return _Compiled(jitted, feed_checks)


def own_feeds(plan: Plan, inputs: Inputs) -> list[Any]:
    """Copies of the feeds: a step runs while the data source refills the buffer that it fed."""
    feeds = [inputs.feeds[value] for value in plan.feeds]
    return [feed.copy() if type(feed) is np.ndarray else feed for feed in feeds]


def _sums(losses: Sequence[Value], results: Sequence[jax.Array]) -> jax.Array:
    """Each loss summed over its elements, in float32 or wider."""
    wide = any(float_dtype(loss, result) == np.float64 for loss, result in zip(losses, results, strict=True))
    return jnp.stack([result.astype(np.float64 if wide else np.float32).sum() for result in results])
