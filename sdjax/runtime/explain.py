"""What lowering chooses for each node of a plan, worked out from inferred types without running anything."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from sdjax.ir.errors import listing
from sdjax.ir.graph import STRUCTURAL, Graph, Node, Value
from sdjax.ir.types import SMALL, TensorType
from sdjax.kernels.autotune import LAX
from sdjax.kernels.pallas.custom import gpu_refusal
from sdjax.kernels.registry import KERNELS, Kernel, Setting, candidates, choose
from sdjax.lowering.optimize.native.matching import PREFIX
from sdjax.lowering.options import TIMED
from sdjax.lowering.plan import Plan, all_steps
from sdjax.ops import OPS, Op
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.custom import require_compatible
from sdjax.ops.inference import check, type_of
from sdjax.ops.problems import Problem
from sdjax.ops.promotion import Weak
from sdjax.ops.registry import CUSTOM
from sdjax.runtime.feeds import prepare

_GUESS = 128  # for open sizes, where only the kind of the traced program matters


@dataclass(frozen=True)
class ExplainedNode:
    """How one node is computed.

    Attributes:
        implementation: "lax", "kernel" (Pallas), "native", "host", or "undecided" where open sizes or a timing decide.
    """

    op: str
    implementation: str
    reason: str


def explain(
    graph: Graph, plan: Plan, fed: Mapping[Value, Any], setting: Setting, platform: str
) -> dict[str, ExplainedNode]:
    """The explanations, by the name of each node's first result, in the order in which they run."""
    if fed:
        graph = copy.copy(graph)
        graph.inferred = {value: _fed_type(value, data) for value, data in fed.items()}
    steps = list(all_steps(plan.steps))
    on_device = {step.node for step in steps if not step.on_host}
    return {
        node.outputs[0].name: ExplainedNode(
            node.op,
            *(_on_device(graph, node, setting, platform) if node in on_device else ("host", "it decides a shape")),
        )
        for node in dict.fromkeys(step.node for step in steps)
    }


def with_native_kernels(
    nodes: Mapping[str, ExplainedNode], rewrites: Mapping[str, list[str]]
) -> dict[str, ExplainedNode]:
    """With the nodes that the optimizer gives to native kernels, wholly or in part, marked so."""
    kernels: dict[str, list[str]] = {}
    for rewrite, changed in rewrites.items():
        for name in changed if rewrite.startswith(PREFIX) else ():
            kernels.setdefault(name, []).append(rewrite.removeprefix(PREFIX))
    return {
        name: ExplainedNode(node.op, "native", ", ".join(kernels[name])) if name in kernels else node
        for name, node in nodes.items()
    }


def with_verdicts(nodes: Mapping[str, ExplainedNode], rewrites: Mapping[str, list[str]]) -> dict[str, ExplainedNode]:
    """With the outcome of each contest between kernels that has been held."""
    found = dict(nodes)
    for rewrite, changed in rewrites.items():
        if rewrite.startswith(TIMED) and " won " in (verdict := rewrite.removeprefix(TIMED)):
            implementation = "lax" if verdict.startswith(f"{LAX} ") else "kernel"
            found |= {name: ExplainedNode(nodes[name].op, implementation, verdict) for name in changed if name in nodes}
    return found


def _fed_type(value: Value, data: Any) -> TensorType:
    if isinstance(data, jax.ShapeDtypeStruct):
        prepare(value, value.type, np.broadcast_to(np.zeros((), value.type.dtype), data.shape), "the feed")
        return TensorType(value.type.dtype, data.shape)
    array = prepare(value, value.type, data, "the feed")
    entries = tuple(np.asarray(array).ravel().tolist()) if array.size <= SMALL else None
    return TensorType(value.type.dtype, array.shape, entries)


def _on_device(graph: Graph, node: Node, setting: Setting, platform: str) -> tuple[str, str]:
    if node.op in STRUCTURAL:
        return "lax", "it runs other nodes"
    require_compatible(node)
    op = OPS[node.op]
    if node.op not in KERNELS and node.op in CUSTOM and "pallas_call" in str(_trace(graph, node, op)):
        return "kernel", "its only implementation calls a kernel" + _if_interpreted(graph, node, op, platform)
    if rivals := candidates(node.op, setting, platform):
        return "undecided", f"lax and {listing(k.name for k in rivals)} are timed on the device, where they suit"
    undecided = []

    def refusal(kernel: Kernel) -> str | None:
        if (limits := kernel.refusal) is None:
            return None
        check(graph, node)
        found = []

        def probe(*args: Any, **kwargs: Any) -> Any:
            found.append(limits(platform, *args, **kwargs))
            return ()

        if _is_known(graph, node):
            _trace(graph, node, replace(op, rule=probe))
        if not found:
            undecided.append(kernel)
        return found[0] if found else None

    kernel, reason = choose(node.op, setting, platform, refusal)
    if undecided:
        return "undecided", f"{reason}, if it suits sizes that are open here: pass feeds to see"
    if kernel and kernel.only:
        reason += _if_interpreted(graph, node, op, platform)
    elif kernel and node.op in CUSTOM and (why := _refused(graph, node, replace(op, rule=kernel.impl), platform)):
        return "lax" if _is_known(graph, node) else "undecided", why
    return "kernel" if kernel else "lax", reason


def _refused(graph: Graph, node: Node, op: Op, platform: str) -> str | None:
    reason = gpu_refusal(lambda: _trace(graph, node, op), platform)
    return reason and reason + ("" if _is_known(graph, node) else f", with {_GUESS} for each open size")


def _if_interpreted(graph: Graph, node: Node, op: Op, platform: str) -> str:
    return f", and is interpreted. {reason}" if (reason := _refused(graph, node, op, platform)) else ""


def _is_known(graph: Graph, node: Node) -> bool:
    op = OPS[node.op]
    types = [(type_of(graph, v), op.params[name]) for v, name in zip(node.inputs, node.params, strict=True)]
    return all(
        param.measured or (t.dtype is not None and t.size is not None and (not param.static or _has_entries(t)))
        for t, param in types
    )


def _has_entries(t: TensorType) -> bool:
    return t.entries is not None and None not in t.entries


def _trace(graph: Graph, node: Node, op: Op) -> Any:
    """The program of `op` for the node's inputs, or None if it cannot take them."""
    types = [type_of(graph, value) for value in node.inputs]
    shapes = [tuple(_GUESS if size is None else size for size in t.shape or ()) for t in types]

    def operand(t: TensorType, shape: tuple[int, ...], name: str) -> Any:
        if not (_has_entries(t) or op.params[name].static):
            return jax.numpy.zeros(shape, t.dtype)
        array = np.array(t.entries if _has_entries(t) else np.zeros(shape), t.dtype).reshape(shape)
        return Weak(array) if t.weak else array

    try:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
            return jax.make_jaxpr(
                lambda: apply(op, node.params, node.attrs, list(map(operand, types, shapes, node.params)), Context())
            )()
    except Problem:
        return None
