"""Scatters that write one block, as slice updates.

PyTorch exports `x[:, a:b] = y` as a ScatterND with the coordinates of every element, which it computes from shapes.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from sdjax.ir.graph import Node, Value
from sdjax.kernels.native.hints import is_hinting
from sdjax.lowering.folding import is_pure, operands
from sdjax.lowering.frame import Frame, plain
from sdjax.lowering.optimize.target import note
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.problems import Problem

_MOST_DEPTH = 200  # of the chain of ops behind the coordinates


def write_block(frame: Frame, node: Node) -> list[Any] | None:
    """The result of a `scatter_slices`, or None if it must scatter."""
    plan = frame.plan
    # The driver, loops and decoders may have a tensor in another shape than that which gave the coordinates.
    if not is_hinting() or frame.padded or plan.uncertain or plan.has_control_flow or plan.has_strings:
        return None
    x, indices, updates = (frame.device[value] for value in node.inputs)
    if node.attrs["reduction"] != "none" or not all(isinstance(each, jax.Array) for each in (x, updates)):
        return None
    if x.dtype != updates.dtype or not (indices := plain(indices)).size or not indices.ndim:
        return None
    depth = indices.shape[-1]
    if depth > x.ndim or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        return None
    if (known := _folded(frame, node.inputs[1], {}, _MOST_DEPTH)) is None:
        return None
    if (block := _block(plain(known).reshape(-1, depth), x.shape[:depth])) is None:
        return None
    note("scatter as a slice update", node.outputs[0].name)
    starts, sizes = block
    return [lax.dynamic_update_slice(x, updates.reshape(*sizes, *x.shape[depth:]), starts + [0] * (x.ndim - depth))]


def _block(coordinates: Any, shape: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
    """The start and sizes of the block whose elements these rows list in row-major order."""
    starts, last = coordinates[0].tolist(), coordinates[-1].tolist()
    sizes = [end + 1 - start for start, end in zip(starts, last, strict=True)]
    is_inside = all(0 <= start <= end < size for start, end, size in zip(starts, last, shape, strict=True))
    if not is_inside or math.prod(sizes) != len(coordinates):
        return None
    grid, lines = coordinates.reshape(*sizes, -1), np.indices(sizes, sparse=True)
    is_block = all((grid[..., axis] == starts[axis] + line).all() for axis, line in enumerate(lines))
    return (starts, sizes) if is_block else None


def _folded(frame: Frame, value: Value, found: dict[Value, Any], depth: int) -> Any:
    """The value in NumPy, if it follows from shapes and from what the program is specialised to."""
    if value in frame.host or value in found:
        return frame.host.get(value, found.get(value))
    node = value.node
    if node is None or not depth or not is_pure(node) or not OPS[node.op].host:
        return None
    given = []
    for operand, _, shape_only in operands(node):
        given.append(frame.device.get(operand) if shape_only else _folded(frame, operand, found, depth - 1))
        if given[-1] is None:
            return None
    try:
        results = apply(OPS[node.op], node.params, node.attrs, given, Context(on_host=True))
    except Problem:  # the device's copy reports it
        return None
    found.update(zip(node.outputs, results, strict=True))
    return found[value]
