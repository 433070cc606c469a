"""One training step as one jitted function, which takes over the memory of the weights it replaces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sdjax.ir.graph import Value, VariableType
from sdjax.lowering.checks import Check, float_dtype
from sdjax.lowering.plan import Plan
from sdjax.train.state import UpdaterState


class Step(NamedTuple):
    """`run(weights, updater buffers, frozen weights, feeds) -> (weights, updater buffers, losses, effects)`.

    Where a check on computed indices fails, it returns the weights and the buffers unchanged. The effects
    are None if there are none.
    """

    run: Any
    feed_checks: list[Check]  # for the host to make before it calls `run`


def frozen_weights(plan: Plan) -> list[Value]:
    return [value for value in plan.weights if value.kind is VariableType.CONSTANT]


def compile_step(plan: Plan, forward: Callable[..., Any], state: UpdaterState, arguments: Sequence[Any]) -> Step:
    """The step that minimises the outputs of `plan`, for arguments like these."""
    variables, frozen, names, structure = state.variables, frozen_weights(plan), state.names, state.structure
    packing = state.packing
    updater = optax.with_extra_args_support(state.updater)
    feed_checks: list[Check] = []

    def step(weights: list[Any], buffers: list[Any], constants: list[Any], feeds: list[Any]) -> Any:
        def objective(params: dict[str, Any]) -> Any:
            stored = dict(zip((*variables, *frozen), (*(params[n] for n in names), *constants), strict=True))
            results, effects = forward([stored[value] for value in plan.weights], feeds)
            values = _sums(plan.outputs, results)
            return values.sum(), (values, effects)

        params = dict(zip(names, weights, strict=True))
        (total, (values, effects)), grads = jax.value_and_grad(objective, has_aux=True)(params)

        def update() -> Any:
            leaves = packing.unpack(buffers)
            # Line searches and plateau schedules ask for the extra arguments; other updaters ignore them.
            extra = {"value": total, "grad": grads, "value_fn": lambda params: objective(params)[0]}
            with jax.numpy_dtype_promotion("standard"):  # which optax is written for
                updates, new_state = updater.update(grads, structure.unflatten(leaves), params, **extra)
                new_params = optax.apply_updates(params, updates)
            # A 64-bit schedule must not widen the state: it could not be donated, and would compile again.
            pairs = zip(jax.tree.leaves(new_state), leaves, strict=True)
            return [new_params[name] for name in names], packing.pack(
                [jnp.asarray(new, old.dtype) for new, old in pairs], jnp
            )

        feed_checks[:] = [check for check in effects.checks if check.feed is not None]
        computed = [check for check in effects.checks if check.feed is None]
        rest = effects._replace(checks=computed) if computed or effects.updates else None
        if not computed:
            return *update(), values, rest
        valid = jnp.stack([check.holds() for check in computed]).all()
        return *jax.lax.cond(valid, update, lambda: (weights, buffers)), values, rest

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    if any(leaf.dtype.itemsize > 4 for leaf in jax.tree.leaves(arguments)):
        return Step(functools.partial(_call_in_64_bits, compiled), feed_checks)
    return Step(compiled, feed_checks)  # with no argument that JAX might narrow, the call needs no scope


def _call_in_64_bits(compiled: Any, *arguments: Any) -> Any:
    with jax.enable_x64(True):
        return compiled(*arguments)


def summing(plan: Plan, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, giving the losses as a step does."""

    def losses(weights: list[Any], feeds: list[Any]) -> Any:
        results, effects = forward(weights, feeds)
        return _sums(plan.outputs, results), effects

    return losses


def _sums(losses: Sequence[Value], results: Sequence[jax.Array]) -> jax.Array:
    """Each loss summed over its elements, in float32 or wider."""
    wide = any(float_dtype(loss, result) == np.float64 for loss, result in zip(losses, results, strict=True))
    return jnp.stack([result.astype(np.float64 if wide else np.float32).sum() for result in results])
