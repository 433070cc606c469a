"""The gradient of a recurrent layer's weights as one product after the loop.

Going back through a scan, JAX adds a small product to that gradient at every step, and so reads and writes all of it.
Here the steps give their operands instead, and one product sums over the steps and the batch together.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from jax import lax

from sdjax.rewrites.dead_code import without_dead_code
from sdjax.rewrites.editor import Editor, rewrite
from sdjax.rewrites.primitives import PRODUCT, is_float32
from sdjax.rewrites.target import Job
from sdjax.rewrites.trace import Atom, Equation, Trace, Var, flatten, is_literal, scan_sizes, size_in_bytes

_MOST_BYTES = 256 << 20  # that the steps may give for one sum


class _Sum(NamedTuple):
    """A carried value that only ever has a product added to it."""

    product: Equation
    order: tuple[int, ...] | None  # of a transpose between the two


def sum_after_loops(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, "scan") if job.final else trace


def _rule(edit: Editor, equation: Equation) -> list[Atom] | None:
    params, (constants, carried) = equation.params, scan_sizes(equation)
    body = flatten(params["jaxpr"], final=True)
    makers, uses = {var: each for each in body.equations for var in each.outvars}, body.uses()
    sums = {}
    for n, (before, after) in enumerate(zip(body.inputs[constants:][:carried], body.outputs, strict=False)):
        found = not is_literal(after) and uses[before] == uses[after] == 1 and _sum(before, after, makers)
        if found and 0 < params["length"] * sum(map(size_in_bytes, found.product.invars)) <= _MOST_BYTES:
            sums[n] = found
    if not sums:
        return None
    edit.note("recurrent gradient as one product")

    def loop(*operands: Any) -> list[Any]:
        return _scan(
            body, sums, operands[:constants], operands[constants:][:carried], operands[constants + carried :], params
        )

    return edit.emit(loop, *equation.invars)


def _sum(before: Var, after: Var, makers: dict[Var, Equation]) -> _Sum | None:
    add = makers.get(after)
    if add is None or add.primitive.name not in ("add", "add_any") or not any(x is before for x in add.invars):
        return None
    (term,), order = (x for x in add.invars if x is not before), None
    maker = None if is_literal(term) or term.aval.shape != before.aval.shape else makers.get(term)
    if maker is not None and maker.primitive.name == "transpose":
        maker, order = makers.get(maker.invars[0]), maker.params["permutation"]
    if maker is None or maker.primitive.name != PRODUCT or not is_float32(maker):
        return None
    return _Sum(maker, order)


def _scan(body: Trace, sums: dict[int, _Sum], constants: Any, firsts: Any, rows: Any, params: Any) -> list[Any]:
    kept = [n for n in range(len(firsts)) if n not in sums]
    operands = [atom for each in sums.values() for atom in each.product.invars]
    step = without_dead_code(
        replace(body, outputs=[*(body.outputs[n] for n in kept), *body.outputs[len(firsts) :], *operands])
    )

    def advance(state: list[Any], row: Any) -> tuple[list[Any], list[Any]]:
        carried = dict(enumerate(firsts)) | dict(zip(kept, state, strict=True))
        results = step(*constants, *carried.values(), *row)
        return results[: len(kept)], results[len(kept) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    state, stacked = lax.scan(advance, [firsts[n] for n in kept], rows, **options)
    lasts, given = dict(zip(kept, state, strict=True)), iter(stacked[-len(operands) :])
    for n, (product, order) in sums.items():
        summed, batch = ([[axis + 1 for axis in axes] for axes in pair] for pair in product.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in summed), tuple(map(tuple, batch))
        total = lax.dot_general(next(given), next(given), numbers, product.params["precision"])
        lasts[n] = firsts[n] + (total if order is None else lax.transpose(total, order))
    return [*(lasts[n] for n in range(len(firsts))), *stacked[: -len(operands)]]
