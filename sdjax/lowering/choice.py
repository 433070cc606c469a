"""Choosing between an op's rule on lax and a kernel."""

from sdjax.lowering.frame import Mode
from sdjax.ops import Op


def implementation(op: Op, mode: Mode) -> Op:
    """What runs on the device for `op`."""
    return op
