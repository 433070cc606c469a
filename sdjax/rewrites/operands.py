"""Products that sum over the rows of both operands, as every gradient for a matrix of weights does.

XLA first copies one operand into its transpose, and JAX's order of operands makes that the larger as often as not.
"""

import math
from typing import Any

from jax import lax

from sdjax.rewrites.editor import Editor, rewrite
from sdjax.rewrites.primitives import PRODUCT, is_float32
from sdjax.rewrites.target import Job
from sdjax.rewrites.trace import Atom, Equation, Trace

_FEWEST_ELEMENTS = 1 << 14


def order_operands(trace: Trace, job: Job) -> Trace:
    if not job.final:
        return trace
    turned = {
        each.invars[0]
        for each in trace.equations
        if each.primitive.name == "transpose" and each.invars[0].aval.ndim == 2
    }

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        if equation.primitive.name == "transpose":
            return (
                edit.transposed(equation.invars[0], equation.params["permutation"])
                if edit.maker(equation.invars[0], "transpose")
                else None
            )
        (a, b), (summed, (batch, _)) = equation.invars, equation.params["dimension_numbers"]
        leading = [tuple(range(atom.aval.ndim - 1)) for atom in (a, b)]
        if batch or not summed[0] or list(map(tuple, summed)) != leading or not is_float32(equation):
            return None
        if max(a.aval.size, b.aval.size) < _FEWEST_ELEMENTS:
            return None
        edit.note("operands of a gradient ordered")
        result, precision = equation.outvars[0], equation.params["precision"]
        # What each order has to transpose: its left operand, and perhaps its result.
        wanted_turned = result in turned
        if a.aval.size + result.aval.size * wanted_turned <= b.aval.size + result.aval.size * (not wanted_turned):
            return edit.emit(_product, a, b, precision=precision)
        return edit.transposed(edit.emit(_product, b, a, precision=precision and precision[::-1]), (1, 0))

    return rewrite(trace, job, rule, PRODUCT, "transpose") if trace.has(PRODUCT) else trace


def _product(a: Any, b: Any, precision: Any) -> Any:
    rows = math.prod(a.shape[:-1])
    return lax.dot(lax.optimization_barrier(a.reshape(rows, -1).T), b.reshape(rows, -1), precision=precision)
