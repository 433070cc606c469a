"""Cumulative sums and products down columns as a loop over whole rows, where XLA would sum windows of each column."""

import math
from collections.abc import Callable
from typing import Any

from jax import lax

from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

COMBINERS = {"cumsum": lax.add, "cumprod": lax.mul}
SMALLEST, _SHORTEST_ROW = 1 << 14, 32
_STEPS = range(2, 4097)  # a running total gathers roundings faster than XLA's tree does


def accumulate_rows(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, *COMBINERS) if job.final else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    (x,), axis = equation.invars, equation.params["axis"]
    if x.aval.size < SMALLEST or x.aval.shape[axis] not in _STEPS:
        return None
    if math.prod(x.aval.shape[axis + 1 :]) < _SHORTEST_ROW or x.aval.dtype.itemsize < 4:
        return None
    edit.note("cumulative sum by rows")
    combine = COMBINERS[equation.primitive.name]
    return edit.emit(_by_rows, x, axis=axis, reverse=equation.params["reverse"], combine=combine)


def _by_rows(x: Any, axis: int, reverse: bool, combine: Callable[[Any, Any], Any]) -> Any:
    last = x.shape[axis] - 1

    def step(n: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        place = last - n if reverse else n
        total = combine(state[0], lax.dynamic_index_in_dim(x, place, axis))
        return total, lax.dynamic_update_index_in_dim(state[1], total, place, axis)

    first = lax.index_in_dim(x, last if reverse else 0, axis)
    return lax.fori_loop(1, last + 1, step, (first, x))[1]
