"""Optimising the bodies of branches, loops and rematerialised segments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from jax import lax

from sdjax.lowering.optimize.common.hoisting import hoist
from sdjax.lowering.optimize.cpu.matmul import drop_precision
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.native import ON_CODES, is_enabled, use_native_kernels
from sdjax.lowering.optimize.native.matching import Dataflow
from sdjax.lowering.optimize.native.recurrence import CELLS
from sdjax.lowering.optimize.primitives import CONVOLUTION, MATMUL, POOLS
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import (
    REMATERIALISED,
    Atom,
    Equation,
    Trace,
    as_closed,
    flatten,
    is_literal,
    scan_options,
    scan_sizes,
    size_in_bytes,
)

BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches", **dict.fromkeys(REMATERIALISED, "jaxpr")}
_WORTH = (CONVOLUTION, *POOLS, *BODIES, *CELLS)
_MOST_BYTES_TO_HOIST_FROM = 64 << 20  # each branch keeps a copy of its own, whether it runs or not
# XLA compiles a loop with less as one function, which a kernel would prevent.
_LEAST_WEIGHTS_IN_LOOP, _LEAST_WORK_IN_LOOP = 1 << 14, 1 << 16  # elements, and multiplications


def inline_single_steps(trace: Trace, job: Job) -> Trace:
    """A scan of one step, as in a streaming recurrent layer, becomes its body, whose weights can then be packed."""

    def rule(edit: Editor, equation: Equation) -> list[Atom] | None:
        if equation.params["length"] != 1:
            return None
        constants, carried = scan_sizes(equation)

        def step(*operands: Any) -> list[Any]:
            rows = (x.reshape(x.shape[1:]) for x in operands[constants + carried :])
            results = flatten(equation.params["jaxpr"], final=True)(*operands[: constants + carried], *rows)
            return [*results[:carried], *(lax.expand_dims(x, (0,)) for x in results[carried:])]

        return edit.emit(step, *equation.invars)

    return rewrite(trace, job, rule, "scan") if job.final else trace


def in_bodies(trace: Trace, job: Job, optimise: Callable[[Trace, Job], Trace]) -> Trace:
    has_few_weights = 0 < sum(map(size_in_bytes, trace.weights)) <= _MOST_BYTES_TO_HOIST_FROM

    def optimised(old: Trace, is_loop: bool = False) -> Trace:
        if old.has(*_WORTH):
            return optimise(old, job)
        # The other matmul rewrites were no faster in a loop, and nor were the float kernels on unpacked weights.
        return drop_precision(use_native_kernels(old, job, ON_CODES) if is_loop else use_native_kernels(old, job), job)

    def body(jaxpr: Any, is_loop: bool) -> Any:
        closed = as_closed(jaxpr)
        if closed.consts or not (old := flatten(closed, job.final)).has(*_WORTH, MATMUL):
            return jaxpr
        inner = optimised(old, is_loop)
        if inner is old or inner.constants:  # which a body may not have
            return jaxpr
        return inner.closed() if closed is jaxpr else inner.closed().jaxpr

    def rule(edit: Editor, equation: Equation) -> list[Atom]:
        params, name = equation.params, BODIES[equation.primitive.name]
        is_plain_cond = equation.primitive.name == "cond" and not params.get("branches_platforms")
        if is_plain_cond and has_few_weights and (results := _with_weights_outside(edit, equation, optimised)):
            return results
        old, is_loop = params[name], equation.primitive.name in ("scan", "while")
        if is_loop and has_few_weights and (results := _loop_with_weights_outside(edit, equation, optimise)):
            return results
        new = tuple(body(each, is_loop) for each in old) if isinstance(old, tuple) else body(old, is_loop)
        edit.append(equation.replace(params=params | {name: new}))
        return equation.outvars

    return rewrite(trace, job, rule, *BODIES)


def _with_weights_outside(edit: Editor, cond: Equation, optimised: Callable[[Trace], Trace]) -> list[Atom] | None:
    """A branch whose work on weights, such as packing them, comes before it, from where it can be hoisted."""
    fixed = [not is_literal(atom) and edit.is_weight_only(atom) for atom in cond.invars[1:]]
    branches = [flatten(as_closed(each), final=True) for each in cond.params["branches"]]
    if not any(fixed) or not any(each.has(*_WORTH, MATMUL) for each in branches):
        return None
    branches = [optimised(replace(each, weights=frozenset(compress(each.inputs, fixed)))) for each in branches]

    def switch(index: Any, *operands: Any) -> list[Any]:
        return lax.switch(index, [_prepared(each, operands) for each in branches])

    return edit.emit(switch, *cond.invars)


def _loop_with_weights_outside(
    edit: Editor, loop: Equation, optimise: Callable[[Trace, Job], Trace]
) -> list[Atom] | None:
    """The same for a loop that multiplies by large weights, as a decoder or a hand-written recurrent layer does."""
    params, is_scan = loop.params, loop.primitive.name == "scan"
    if not is_scan and params["cond_jaxpr"].out_avals[0].ndim:  # under `vmap`, each example stops on its own
        return None
    start, count = (0, scan_sizes(loop)[0]) if is_scan else (params["cond_nconsts"], params["body_nconsts"])
    fixed = [not is_literal(atom) and edit.is_weight_only(atom) for atom in loop.invars[start : start + count]]
    body = flatten(as_closed(params[BODIES[loop.primitive.name]]), final=True)
    body = replace(body, weights=frozenset(compress(body.inputs, fixed)))
    if not is_enabled(edit.job) or not _has_large_layer(body):
        return None
    body = optimise(body, edit.job)

    def scan(*operands: Any) -> list[Any]:
        step, carried = _prepared(body, operands[:count]), scan_sizes(loop)[1]

        def advance(state: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = step(*state, *rows)
            return results[:carried], results[carried:]

        first, rows = list(operands[count : count + carried]), operands[count + carried :]
        last, stacked = lax.scan(advance, first, rows, **scan_options(params))
        return [*last, *stacked]

    def repeat(*operands: Any) -> list[Any]:
        step, first = _prepared(body, operands[start : start + count]), list(operands[start + count :])
        test = partial(flatten(as_closed(params["cond_jaxpr"]), final=True), *operands[:start])
        return lax.while_loop(lambda state: test(*state)[0], lambda state: step(*state), first)

    return edit.emit(scan if is_scan else repeat, *loop.invars)


def _has_large_layer(body: Trace) -> bool:
    flow = Dataflow(body, rounding=False)
    for layer in (each for each in body.equations if each.primitive.name in (MATMUL, CONVOLUTION)):
        size = max((atom.aval.size for atom in layer.invars if flow.is_weight_only(atom)), default=0)
        rows = math.prod(layer.outvars[0].aval.shape[:-1])
        if size >= _LEAST_WEIGHTS_IN_LOOP and rows * size >= _LEAST_WORK_IN_LOOP:
            return True
    return False


def _prepared(body: Trace, leading: Sequence[Any]) -> Callable[..., list[Any]]:
    """`body` as a function of its other operands. Its work on the weights among the leading ones is done now."""
    if (parts := hoist(body)) is None:
        return partial(body, *leading)
    derived = replace(parts.once, inputs=body.inputs[: len(leading)])(*leading)
    return partial(replace(parts.rest, inputs=[*parts.derived, *body.inputs]), *derived, *leading)
