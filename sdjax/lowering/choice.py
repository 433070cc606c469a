"""Choosing between an op's rule on lax and a kernel."""

from sdjax.ir.graph import Node
from sdjax.lowering.frame import Mode
from sdjax.ops import Op


def implementation(op: Op, mode: Mode, node: Node | None = None) -> Op:
    """What runs on the device for `op`."""
    return op
