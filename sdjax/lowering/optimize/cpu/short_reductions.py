"""Reductions over a short axis as ops on its slices, which XLA fuses into one loop with what comes before them."""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.primitives import is_float32
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

SMALLEST, _MOST_TERMS = 1 << 14, 4
COMBINERS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}


def unroll_reductions(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, *COMBINERS) if job.final else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    (x,), axes = equation.invars, equation.params["axes"]
    if len(axes) != 1 or not 1 < x.aval.shape[axes[0]] <= _MOST_TERMS:
        return None
    if x.aval.size < SMALLEST or not is_float32(equation):
        return None
    edit.note("short reduction unrolled")
    return edit.emit(reduce_slices, x, axis=axes[0], combine=COMBINERS[equation.primitive.name])


def reduce_slices(x: Any, axis: int, combine: Callable[[Any, Any], Any]) -> Any:
    return functools.reduce(combine, (lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])))
