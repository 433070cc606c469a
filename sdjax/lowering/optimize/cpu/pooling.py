"""Pools as maxima or sums of shifted images, which XLA vectorises, and a gradient that needs no scatter."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.primitives import POOLS, is_float32
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace

_MOST_TAPS = 27
_RULE = "window_maxima"  # the function that gives the ops' max pools their gradient


class Window(NamedTuple):
    """A pooling window, with an entry for every axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(pool: Equation) -> "Window | None":
        params = pool.params
        window = Window(params["window_dimensions"], params["window_strides"], params["padding"])
        plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
        is_codes = pool.primitive.name == "reduce_window_max" and pool.outvars[0].aval.dtype in (np.uint8, np.int8)
        return (
            window if plain and (is_float32(pool) or is_codes) and 1 < math.prod(window.kernel) <= _MOST_TAPS else None
        )

    def padded(self, x: Any, fill: Any) -> Any:
        return lax.pad(x, np.array(fill, x.dtype), [(*pair, 0) for pair in self.padding]) if np.any(self.padding) else x

    def suits_rows(self) -> bool:
        """Whether the channels are last, and each window holds a cell of the image."""
        inside = all(0 <= pad < size for pair, size in zip(self.padding, self.kernel, strict=True) for pad in pair)
        return inside and self.kernel[-1] == self.strides[-1] == 1

    def maxima_of_rows(self, x: Any) -> Any:
        """In place of padding, a window reads its nearest cell again. XLA gathers bytes faster than it pads them."""
        x = lax.optimization_barrier(x)
        for axis, (size, kernel, stride, (before, after)) in enumerate(zip(x.shape, *self, strict=True)):
            if (kernel, stride) != (1, 1):
                places = np.arange(-before, size + after - kernel + 1, stride) + np.arange(kernel)[:, None]
                rows = [jnp.take(x, each, axis, mode="clip") for each in places.clip(0, size - 1).astype(np.int32)]
                x = functools.reduce(lax.max, rows)
        return x

    def taps(self, x: Any, fill: Any) -> list[Any]:
        """One strided slice of the input for each window offset, in row-major order."""
        x = self.padded(x, fill)
        if np.any(np.greater(self.kernel, self.strides)):
            x = lax.optimization_barrier(x)  # or XLA computes it again for each window that it lies in
        last = np.subtract(x.shape, self.kernel) // self.strides * self.strides
        return [lax.slice(x, cell, (last + cell + 1).tolist(), self.strides) for cell in np.ndindex(self.kernel)]


def strip_max_pool_jvps(trace: Trace, job: Job) -> Trace:
    """Strip a max pool's custom JVP where `unroll_pools` will add its own, so that the layout pass can move it."""

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        called = equation.params["call_jaxpr"].jaxpr
        if called.debug_info.func_name != _RULE or len(equation.invars) != 1 or not called.eqns:
            return None
        pool = called.eqns[0]
        if pool.primitive.name != "reduce_window_max" or pool.invars != called.invars or not Window.of(pool):
            return None
        return edit.clone(pool.replace(source_info=equation.source_info), equation.invars, pool.outvars[0].aval.shape)

    return rewrite(trace, job, rule, "custom_jvp_call")


def unroll_pools(trace: Trace, job: Job) -> Trace:
    def rule(edit: Editor, equation: Equation) -> Atom | None:
        function = _UNROLLED.get(equation.primitive.name)
        window = Window.of(equation)
        if function is None or not (windows := [window] if window else _separated(equation) if job.final else []):
            return None
        edit.note("pool unrolled")
        return functools.reduce(lambda x, each: edit.emit(function, x, window=each), windows, equation.invars[0])

    return rewrite(trace, job, rule, *POOLS)


def _separated(pool: Equation) -> list[Window]:
    """For large windows that overlap, one for each axis in turn. Otherwise none."""
    params, rank = pool.params, pool.invars[0].aval.ndim
    whole = Window(params["window_dimensions"], params["window_strides"], params["padding"])
    if {*params["base_dilation"], *params["window_dilation"]} != {1} or not is_float32(pool):
        return []
    if max(whole.kernel, default=1) > _MOST_TAPS or pool.outvars[0].aval.size * 4 < pool.invars[0].aval.size:
        return []
    nothing = Window((1,) * rank, (1,) * rank, ((0, 0),) * rank)

    def along(axis: int) -> Window:
        fields: Any = ((*rest[:axis], own[axis], *rest[axis + 1 :]) for own, rest in zip(whole, nothing, strict=True))
        return Window(*fields)

    return [window for window in map(along, range(rank)) if window != nothing]


def _sum(x: Any, window: Window) -> Any:
    return functools.reduce(lax.add, window.taps(x, 0))


@functools.partial(jax.custom_jvp, nondiff_argnames=("window",))
def _greatest(x: Any, window: Window) -> Any:
    if x.dtype != np.float32 and x.size and window.suits_rows():
        return window.maxima_of_rows(x)
    if x.dtype != np.float32:
        return functools.reduce(lax.max, window.taps(x, np.iinfo(x.dtype).min))
    return functools.reduce(lambda best, tap: lax.select(_beats(tap, best), tap, best), window.taps(x, -np.inf))


def _beats(later: Any, best: Any) -> Any:
    """The first maximum wins, or the first NaN."""
    return ~(later <= best) & (best == best)


@_greatest.defjvp
def _greatest_jvp(window: Window, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    best, *later = window.taps(x, -np.inf)
    winners = jnp.zeros(best.shape, np.int32)
    real = window.taps(jnp.ones(x.shape, bool), False) if np.any(window.padding) else []
    found: Any = real[0] if real else None
    for n, tap in enumerate(later, 1):
        wins = _beats(tap, best)
        if real:  # an image's own -inf beats the padding
            wins, found = wins | (real[n] & ~found), found | real[n]
        best, winners = lax.select(wins, tap, best), jnp.where(wins, np.int32(n), winners)
    if window.kernel != window.strides:
        terms = [jnp.where(winners == n, tap, 0) for n, tap in enumerate(window.taps(tangent, 0))]
        return best, functools.reduce(lax.add, terms)
    # Windows that tile the image are axes of it, and the gradient is then one broadcast.
    tiled = [size for pair in zip(best.shape, window.kernel, strict=True) for size in pair]
    tangent = lax.slice(window.padded(tangent, 0), [0] * x.ndim, np.multiply(best.shape, window.kernel).tolist())
    inner = tuple(range(1, 2 * x.ndim, 2))
    cells = lax.iota(np.int32, len(later) + 1).reshape([size for k in window.kernel for size in (1, k)])
    return best, jnp.where(lax.expand_dims(winners, inner) == cells, tangent.reshape(tiled), 0).sum(inner)


_UNROLLED: dict[str, Any] = {"reduce_window_max": _greatest, "reduce_window_sum": _sum}
