"""Users' own ops: their entries in the registry, and what a saved graph says of them."""

import json
from collections.abc import Mapping

from sdjax.ir.errors import SdjaxError, UnsupportedError
from sdjax.ir.graph import Graph

PREFIX = "custom."  # of every custom op's name, so that no built-in op, present or future, can share it
_ATTACHMENT = "custom_ops"
_MODULES: dict[str, str] = {}


def describe(graph: Graph) -> dict[str, bytes]:
    """The attachments that say where the graph's custom ops were defined."""
    modules = {node.op: _MODULES[node.op] for node in graph.nodes if node.op in _MODULES}
    return {_ATTACHMENT: json.dumps(modules, sort_keys=True).encode()} if modules else {}


def missing(op_name: str, attachments: Mapping[str, bytes]) -> SdjaxError:
    """The error for a saved graph that uses an op which is not registered. Nothing is imported for the user."""
    if not op_name.startswith(PREFIX):
        return UnsupportedError(f"the graph uses the op {op_name!r}, which this version of sdjax lacks. Upgrade sdjax.")
    try:
        module = json.loads(attachments[_ATTACHMENT])[op_name]
    except (KeyError, TypeError, ValueError, RecursionError):
        module = None
    if module == "__main__":
        advice = "The script or notebook that saved the graph defined it: run its @sdjax.custom_op definition first."
    elif isinstance(module, str) and all(part.isidentifier() for part in module.split(".")):
        advice = f"The file says that the module {module} defines it: if you trust that, run `import {module}` first."
    else:
        advice = "Import the module that defines it with @sdjax.custom_op first."
    return UnsupportedError(f"the graph uses the custom op {op_name!r}, which is not registered. {advice}")
