"""The interpreter: it traces a plan's steps into JAX, one op at a time."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sdjax.ir.dtypes import is_text, makes_text
from sdjax.ir.errors import DTypeError, GraphError, printable
from sdjax.ir.graph import GRADIENT, IF, SCAN, WHILE, Node, Value
from sdjax.kernels.registry import KERNELS
from sdjax.lowering import branches as control
from sdjax.lowering import loops, symbolic
from sdjax.lowering.autocast import autocast
from sdjax.lowering.block_writes import write_block
from sdjax.lowering.checks import Check
from sdjax.lowering.effects import Effects, Update
from sdjax.lowering.folding import assigned
from sdjax.lowering.frame import Frame, narrowed
from sdjax.lowering.lora import MATMULS, thin_matmul
from sdjax.lowering.numerics import Widened, has_half_statistics, round_floats, round_stochastically, through_float32
from sdjax.lowering.optimize.patterns import FINDERS
from sdjax.lowering.optimize.patterns.fusion import with_patterns
from sdjax.lowering.optimize.pipeline import differentiable
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import TAPE, Plan, Step
from sdjax.lowering.remat import in_segments
from sdjax.lowering.tape import NotStaticError, concrete
from sdjax.ops import (
    OPS,
    Op,
    builtin_kernels,  # noqa: F401 (it registers them)
)
from sdjax.ops.apply import apply
from sdjax.ops.context import Context, Requirement
from sdjax.ops.custom import require_compatible
from sdjax.ops.problems import Problem
from sdjax.ops.registry import CUSTOM
from sdjax.ops.straight_through import Codes, with_surrogates, without_surrogate
from sdjax.ops.tensor_list import INDEXED_OPS, is_uneven
from sdjax.transforms.freezing import running_statistics

_HANDLERS = {IF: control.if_cond, WHILE: loops.while_loop, SCAN: loops.scan, GRADIENT: control.gradient}
_LEAST_TO_REPEAT = 8  # steps


def program(plan: Plan, fixed: Mapping[Value, Any], options: CompileOptions) -> Callable[..., Any]:
    """The plan as a function from lists of its weights and its feeds to its outputs and effects."""

    def forward(weights: Sequence[Any], feeds: Sequence[Any], grad_probes: Mapping[Value, Any] | None = None) -> Any:
        arguments = dict(zip((*plan.weights, *plan.feeds), (*weights, *feeds), strict=True))
        results, effects = evaluate(plan, arguments, fixed, options, grad_probes)
        for value, result in zip(plan.outputs, results, strict=True) if plan.has_strings else ():
            if is_text(result):
                raise DTypeError(f"{value.name!r} holds strings or maps, which have no gradient.\n  {value.origin}")
        return results, effects

    return differentiable(forward, options.target) if options.reverse else forward


def evaluate(
    plan: Plan,
    arguments: Mapping[Value, Any],
    fixed: Mapping[Value, Any],
    options: CompileOptions,
    grad_probes: Mapping[Value, jax.Array] | None = None,
    drive: Callable[[Frame], None] | None = None,
    outputs: Sequence[Value] | None = None,
) -> tuple[list[jax.Array], Effects]:
    """The plan's outputs and effects.

    Args:
        arguments: The weights and feeds: tracers, or arrays for a run op by op.
        fixed: The NumPy arrays that the program is specialised to, and the driver's tape.
        grad_probes: Zeros to add to some values, so that any tensor can be differentiated against.
        drive: Runs the plan's steps in its own way, such as one at a time.
        outputs: In place of the plan's, where `drive` stops early.
    """
    tape = fixed.get(TAPE)
    device = {**plan.baked, **(tape.texts if tape else {}), **arguments}
    frame = Frame(plan, options, _interpret, {**plan.baked, **fixed}, device, grad_probes or {}, tape=tape)
    frame.device.update({v: _probed(frame.array(v), x) for v, x in frame.grad_probes.items() if v in frame.device})
    precision = options.precision or jax.default_matmul_precision.value
    with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
        if drive or options.remat:
            (drive or in_segments)(frame)
        elif options.target and options.target.rounding and any(step.node.op in FINDERS for step in plan.steps):
            with_patterns(frame)
        else:
            _interpret(frame, plan.steps)
    last = {update.value: update for update in frame.effects.updates}
    checks = frame.effects.checks and frame.narrowing.claim(frame.effects.checks, plan.outputs)
    effects = Effects(checks, [*last.values()], frame.effects.trips)
    return [frame.array(value) for value in (plan.outputs if outputs is None else outputs)], effects


def _interpret(frame: Frame, steps: Iterable[Step]) -> None:
    for step in steps:
        node = step.node
        if step.on_host:
            # Values that depend on loop variables can be folded only while that loop is unrolled.
            if all(
                v in (frame.host if known else frame.device)
                for v, known in zip(node.inputs, step.from_host, strict=True)
            ):
                frame.host.update(zip(node.outputs, _apply_rule(frame, step), strict=True))
            continue
        with jax.named_scope(printable(node.outputs[0].name)):  # for profiles and lowered programs
            if node.op in MATMULS:
                results = thin_matmul(frame, step, _apply_rule)
            elif node.op == "scatter_slices":
                results = write_block(frame, node) or _apply_rule(frame, step)
            else:
                results = _HANDLERS.get(node.op, _apply_rule)(frame, step)
        for value, result in zip(node.outputs, results, strict=True):
            frame.device[value] = _probed(result, frame.grad_probes[value]) if value in frame.grad_probes else result
            if value in frame.grad_probes and value in frame.widened and frame.widened[value].narrow is result:
                wide = frame.widened[value].wide
                frame.widened[value] = Widened(frame.device[value], wide + frame.grad_probes[value].astype(wide.dtype))
        if step.bodies:
            frame.publish(node.outputs)
            frame.narrowing.follow(node)


def _probed(result: Any, grad_probe: Any) -> Any:
    return jax.tree.map(operator.add, without_surrogate(result), grad_probe)


def _apply_rule(frame: Frame, step: Step) -> Sequence[Any]:
    node, op = step.node, OPS[step.node.op]
    given = [frame.known(v) if known else frame.device[v] for v, known in zip(node.inputs, step.from_host, strict=True)]
    if symbolic.BOUNDS.get() is not None:
        if step.on_host and (folded := symbolic.fold(node, given)) is not None:
            return folded
        step, given = symbolic.bind(step, given)
        if (opened := symbolic.run_open(node := step.node, given)) is not None:
            return opened
    if node.op in INDEXED_OPS and is_uneven(*given):
        given[1] = frame.known(node.inputs[1])
    operands = [x.array if isinstance(x, Codes) else x for x in given]
    if frame.effects.updates and (statistics := running_statistics(node)):
        # A batch norm that is used twice in one run updates its statistics in turn.
        latest = {update.value: update.array for update in frame.effects.updates if update.value in statistics}
        operands = [latest.get(value, x) for value, x in zip(node.inputs, operands, strict=True)]
    training = frame.options.training is not False and frame.options.training_for(node)
    context = Context(step.on_host, training, frame.key(node) if op.random else None, frame.options.reverse)
    if node.op in CUSTOM:
        require_compatible(node)
    chosen = frame.options.with_kernels(op, node.outputs[0].name) if node.op in KERNELS and not step.on_host else op
    run: Callable[..., Sequence[Any]] = functools.partial(apply, chosen, node.params, node.attrs, context=context)
    if frame.options.target and chosen is op and not step.on_host and len(frame.plan.steps) >= _LEAST_TO_REPEAT:
        run = functools.partial(frame.repeats.apply, chosen, node, context=context)
    try:
        if frame.plan.has_strings and not step.on_host and _needs_host(op, node, operands):
            return _apply_on_host(frame, node, operands)
        narrow = None if step.on_host else frame.options.autocast
        results = run(operands) if narrow is None else autocast(op, node.params, operands, narrow, run)
        if step.widened and not step.on_host and all(map(operator.is_, given, operands)):
            results = through_float32(node, operands, results, frame.widened, context, rounded=step.rounded)
        elif step.rounded and not step.on_host:
            results = list(map(round_floats, results))
        if not (step.on_host or jax.enable_x64.value):
            context.requirements += frame.narrowing.check(node, operands, results)
        if frame.options.reverse and not step.on_host:
            results = with_surrogates(op, node.params, node.attrs, given, results, context)
    except Problem as problem:
        raise problem.explain(node, [operand.shape for operand in operands]) from problem.__cause__
    if not frame.replaying:
        for requirement in context.requirements:
            if node.op == "gather" and requirement.values is operands[1] and _must_hold(frame, node, requirement):
                continue
            # The host can check an unmodified feed, unless it is used in a branch or a loop.
            feeds = frame.plan.feeds if frame.report is None else ()
            fed = next((v for v in feeds if frame.device.get(v) is requirement.values), None)
            frame.check(Check.of(requirement, node, fed))
    frame.effects.updates.extend(_update(frame, node, name, array) for name, array in context.assignments.items())
    return results


def _must_hold(frame: Frame, gather: Node, requirement: Requirement) -> bool:
    """Whether the indices are positions that cannot pass the end, as where a classifier looks up its label."""
    value = gather.inputs[1]
    while value.node and not value.feed_type and value.node.op in ("identity", "reshape", "squeeze", "expand_dims"):
        value = value.node.inputs[0]
    if not value.node or value.feed_type or value.node.op not in ("argmax", "argmin"):
        return False
    # Where sizes depend on data, the frame may hold only some rows of the operand.
    if frame.plan.uncertain or (x := frame.device.get(value.node.inputs[0])) is None:
        return False
    _, low, high, _ = requirement
    size, count = math.prod(x.shape), requirement.values.size
    return all(type(n) is int for n in (low, high, size, count)) and low <= 0 < size <= high * count


def _needs_host(op: Op, node: Node, operands: Sequence[Any]) -> bool:
    return op.host_only or makes_text(node.attrs) or any(map(is_text, operands))


def _apply_on_host(frame: Frame, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    """Run an op on strings. The driver runs it eagerly, and a traced program reads its results from the tape."""
    role = "is read by an op that runs on the host"
    if not frame.driver:
        if stored := assigned(node):  # a traced program could not return the new strings
            raise NotStaticError(stored[0], "is assigned strings")
        numbers = frame.device[TAPE].items if TAPE in frame.device else None
        if frame.tape is None or (kept := frame.tape.recall(node, frame.path, numbers)) is None:
            raise NotStaticError((*node.inputs, *node.outputs)[0], role)
        return kept
    arrays = [concrete(value, x, role) for value, x in zip(node.inputs, operands, strict=True)]
    results = apply(OPS[node.op], node.params, node.attrs, arrays, Context(on_host=True))
    results = jax.tree.map(lambda x: x if is_text(x) else narrowed(node.outputs[0], x), results)
    if frame.tape:
        frame.tape.keep(node, frame.path, results)
    frame.effects.updates.extend(Update(results[0], value) for value in assigned(node) if value.stored)
    return results


def _update(frame: Frame, node: Node, parameter: str, array: jax.Array) -> Update:
    if frame.rolled:  # a `lax` branch or loop can have no side effects, so the driver must run this one
        raise NotStaticError(node.outputs[0], "is assigned inside a branch or a loop")
    (value,) = node.given(parameter)
    fits = array.shape == value.type.shape or (node.attrs.get("resize") and not frame.options.reverse)
    if not value.stored or value.inline or not fits:
        raise GraphError(
            f"{node!r} must store an array of the shape {array.shape} in its {parameter}, so {value.name!r} must be "
            f"a constant or a variable of that shape.\n  {node.origin}"
        )
    if frame.options.stochastic_rounding and has_half_statistics(node) and parameter != "count":
        key = jax.random.fold_in(frame.key(node), node.params.index(parameter))
        array = round_stochastically(array, value.type.dtype, key)
    # A copy, since two stored tensors must not share a buffer that a training step donates.
    return Update(jnp.array(jax.lax.stop_gradient(array), jax.dtypes.canonicalize_dtype(value.type.dtype)), value)
