"""Warning of a notebook cell that adds a loss to an earlier one, as running it a second time does."""

import sys
import warnings
from collections.abc import Sequence

from sdjax.ir.errors import printable
from sdjax.ir.graph import Graph, Value

_MOST_LISTED = 5

_marked: dict[Graph, list[Value]] = {}  # in the running cell: each graph's losses after the last that was added


def watch_losses(graph: Graph, earlier: Sequence[Value]) -> None:
    """Call this after adding a loss to `earlier`. It waits for the end of the cell, which may yet set the losses."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return

    def after_cell(result: object) -> None:
        shell.events.unregister("post_run_cell", after_cell)
        # `set_loss_variables` makes a new list, and so says that the sum is meant.
        if _marked.pop(graph) is graph.losses and {*earlier} & {*graph.losses} and {*graph.losses} - {*earlier}:
            warnings.warn_explicit(_message(graph.losses), UserWarning, "sdjax", 0)

    if graph not in _marked:
        shell.events.register("post_run_cell", after_cell)
    _marked[graph] = graph.losses


def _message(losses: Sequence[Value]) -> str:
    lines = [f"  {printable(value.name)}, {value.origin}" for value in losses[-_MOST_LISTED:]]
    head = f"this cell added a loss to a graph that had one, so the loss is now the sum of {len(losses)} tensors:"
    advice = "If you ran a cell again, keep one: sd.set_loss_variables(loss). If you mean the sum, give that call all."
    return "\n".join([head, *lines, advice])
