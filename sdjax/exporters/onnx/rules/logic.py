"""Comparisons, conditions, logic and bits."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdjax.exporters.onnx.idioms import Idioms
from sdjax.exporters.onnx.registry import RULES, rule
from sdjax.exporters.onnx.rules.arithmetic import magnitude
from sdjax.exporters.onnx.rules.indexing import boolean_mask
from sdjax.exporters.onnx.wires import Operand, Wire
from sdjax.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from sdjax.ops.conditions import Condition
from sdjax.ops.signature import Axes, Ints, Scalar

_UINT64 = np.dtype(np.uint64)
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "equals": lambda x, y: x.eq(y),
    "not_equals": lambda x, y: ~x.eq(y),
    "less_than": operator.lt,
    "less_than_or_equal": operator.le,
    "greater_than": operator.gt,
    "greater_than_or_equal": operator.ge,
}


def beside(x: Wire, number: float) -> Wire:
    """x cast to a dtype in which it can be compared with the number."""
    if x.is_float:
        return x
    return x.to(INT64 if abs(number) < 2**63 and number == int(number) and x.dtype != _UINT64 else FLOAT64)


@rule()
def numeric_not(b: Idioms, x: Wire, comparable: Scalar) -> Wire:
    return beside(x, comparable).eq(comparable)


@rule()
def is_nan(b: Idioms, x: Wire) -> Wire:
    return b("IsNaN", x if x.is_float else x.to(FLOAT32))


@rule()
def is_infinite(b: Idioms, x: Wire) -> Wire:
    x = b.floating(x)
    return b("IsInf", x) if b.opset >= 10 else abs(x).eq(math.inf)


@rule()
def is_finite(b: Idioms, x: Wire) -> Wire:
    return ~(is_nan(b, x) | is_infinite(b, x))


@rule()
def select(b: Idioms, condition: Wire, x: Wire, y: Wire) -> Wire:
    rows = range(1, max(x.rank, y.rank)) if condition.rank == 1 else ()
    return b.where(b.unsqueeze(condition, rows), x, y)


def _distance(b: Idioms, x: Wire, y: Operand) -> Wire:
    x, y = b.floating(x), b.floating(b.constant(y, x.dtype if x.is_float else FLOAT64))
    return b.where(x.eq(y), 0, abs(x - y))


@rule()
def eps_equals(b: Idioms, x: Wire, y: Wire, epsilon: float) -> Wire:
    return _distance(b, x, y) <= epsilon


@rule()
def match_condition(b: Idioms, x: Wire, condition: Condition) -> Wire:
    kind, value = condition.kind, condition.value
    if kind in ("is_nan", "is_infinite", "is_finite"):
        return RULES[kind](b, x)
    if kind == "not_finite":
        return ~is_finite(b, x)
    if kind.startswith("eps_"):
        return (operator.le if kind == "eps_equals" else operator.gt)(_distance(b, x, value), condition.epsilon)
    x = magnitude(b, x) if kind.startswith("abs_") else x
    return _RELATIONS[kind.removeprefix("abs_")](beside(x, value), value)


@rule()
def match_condition_count(b: Idioms, x: Wire, condition: Condition, axis: Axes, keepdims: bool) -> Wire:
    return b.sum(match_condition(b, x, condition), axis, keepdims)


@rule()
def replace_where(b: Idioms, x: Wire, replacement: Wire, condition: Condition) -> Wire:
    return b.where(match_condition(b, x, condition), replacement, x)


@rule()
def compare_and_set(b: Idioms, x: Wire, value: Scalar, condition: Condition) -> Wire:
    return b.where(match_condition(b, x, condition), value, x)


@rule()
def choose(b: Idioms, x: Wire, condition: Condition, size: Wire | Ints | None) -> Sequence[Wire]:
    met = b.flat(match_condition(b, x, condition))
    return boolean_mask(b, b.flat(x), met, size), b.sum(met)


for _op in ("And", "Or", "Xor"):
    rule(f"bitwise_{_op.lower()}")(lambda b, x, y, op=_op: b(op if x.dtype == BOOL else f"Bitwise{op}", x, y))


@rule()
def invert(b: Idioms, x: Wire) -> Wire:
    return ~x if x.dtype == BOOL else b("BitwiseNot", x)


def _shifted(b: Idioms, x: Wire, shift: Wire, direction: str) -> Wire:
    """ONNX shifts only unsigned integers, and by less than their width."""
    shift = shift.to(INT64)
    moved = b("BitShift", x.to(_UINT64), b.minimum(shift, 63).to(_UINT64), direction=direction)
    return moved.to(INT64) * (shift < 64).to(INT64)


@rule()
def left_shift(b: Idioms, x: Wire, shift: Wire) -> Wire:
    return _shifted(b, x, shift, "LEFT")


@rule()
def right_shift(b: Idioms, x: Wire, shift: Wire) -> Wire:
    if np.dtype(x.dtype).kind == "u":
        return _shifted(b, x, shift, "RIGHT")
    x = x.to(INT64)
    moved = _shifted(b, b.where(x < 0, -1 - x, x), shift, "RIGHT")
    return b.where(x < 0, -1 - moved, moved)


@rule()
def shift_out(b: Idioms, x: Wire, places: Wire, left: bool) -> Wire:
    places = places.to(INT64)
    return (left_shift if left else right_shift)(b, x, b.where(places < 0, 64, places))


@rule()
def left_shift_cyclic(b: Idioms, x: Wire, shift: Wire) -> Wire:
    width = 8 * np.dtype(x.dtype).itemsize
    bits, places = x.to(f"uint{width}"), (shift.to(INT64) % width + width) % width
    return _shifted(b, bits, places, "LEFT") + _shifted(b, bits, width - places, "RIGHT")


@rule()
def right_shift_cyclic(b: Idioms, x: Wire, shift: Wire) -> Wire:
    return left_shift_cyclic(b, x, -shift.to(INT64))


rule("eq", "oldeq")(lambda b, x, y: x.eq(y))
rule("eq_or_false")(lambda b, x, y: x.eq(y))  # shapes that do not broadcast fail the run
rule("neq")(lambda b, x, y: ~x.eq(y))
rule("lt")(lambda b, x, y: x < y)
rule("lte")(lambda b, x, y: x <= y)
rule("gt")(lambda b, x, y: x > y)
rule("gte")(lambda b, x, y: x >= y)
rule("logical_and")(lambda b, x, y: x & y)
rule("logical_or")(lambda b, x, y: x | y)
rule("logical_xor")(lambda b, x, y: x ^ y)
rule("logical_not")(lambda b, x: ~x)
rule("where")(lambda b, condition, x, y: b.where(condition, x, y))
rule("numeric_and")(lambda b, x, y, comparable: ~(numeric_not(b, x, comparable) | numeric_not(b, y, comparable)))
rule("numeric_or")(lambda b, x, y, comparable: ~(numeric_not(b, x, comparable) & numeric_not(b, y, comparable)))
rule("numeric_xor")(lambda b, x, y, comparable: numeric_not(b, x, comparable) ^ numeric_not(b, y, comparable))
