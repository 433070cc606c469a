"""Exporting a stored model as a file that Java SameDiff loads."""

import warnings
from collections.abc import Iterable
from typing import Any

from sdjax.exporters.samediff import rules as rules  # which registers them
from sdjax.exporters.samediff.control import Walk
from sdjax.exporters.samediff.encoding import encode
from sdjax.exporters.samediff.net import Net
from sdjax.exporters.samediff.training import write_training
from sdjax.formats.atomic import replacing
from sdjax.formats.refusals import report_lines
from sdjax.importers.samediff.wiring import FORMAT
from sdjax.ir.errors import UnsupportedError, listing
from sdjax.ir.graph import Node, VariableType, ancestors, between
from sdjax.ir.origin import ForeignNode, caller
from sdjax.ir.stored import StoredModel
from sdjax.transforms.losses import config_decides


def write(
    model: StoredModel, path: Any, *, outputs: Iterable[str] | None = None, save_training_config: bool = True
) -> None:
    """Write the file. Everything that Java cannot express is reported in one error.

    Args:
        outputs: Write only what these tensors need, without the training config.
        save_training_config: False leaves out the config and the updater's state.
    """
    graph = model.graph
    if outputs is None:
        roots = [*graph.outputs, *graph.losses, *graph.unconsumed()]
        sources = [value for value in graph.values if value.kind is not VariableType.ARRAY and not value.inline]
    else:
        roots = [graph[name] for name in outputs]
        sources = [value for value in roots if value.kind is not VariableType.ARRAY]
    nodes = ancestors(roots)
    walk = Walk(net := Net(graph), {value for node in nodes for value in node.inputs})
    for value in sources:
        try:
            net.declare(value)
        except UnsupportedError as error:
            walk.problems[f"a {value.kind} {error}"][value.name] = None
    walk.write(nodes, named=True)
    flat = net.finished(value.name for value in sources)
    problems = report_lines(walk.problems, 3)
    named = model.training.config.get("loss_variables", ()) if model.training else ()
    losses = named if graph.losses and config_decides(graph, named) else [value.name for value in graph.losses]
    flat.losses = [name for name in losses if name in flat.variables]  # in Java, marked losses override the config
    if model.training is not None and save_training_config and outputs is None:
        problems += [f"  {problem}" for problem in write_training(flat, model.training)]
        problems += _wrongly_trained(model, walk.misleading)
    if problems:
        advice = "To write only a part of the graph, pass outputs=."
        raise UnsupportedError("\n".join(["Java SameDiff cannot express:", *problems, advice]))
    if flat.config is not None and (lost := [node.outputs[0].name for node in nodes if _has_training_mode(node)]):
        warnings.warn_explicit(
            f"Java has no training mode, so {listing(lost)} will run as in inference, also if the file is trained "
            "further. Pass save_training_config=False for a file to run only, or save as .sdjax to go on training.",
            UserWarning,
            *caller(),
        )
    with replacing(path) as file:
        file.write(encode(flat))


def _has_training_mode(node: Node) -> bool:
    switched = ("dropout", "switched_dropout", "by_mode", "training_batch_norm")
    return node.op in switched or node.attrs.get("decay") is not None


def _wrongly_trained(model: StoredModel, misleading: set[Node]) -> list[str]:
    """Report ops on the training path whose Java gradient is wrong, except those imported from a Java file."""
    graph, config = model.graph, model.training.config if model.training else {}
    losses = [*graph.losses, *filter(None, map(graph.get, config.get("loss_variables") or ()))] or graph.unconsumed()
    return [
        f"  the gradient of {node!r}, which it gets wrong; pass save_training_config=False for a file to run only"
        for node in between(graph.of_kind(VariableType.VARIABLE), losses)
        if node in misleading and not (isinstance(node.origin, ForeignNode) and node.origin.format == FORMAT)
    ]
