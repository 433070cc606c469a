"""Finding the bias, the batch norm, the residual and the activation that follow a product.

Activations are spelled in many ways, so each is expanded into a polynomial in x and in one function of x, and that is
compared with the forms that the kernels have.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdjax.kernels.native.calls import Activation, Epilogue
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.matching import RESHAPES, Dataflow, is_reshape, other_operand, renamed
from sdjax.lowering.optimize.native.views import flat
from sdjax.lowering.optimize.trace import Atom, Equation, Var, is_literal

_MAX_EQUATIONS = 20  # in an activation
_FUNCTIONS = ("logistic", "tanh", "erf", "erfc")
_PARTS = (
    *_FUNCTIONS,
    *("add", "sub", "mul", "div", "neg", "max", "min", "clamp", "select_n", "square"),
    *("integer_pow", "pow", "eq", "lt", "le", "gt", "ge"),
)


class Tail(NamedTuple):
    """result = epilogue((product + bias - center) * scale + shift + residual), but for its shape."""

    result: Var
    bias: Atom | None = None
    residual: Atom | None = None
    center: Atom | None = None
    scale: Atom | None = None
    shift: Atom | None = None
    epilogue: Epilogue = Epilogue()

    @property
    def operands(self) -> tuple[Atom | None, ...]:
        return self[1:-1]

    @property
    def is_affine(self) -> bool:
        return any(each is not None for each in (self.center, self.scale, self.shift))

    def read(self, edit: Editor) -> list[Atom | None]:
        """The operands in the new trace, as a kernel's `*tail`."""
        return [flat(edit, renamed(edit, each)) for each in self.operands]

    def describe(self, kernel: str) -> str:
        parts = {"bias": self.bias is not None, "scale": self.is_affine}
        last = (
            {"residual": self.residual is not None},
            {self.epilogue.activation.name.lower(): bool(self.epilogue.activation)},
        )
        for each in last[::-1] if self.epilogue.residual_last else last:
            parts |= each
        return " + ".join([kernel, *(name for name, present in parts.items() if present)])


def find_tail(flow: Dataflow, product: Var, columns: int, whole: bool = False, first: Equation | None = None) -> Tail:
    """Only a `whole` tail has more than a bias, a residual and then an activation. `first` is where it starts."""
    tail, x = Tail(product), product
    while user := first or flow.only_user(x, "add", "add_any", *RESHAPES, *("sub", "mul") * whole):
        if user.primitive.name in RESHAPES:
            if not is_reshape(user):
                break
        elif (longer := _extended(flow, tail, user, x, columns)) and (whole or not longer.is_affine):
            tail = longer
        else:
            break
        x, first = user.outvars[0], None
    for result in reversed(_functions_of(flow, x)):
        epilogue = _classify(_expand(flow, result, x))
        if epilogue is None or not (flow.rounding or epilogue.activation is Activation.CLIP):
            continue
        inner = {each.outvars[0] for each in flow.between([x], result)}
        if flow.is_private([x], result) and flow.is_read_within(x, inner):
            user = flow.only_user(result, "add", "add_any") if whole and tail.residual is None else None
            if user and (other := other_operand(user, result)) is not None and _is_whole(flow, other, result):
                return tail._replace(
                    result=user.outvars[0], residual=other, epilogue=epilogue._replace(residual_last=True)
                )
            return tail._replace(result=result, epilogue=epilogue)
    return tail


def find_prologue(flow: Dataflow, result: Atom) -> tuple[Atom, Epilogue]:
    """As `activation_before`, for a cheap activation whose operand is stored anyway, for other readers."""
    x, found = activation_before(flow, result)
    if found.activation not in (Activation.CLIP, Activation.LEAKY_RELU):
        return result, Epilogue()
    inner = {each.outvars[0] for each in flow.between([x], result)}
    return (result, Epilogue()) if flow.is_read_within(x, inner) else (x, found)


def activation_before(flow: Dataflow, result: Atom) -> tuple[Atom, Epilogue]:
    """(x, f) such that `result` is f(x). Where it is no activation, f is the identity."""
    x = result
    for _ in range(_MAX_EQUATIONS if flow.rounding else 0):
        equation = flow.producer(x, *_PARTS)
        operands = [atom for atom in equation.invars if flow.scalar(atom) is None] if equation else []
        if not operands or operands[0].aval.shape != result.aval.shape:
            break
        x = operands[0]
        if any(each is result for each in _functions_of(flow, x)) and (found := _classify(_expand(flow, result, x))):
            return x, found
    return result, Epilogue()


def _extended(flow: Dataflow, tail: Tail, user: Equation, x: Var, columns: int) -> Tail | None:
    """The tail with one more sum or product, if that comes after those that it has."""
    name, other, tail = user.primitive.name, other_operand(user, x), tail._replace(result=user.outvars[0])
    if other is None or flow.scalar(other) is not None or (name == "sub" and user.invars[0] is not x):
        return None
    adds, row = name in ("add", "add_any"), flow.unbroadcast(other)
    if adds and tail.bias is None and not tail.is_affine and is_row(row, x, columns):
        return tail._replace(bias=row)
    if tail.residual is not None:
        return None
    if adds and _is_whole(flow, other, x):
        return tail._replace(residual=other)
    if not is_row(row, x, columns) or tail.shift is not None:
        return None
    if name == "sub":
        return None if tail.is_affine else tail._replace(center=row)
    return tail._replace(shift=row) if adds else tail._replace(scale=row) if tail.scale is None else None


def _is_whole(flow: Dataflow, atom: Atom, x: Var) -> bool:
    return flow.scalar(atom) is None and flow.unbroadcast(atom).aval.shape == x.aval.shape


def is_row(atom: Atom, x: Var, columns: int) -> bool:
    """Whether `atom` has one entry for each of the last `columns` elements of x, and is the same for all its rows."""
    shape = atom.aval.shape
    first = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
    return atom.aval.size == columns and len(shape) == x.aval.ndim and shape[first:] == x.aval.shape[first:]


def _functions_of(flow: Dataflow, x: Var) -> list[Var]:
    """The values that are computed from x and constants alone, element by element."""
    found = [x]
    for var in found:
        for user in flow.users(var):
            if user.primitive.name not in _PARTS or user.outvars[0] in found or len(found) > _MAX_EQUATIONS:
                continue
            known = all(any(atom is each for each in found) or flow.scalar(atom) is not None for atom in user.invars)
            if known and user.outvars[0].aval.shape == x.aval.shape:
                found.append(user.outvars[0])
    return [var for var in found[1:] if var.aval.dtype == np.float32]


class _Function(NamedTuple):
    """One of _FUNCTIONS, "clip" with its two bounds, or "leaky" with its slope."""

    name: str
    argument: Any  # a polynomial's items
    constants: tuple[float, ...] = ()


# Coefficients by (power of x, the function that it is multiplied with or None). None stands for any other expression.
Polynomial: TypeAlias = dict[tuple[int, _Function | None], float] | None
_X: Polynomial = {(1, None): 1.0}


def _expand(flow: Dataflow, atom: Atom, x: Var) -> Polynomial:
    if atom is x:
        return _X
    if (constant := flow.scalar(atom)) is not None:
        return {(0, None): constant}
    if is_literal(atom) or (equation := flow.producer(atom, *_PARTS)) is None:
        return None
    name, operands = equation.primitive.name, equation.invars
    if name == "select_n":
        return _selection(flow, equation, x)
    if name in ("max", "min", "clamp"):
        if name == "clamp":
            low, high = flow.scalar(operands[0]), flow.scalar(operands[2])
            return None if low is None or high is None else _clipped(_expand(flow, operands[1], x), low, high)
        if (found := flow.with_scalar(atom, name)) is None:
            return None
        return _clipped(_expand(flow, found[0], x), *((found[1], math.inf) if name == "max" else (-math.inf, found[1])))
    first = _expand(flow, operands[0], x)
    if name in _FUNCTIONS:
        return _applied(name, first)
    if name == "neg":
        return _scaled(first, -1)
    if name == "div":
        divisor = flow.scalar(flow.divisor(equation))
        return _scaled(first, 1 / divisor) if divisor else None
    if name in ("square", "integer_pow", "pow"):
        power = flow.scalar(operands[1]) if name == "pow" else equation.params.get("y", 2)
        return _product(_product(first, first), first) if power == 3 else _product(first, first) if power == 2 else None
    second = _expand(flow, operands[1], x)
    if name == "mul":
        return _product(first, second)
    return _sum(first, _scaled(second, 1 if name == "add" else -1)) if name in ("add", "sub") else None


def _selection(flow: Dataflow, equation: Equation, x: Var) -> Polynomial:
    """where(a <= c, c, a) and the like. The test is false for NaN, which therefore passes through."""
    test = flow.producer(equation.invars[0], "lt", "le", "gt", "ge")
    if test is None or len(equation.invars) != 3 or (bound := flow.scalar(test.invars[1])) is None:
        return None
    a, below = _expand(flow, test.invars[0], x), test.primitive.name in ("lt", "le")
    otherwise, then = (_expand(flow, atom, x) for atom in equation.invars[1:])
    if a is None or otherwise is None or then is None:
        return None
    if then == {(0, None): bound}:
        inner, low, high = _as_clip(otherwise)
        if otherwise == a or (inner == a and low <= bound <= high):
            return _clipped(otherwise, *((bound, math.inf) if below else (-math.inf, bound)))
    negative, positive = (then, otherwise) if below else (otherwise, then)
    if bound == 0 and a == positive == _X and list(negative) == [(1, None)] and math.isfinite(negative[1, None]):
        return _applied("leaky", a, negative[1, None])
    return None


def _applied(name: str, argument: Polynomial, *constants: float) -> Polynomial:
    return argument and {(0, _Function(name, frozenset(argument.items()), constants)): 1.0}


def _as_clip(p: Polynomial) -> tuple[Polynomial, float, float]:
    match list((p or {}).items()):
        case [((0, _Function("clip", argument, (low, high))), 1.0)]:
            return dict(argument), low, high
    return p, -math.inf, math.inf


def _clipped(p: Polynomial, low: float, high: float) -> Polynomial:
    inner, old_low, old_high = _as_clip(p)
    if not (low <= high and low <= old_high and old_low <= high):  # or one is NaN
        return None
    return _applied("clip", inner, max(low, old_low), min(high, old_high))


def _scaled(p: Polynomial, factor: float) -> Polynomial:
    return _product(p, {(0, None): factor})


def _sum(p: Polynomial, q: Polynomial) -> Polynomial:
    # Like terms are not merged: x - x is not zero where x is infinite.
    return p | q if p and q and p.keys().isdisjoint(q) else None


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    if not (p and q) or min(len(p), len(q)) > 1 or (any(f for _, f in p) and any(f for _, f in q)):
        return None
    return {(m + n, f or g): a * b for (m, f), a in p.items() for (n, g), b in q.items()}


def _close(p: Polynomial, q: Polynomial) -> bool:
    """To within the rounding of float32 constants."""
    return bool(p and q and p.keys() == q.keys() and all(math.isclose(p[key], q[key], rel_tol=3e-7) for key in p))


def _classify(p: Polynomial) -> Epilogue | None:
    functions = {function for _, function in p or () if function}
    if p is None or len(functions) != 1:
        return None
    (f,) = functions
    argument, alone, gated = dict(f.argument), (0, f), (1, f)
    if p == {alone: 1} and argument == _X:
        plain = {"clip": Activation.CLIP, "leaky": Activation.LEAKY_RELU, "logistic": Activation.SIGMOID}
        activation = (plain | {"tanh": Activation.TANH}).get(f.name)
        alpha, beta, *_ = *f.constants, 0.0, 0.0
        return Epilogue(activation, alpha, beta) if activation else None
    slope, shift = argument.get((1, None), 0.0), argument.get((0, None), 0.0)
    if f.name == "logistic" and p == {gated: 1} and list(argument) == [(1, None)]:
        return Epilogue(Activation.SILU, slope)
    if f.name == "clip" and slope and argument.keys() <= {(0, None), (1, None)} and f.constants[0] == 0:
        top = f.constants[1]  # clip(x + 3, 0, 6) / 6 is clip(x / 6 + 1 / 2, 0, 1)
        for term, activation in ((alone, Activation.HARD_SIGMOID), (gated, Activation.HARD_SWISH)):
            if 0 < top < math.inf and _close(p, {term: 1 / top}):
                return Epilogue(activation, slope / top, shift / top)
    if f.name == "erfc" and _close(p, {gated: 0.5}) and _close(argument, {(1, None): -math.sqrt(0.5)}):
        return Epilogue(Activation.GELU)
    if _close(p, {(1, None): 0.5, gated: 0.5}):
        root = math.sqrt(2 / math.pi)
        if f.name == "erf" and _close(argument, {(1, None): math.sqrt(0.5)}):
            return Epilogue(Activation.GELU)
        if f.name == "tanh" and _close(argument, {(1, None): root, (3, None): 0.044715 * root}):
            return Epilogue(Activation.GELU_TANH)
    return None
