"""Gated linear units, lookups of a table's rows, and the largest elements of each row, as native kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.kernels.native import calls
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.epilogues import activation_before
from sdjax.lowering.optimize.native.matching import PREFIX, Dataflow, Fusion, call, renamed
from sdjax.lowering.optimize.native.pieces import is_stored, must_be_stored
from sdjax.lowering.optimize.native.views import view_of
from sdjax.lowering.optimize.trace import Atom, Equation

MIN_SIZE = 1 << 14  # elements. XLA does less on the calling thread, as quickly.
_COLUMNS = range(16, 1 << 15)  # a row fills a vector, and stays in the cache
_TOP_COUNTS = range(1, 129)  # the kernel keeps them sorted by insertion
_SEARCHED_COLUMNS, _MIN_SEARCHED = range(32, 1 << 31), 1 << 11  # XLA unrolls an argmax over shorter rows


def find_gate(flow: Dataflow, product: Equation) -> Fusion | None:
    """f(a) * g(b), where a and b are results of kernels or parts of them, as in SwiGLU and WaveNet."""
    (result,) = product.outvars
    shape = result.aval.shape
    if not _is_worthwhile(flow, result) or any(
        (each.aval.shape, each.aval.dtype) != (shape, np.float32) for each in product.invars
    ):
        return None
    sizes = result.aval.size // shape[-1], shape[-1]
    operands, activations = zip(*(activation_before(flow, each) for each in product.invars), strict=True)
    views = [view for each in operands if (view := view_of(flow, each).reshaped((1, 1, *sizes)))]
    if sum(view.strides[-1] == 1 and is_stored(flow, view.source) for view in views) < 2:
        return None
    if not flow.is_private(operands, result) or not must_be_stored(flow, result):
        return None
    sources, layouts = [view.source for view in views], tuple(view.layout for view in views)

    def emit(edit: Editor) -> Atom:
        return call(edit, calls.gate, *edit.read(sources), shape=shape, layouts=layouts, activations=activations)

    return Fusion("gate", sources, result, emit)


def find_lookup(flow: Dataflow, gather: Equation) -> Fusion | None:
    """table[indices], for a matrix that is in memory anyway."""
    (table, indices), (result,), params = gather.invars, gather.outvars, gather.params
    if table.aval.ndim != 2 or not _is_worthwhile(flow, result) or indices.aval.dtype not in (np.int32, np.int64):
        return None
    rows = lax.GatherDimensionNumbers((result.aval.ndim - 1,), (0,), (0,))
    if params["dimension_numbers"] != rows or tuple(params["slice_sizes"]) != (1, table.aval.shape[1]):
        return None
    if not (flow.is_input(table) or is_stored(flow, table)) or table.aval.shape[0] > np.iinfo(np.int32).max:
        return None
    clips = params["mode"] in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    if not clips and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None

    def emit(edit: Editor) -> Atom:
        places = edit.emit(_places, renamed(edit, indices), size=table.aval.shape[0], clips=clips)
        return call(
            edit, calls.look_up, renamed(edit, table), places, fill=0.0 if clips else float(params["fill_value"])
        )

    return Fusion("lookup", (table, indices), result, emit)


def _places(indices: Any, size: int, clips: bool) -> Any:
    return jnp.clip(indices[..., 0], *((0, size - 1) if clips else (-1, size))).astype(np.int32)


def top_k(edit: Editor, equation: Equation) -> Atom | None:
    (x,), k = equation.invars, equation.params["k"]
    is_last = equation.params["axis"] % x.aval.ndim == x.aval.ndim - 1
    if not (is_last and x.aval.dtype == np.float32 and x.aval.size and k in _TOP_COUNTS):
        return None
    edit.note(f"{PREFIX}top k")
    return call(edit, calls.top_k, x, k=k)


def extreme_position(edit: Editor, equation: Equation) -> Atom | None:
    """argmax or argmin as the top 1. XLA would compare one element at a time."""
    (x,), (result,), (axis,) = equation.invars, equation.outvars, equation.params["axes"]
    if axis != x.aval.ndim - 1 or x.aval.dtype not in (np.float32, np.float16) or edit.is_weight_only(x):
        return None
    if x.aval.shape[axis] not in _SEARCHED_COLUMNS or x.aval.size < _MIN_SEARCHED:
        return None
    edit.note(f"{PREFIX}top k")
    keys = edit.emit(_keys, x, negated=equation.primitive.name == "argmin")
    return edit.emit(_only_column, call(edit, calls.top_k, keys, k=1)[1], dtype=result.aval.dtype)


def _keys(x: Any, negated: bool) -> Any:
    """The kernel orders bits, but here all NaNs are equal and come first, and -0 equals 0."""
    x = (-x if negated else x).astype(np.float32)
    return jnp.where(x != x, np.float32(np.nan), jnp.where(x == 0, np.float32(0), x))


def _only_column(positions: Any, dtype: Any) -> Any:
    return lax.squeeze(positions, [positions.ndim - 1]).astype(dtype)


def _is_worthwhile(flow: Dataflow, result: Atom) -> bool:
    aval = result.aval
    return (
        aval.size >= MIN_SIZE
        and aval.dtype == np.float32
        and aval.shape[-1] in _COLUMNS
        and not flow.is_weight_only(result)
    )
