"""Max pools as maxima of shifted images, which XLA vectorises. It runs `reduce_window` one element at a time."""

import functools
import math
from typing import Any

import numpy as np
from jax import lax

from sdjax.rewrites.editor import Editor, Job, rewrite
from sdjax.rewrites.primitives import POOLS, is_float32
from sdjax.rewrites.trace import Atom, Equation, Trace

MOST_TAPS = 27
_COMBINE = {
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
    "reduce_window_sum": (lax.add, 0.0),
}


def unroll_pools(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, *POOLS) if job.final else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    params = equation.params
    if not is_float32(equation) or math.prod(params["window_dimensions"]) > MOST_TAPS:
        return None
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    edit.note("pool unrolled")
    window = {name: params[name] for name in ("window_dimensions", "window_strides", "padding")}
    return edit.emit(_pool, equation.invars[0], name=equation.primitive.name, **window)


def _pool(x: Any, name: str, **window: Any) -> Any:
    combine, neutral = _COMBINE[name]
    return functools.reduce(combine, taps(x, neutral, **window))


def taps(x: Any, fill: float, window_dimensions: Any, window_strides: Any, padding: Any) -> list[Any]:
    """For each cell of the window, in row-major order, what it meets at every position."""
    if np.any(padding):
        x = lax.pad(x, np.array(fill, x.dtype), [(*pair, 0) for pair in padding])
    if np.any(np.greater(window_dimensions, window_strides)):
        x = lax.optimization_barrier(x)  # or XLA computes it again for each window that it lies in
    last = np.subtract(x.shape, window_dimensions) // window_strides * window_strides
    return [lax.slice(x, cell, (last + cell + 1).tolist(), window_strides) for cell in np.ndindex(window_dimensions)]
