"""Calls, branches and loops."""

from collections.abc import Sequence
from typing import Any

import jax

from sdjax.importers.jax.translation import CALLS, JaxBuilder, is_open, rule
from sdjax.ir.dtypes import INT64
from sdjax.ir.graph import Value


@rule(" ".join(CALLS))
def call(b: JaxBuilder, *operands: Any, jaxpr: Any = None, call_jaxpr: Any = None, **_: Any) -> list[Any]:
    return b.inline(call_jaxpr if jaxpr is None else jaxpr, operands)


@rule("call_hi_primitive")
def high_level(b: JaxBuilder, *operands: Value, _prim: Any) -> list[Value]:
    # Others of the kind declare a derivative, which their expansion would lose.
    if (name := type(_prim).__name__) not in ("SearchSorted", "Nonzero", "Einsum"):
        raise b.refusal(f"for {name}")
    return b.expanded(lambda *given: _prim.expand(*jax.tree.unflatten(_prim.in_tree, given)), operands)


@rule("name")
def named(b: JaxBuilder, x: Value, *, name: str) -> Value:
    return b.on_name(name, x)


@rule("platform_index")
def platform_index(b: JaxBuilder, *, platforms: Sequence[Any]) -> Value:
    return b.constant(_portable(b, platforms), b.dtype)


def _portable(b: JaxBuilder, platforms: Sequence[Any]) -> int:
    """A graph runs anywhere, so it takes the default of `lax.platform_dependent`, or else the CPU's branch."""
    usable = [position for position, names in enumerate(platforms) if names is None or "cpu" in names]
    if not usable:
        raise b.refusal("with no branch for a CPU")
    return usable[-1]


@rule("cond")
def cond(
    b: JaxBuilder, index: Value, *operands: Value, branches: Sequence[Any], branches_platforms: Any = None
) -> list[Value]:
    if branches_platforms is not None:  # the other branches may hold anything
        return b.inline(branches[_portable(b, branches_platforms)], operands)
    return b.switch(index, branches, lambda branch: b.inline(branch, operands))


@rule("while")
def while_loop(
    b: JaxBuilder, *operands: Value, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Value]:
    first = cond_nconsts + body_nconsts
    state = operands[first:]
    mapped = cond_jaxpr.out_avals[0].ndim  # under vmap each row has its own condition, and stops when that fails

    def running(now: Sequence[Value]) -> Value:
        return b.inline(cond_jaxpr, [*operands[:cond_nconsts], *now])[0]

    def advance(*now: Value) -> list[Value]:
        following = b.inline(body_jaxpr, [*operands[cond_nconsts:first], *now])
        for position, aval in enumerate(body_jaxpr.out_avals if mapped else ()):
            rows = (
                b("expand_dims", running(now), list(range(mapped, aval.ndim))) if aval.ndim > mapped else running(now)
            )
            following[position] = b("where", rows, following[position], now[position])
        return following

    test = b.closure("condition", lambda *now: [b("reduce_any", running(now)) if mapped else running(now)], state)
    return b.while_loop(test, b.closure("body", advance, state), state, None)


@rule("scan")
def scan(b: JaxBuilder, *operands: Value, jaxpr: Any, length: Any, reverse: bool, **_: Any) -> list[Value]:
    # JAX's releases state the counts in different ways, but whatever is scanned over or stacked has one more axis.
    scanned = sum(outer.aval.ndim > inner.ndim for outer, inner in zip(b.equation.invars, jaxpr.in_avals, strict=True))
    carried = sum(out.aval.ndim == inner.ndim for out, inner in zip(b.equation.outvars, jaxpr.out_avals, strict=True))
    end = len(operands) - scanned
    fixed, state, xs = operands[: end - carried], operands[end - carried : end], operands[end:]
    step = b.closure("step", lambda *now: b.inline(jaxpr, [*fixed, *now]), state, xs)
    steps = None if xs else b.size(length) if is_open(length) else b.constant(length, INT64)
    return b.scan(step, state, xs, steps, reverse)
