"""The interpreter: it traces a plan's steps into JAX, one op at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdjax.ir.errors import GraphError
from sdjax.ir.graph import Node, Value
from sdjax.lowering.checks import Check
from sdjax.lowering.effects import Effects, Update
from sdjax.lowering.plan import KEY, Plan
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.problems import Problem
from sdjax.ops.promotion import Weak


class Mode(NamedTuple):
    precision: str | None  # of matrix products and convolutions; None is JAX's setting
    training: bool = False


def evaluate(
    plan: Plan,
    arguments: Mapping[Value, Any],
    fixed: Mapping[Value, Any],
    mode: Mode,
    nudges: Mapping[Value, jax.Array] | None = None,
) -> tuple[list[jax.Array], Effects]:
    nudges = nudges or {}
    host, device = {**plan.baked, **fixed}, {**plan.baked, **arguments}
    device.update({value: _array(device[value]) + nudges[value] for value in nudges if value in device})
    fed = {id(arguments[value]): value for value in plan.feeds}
    effects = Effects([], [])
    precision = mode.precision or jax.config.jax_default_matmul_precision
    with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
        for node, on_host, from_host in plan.steps:
            operands = [(host if known else device)[v] for v, known in zip(node.inputs, from_host, strict=True)]
            context = Context(on_host, mode.training)
            if OPS[node.op].random:
                context.key = jax.random.fold_in(
                    jax.random.wrap_key_data(device[KEY], impl="threefry2x32"), node.serial
                )
            try:
                results = apply(OPS[node.op], node.params, node.attrs, operands, context)
            except Problem as problem:
                raise problem.explain(node, [operand.shape for operand in operands]) from problem.__cause__
            effects.checks.extend(Check.of(each, node, fed.get(id(each.values))) for each in context.requirements)
            effects.updates.extend(_update(node, name, array) for name, array in context.assignments.items())
            for value, result in zip(node.outputs, results, strict=True):
                if on_host:
                    host[value] = result
                else:
                    device[value] = result + nudges[value] if value in nudges else result
    return [_array(device[value]) for value in plan.outputs], effects


def _update(node: Node, parameter: str, array: jax.Array) -> Update:
    value = node.inputs[node.params.index(parameter)]
    if not value.stored or value.inline or array.shape != value.type.shape:
        raise GraphError(
            f"{node!r} must store an array of the shape {array.shape} in its {parameter}, so {value.name!r} must be "
            f"a constant or a variable of that shape.\n  {node.origin}"
        )
    # A copy, since two stored tensors must not share a buffer that a training step donates.
    return Update(jnp.array(jax.lax.stop_gradient(array), jax.dtypes.canonicalize_dtype(value.type.dtype)), value)


def _array(result: Any) -> jax.Array:
    """A result as a JAX array, also where it is a baked constant."""
    return jnp.asarray(result.array if isinstance(result, Weak) else result)
