"""Tracing a plan with each decomposed pattern replaced by its fused op.

The decomposition is traced too, so its errors stay the same and its intermediates can still be read. Otherwise it
is dead code, so it is left out where it only repeats one that was replaced.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from sdjax.ir.dtypes import FLOAT32
from sdjax.ir.errors import printable
from sdjax.ir.graph import Value
from sdjax.lowering.frame import Frame
from sdjax.lowering.numerics import round_floats
from sdjax.lowering.optimize.patterns import Match, recognise
from sdjax.lowering.optimize.pipeline import PASSES
from sdjax.lowering.optimize.target import note
from sdjax.lowering.plan import Plan, Step
from sdjax.lowering.repeats import describe
from sdjax.ops import OPS
from sdjax.ops.context import Context, current
from sdjax.ops.promotion import Weak


def with_patterns(frame: Frame) -> None:
    """Run the plan's steps."""
    steps = frame.plan.steps
    constants = {value: x.array if isinstance(x, Weak) else x for value, x in frame.plan.baked.items()}
    matches = recognise((step.node for step in steps if not step.on_host), constants)
    groups = _self_contained(frame.plan, matches)
    deferred = {step.node for group in groups.values() for step in group[:-1]}
    replaced: set[Hashable] = set()
    for step in steps:
        result = step.node.outputs[0]
        if step.on_host or result not in matches:
            if step.on_host or step.node not in deferred:
                frame.interpret(frame, [step])
            continue
        match, group = matches[result], groups.get(result, [step])
        key = _signature(frame, group) if result in groups else None
        if key not in replaced or (array := _computed(frame, match)) is None:
            frame.interpret(frame, group)
            if (array := _computed(frame, match)) is None or array.shape != frame.device[result].shape:
                continue
            if key is not None:
                replaced.add(key)
        note(f"{match.name} recognised", result.name)
        frame.device[result] = round_floats(array) if step.rounded else array


def _self_contained(plan: Plan, matches: Mapping[Value, Match]) -> dict[Value, list[Step]]:
    """The steps of each pattern whose intermediates nothing else reads, by its result."""
    if not matches or any(step.bodies for step in plan.steps):
        return {}
    places = {step.node.outputs[0]: place for place, step in enumerate(plan.steps) if not step.on_host}
    readers = defaultdict[Value, set[int]](set)
    for place, step in enumerate(plan.steps):
        for value in step.node.reads():
            readers[value].add(place)
    found, kept = {}, {*plan.outputs, *matches}
    for result, match in matches.items():
        made = [value for value in match.inner if value in places]
        own = {places[value] for value in (*made, result)}
        if kept.isdisjoint(made) and all(readers[value] <= own for value in made):
            found[result] = [plan.steps[place] for place in sorted(own)]
    return found


def _signature(frame: Frame, steps: Sequence[Step]) -> Hashable:
    """Equal for groups of steps that do the same to operands of the same types. None if that cannot be told."""
    numbers, parts = dict[Value, int](), list[Hashable]()
    for step in steps:
        node = step.node
        for value, known in zip(node.inputs, step.from_host, strict=True):
            if known or value not in numbers:
                if (found := describe(frame.peek(value) if known else frame.device[value])) is None:
                    return None
                parts.append(found)
            parts.append(None if known else numbers.setdefault(value, len(numbers)))
        numbers[node.outputs[0]] = len(numbers)
        parts.append((node.op, node.params, repr(node.attrs)))
    return tuple(parts)


def _computed(frame: Frame, match: Match) -> Any:
    """The pattern's result from its op, or None if that cannot replace it here."""
    options, op = frame.options, frame.options.with_kernels(OPS[match.op], match.result.name)
    between = [value for value in (*match.inner, match.result) if value not in frame.plan.baked]
    if any(value in frame.grad_probes for value in (*match.inner, match.result)) or (
        match.stops_gradients and options.reverse
    ):
        return None
    # A platform without passes of its own uses patterns only to reach a kernel.
    if not (options.target and options.target.platform in PASSES) and op is OPS[match.op]:
        return None
    if options.autocast is not None and match.name == "attention":
        return None
    if any(frame.device[value].dtype not in (FLOAT32, bool) for value in between if value in frame.device):
        return None
    arrays = [frame.array(value) for value in match.inputs]
    if any(array.dtype != FLOAT32 or not all(isinstance(n, int) and n for n in array.shape) for array in arrays):
        return None
    token = current.set(Context())
    try:
        with jax.named_scope(printable(match.result.name)):
            key = op, match.compute.func, repr(match.compute.keywords)  # kernels are chosen for each node
            return frame.repeats.jitted(key, lambda *arrays: match.compute(op.rule, *arrays))(*arrays)
    finally:
        current.reset(token)
