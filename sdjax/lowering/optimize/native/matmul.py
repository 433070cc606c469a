"""dot_general as the native matmul."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from sdjax.kernels.native import calls, packing
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.epilogues import Tail, find_tail
from sdjax.lowering.optimize.native.matching import Dataflow, Fusion, call, renamed
from sdjax.lowering.optimize.native.views import View, arranged, flat, has_contiguous_axis, vector, view_of
from sdjax.lowering.optimize.primitives import is_float32
from sdjax.lowering.optimize.trace import Atom, Equation

# In multiplications. Less is left to XLA, which can fuse it with its neighbours.
MIN_WORK, MIN_WORK_PER_MATRIX = 1 << 12, 1 << 11
# XLA hands a program of 1,000 flops to another thread, which can take longer than a model takes for one row.
# It counts none for a kernel.
_MIN_WORK_FOR_ONE_ROW = 1 << 7
_MIN_PACKED_COLUMNS = 3  # fewer would be mostly padding
_MIN_UNPACKED_COLUMNS, _MIN_UNPACKED_DEPTH = 8, 4  # XLA is faster below these
_CACHED_SIZE = 1 << 17  # as in gemm.cc
# A packed weight that is also read as it is lies beside the original. A model beyond this reads it in place instead.
MOST_BYTES_TO_PACK = 256 << 20


class Operand(NamedTuple):
    """One side of a dot_general, with its axes by role."""

    atom: Atom
    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.atom.aval.shape[axis] for axis in axes)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """As [outer, inner, free, summed]."""
        return self.size(self.batch[:-1]), self.size(self.batch[-1:]), self.size(self.free), self.size(self.summed)

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.batch, *self.free, *self.summed)

    def view(self, edit: Editor) -> View:
        return arranged(edit, renamed(edit, self.atom), self.order, self.sizes, has_contiguous_axis)


def operands_of(equation: Equation) -> tuple[Operand, Operand] | None:
    """None unless it is a plain float32 product."""
    precision, (summed, batch) = equation.params["precision"], equation.params["dimension_numbers"]
    if not is_float32(equation) or not (precision is None or isinstance(precision, tuple)):
        return None
    a, b = (
        Operand(x, tuple(shared), tuple(i for i in range(x.aval.ndim) if i not in (*own, *shared)), tuple(own))
        for x, own, shared in zip(equation.invars, summed, batch, strict=True)
    )
    return a, b


def find_matmul(flow: Dataflow, equation: Equation) -> Fusion | None:
    if (operands := operands_of(equation)) is None:
        return None
    (a, b), (product,) = operands, equation.outvars
    (outer, inner, rows, depth), columns = a.sizes, b.size(b.free)
    least = max(MIN_WORK_PER_MATRIX, MIN_WORK / (outer * inner))
    if outer * inner * rows == 1 and flow.is_weight_only(b.atom):
        least = min(least, _MIN_WORK_FOR_ONE_ROW)
    if depth == 1 or rows * depth * columns < least:
        return None
    transpose = flow.only_user(product, "transpose")
    if transpose and tuple(transpose.params["permutation"]) == _swapped_order(a, b):  # as in a gradient for weights
        a, b, rows, columns, product = b, a, columns, rows, transpose.outvars[0]
    elif columns == 1:  # a column has the flat data of a row, which fills the vectors
        a, b, rows, columns = b, a, columns, rows
    tail = find_tail(flow, product, columns, whole=True)
    inputs = (a.atom, b.atom, *tail.operands)
    if not (flow.is_weight_only(b.atom) and not flow.is_weight_only(a.atom) and _suits_packing(flow, b, rows)):
        if columns < _MIN_UNPACKED_COLUMNS or depth < _MIN_UNPACKED_DEPTH:
            return None
        return Fusion(tail.describe("matmul"), inputs, tail.result, lambda edit: _emit(edit, a, b, tail))
    family = _Family(a)
    is_plain = tail.residual is None and not tail.is_affine and not tail.epilogue.activation
    # A recurrent kernel needs an array of its own, which would be a copy of its part.
    is_plain = is_plain and all(user.primitive.name != "ffi_call" for user in flow.users(tail.result))
    if is_plain and (tail.bias is None or flow.is_weight_only(tail.bias)):
        family = flow.shared.setdefault((a, tail.bias is None), family)
    family.members.insert(0, (b, tail))
    return Fusion(tail.describe("packed matmul"), inputs, tail.result, lambda edit: family.emit(edit, tail))


def _suits_packing(flow: Dataflow, b: Operand, rows: int) -> bool:
    """Whether a packed copy of these weights is worth its memory."""
    if b.batch or b.size(b.free) < _MIN_PACKED_COLUMNS:
        return False
    if (is_free := flow.is_replaced_by_copy(b.atom)) or flow.weight_bytes > MOST_BYTES_TO_PACK:
        return is_free
    if b.atom.aval.size <= _CACHED_SIZE:
        return True
    # With few rows, as in decoding, a large matrix is read nearly as fast where it lies.
    stored = view_of(flow, b.atom).transposed(b.order).reshaped(b.sizes[2:])
    return stored is None or rows > (12 if stored.strides[0] == 1 else 2)


def _swapped_order(a: Operand, b: Operand) -> tuple[int, ...]:
    """The transpose that turns a @ b into b @ a."""
    first, second = len(a.batch), len(a.batch) + len(a.free)
    return (*range(first), *range(second, second + len(b.free)), *range(first, second))


def _emit(edit: Editor, a: Operand, b: Operand, tail: Tail) -> Atom:
    left, right = a.view(edit), b.view(edit).transposed((0, 1, 3, 2))
    operands = left.source, right.source, *tail.read(edit)
    options = {"sizes": (*left.shape, right.shape[3]), "layouts": (left.layout, right.layout)}
    return call(edit, calls.matmul, *operands, shape=tail.result.aval.shape, epilogue=tail.epilogue, **options)


class _Family:
    """Products of one operand with packed weights, such as attention's three projections, which become one call."""

    def __init__(self, a: Operand) -> None:
        self.a, self.members = a, list[tuple[Operand, Tail]]()
        self._results: dict[Atom, Atom] = {}

    def emit(self, edit: Editor, tail: Tail) -> Atom:
        if not self._results:
            self._results = dict(zip((each.result for _, each in self.members), self._emit_all(edit), strict=True))
        return self._results[tail.result]

    def _emit_all(self, edit: Editor) -> list[Atom]:
        left, (_, tail) = self.a.view(edit), self.members[0]
        matrices = [_as_matrix(edit, b) for b, _ in self.members]
        biases = [flat(edit, renamed(edit, each.bias)) for _, each in self.members]
        widths = tuple(matrix.aval.shape[1] for matrix in matrices)
        weights, bias, shape = matrices[0], biases[0], tail.result.aval.shape
        if merges := len(matrices) > 1:
            edit.note("sibling products merged")
            weights, shape = edit.emit(_joined, *matrices), (left.shape[2], sum(widths))
            bias = None if bias is None else edit.emit(_joined, *(vector(edit, each) for each in biases))
        operands = left.source, call(edit, packing.pack, weights), bias, *tail.read(edit)[1:]
        options = {"sizes": (*left.shape, sum(widths)), "layouts": (left.layout, None), "epilogue": tail.epilogue}
        result = call(edit, calls.matmul, *operands, shape=shape, **options)
        shapes = tuple(each.result.aval.shape for _, each in self.members)
        return edit.emit(_parts, result, widths=widths, shapes=shapes) if merges else [result]


def _as_matrix(edit: Editor, b: Operand) -> Atom:
    ordered = edit.transposed(renamed(edit, b.atom), (*b.summed, *b.free))
    return edit.emit(lax.reshape, ordered, new_sizes=(b.size(b.summed), b.size(b.free)))


def _joined(*parts: Any) -> Any:
    return lax.concatenate(parts, parts[0].ndim - 1)


def _parts(merged: Any, widths: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    return [lax.reshape(part, shape) for part, shape in zip(lax.split(merged, widths, 1), shapes, strict=True)]
