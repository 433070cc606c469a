"""Tracing once what a model's layers repeat. Later uses call the same jaxpr, which the optimiser inlines."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sdjax.ir.graph import Node
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.promotion import Weak
from sdjax.ops.registry import CUSTOM, OPS, Op

# These take no longer to trace than a call does.
_CHEAP = {"identity", "add", "sub", "mul", "neg", "sqrt", "cast", "mmul", "reshape", "permute", "concat", "squeeze"}
_MOST_KNOWN = 64  # elements of a NumPy operand, whose values join the key


class Repeats:
    """For one trace of a plan, during which the settings that rules read do not change."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, Any] = {}  # None for an op that has been traced once

    def jitted(self, key: Hashable, function: Callable[..., Any]) -> Any:
        """`function`, which must have no side effects, or an earlier one with the same key."""
        if self._functions.get(key) is None:
            self._functions[key] = jax.jit(function)
        return self._functions[key]

    def apply(self, op: Op, node: Node, operands: Sequence[Any], context: Context) -> Sequence[Any]:
        """As `apply`, for a node of the device."""
        is_plain = op is OPS[op.name] and op.name not in CUSTOM  # a choice of kernel is noted for each node
        if op.name in _CHEAP or op.random or not is_plain or not all(types := [*map(describe, operands)]):
            return apply(op, node.params, node.attrs, operands, context)
        key = op.name, node.params, repr(node.attrs), context.training, context.differentiated, *types
        traced = {n: x for n, x in enumerate(operands) if isinstance(x, jax.core.Tracer)}
        if key in self._functions:
            known = [None if n in traced else x for n, x in enumerate(operands)]

            def repeated(*arrays: Any) -> Sequence[Any]:
                given = iter(arrays)
                own = [next(given) if x is None else x for x in known]
                return apply(op, node.params, node.attrs, own, replace(context))

            return self.jitted(key, repeated)(*traced.values())
        results = apply(op, node.params, node.attrs, operands, context)
        are_new = all(isinstance(x, jax.core.Tracer) and not any(x is each for each in operands) for x in results)
        if traced and are_new and not (context.requirements or context.assignments) and context.counts is None:
            self._functions[key] = None
        return results


def describe(x: Any) -> tuple[Any, ...] | None:
    """All that a rule can know about an operand. None if that is too much."""
    if isinstance(x, jax.core.Tracer):
        return (jax.typeof(x),) if x.to_concrete_value() is None else None  # a run op by op must not compile
    array = x.array if isinstance(x, Weak) else x
    if type(array) is not np.ndarray or array.size > _MOST_KNOWN or array.dtype.hasobject:
        return None
    return type(x), array.dtype, array.shape, array.tobytes()
