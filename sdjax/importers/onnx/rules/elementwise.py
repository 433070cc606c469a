"""Arithmetic, logic and activations."""

import functools

import numpy as np

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.graph import Value

_LARGEST = float(np.finfo(np.float32).max)


def _unary(op_type: str, since: int, op: str) -> None:
    rule(op_type, since)(lambda b, x: b(op, x))


def _binary(op_type: str, since: int, op: str) -> None:
    rule(op_type, since)(lambda b, x, y: b(op, x, y))


def _variadic(op_type: str, since: int, op: str) -> None:
    rule(op_type, since)(lambda b, first, *rest: functools.reduce(functools.partial(b, op), rest, first))


_unary("Abs", 6, "abs")
_unary("Acos", 7, "acos")
_unary("Acosh", 9, "acosh")
_unary("Asin", 7, "asin")
_unary("Asinh", 9, "asinh")
_unary("Atan", 7, "atan")
_unary("Atanh", 9, "atanh")
_unary("BitwiseNot", 18, "invert")
_unary("Ceil", 6, "ceil")
_unary("Cos", 7, "cos")
_unary("Cosh", 9, "cosh")
_unary("Erf", 9, "erf")
_unary("Exp", 6, "exp")
_unary("Expm1", 29, "expm1")
_unary("Floor", 6, "floor")
_unary("Identity", 1, "identity")
_unary("IsNaN", 9, "is_nan")
_unary("Log", 6, "log")
_unary("Log1p", 29, "log1p")
_unary("Neg", 6, "neg")
_unary("Not", 1, "invert")
_unary("Reciprocal", 6, "reciprocal")
_unary("Relu", 6, "relu")
_unary("Round", 11, "rint")
_unary("Sigmoid", 6, "sigmoid")
_unary("Sign", 9, "sign")
_unary("Sin", 7, "sin")
_unary("Sinh", 9, "sinh")
_unary("Sqrt", 6, "sqrt")
_unary("Tan", 7, "tan")
_unary("Tanh", 6, "tanh")

_binary("Add", 7, "add")
_binary("And", 7, "logical_and")
_binary("BitwiseAnd", 18, "bitwise_and")
_binary("BitwiseOr", 18, "bitwise_or")
_binary("BitwiseXor", 18, "bitwise_xor")
_binary("Div", 7, "div")
_binary("Equal", 7, "eq")
_binary("Greater", 7, "gt")
_binary("GreaterOrEqual", 12, "gte")
_binary("Less", 7, "lt")
_binary("LessOrEqual", 12, "lte")
_binary("Mul", 7, "mul")
_binary("Or", 7, "logical_or")
_binary("Pow", 7, "pow_as_base")
_binary("Sub", 7, "sub")
_binary("Xor", 7, "logical_xor")

_variadic("Max", 6, "maximum")
_variadic("Min", 6, "minimum")
_variadic("Sum", 6, "add")


@rule("Mean", 6)
def mean(b: NodeBuilder, first: Value, *rest: Value) -> Value:
    return b("true_divide", functools.reduce(functools.partial(b, "add"), rest, first), 1 + len(rest))


@rule("BitShift", 11)
def bit_shift(b: NodeBuilder, x: Value, places: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"its direction is {direction!r}, not 'LEFT' or 'RIGHT'")
    return b("shift_out", x, places, left=direction == "LEFT")


@rule("IsInf", 10)
def is_inf(b: NodeBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b("is_infinite", x)
    if detect_negative or detect_positive:
        return b("logical_and", b("is_infinite", x), b("gt" if detect_positive else "lt", x, 0))
    return b("zeros_like", x, "bool")


@rule("Mod", 10)
def mod(b: NodeBuilder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b("fmod" if fmod else "floor_mod", x, y)


@rule("Clip", 6)
def clip_6(b: NodeBuilder, x: Value, *, min: float = -_LARGEST, max: float = _LARGEST) -> Value:
    return b("clip", x, min, max)


@rule("Clip", 11)
def clip(b: NodeBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return b("clip", x, low, high)


@rule("Where", 9)
def where(b: NodeBuilder, condition: Value, x: Value, y: Value) -> Value:
    return b("where", condition, x, y)


@rule("Gelu", 20)
def gelu(b: NodeBuilder, x: Value, *, approximate: str = "none") -> Value:
    return b("gelu", x, approximate=approximate)
