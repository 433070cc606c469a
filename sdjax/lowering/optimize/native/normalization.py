"""Softmax, layer norm and RMS norm over trailing axes, group norm and the L1 norm, as native kernels."""

import math
from typing import NamedTuple

import numpy as np

from sdjax.kernels.native import calls
from sdjax.kernels.native.hints import GROUP_NORM
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.epilogues import find_tail, is_row
from sdjax.lowering.optimize.native.matching import (
    RESHAPES,
    Dataflow,
    Fusion,
    both_orders,
    call,
    is_reshape,
    other_operand,
    renamed,
)
from sdjax.lowering.optimize.native.views import flat
from sdjax.lowering.optimize.trace import Atom, Equation

_MIN_COLUMNS, _MIN_SIZE = 16, 256  # XLA fills its vectors better on shorter rows, and fuses small arrays
_MIN_SUMMED = 1 << 12


class Softmax(NamedTuple):
    scores: Atom
    axes: int  # how many, from the end
    guarded: bool  # a row of minus infinity gives zeros


class Normalization(NamedTuple):
    x: Atom
    axes: int  # how many, from the end
    epsilon: float
    centered: bool


def find_softmax(flow: Dataflow, equation: Equation) -> Fusion | None:
    (result,) = equation.outvars
    found = match_softmax(flow, result)
    if not found or found.guarded or not _is_worthwhile(result, found.axes):
        return None
    if not flow.is_private([found.scores], result):
        return None

    def emit(edit: Editor) -> Atom:
        return call(edit, calls.softmax, renamed(edit, found.scores), axes=found.axes)

    return Fusion("softmax", [found.scores], result, emit)


def find_l1_norm(flow: Dataflow, equation: Equation) -> Fusion | None:
    """sum(abs(x)), by which `fit` checks each gradient."""
    magnitude, (result,) = flow.producer(equation.invars[0], "abs"), equation.outvars
    if magnitude is None or result.aval.ndim or not flow.is_private(magnitude.invars, result):
        return None
    (x,) = magnitude.invars
    if x.aval.dtype != np.float32 or x.aval.size < _MIN_SUMMED:
        return None
    return Fusion("L1 norm", [x], result, lambda edit: call(edit, calls.l1_norm, flat(edit, renamed(edit, x))))


def match_softmax(flow: Dataflow, result: Atom) -> Softmax | None:
    """exp(x - max(x)) / sum(exp(x - max(x)))."""
    division = flow.producer(result, "div")
    exponential = division and flow.producer(division.invars[0], "exp")
    difference = exponential and flow.producer(exponential.invars[0], "sub")
    if not (flow.rounding and division and difference) or result.aval.dtype != np.float32:
        return None
    (scores, shift), total = difference.invars, flow.divisor(division)
    guards = flow.producer(shift, "select_n"), flow.producer(total, "select_n")
    if guards[0] and guards[1]:
        (test, shift, zero), (same_test, total, one) = guards[0].invars, guards[1].invars
        compared = flow.with_scalar(test, "eq")
        if same_test is not test or compared != (shift, -math.inf) or (flow.scalar(zero), flow.scalar(one)) != (0, 1):
            return None
    (largest_of, axes), summed = reduction(flow, shift, "reduce_max"), reduction(flow, total, "reduce_sum")
    if scores.aval.shape != result.aval.shape or largest_of is not scores or summed != (division.invars[0], axes):
        return None
    return Softmax(flow.unrounded(scores), axes, all(guards))


def reduction(flow: Dataflow, atom: Atom, primitive: str) -> tuple[Atom | None, int]:
    """(x, n) if `atom` reduces the last n axes of x and keeps them with size 1."""
    shape = (atom := flow.unbroadcast(atom)).aval.shape
    while True:
        if (reshape := flow.producer(atom, *RESHAPES)) and is_reshape(reshape):
            atom = reshape.invars[0]
        elif (bounded := flow.with_scalar(atom, "max")) and bounded[1] == -math.inf:
            atom = bounded[0]
        else:
            break
    if equation := flow.producer(atom, primitive):
        (x,), axes = equation.invars, sorted(equation.params["axes"])
        kept = x.aval.ndim - len(axes)
        if axes and axes == list(range(kept, x.aval.ndim)) and shape == (*x.aval.shape[:kept], *[1] * len(axes)):
            return x, len(axes)
    return None, 0


def _columns(x: Atom, axes: int) -> int:
    return math.prod(x.aval.shape[-axes:])


def _is_worthwhile(x: Atom, axes: int) -> bool:
    return x.aval.dtype == np.float32 and x.aval.size >= _MIN_SIZE and _columns(x, axes) >= _MIN_COLUMNS


def match_normalization(flow: Dataflow, equation: Equation) -> Normalization | None:
    """x / sqrt(mean(x * x) + epsilon), where x may be y - mean(y), and nothing else reads its parts."""
    (result,) = equation.outvars
    if equation.primitive.name == "div":
        pairs = [(equation.invars[0], _operand_of(flow, flow.divisor(equation), "sqrt"))]
    else:
        pairs = [(x, _under_inverse_root(flow, scale)) for x, scale in both_orders(equation)]
    for x, radicand in pairs:
        if radicand is None or (shifted := flow.with_scalar(radicand, "add")) is None:
            continue
        squares, axes = _mean(flow, shifted[0])
        if not (_is_square(flow, squares, x) and x.aval.shape == result.aval.shape and _is_worthwhile(x, axes)):
            continue
        difference = flow.producer(x, "sub")
        centers = difference and _mean(flow, difference.invars[1]) == (difference.invars[0], axes)
        if difference and centers and flow.is_private(difference.invars[:1], result):
            return Normalization(flow.unrounded(difference.invars[0]), axes, shifted[1], centered=True)
        if flow.is_private([x], result):
            return Normalization(flow.unrounded(x), axes, shifted[1], centered=False)
    return None


def find_normalization(flow: Dataflow, equation: Equation) -> Fusion | None:
    """With the gain and the bias that follow it."""
    if not flow.rounding or (found := match_normalization(flow, equation)) is None:
        return None
    (x, axes, epsilon, centered), (result,) = found, equation.outvars
    affine: list[Atom | None] = []
    for primitive in ("mul", "add"):
        user = flow.only_user(result, primitive)
        other = user and other_operand(user, result)
        if user and other is not None and is_row(flow.unbroadcast(other), result, _columns(x, axes)):
            affine.append(flow.unbroadcast(other))
            result = user.outvars[0]
        else:
            affine.append(None)

    def emit(edit: Editor) -> Atom:
        operands = renamed(edit, x), *(flat(edit, renamed(edit, each)) for each in affine)
        return call(edit, calls.normalize, *operands, epsilon=epsilon, centered=centered, axes=axes)

    return Fusion("layer norm" if centered else "RMS norm", (x, *affine), result, emit)


def find_group_norm(flow: Dataflow, hint: Equation) -> Fusion | None:
    if hint.params["kernel"] != GROUP_NORM:
        return None
    operands, (result,) = hint.invars[1:], hint.outvars
    tail = find_tail(flow, result, result.aval.shape[-1], whole=True)

    def emit(edit: Editor) -> Atom:
        x, gain, bias = edit.read(operands)
        options = {"shape": tail.result.aval.shape, "epsilon": hint.params["epsilon"], "epilogue": tail.epilogue}
        return call(edit, calls.group_norm, x, flat(edit, gain), flat(edit, bias), *tail.read(edit), **options)

    return Fusion(tail.describe("group norm"), (*operands, *tail.operands), tail.result, emit)


def _operand_of(flow: Dataflow, atom: Atom, primitive: str) -> Atom | None:
    equation = flow.producer(flow.unbroadcast(atom), primitive)
    return equation.invars[0] if equation else None


def _under_inverse_root(flow: Dataflow, atom: Atom) -> Atom | None:
    """v, if `atom` is 1 / sqrt(v)."""
    if (division := flow.producer(atom, "div")) and flow.scalar(division.invars[0]) == 1:
        return _operand_of(flow, flow.divisor(division), "sqrt")
    if (power := flow.producer(atom, "integer_pow")) and power.params["y"] == -1:
        return _operand_of(flow, power.invars[0], "sqrt")
    return _operand_of(flow, atom, "rsqrt")


def _mean(flow: Dataflow, atom: Atom) -> tuple[Atom | None, int]:
    """As `reduction`, for a mean."""
    if division := flow.producer(flow.unbroadcast(atom), "div"):
        x, axes = reduction(flow, division.invars[0], "reduce_sum")
        if x is not None and flow.scalar(flow.divisor(division)) == _columns(x, axes):
            return x, axes
    return None, 0


def _is_square(flow: Dataflow, atom: Atom | None, x: Atom) -> bool:
    equation = flow.producer(atom, "square", "mul", "integer_pow", "pow")
    if equation is None or equation.invars[0] is not x or equation.outvars[0].aval.shape != x.aval.shape:
        return False
    if equation.primitive.name == "mul":
        return equation.invars[1] is x
    return (flow.scalar(equation.invars[1]) if equation.primitive.name == "pow" else equation.params.get("y", 2)) == 2
