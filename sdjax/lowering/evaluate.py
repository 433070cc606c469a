"""The interpreter: it traces a plan's steps into JAX, one op at a time."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sdjax.ir.errors import GraphError, UnsupportedError
from sdjax.ir.graph import Node, Value
from sdjax.lowering.autocast import autocast
from sdjax.lowering.checks import Check
from sdjax.lowering.choice import implementation
from sdjax.lowering.control import HANDLERS
from sdjax.lowering.effects import Effects, Update
from sdjax.lowering.frame import Frame, Mode
from sdjax.lowering.plan import Plan, Step
from sdjax.lowering.remat import in_segments
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.problems import Problem


def evaluate(
    plan: Plan,
    arguments: Mapping[Value, Any],
    fixed: Mapping[Value, Any],
    mode: Mode,
    nudges: Mapping[Value, jax.Array] | None = None,
    drive: Callable[[Frame], None] | None = None,
) -> tuple[list[jax.Array], Effects]:
    """The plan's outputs and effects.

    Args:
        arguments: The weights and feeds: tracers, or arrays for a run op by op.
        fixed: The NumPy arrays that the program is specialised to.
        nudges: Zeros to add to some values, which gives differentiation a handle on any tensor.
        drive: Runs the plan's steps in its own way, such as one at a time.
    """
    frame = Frame(plan, mode, _interpret, {**plan.baked, **fixed}, {**plan.baked, **arguments}, nudges or {})
    frame.device.update({v: frame.array(v) + nudge for v, nudge in frame.nudges.items() if v in frame.device})
    precision = mode.precision or jax.default_matmul_precision.value
    with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
        if drive or mode.remat:
            (drive or in_segments)(frame)
        else:
            _interpret(frame, plan.steps)
    return [frame.array(value) for value in plan.outputs], frame.effects


def _interpret(frame: Frame, steps: Iterable[Step]) -> None:
    for step in steps:
        results = HANDLERS.get(step.node.op, _apply_rule)(frame, step)
        for value, result in zip(step.node.outputs, results, strict=True):
            if step.on_host:
                frame.host[value] = result
            else:
                frame.device[value] = result + frame.nudges[value] if value in frame.nudges else result


def _apply_rule(frame: Frame, step: Step) -> Sequence[Any]:
    node, op = step.node, OPS[step.node.op]
    operands = [
        (frame.host if known else frame.device)[v] for v, known in zip(node.inputs, step.from_host, strict=True)
    ]
    context = Context(step.on_host, frame.mode.training, frame.key(node) if op.random else None)
    run = functools.partial(
        apply, op if step.on_host else implementation(op, frame.mode), node.params, node.attrs, context=context
    )
    try:
        narrow = None if step.on_host else frame.mode.autocast
        results = run(operands) if narrow is None else autocast(op, node.params, operands, narrow, run)
    except Problem as problem:
        raise problem.explain(node, [operand.shape for operand in operands]) from problem.__cause__
    if not frame.replaying:
        for requirement in context.requirements:
            # The host can check a feed that is used as it was fed, unless that use is in a branch or a loop.
            feeds = frame.plan.feeds if frame.report is None else ()
            frame.check(
                Check.of(requirement, node, next((v for v in feeds if frame.device[v] is requirement.values), None))
            )
        frame.effects.updates.extend(_update(frame, node, name, array) for name, array in context.assignments.items())
    return results


def _update(frame: Frame, node: Node, parameter: str, array: jax.Array) -> Update:
    if frame.report is not None:
        raise UnsupportedError(
            f"{node!r} assigns to its {parameter} inside a branch or a loop. Return the new value from there, and "
            f"store it outside with sd.assign_variable.\n  {node.origin}"
        )
    (value,) = node.given(parameter)
    if not value.stored or value.inline or array.shape != value.type.shape:
        raise GraphError(
            f"{node!r} must store an array of the shape {array.shape} in its {parameter}, so {value.name!r} must be "
            f"a constant or a variable of that shape.\n  {node.origin}"
        )
    # A copy, since two stored tensors must not share a buffer that a training step donates.
    return Update(jnp.array(jax.lax.stop_gradient(array), jax.dtypes.canonicalize_dtype(value.type.dtype)), value)
