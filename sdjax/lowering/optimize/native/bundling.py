"""The kernels' biases and other small weights, in one array for each dtype.

Each argument costs a call about a microsecond, and a network for phones has a hundred of these.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from sdjax.kernels.native import library
from sdjax.lowering.optimize.common.hoisting import LEAST_WORK
from sdjax.lowering.optimize.common.in_numpy import suits_numpy
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.matching import KERNEL, Dataflow
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, is_literal

LEAST_COUNT = 16
# The kernels that can take operands from a bundle, and the first position from which they can.
_FIRST = {"convolution": 1, "depthwise": 1, "banded": 1, "signals": 1, "normalize": 1, "matmul": 2}
_FIRST |= {"integer_product": 1}
_CACHE_LINE = 64  # bytes
_MOST_CODES = 1 << 14  # elements of integer weights, which are copied anyway or are few


def bundle_small_weights(trace: Trace, job: Job) -> Trace:
    if not (job.final and trace.weights and (isa := library.status().instruction_set)):
        return trace
    flow, target = Dataflow(trace, job.target.rounding), library.load(isa).target

    def suits(atom: Atom, kernel: str) -> bool:
        if is_literal(atom) or atom.aval.size >= (LEAST_WORK if atom.aval.dtype == np.float32 else _MOST_CODES):
            return False
        if kernel == "integer_product":
            if atom.aval.size == 1:  # the kernel tells one scale from one for each column by the size of its buffer
                return False
        elif atom.aval.dtype != np.float32:
            return False
        return flow.is_weight_only(atom) and suits_numpy(replace(trace, equations=flow.between((), atom)))

    places = {
        each.outvars[0]: [n for n, atom in enumerate(each.invars) if n >= first and suits(atom, kernel)]
        for each in trace.equations
        if each.primitive.name == KERNEL and each.params["target_name"] == target
        if (first := _FIRST.get(kernel := dict(each.params["attributes"])["kernel"]))
        if not flow.is_weight_only(*each.invars)
    }
    readers = [each for each in trace.equations if each.outvars and places.get(each.outvars[0])]
    found = dict.fromkeys(each.invars[n] for each in readers for n in places[each.outvars[0]])
    if len(found) < LEAST_COUNT or sum(var.aval.size for var in found) < LEAST_WORK:
        return trace
    parts, starts, bundles = dict[np.dtype, list[Atom]](), dict[Atom, int](), dict[np.dtype, Atom]()
    for var in sorted(found, key=lambda var: var.aval.size * var.aval.dtype.itemsize % _CACHE_LINE > 0):  # most align
        before = parts.setdefault(var.aval.dtype, [])
        starts[var] = starts[before[-1]] + before[-1].aval.size if before else 0
        before.append(var)

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        if not (own := equation.outvars and places.get(equation.outvars[0])):
            return None
        if not bundles:
            bundles.update({dtype: edit.emit(_joined, *group) for dtype, group in parts.items()})
        operands, layouts = list(equation.invars), list(equation.params["input_layouts"])
        for n in own:
            operands[n], layouts[n] = bundles[operands[n].aval.dtype], (0,)
        offsets = [(f"start_{n}", np.int64(starts[equation.invars[n]])) for n in own]
        attributes = *equation.params["attributes"], ("bundled", np.int64(sum(1 << n for n in own))), *offsets
        shape = equation.outvars[0].aval.shape
        return edit.clone(equation, operands, shape, input_layouts=tuple(layouts), attributes=attributes)

    return Editor(flow.weights_first(), job).run(rule)


def _joined(*parts: Any) -> Any:
    return lax.concatenate([lax.reshape(part, [part.size]) for part in parts], 0)
