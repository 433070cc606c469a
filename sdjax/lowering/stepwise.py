"""Running a graph op by op, so that each result can be looked at as it appears."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from sdjax.ir.dtypes import HostArray, kind_of
from sdjax.ir.errors import NonFiniteError, printable
from sdjax.ir.graph import Node, Value
from sdjax.lowering.checks import verify
from sdjax.lowering.evaluate import evaluate
from sdjax.lowering.frame import Frame
from sdjax.lowering.plan import Step
from sdjax.lowering.runtime import Runtime

Observer = Callable[[Node, Mapping[Value, Any], float], None]


def run_stepwise(
    runtime: Runtime, outputs: tuple[Value, ...], fed: Mapping[Value, Any], observe: Observer, training: bool = False
) -> list[HostArray]:
    """As `Runtime.output`, calling `observe(node, all values so far, seconds)` after each op on the device.

    A branch or a loop counts as one op.
    """
    plan, mode = runtime.plan(outputs), runtime.mode(training)
    inputs = runtime.inputs(plan, fed, mode)
    mode = runtime.counted(plan, inputs, mode)
    started = time.perf_counter()

    def after_step(frame: Frame, step: Step) -> None:
        nonlocal started
        verify(frame.effects.checks, inputs.feeds)
        frame.effects.checks.clear()
        if not step.on_host:
            jax.block_until_ready([frame.device[value] for value in step.node.outputs])
            observe(step.node, frame.device, time.perf_counter() - started)
        started = time.perf_counter()

    with runtime.lock, runtime.scope(plan):
        arrays = runtime.weights(plan.weights) + runtime.place([inputs.feeds[value] for value in plan.feeds])
        arguments = dict(zip((*plan.weights, *plan.feeds), arrays, strict=True))
        results, effects = evaluate(plan, arguments, inputs.fixed, mode, after_step=after_step)
        runtime.commit(effects, inputs.feeds)
        return [np.array(result) for result in results]


def panic(node: Node, values: Mapping[Value, Any], *, nan: bool, inf: bool) -> None:
    """Raise if one of the node's results holds what is looked for."""
    for value in node.outputs:
        for array in map(np.asarray, jax.tree.leaves(values[value])):
            if kind_of(array.dtype) in "fc" and (bad := (nan & np.isnan(array)) | (inf & np.isinf(array))).any():
                sources = "".join(_span(each, values[each]) for each in dict.fromkeys(node.inputs) if each in values)
                raise NonFiniteError(
                    f"{node!r} gave {array[bad][0]} in {int(bad.sum())} of {array.size} elements."
                    f"{sources}\n  {node.origin}"
                )


def _span(value: Value, found: Any) -> str:
    arrays = jax.tree.leaves(found)
    if len(arrays) != 1 or not (array := np.asarray(arrays[0])).size or kind_of(array.dtype) == "c":
        return ""
    with np.errstate(invalid="ignore"):
        return f"\n  its input {printable(value.name)} runs from {array.min()} to {array.max()}"
