"""Quantised tensors."""

from typing import Any

from sdjax.exporters.onnx.idioms import Idioms
from sdjax.exporters.onnx.registry import rule
from sdjax.exporters.onnx.rules.arithmetic import clip, round_
from sdjax.exporters.onnx.wires import Operand, Wire
from sdjax.importers.onnx.protos import element_type
from sdjax.ir.dtypes import FLOAT32, DType
from sdjax.ir.errors import UnsupportedError

rule("quantize_dynamically")(lambda b, x: b.several(3, "DynamicQuantizeLinear", x.to(FLOAT32)))


def _layout(scale: Wire, axis: int, block_size: int) -> dict[str, Any]:
    return {} if scale.shape in ((), (1,)) else {"axis": axis, "block_size": block_size or None}


@rule()
def quantize_linear(
    b: Idioms,
    x: Wire,
    scale: Wire,
    zero_point: Wire | None,
    axis: int,
    block_size: int,
    dtype: DType | None,
    precision: DType | None,
) -> Wire:
    scale = scale if precision is None else scale.to(precision)
    wanted = None if zero_point or dtype is None else element_type(dtype)
    return b(
        "QuantizeLinear", x.to(scale.dtype), scale, zero_point, output_dtype=wanted, **_layout(scale, axis, block_size)
    )


@rule()
def dequantize_linear(
    b: Idioms, x: Wire, scale: Wire, zero_point: Wire | None, axis: int, block_size: int, dtype: DType | None
) -> Wire:
    return b("DequantizeLinear", x, scale.to(FLOAT32), zero_point, **_layout(scale, axis, block_size))


@rule()
def integer_matmul(b: Idioms, x: Wire, y: Wire, x_zero_point: Wire | None, y_zero_point: Wire | None) -> Wire:
    if x_zero_point and x_zero_point.shape not in ((), (1,)):
        raise UnsupportedError("with a zero point for each row, which ONNX Runtime does not take")
    return b("MatMulInteger", x, y, x_zero_point, y_zero_point)


@rule("fake_quant_with_min_max_args", "fake_quant_with_min_max_vars", "fake_quant_with_min_max_vars_per_channel")
def fake_quant(b: Idioms, x: Wire, low: Operand, high: Operand, num_bits: int, narrow_range: bool) -> Wire:
    """In floats, since QuantizeLinear rounds halves to even, and has only some widths."""
    x, first, last = b.wide(x), int(narrow_range), 2**num_bits - 1
    start, end = (b.wide(b.constant(bound, x.dtype)) for bound in (low, high))
    start, end = (b.scalar(bound) if bound.shape == (1,) else bound for bound in (start, end))
    scale = (end - start) / (last - first)
    zero = round_(b, b.clip(first - start / scale, first, last), False)
    least = (first - zero) * scale
    level = b("Floor", (clip(b, x, least, (last - zero) * scale) - least) / scale + 0.5)
    return b.where(start.eq(0) & end.eq(0), 0, (level + first - zero) * scale)
