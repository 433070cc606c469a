"""LSTM and GRU layers, which their ops trace as primitives of their own, as native kernels."""

from dataclasses import replace

from sdjax.kernels.native import recurrence
from sdjax.kernels.native.recurrence import backward_p, forward_p
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.native.matching import PREFIX, call
from sdjax.lowering.optimize.target import Job, note
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, node_of, variables

CELLS = (forward_p.name, backward_p.name)


def use_native_cells(trace: Trace, job: Job) -> Trace:
    """It comes before the other kernels, which then find the matmul that gives the weights' gradient."""
    return rewrite(_with_directions_paired(trace), job, _rule, *CELLS) if job.final else trace


def _with_directions_paired(trace: Trace) -> Trace:
    """The two halves of a bidirectional layer as one equation, so that one kernel can divide the cores between them."""
    equations, first = list[Equation](), None
    for equation in trace.equations:
        if first is not None and not set(first.outvars).isdisjoint(variables(equation.invars)):
            first = None
        if equation.primitive is forward_p and equation.invars[0].aval.shape[0] > 1:
            if first is not None and _are_opposite(first, equation):
                equations = [each for each in equations if each is not first]
                invars, outvars = [*first.invars, *equation.invars], [*first.outvars, *equation.outvars]
                equations.append(first.replace(invars=invars, outvars=outvars))
                note(PREFIX + equation.params["cell"].kind, node_of(equation))
                first = None
                continue
            first = equation
        equations.append(equation)
    return replace(trace, equations=equations)


def _are_opposite(a: Equation, b: Equation) -> bool:
    cell = a.params["cell"]
    is_alike = a.invars[0].aval.shape == b.invars[0].aval.shape
    return is_alike and b.params["cell"] == cell._replace(reverse=not cell.reverse)


def _rule(edit: Editor, equation: Equation) -> list[Atom]:
    cell = equation.params["cell"]
    inputs, weights = equation.invars[:2]
    if inputs.aval.shape[0] == 1 and not edit.is_weight_only(weights):  # one step does not repay their packing
        definition = recurrence.pull_back if equation.primitive is backward_p else recurrence.scan_cell
        return edit.emit(definition, *equation.invars, cell=cell)
    if equation.primitive is backward_p:
        edit.note(f"{PREFIX}{cell.kind} gradient")
        return call(edit, recurrence.backward, *equation.invars, cell=cell)
    edit.note(PREFIX + cell.kind)
    count = 4 + (cell.kind == "LSTM")  # of one direction's results
    outputs, old_h, saved = (any(edit.uses[var] for var in equation.outvars[n::count]) for n in range(3))
    results = call(edit, recurrence.forward, *equation.invars, cell=cell, read=(outputs, old_h or saved))
    # What the kernel does not write is not read either, and needs no replacement.
    return [new if edit.uses[old] else old for old, new in zip(equation.outvars, results, strict=True)]
