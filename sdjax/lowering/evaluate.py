"""The interpreter: it traces a plan's steps into JAX, one op at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sdjax.ir.graph import Value
from sdjax.lowering.checks import Check
from sdjax.lowering.plan import Plan
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.problems import Problem
from sdjax.ops.promotion import Weak


def evaluate(
    plan: Plan,
    arguments: Mapping[Value, Any],
    fixed: Mapping[Value, Any],
    precision: str | None,
    nudges: Mapping[Value, jax.Array] | None = None,
) -> tuple[list[jax.Array], list[Check]]:
    """The plan's outputs, and the checks that their indices must pass.

    Args:
        arguments: The traced weights and feeds.
        fixed: The NumPy arrays that the program is specialised to.
        precision: That of matrix products and convolutions, or None for JAX's setting.
        nudges: Zeros to add to some values, which gives differentiation a handle on any tensor.
    """
    nudges = nudges or {}
    host, device = {**plan.baked, **fixed}, {**plan.baked, **arguments}
    device.update({value: _array(device[value]) + nudges[value] for value in nudges if value in device})
    fed = {id(arguments[value]): value for value in plan.feeds}
    checks = []
    precision = precision or jax.config.jax_default_matmul_precision
    with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
        for node, on_host, from_host in plan.steps:
            operands = [(host if known else device)[v] for v, known in zip(node.inputs, from_host, strict=True)]
            context = Context(on_host)
            try:
                results = apply(OPS[node.op], node.params, node.attrs, operands, context)
            except Problem as problem:
                raise problem.explain(node, [operand.shape for operand in operands]) from problem.__cause__
            checks += [Check.of(each, node, fed.get(id(each.values))) for each in context.requirements]
            for value, result in zip(node.outputs, results, strict=True):
                if on_host:
                    host[value] = result
                else:
                    device[value] = result + nudges[value] if value in nudges else result
    return [_array(device[value]) for value in plan.outputs], checks


def _array(result: Any) -> jax.Array:
    """A result as a JAX array, also where it is a baked constant."""
    return jnp.asarray(result.array if isinstance(result, Weak) else result)
