"""Concatenations, pads and transposes between native kernels, with the batch norm and the activation after them.

XLA would fuse these into one loop that branches and divides for each element, and wake its own threads for it.
"""

import math
from collections.abc import Sequence

import numpy as np

from sdjax.kernels.native import calls
from sdjax.kernels.native.calls import Piece
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.epilogues import Tail, find_tail
from sdjax.lowering.optimize.native.matching import KERNEL, RESHAPES, Dataflow, Fusion, both_orders, call
from sdjax.lowering.optimize.native.views import View, view_of
from sdjax.lowering.optimize.trace import Atom, Equation, Var

MOVES = ("concatenate", "pad", "transpose", "slice", "broadcast_in_dim")
SCALINGS = ("sub", "mul")
MIN_SIZE = 1 << 14  # elements. XLA moves fewer on the calling thread, as quickly.
_RANK, _SHORT = 6, 8  # of a piece, and an axis that would leave vectors mostly empty

Placed = tuple[View, int]  # with the offset of its first element in the result


def is_stored(flow: Dataflow, atom: Atom) -> bool:
    """Whether it is in memory anyway, so that reading it costs XLA no fusion."""
    return flow.producer(flow.before_reshapes(atom), KERNEL, "concatenate") is not None


def find_pieces(flow: Dataflow, equation: Equation) -> Fusion | None:
    """For a trace that already calls the other kernels, which have taken the moves that they can read through."""
    name, result = equation.primitive.name, equation.outvars[0]
    if result.aval.size < MIN_SIZE or result.aval.dtype != np.float32 or flow.is_weight_only(result):
        return None
    if name in SCALINGS:
        return _find_scaling(flow, equation)
    tail, fills = find_tail(flow, result, result.aval.shape[-1], whole=True), list[Placed]()
    if name == "concatenate":
        axis = equation.params["dimension"]
        starts = np.cumsum([0, *(x.aval.shape[axis] for x in equation.invars)]) * View.whole(result).strides[axis]
        parts = [(view_of(flow, x), int(start)) for x, start in zip(equation.invars, starts, strict=False)]
    elif not must_be_stored(flow, tail.result):
        return None
    elif name == "pad":
        config = np.array(equation.params["padding_config"])
        if config[:, 2].any() or config.min() < 0:
            return None
        parts = [(view_of(flow, equation.invars[0]), int(config[:, 0] @ View.whole(result).strides))]
        fills = _margins(equation.invars[1], config.tolist(), View.whole(result))
    else:
        view = view_of(flow, result)
        if (flat := view.reshaped([result.aval.size])) and flat.strides == (1,):
            return None
        # XLA makes a good loop of arithmetic and a move that keeps the rows whole.
        if view.strides[-1] in (0, 1) and not is_stored(flow, view.source):
            return None
        parts = [(view, 0)]
    return _fusion(
        "transpose" if name == "transpose" else "concatenation" if name == "concatenate" else "copy",
        result,
        parts,
        fills,
        tail,
    )


def _find_scaling(flow: Dataflow, equation: Equation) -> Fusion | None:
    """A batch norm or a gate on a kernel's result, which has other readers too."""
    for x, _ in both_orders(equation):
        if x.aval.shape != equation.outvars[0].aval.shape or not is_stored(flow, source := flow.unrounded(x)):
            continue
        if flow.producer(x, "concatenate") and flow.only_user(x, *SCALINGS):
            return None  # it will be that one's tail
        tail = find_tail(flow, x, x.aval.shape[-1], whole=True, first=equation)
        if tail.is_affine and must_be_stored(flow, tail.result):
            return _fusion("copy", x, [(View.whole(source), 0)], [], tail)
    return None


def must_be_stored(flow: Dataflow, var: Var) -> bool:
    """Whether XLA could not fuse it into all its readers."""
    readers = flow.users(var)
    moved = (each for each in readers if each.primitive.name in (*RESHAPES, "split", "slice"))
    return (
        not readers
        or any(each.primitive.name in (KERNEL, "scatter") or each.outvars[0] in flow.fused for each in readers)
        or any(must_be_stored(flow, result) for each in moved for result in each.outvars)
    )


def _margins(fill: Atom, config: Sequence[Sequence[int]], out: View) -> list[Placed]:
    margins, shape, offset = [], list(out.shape), 0
    for axis, ((before, after, _), stride) in enumerate(zip(config, out.strides, strict=True)):
        for size, start in ((before, 0), (after, out.shape[axis] - after)):
            shape[axis] = size
            margins.append((View(fill, 0, tuple(shape), (0,) * len(shape)), offset + start * stride))
        shape[axis], offset = out.shape[axis] - before - after, offset + before * stride
    return margins


def _fusion(name: str, out: Var, parts: list[Placed], fills: list[Placed], tail: Tail) -> Fusion | None:
    has_rows = tail.bias is not None or tail.is_affine
    parts, fills = ([each for each in placed if math.prod(each[0].shape)] for placed in (parts, fills))
    pieces = [_piece(view, offset, View.whole(out).strides, has_rows) for view, offset in (*parts, *fills)]
    if not parts or None in pieces or not all(map(_fills_vectors, pieces[: len(parts)])):
        return None
    sources = [view.source for view, _ in (*parts, *fills)]

    def emit(edit: Editor) -> Atom:
        options = {"columns": out.aval.shape[-1] if has_rows else out.aval.size, "epilogue": tail.epilogue}
        operands = *tail.read(edit), *edit.read(sources)
        return call(edit, calls.assemble, *operands, shape=tail.result.aval.shape, pieces=tuple(pieces), **options)

    return Fusion(tail.describe(name), (*sources, *tail.operands), tail.result, emit)


def _piece(view: View, offset: int, out_strides: Sequence[int], has_rows: bool) -> Piece | None:
    """With neighbouring axes merged, and as the last but one an axis that the kernel can read well."""
    axes = list[tuple[int, int, int]]()
    for size, stride, step in zip(view.shape, view.strides, out_strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == (size * stride, size * step) and not (has_rows and step == 1):
            size *= axes.pop()[0]
        axes.append((size, stride, step))
    last = axes.pop() if axes and axes[-1][2] == 1 and (view.shape[-1] > 1 or not has_rows) else (1, 1, 1)
    if len(axes) >= _RANK:
        return None
    if axes:
        rank = {axis: (last[1] != 1 and axis[1] == 1, min(axis[0], _SHORT), -axis[2]) for axis in axes}
        axes.append(axes.pop(axes.index(max(axes, key=rank.__getitem__))))
    sizes, strides, steps = zip(*[(1, 0, 0)] * (_RANK - 1 - len(axes)), *axes, last, strict=True)
    return Piece(view.offset, offset, sizes, strides, steps)


def _fills_vectors(piece: Piece | None) -> bool:
    if piece is None or piece.strides[-1] == 1:
        return piece is not None and piece.sizes[-1] >= _SHORT
    return piece.strides[-2] == 1 and max(piece.sizes[-2:]) >= _SHORT
