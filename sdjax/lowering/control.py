"""Tracing the nodes that run other nodes: branches, loops and gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import DTypeError, ShapeError
from sdjax.ir.graph import GRADIENT, IF, SCAN, WHILE, Node
from sdjax.lowering.checks import Check, float_dtype
from sdjax.lowering.frame import Frame, Report
from sdjax.lowering.irreversible import irreversible
from sdjax.lowering.plan import KEY, Step
from sdjax.ops.context import Requirement
from sdjax.ops.tensor_list import TensorList


def _run(
    frame: Frame, step: Step, region: int, arguments: Sequence[Any] = (), turn: Any = None
) -> tuple[list[Any], Report]:
    """The results of one of a node's regions. In a loop, `turn` makes each step draw its own random numbers."""
    params, results = step.node.regions[region]
    bindings = dict(zip(params, arguments, strict=True))
    if turn is not None and KEY in frame.device:
        bindings[KEY] = jax.random.key_data(jax.random.fold_in(frame.key(step.node), turn))
    inner = frame.inner(bindings)
    found = inner.results(step.bodies[region], results)
    assert inner.report is not None
    return found, inner.report


def _truth(node: Node, predicate: Any) -> Any:
    if predicate.dtype != bool or predicate.size != 1:
        error = ShapeError if predicate.dtype == bool else DTypeError
        raise error(
            f"{node!r} needs one boolean as its condition, not {predicate.shape} {predicate.dtype}.\n  {node.origin}"
        )
    return predicate.reshape(())


def _require_alike(node: Node, first: Sequence[Any], second: Sequence[Any], complaint: str) -> None:
    for position, (a, b) in enumerate(zip(first, second, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            error = ShapeError if a.dtype == b.dtype else DTypeError
            text = complaint.format(position, f"{a.shape} {a.dtype}", f"{b.shape} {b.dtype}")
            raise error(f"{node!r} {text}.\n  {node.origin}")


def _is_shapeless(value: Any) -> bool:
    return isinstance(value, TensorList) and value.shapeless


def _shaped_like(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`values`, where a tensor array with nothing in it yet takes its elements' shape from its counterpart."""
    pairs = zip(values, others, strict=False)
    return [a.shaped(b.rows.shape[1:]) if _is_shapeless(a) and b.rows is not None else a for a, b in pairs]


def _if_cond(frame: Frame, step: Step) -> Sequence[Any]:
    node, first = step.node, len(frame.numbered)
    if step.from_host[0]:
        predicate = frame.host[node.inputs[0]]
        taken = 0 if _truth(node, getattr(predicate, "array", predicate)) else 1
        return frame.results(step.bodies[taken], node.regions[taken].results)
    lists = any(value.type.is_list for value in node.outputs)
    others = [jax.eval_shape(lambda side=side: _run(frame, step, side)[0]) for side in (1, 0) if lists]
    traced: list[list[Any]] = []

    def branch(side: int) -> Any:
        results, report = _run(frame, step, side)
        traced.append(_shaped_like(results, others[side]) if lists else results)
        _require_alike(node, traced[0], traced[-1], "gives its result {} as {} in one branch and as {} in the other")
        return traced[-1], report

    results, report = lax.cond(_truth(node, frame.array(node.inputs[0])), lambda: branch(0), lambda: branch(1))
    frame.absorb(report, first)
    return results


_CHANGED = "must keep the shape and dtype of its variable {}, but a step turns {} into {}"


class _Loop(NamedTuple):
    state: list[Any]
    going: Any
    turn: Any
    report: Report


def _while_loop(frame: Frame, step: Step) -> Sequence[Any]:
    node, first = step.node, len(frame.numbered)
    state = [frame.array(value) for value in node.given("init")]
    turn = jnp.zeros((), frame.blank().trips.dtype)
    if any(map(_is_shapeless, state)):
        state = _shaped_like(state, jax.eval_shape(lambda: _run(frame, step, 1, state, turn)[0]))

    def tested(state: list[Any], turn: Any, report: Report) -> _Loop:
        (going,), more = _run(frame, step, 0, state, turn)
        return _Loop(state, _truth(node, going), turn, report.then(more))

    def advance(loop: _Loop) -> _Loop:
        state, report = _run(frame, step, 1, loop.state, loop.turn)
        _require_alike(node, loop.state, state, _CHANGED)
        return tested(state, loop.turn + 1, loop.report.then(report))

    def running(loop: _Loop) -> Any:
        return loop.going & (loop.report.fault[0] == 0)  # after a bad index, the loop might never end

    loop = tested(state, turn, frame.blank())
    bound = node.attrs["max_iterations"]
    if bound is None and frame.mode.bounds and frame.mode.reverse:
        bound = frame.mode.bounds[frame.plan.unbounded.index(node)]
    if bound is None:
        loop = lax.while_loop(running, advance, loop)
        trips = loop.report.trips.at[frame.plan.unbounded.index(node)].max(loop.turn)
        frame.absorb(loop.report._replace(trips=trips), first)
        return irreversible(loop.state, f"{node!r} needs max_iterations= to be differentiated here.\n  {node.origin}")
    if frame.mode.reverse:
        loop, _ = lax.scan(
            lambda loop, _: (lax.cond(running(loop), advance, lambda same: same, loop), None), loop, length=bound
        )
    else:
        loop = lax.while_loop(lambda loop: running(loop) & (loop.turn < bound), advance, loop)
    frame.absorb(loop.report, first)
    complaint = f"had not finished after max_iterations={bound} steps"
    frame.check(Check.of(Requirement(loop.going.astype(np.int8), 0, 1, complaint), node, None))
    # Under the caller's jit nothing can be raised, so an unfinished loop gives NaN, and so does its gradient.
    return jax.tree.map(
        lambda x: x * jnp.where(loop.going, np.nan, 1).astype(x.dtype) if is_float(x.dtype) else x, loop.state
    )


def _scan(frame: Frame, step: Step) -> Sequence[Any]:
    node, first = step.node, len(frame.numbered)
    state, xs = ([frame.array(value) for value in node.given(role)] for role in ("init", "xs"))
    given = [node.attrs["length"], *(np.asarray(frame.host[value]).item() for value in node.given("length"))]
    lengths = {x.shape[0] if x.ndim else -1 for x in xs} | {length for length in given if length is not None}
    if len(lengths) != 1 or (length := min(lengths)) < 0:
        shapes = ", ".join(str(x.shape) for x in xs)
        raise ShapeError(f"{node!r} needs one length, but has {sorted(lengths)} from its xs {shapes}.\n  {node.origin}")
    if any(map(_is_shapeless, state)):
        rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in xs]
        state = _shaped_like(state, jax.eval_shape(lambda rows: _run(frame, step, 0, [*state, *rows], 0)[0], rows))

    def advance(carry: tuple[list[Any], Report], item: tuple[list[Any], Any]) -> Any:
        results, report = _run(frame, step, 0, [*carry[0], *item[0]], item[1])
        _require_alike(node, carry[0], results[: len(state)], _CHANGED)
        return (results[: len(state)], carry[1].then(report)), results[len(state) :]

    (final, report), ys = lax.scan(
        advance, (state, frame.blank()), (xs, jnp.arange(length)), reverse=node.attrs["reverse"]
    )
    frame.absorb(report, first)
    return [*final, *ys]


def _gradient(frame: Frame, step: Step) -> Sequence[Any]:
    """Run the steps between `wrt` and `of` again, under `grad`. XLA merges them with the first run."""
    wrt, targets = step.node.given("wrt"), step.node.given("of")
    # Before its loops are counted, only forward mode can go through them. XLA drops it unless a count needs it.
    mode = frame.mode._replace(reverse=not frame.mode.counting)

    def total(zeros: list[jax.Array]) -> jax.Array:
        own = dict(zip(wrt, zeros, strict=True))
        nudges = {**frame.nudges, **{value: zero + frame.nudges.get(value, 0) for value, zero in own.items()}}
        inner = frame.inner({v: frame.array(v) + z for v, z in own.items()}, mode=mode, nudges=nudges, replaying=True)
        results = inner.results(step.bodies[0], targets)
        wide = jnp.result_type(float)
        return jnp.stack(
            [r.astype(float_dtype(v, r)).sum(dtype=wide) for v, r in zip(targets, results, strict=True)]
        ).sum()

    zeros = [jnp.zeros(frame.array(value).shape, float_dtype(value, frame.array(value))) for value in wrt]
    found = (jax.grad if mode.reverse else jax.jacfwd)(total)(zeros)
    return [gradient.astype(zero.dtype) for gradient, zero in zip(found, zeros, strict=True)]


HANDLERS: dict[str, Callable[[Frame, Step], Sequence[Any]]] = {
    IF: _if_cond,
    WHILE: _while_loop,
    SCAN: _scan,
    GRADIENT: _gradient,
}
