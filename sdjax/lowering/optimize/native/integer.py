"""Matmuls and convolutions of 8-bit codes, with exact sums, their max pools, and the dynamic quantiser.

The integer ops mark their results with hints. A float product of two dequantised operands, as in QDQ and TFLite models,
is matched by its equations.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdjax.kernels.native import calls, packing
from sdjax.kernels.native.calls import Axis, Windows
from sdjax.lowering.optimize.cpu.pooling import Window
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.codes import BYTES, Codes, Rescaling, after_floats, after_sums, dequantized
from sdjax.lowering.optimize.native.epilogues import Tail
from sdjax.lowering.optimize.native.matching import Dataflow, Fusion, call, renamed
from sdjax.lowering.optimize.native.matmul import MIN_WORK, MOST_BYTES_TO_PACK, operands_of
from sdjax.lowering.optimize.native.pooling import with_nan
from sdjax.lowering.optimize.native.views import flat
from sdjax.lowering.optimize.primitives import CONVOLUTION, MATMUL, Convolution
from sdjax.lowering.optimize.trace import Atom, Equation
from sdjax.ops.math.arithmetic import rounded

_FEW_COLUMNS = 8  # with fewer in a group, a float product is as fast
_MOST_DEPTH = 2**31 // 255**2  # beyond it, int32 sums could overflow where float ones do not


def find_integer_product(flow: Dataflow, equation: Equation) -> Fusion | None:
    if equation.primitive.name == "reduce_window_max":
        return _dequantized_max_pool(flow, equation)
    if equation.primitive.name in (MATMUL, CONVOLUTION):
        finder = _dequantized_matmul if equation.primitive.name == MATMUL else _dequantized_convolution
        return finder(flow, equation) if flow.rounding else None
    if equation.params["kernel"] not in ("integer matmul", "integer convolution"):
        return None
    (_, x, w, x_zero, w_zero), (sums,), params = equation.invars, equation.outvars, equation.params
    if any(
        codes.aval.dtype not in BYTES or codes.aval.dtype != zero.aval.dtype
        for codes, zero in ((x, x_zero), (w, w_zero))
    ):
        return None
    windows: Windows | None
    if params["kernel"] == "integer matmul":
        matrices, (depth, columns) = math.prod(w.aval.shape[:-2]), w.aval.shape[-2:]
        windows = _as_windows(math.prod(x.aval.shape[:-1]), depth, columns)
    else:
        matrices, windows = 1, _windows(x, w, sums, *(params[key] for key in ("strides", "dilation", "pads", "groups")))
    if windows is None or not x.aval.size or sums.aval.size * w.aval.size < MIN_WORK * matrices * windows.out_channels:
        return None
    if x_zero.aval.size != 1 or (w_zero.aval.size > 1 and w_zero.aval.shape != (windows.out_channels,)):
        return None
    rescaling, name = after_sums(flow, sums, windows.out_channels), params["kernel"].removeprefix("integer ")
    return _fusion(flow, name, equation.invars[1:], Codes(x, x_zero), Codes(w, w_zero), windows, matrices, rescaling)


def _dequantized_matmul(flow: Dataflow, equation: Equation) -> Fusion | None:
    if (operands := operands_of(equation)) is None or (x := dequantized(flow, operands[0].atom)) is None:
        return None
    a, b = operands
    if len(b.free) != 1 or (w := dequantized(flow, b.atom, b.free[0])) is None:
        return None
    matrices, depth, columns = a.size(a.batch), a.size(a.summed), b.size(b.free)
    if columns < _FEW_COLUMNS or depth > _MOST_DEPTH or a.size(a.free) * depth * columns < MIN_WORK:
        return None
    rescaling = after_floats(flow, Rescaling(Tail(None), scales=w.scale, scale=x.scale), equation.outvars[0], columns)
    windows, orders = _as_windows(matrices * a.size(a.free), depth, columns), (a.order, (*b.batch, *b.summed, *b.free))
    return _fusion(flow, "matmul", equation.invars, x, w, windows, matrices, rescaling, orders)


def _dequantized_convolution(flow: Dataflow, equation: Equation) -> Fusion | None:
    (images, weights), (y,) = equation.invars, equation.outvars
    if (x := dequantized(flow, images)) is None or (conv := Convolution.of(equation)) is None or max(conv.spacing) > 1:
        return None
    windows = _windows(images, weights, y, conv.strides, conv.dilation, conv.padding, conv.groups)
    if windows is None or (w := dequantized(flow, weights, -1)) is None:
        return None
    columns, depth = windows.out_channels, math.prod(weights.aval.shape[:-1])
    if columns // (1 if _is_depthwise(windows) else conv.groups) < _FEW_COLUMNS or depth > _MOST_DEPTH:
        return None
    rescaling = after_floats(flow, Rescaling(Tail(None), scales=w.scale, scale=x.scale), y, columns)
    return _fusion(flow, "convolution", equation.invars, x, w, windows, 1, rescaling)


def _dequantized_max_pool(flow: Dataflow, pool: Equation) -> Fusion | None:
    """A positive scale keeps the order of the codes, so these are pooled, and no large float array is written."""
    (images,), window = pool.invars, Window.of(pool)
    if window is None or not window.suits_rows() or not images.aval.size or images.aval.shape[-1] < _FEW_COLUMNS:
        return None
    if (x := dequantized(flow, images)) is None or not 0 < (scale := flow.scalar(x.scale) or 0) < math.inf:
        return None
    if (zero := 0 if x.zero is None else flow.scalar(x.zero)) is None:
        return None

    def emit(edit: Editor) -> Atom:
        return edit.emit(_largest_codes, x.moved(edit), window=window, zero=int(zero), scale=scale)

    return Fusion("int8 max pool", [images], with_nan(flow, pool), emit)


def _largest_codes(codes: Any, window: Window, zero: int, scale: float) -> Any:
    return rounded((window.maxima_of_rows(codes).astype(np.int32) - zero).astype(np.float32) * np.float32(scale))


def _as_windows(rows: int, depth: int, columns: int) -> Windows:
    return Windows(rows, depth, columns, 1, Axis(), Axis())


def _windows(
    x: Atom,
    w: Atom,
    y: Atom,
    strides: Sequence[int],
    dilation: Sequence[int],
    pads: Sequence[tuple[int, int]],
    groups: int,
) -> Windows | None:
    (batch, *sizes, channels), (_, *counts, out_channels) = x.aval.shape, y.aval.shape
    fields = zip(sizes, counts, w.aval.shape[:-2], strides, dilation, (before for before, _ in pads), strict=True)
    axes = [Axis(), *(Axis(*map(int, values)) for values in fields)]
    return Windows(batch, channels, out_channels, groups, axes[-2], axes[-1]) if 1 <= len(sizes) <= 2 else None


def _is_depthwise(windows: Windows) -> bool:
    return 1 < windows.groups == windows.channels == windows.out_channels


def _fusion(
    flow: Dataflow,
    name: str,
    operands: Sequence[Atom],
    x: Codes,
    w: Codes,
    windows: Windows,
    matrices: int,
    rescaling: Rescaling,
    orders: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Fusion:
    is_fixed = flow.is_weight_only(w.codes, *[w.zero] * (w.zero is not None)) and not flow.is_weight_only(x.codes)
    packs = is_fixed and matrices == 1 and not _is_depthwise(windows) and flow.weight_bytes <= MOST_BYTES_TO_PACK
    result = rescaling.tail.result

    def emit(edit: Editor) -> Atom:
        images, weights = (
            flat(edit, edit.transposed(each.moved(edit), order) if order else each.moved(edit))
            for each, order in zip((x, w), orders, strict=True)
        )
        x_zero, w_zero, *rest = (
            flat(edit, each) for each in (renamed(edit, x.zero), renamed(edit, w.zero), *rescaling.renamed(edit))
        )
        if packs:
            weights = call(
                edit, packing.pack_codes, weights, w_zero, columns=windows.out_channels, groups=windows.groups
            )
        options = {"windows": windows, "matrices": matrices, "signed": w.codes.aval.dtype == np.int8}
        options |= {"shape": result.aval.shape, "dtype": result.aval.dtype, "epilogue": rescaling.tail.epilogue}
        return call(edit, calls.integer_product, images, weights, x_zero, w_zero, *rest, **options)

    name = rescaling.describe("int8 " + "depthwise " * _is_depthwise(windows) + name)
    return Fusion(name, (*operands, *rescaling.operands), result, emit)


def find_dynamic_quantization(flow: Dataflow, hint: Equation) -> Fusion | None:
    """Each of the op's three results has a hint, and they share one call."""
    if hint.params["kernel"] != "dynamic quantization" or (x := hint.invars[1]).aval.dtype != np.float32:
        return None
    results = flow.shared.setdefault((hint.params["kernel"], x), [])

    def emit(edit: Editor) -> Atom:
        results[:] = results or call(edit, calls.quantize_dynamically, renamed(edit, x))
        return results[hint.params["index"]]

    return Fusion("dynamic quantization", [x], hint.outvars[0], emit) if x.aval.size >= MIN_WORK // 16 else None
