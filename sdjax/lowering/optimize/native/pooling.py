"""Channels-last pools and global means, as native kernels."""

import math

from sdjax.kernels.native import calls
from sdjax.kernels.native.calls import Axis, Epilogue, Windows
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.convolution import Reader, unpadded, window_axes
from sdjax.lowering.optimize.native.epilogues import find_tail
from sdjax.lowering.optimize.native.matching import Dataflow, Fusion, call, renamed
from sdjax.lowering.optimize.native.pieces import MIN_SIZE, is_stored
from sdjax.lowering.optimize.primitives import PER_AXIS, is_float32
from sdjax.lowering.optimize.trace import Atom, Equation

_FEW_CHANNELS = 8  # with fewer, vectors of channels are mostly empty
_SEPARATE_FROM = 5  # windows that share a cell, along each axis. The axes are then pooled in turn.


def find_pool(flow: Dataflow, equation: Equation) -> Fusion | None:
    """Starts from a maximum, from a sum, or from the division of a sum."""
    found, divisor = _divided(flow, equation, "reduce_window_sum")
    if found is None or not _is_worthwhile(flow, found) or found.invars[0].aval.ndim not in (3, 4):
        return None
    (x,), (y,), result, params = found.invars, found.outvars, equation.outvars[0], found.params
    kernel, strides, padding, spacing, dilation = (params[name] for name in PER_AXIS[found.primitive.name])
    if (
        any((kernel[axis], strides[axis], tuple(padding[axis])) != (1, 1, (0, 0)) for axis in (0, -1))
        or max(spacing) > 1
    ):
        return None
    if is_maximum := found.primitive.name == "reduce_window_max":
        result = with_nan(flow, found)
    x, starts = unpadded(flow, x, -math.inf if is_maximum else 0, [before for before, _ in padding[1:-1]], spacing)
    (batch, *sizes, channels), inner = x.aval.shape, slice(1, -1)
    axes = window_axes(sizes, y.aval.shape[inner], kernel[inner], strides[inner], dilation[inner], starts)
    windows, tail = Windows(batch, channels, channels, channels, *axes), find_tail(flow, result, channels, whole=True)

    def emit(edit: Editor) -> Atom:
        images, rest, down, across = renamed(edit, x), windows, windows.y, windows.x
        if min(down.kernel // down.stride, across.kernel // across.stride) >= _SEPARATE_FROM:
            lines, shape = windows._replace(y=Axis(down.size, down.size)), (batch, down.size, across.out_size, channels)
            total = None if is_maximum else 1.0
            images = call(edit, calls.pool, images, shape=shape, windows=lines, epilogue=Epilogue(), divisor=total)
            rest = windows._replace(x=Axis(across.out_size, across.out_size))
        options = {"windows": rest, "epilogue": tail.epilogue, "divisor": None if is_maximum else divisor}
        return call(edit, calls.pool, images, *tail.read(edit), shape=tail.result.aval.shape, **options)

    flow.shared[Reader, x] = Reader(windows, None, tail, None if is_maximum else divisor)
    return Fusion(tail.describe("pool"), (x, *tail.operands), tail.result, emit)


def with_nan(flow: Dataflow, pool: Equation) -> Atom:
    """The result of a max pool, after the pool of NaN by which `window_maxima` mends it for older JAX."""
    (x,), (y,) = pool.invars, pool.outvars
    choice = flow.only_user(y, "select_n")
    marks = choice and flow.producer(choice.invars[0], "reduce_window")
    test = marks and flow.producer(marks.invars[0], "ne")
    if not (choice and marks and test) or any(each is not x for each in test.invars) or choice.invars[1] is not y:
        return y
    same = all(marks.params[name] == pool.params[name] for name in PER_AXIS["reduce_window"])
    is_any = [each.primitive.name for each in marks.params["jaxpr"].eqns] == ["or"] and flow.entries(
        marks.invars[1]
    ) == [False]
    return choice.outvars[0] if same and is_any and math.isnan(flow.scalar(choice.invars[2]) or 0) else y


def find_mean(flow: Dataflow, equation: Equation) -> Fusion | None:
    """Over neighbouring axes before the last, of an array that is in memory anyway."""
    found, divisor = _divided(flow, equation, "reduce_sum")
    if found is None or not _is_worthwhile(flow, found) or not is_stored(flow, x := flow.unrounded(found.invars[0])):
        return None
    axes, shape, (result,) = sorted(found.params["axes"]), x.aval.shape, equation.outvars
    if not axes or axes[-1] - axes[0] >= len(axes) or axes[-1] == len(shape) - 1:
        return None
    sizes = tuple(map(math.prod, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :])))

    def emit(edit: Editor) -> Atom:
        return call(edit, calls.column_means, renamed(edit, x), shape=result.aval.shape, sizes=sizes, divisor=divisor)

    return Fusion("mean", [x], result, emit)


def _divided(flow: Dataflow, equation: Equation, primitive: str) -> tuple[Equation | None, float]:
    """For a division of that primitive's result by a constant, those two. Any other equation is divided by 1."""
    if equation.primitive.name != "div":
        return equation, 1.0
    total, (result,) = flow.producer(flow.before_reshapes(equation.invars[0]), primitive), equation.outvars
    divisor = total and flow.scalar(flow.divisor(equation))
    if total and divisor and total.outvars[0].aval.size == result.aval.size and flow.is_private(total.invars, result):
        return total, divisor
    return None, 1.0


def _is_worthwhile(flow: Dataflow, equation: Equation) -> bool:
    x = equation.invars[0]
    return (
        is_float32(equation)
        and x.aval.size >= MIN_SIZE
        and x.aval.shape[-1] >= _FEW_CHANNELS
        and not flow.is_weight_only(x)
    )
