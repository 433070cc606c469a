"""Taking the work on weights alone out of a program, so that it can be done once."""

from dataclasses import replace
from typing import NamedTuple

from sdjax.rewrites.dead_code import without_dead_code
from sdjax.rewrites.trace import Equation, Trace, Var, variables

_LEAST_WORK = 1 << 12  # elements; less is not worth a program of its own
_MOST_GROWTH = 16  # in elements, over those of the weights that a result is made from
_FREE = ("broadcast_in_dim", "reshape", "squeeze", "slice", "copy", "optimization_barrier")


class Hoisted(NamedTuple):
    once: Trace  # from the weights to what is derived from them
    rest: Trace  # takes that after its own inputs


def hoist(trace: Trace) -> Hoisted | None:
    """The program in two parts, or None if there is too little to gain."""
    varying, sources = set(trace.inputs) - trace.weights, {var: var.aval.size for var in trace.weights}
    steady: set[Var] = set()  # what is worth keeping: it follows from weights, and took work, and is not far larger
    worked: set[Var] = set()
    for equation in trace.equations:
        operands = variables(equation.invars)
        if not varying.isdisjoint(operands):
            varying.update(equation.outvars)
        elif size := sum(sources.get(var, 0) for var in operands):
            sources.update(dict.fromkeys(equation.outvars, min(size, 1 << 62)))
            if equation.primitive.name not in _FREE or not worked.isdisjoint(operands):
                worked.update(equation.outvars)
                if not _spreads(equation):
                    steady.update(var for var in equation.outvars if var.aval.size <= _MOST_GROWTH * size)
    rest = without_dead_code(
        replace(trace, equations=[each for each in trace.equations if not steady.issuperset(each.outvars)])
    )
    made = {var for equation in rest.equations for var in equation.outvars}
    derived = [var for var in rest.uses() if var in steady and var not in made]
    once = without_dead_code(replace(trace, inputs=[var for var in trace.inputs if var in trace.weights], outputs=derived))
    if sum(var.aval.size for each in once.equations for var in variables(each.invars)) < _LEAST_WORK:
        return None
    return Hoisted(once, replace(rest, inputs=[*rest.inputs, *derived]))


def _spreads(equation: Equation) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and equation.outvars[0].aval.size > equation.invars[0].aval.size
