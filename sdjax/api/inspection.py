"""Looking into a graph: its summary, its picture, how its ops are lowered, and the programs that JAX compiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from sdjax.api.display import drawing
from sdjax.api.display.drawing import Drawing
from sdjax.api.display.summary import Text, columns, layer_summary, tensor_summary
from sdjax.api.graph.weights import roles_of
from sdjax.api.names import Feeds, default_outputs, read_feeds, requested
from sdjax.ir.errors import ArgumentError, UnknownNameError, count, listing
from sdjax.ir.graph import Value
from sdjax.kernels.native import library
from sdjax.kernels.pallas.custom import read_platforms
from sdjax.lowering.optimize.target import target_for
from sdjax.lowering.plan import Plan
from sdjax.runtime.executable import Program, recording
from sdjax.runtime.explain import ExplainedNode, with_native_kernels, with_verdicts
from sdjax.runtime.explain import explain as explain_nodes
from sdjax.runtime.preview import Rewrites, grouped, preview_rewrites
from sdjax.runtime.runtime import Runtime
from sdjax.runtime.weights import lowering_platform
from sdjax.train.optimizer import matching

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


class Explanation(Text):
    """The table that `sd.explain()` gives, as text.

    Attributes:
        platform: The platform that it describes.
        nodes: Its rows, by the name of each node's first result.
        rewrites: For each rewrite that the optimiser makes, the nodes that it changes.
    """

    platform: str
    nodes: Mapping[str, ExplainedNode]
    rewrites: Mapping[str, list[str]]


def summary(sd: SameDiff, feeds: Feeds = None, *, depth: int | None = None, tensors: bool = False) -> str:
    """The bytes and FLOPs, and a table of the layers or name scopes, with their output shapes and parameters.

    Args:
        feeds: Count the FLOPs of the default outputs for these. Without them, each open size counts as 1.
        depth: How many levels of scopes to list. By default, as many as fit 60 lines.
        tensors: List every tensor instead, with the op that computes it.
    """
    graph, outputs = sd._graph, default_outputs(sd)
    fed, depth = None if feeds is None else read_feeds(graph, feeds), None if depth is None else count(depth, "depth")
    if tensors and depth is not None:
        raise ArgumentError("summary takes a depth or tensors=True, not both.")
    frozen = set[Value]()
    for pattern in sd._training_config.frozen if sd._training_config else ():
        with suppress(UnknownNameError):  # that is for `fit` to report
            frozen.update(matching(graph, pattern, "frozen"))
    losses = [value for name in sd.loss_variables if (value := graph.get(name))]
    if tensors:
        return tensor_summary(sd._runtime, outputs, losses, fed, frozen)
    roles = roles_of(graph, [value for value in graph.arrays if not value.inline])
    return layer_summary(
        sd._runtime, outputs, losses, fed, {value for value in roles if roles[value] != "fixed"}, frozen, depth
    )


def draw(sd: SameDiff, scope: str | None = None, *, depth: int | None = None) -> Drawing:
    """The graph as SVG text, which a notebook shows as a picture. A scope of names can be one box.

    Args:
        scope: Draw only what lies in this scope, such as "encoder/layer.0".
        depth: How many levels of scopes to open. By default, as many as leave the picture small.
    """
    if not isinstance(scope, str | None):
        raise ArgumentError(f"scope must be a string such as 'encoder/layer.0', not {scope!r}.")
    depth = None if depth is None else count(depth, "depth", 0)
    return drawing.draw(sd._graph, default_outputs(sd), scope, depth)


@contextmanager
def record_programs(sd: SameDiff) -> Iterator[list[Program]]:
    """Yield a list that collects the jaxpr and the StableHLO of each program that the block runs.

    The programs do run. The graph's cache is cleared first, so that those compiled earlier are recorded too.
    """
    sd._runtime.invalidate()
    with recording() as programs:
        yield programs


def explain(
    sd: SameDiff, feeds: Mapping[Any, Any] | None = None, outputs: Any = None, *, platform: str | None = None
) -> Explanation:
    """How each node that `outputs` need is computed and why, and what the optimiser rewrites in `output`.

    Nothing is compiled or run.

    Args:
        feeds: Arrays or `jax.ShapeDtypeStruct`s for any of the placeholders, where a choice depends on open sizes.
        platform: "cpu", "gpu", "cuda", "rocm" or "tpu". By default, that of the graph's device.
    """
    if not isinstance(platform, str | None):
        raise ArgumentError(f"platform must be one name, not {platform!r}.")
    platform = lowering_platform(sd._runtime.weights.device) if platform is None else min(read_platforms(platform))
    plan, fed = sd._runtime.plan(tuple(requested(sd, outputs).values())), read_feeds(sd._graph, feeds)
    nodes = explain_nodes(sd._graph, plan, fed, sd._runtime.options.kernels, platform)
    heading, rewrites = _rewrites(sd._runtime, plan, fed, platform)
    nodes = with_verdicts(with_native_kernels(nodes, rewrites), rewrites)
    explanation = Explanation(_table(nodes, platform, _native_status(sd._runtime), heading, rewrites))
    explanation.platform, explanation.nodes, explanation.rewrites = platform, nodes, rewrites
    return explanation


def _rewrites(runtime: Runtime, plan: Plan, fed: Mapping[Value, Any], platform: str) -> tuple[str, Rewrites]:
    if (target := target_for(platform, runtime.options.optimize, runtime.options.kernels)) is None:
        return "Rewrites are off", {}
    if (found := preview_rewrites(runtime, plan, fed, target)) is not None:
        guessed = [value for value in plan.placeholders if value not in fed and value.type.size is None]
        return "Rewrites" + (", with 1 for each open size" if guessed else ""), found
    made = grouped(runtime.derived.rewrites) if platform == lowering_platform(runtime.weights.device) else {}
    return "Rewrites, which only a run can tell here, in the runs so far", made


def _native_status(runtime: Runtime) -> library.Status:
    if runtime.options.kernels is False or not runtime.options.optimize:
        return library.Status("", f"sd.{'kernels' if runtime.options.optimize else 'optimize'} is False")
    return library.status()


def _table(
    nodes: Mapping[str, ExplainedNode], platform: str, native: library.Status, heading: str, rewrites: Rewrites
) -> str:
    kernels = sum(node.implementation == "kernel" for node in nodes.values())
    note = ", which a CPU interprets" if kernels and platform == "cpu" else ""
    rows = [("name", "op", "runs as", "why")]
    lines = columns(rows + [(name, node.op, node.implementation, node.reason) for name, node in nodes.items()])
    made = columns((name, f"{len(changed):,}", listing(changed, 3)) for name, changed in rewrites.items())
    first = f"On {platform}: {len(nodes):,} ops, {kernels:,} of them as Pallas kernels{note}"
    status = [f"Native kernels: {native}"] if platform == "cpu" else []
    return "\n".join([first, *status, "", f"{heading}:{'' if made else ' none'}", *made, "", *lines])
