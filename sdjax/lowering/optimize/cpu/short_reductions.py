"""Sums over a short axis as additions of its slices, which XLA fuses into one loop with what comes before them.

Not so maxima. Their gradient compares the operand with the result, and XLA would compute that operand twice, with
different roundings.
"""

import functools
from typing import Any

from jax import lax

from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.primitives import is_float32
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

SMALLEST, _MOST_TERMS = 1 << 14, 4


def unroll_sums(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, "reduce_sum") if job.final else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    (x,), axes = equation.invars, equation.params["axes"]
    if len(axes) != 1 or not 1 < x.aval.shape[axes[0]] <= _MOST_TERMS:
        return None
    if x.aval.size < SMALLEST or not is_float32(equation):
        return None
    edit.note("short reduction unrolled")
    return edit.emit(sum_slices, x, axis=axes[0])


def sum_slices(x: Any, axis: int) -> Any:
    return functools.reduce(lax.add, (lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])))
