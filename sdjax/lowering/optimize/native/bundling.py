"""The kernels' biases and other small weights, in one array.

Each argument costs a call about a microsecond, and a network for phones has a hundred of these.
"""

import itertools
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
_CACHE_LINE = 16  # floats


def bundle_small_weights(trace: Trace, job: Job) -> Trace:
    if not (job.final and trace.weights and (isa := library.status().instruction_set)):
        return trace
    flow, target = Dataflow(trace, job.target.rounding), library.load(isa).target

    def suits(atom: Atom) -> bool:
        if is_literal(atom) or atom.aval.dtype != np.float32 or atom.aval.size >= LEAST_WORK:
            return False
        return flow.is_weight_only(atom) and suits_numpy(replace(trace, equations=flow.between((), atom)))

    places = {
        each.outvars[0]: [n for n, atom in enumerate(each.invars) if n >= first and suits(atom)]
        for each in trace.equations
        if each.primitive.name == KERNEL and each.params["target_name"] == target
        if (first := _FIRST.get(dict(each.params["attributes"])["kernel"])) and not flow.is_weight_only(*each.invars)
    }
    readers = [each for each in trace.equations if each.outvars and places.get(each.outvars[0])]
    found = dict.fromkeys(each.invars[n] for each in readers for n in places[each.outvars[0]])
    parts = sorted(found, key=lambda var: var.aval.size % _CACHE_LINE > 0)  # so that most are aligned
    if len(parts) < LEAST_COUNT or sum(var.aval.size for var in parts) < LEAST_WORK:
        return trace
    starts = dict(zip(parts, itertools.accumulate((var.aval.size for var in parts), initial=0), strict=False))
    bundle: list[Atom] = []

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        if not (own := equation.outvars and places.get(equation.outvars[0])):
            return None
        bundle[:] = bundle or [edit.emit(_joined, *parts)]
        operands, layouts = list(equation.invars), list(equation.params["input_layouts"])
        for n in own:
            operands[n], layouts[n] = bundle[0], (0,)
        offsets = [(f"start_{n}", np.int64(starts[equation.invars[n]])) for n in own]
        attributes = *equation.params["attributes"], ("bundled", np.int64(sum(1 << n for n in own))), *offsets
        shape = equation.outvars[0].aval.shape
        return edit.clone(equation, operands, shape, input_layouts=tuple(layouts), attributes=attributes)

    return Editor(flow.weights_first(), job).run(rule)


def _joined(*parts: Any) -> Any:
    return lax.concatenate([lax.reshape(part, [part.size]) for part in parts], 0)
