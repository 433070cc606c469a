"""Putting weights in the order that the native kernels read.

Each packing is a primitive with a twin for NumPy arrays, so that loading a model compiles nothing for its weights.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from sdjax.ir.memory import aligned_empty
from sdjax.kernels.native.calls import Shape, call
from sdjax.kernels.native.library import load

_HEADER_SIZE, _WINOGRAD_TAPS = 16, 16  # as in kernels.h


def pack(weights: Any, *, isa: str, groups: int = 1, winograd: bool = False) -> jax.Array:
    """Weights of [..., depth, columns] in the order that the kernels read them."""
    return pack_p.bind(weights, isa=isa, groups=groups, winograd=winograd)


def _pack_sizes(shape: Shape, groups: int) -> tuple[int, int, int, int]:
    return math.prod(shape[:-2]), shape[-2], groups, shape[-1] // groups


def _packed_type(weights: Any, *, isa: str, groups: int, winograd: bool) -> Any:
    (taps, depth, _, columns), lanes = _pack_sizes(weights.shape, groups), load(isa).vector_size
    size = (_WINOGRAD_TAPS if winograd else taps) * depth * groups * math.ceil(columns / lanes) * lanes
    return jax.core.ShapedArray((_HEADER_SIZE + size,), np.dtype(np.float32))


def _pack_on_device(weights: Any, *, isa: str, groups: int, winograd: bool) -> jax.Array:
    shape = _packed_type(weights, isa=isa, groups=groups, winograd=winograd).shape
    return call(isa, "pack", shape, weights, sizes=_pack_sizes(weights.shape, groups), winograd=winograd)


def pack_on_host(weights: np.ndarray, *, isa: str, groups: int, winograd: bool) -> np.ndarray:
    """`pack` for a NumPy array with any strides. The result is aligned, so JAX takes it without a copy."""
    size, sizes = (
        _packed_type(weights, isa=isa, groups=groups, winograd=winograd).size,
        _pack_sizes(weights.shape, groups),
    )
    source = np.require(weights, np.float32, "A").reshape(sizes[0], sizes[1], groups * sizes[3])
    out = aligned_empty(size * source.itemsize).view(np.float32)
    strides = (ctypes.c_int64 * 3)(*(stride // source.itemsize for stride in source.strides))
    arguments = source.ctypes.data, (ctypes.c_int64 * 4)(*sizes), strides, winograd, out.ctypes.data, size
    if not load(isa).functions.sdjax_pack(*arguments):
        raise MemoryError(f"Could not pack weights of shape {weights.shape}.")
    return out


def pack_codes(weights: Any, zero_points: Any = None, *, isa: str, columns: int, groups: int) -> jax.Array:
    """Bytes with the flat data of [depth, columns], in the order that `integer_product` reads them."""
    operands = [weights] if zero_points is None else [weights, zero_points]
    return pack_codes_p.bind(*operands, isa=isa, sizes=(weights.size // columns, groups, columns // groups))


def _packed_codes_type(*_: Any, isa: str, sizes: Shape) -> Any:
    (depth, groups, columns), lanes = sizes, load(isa).vector_size
    size = (math.ceil(depth / 4) + 1) * groups * math.ceil(columns / lanes) * lanes
    return jax.core.ShapedArray((size,), np.dtype(np.int32))


def _pack_codes_on_device(*operands: Any, isa: str, sizes: Shape) -> jax.Array:
    shape = _packed_codes_type(isa=isa, sizes=sizes).shape
    return call(isa, "pack_codes", shape, *operands, dtype=np.int32, sizes=sizes)


def pack_codes_on_host(weights: np.ndarray, zero_points: Any = 0, *, isa: str, sizes: Shape) -> np.ndarray:
    """`pack_codes` for NumPy arrays."""
    codes = np.ascontiguousarray(weights).reshape(math.prod(sizes)).view(np.uint8)
    zeros = np.full(math.prod(sizes[1:]), np.ravel(zero_points), weights.dtype)
    out = aligned_empty(4 * _packed_codes_type(isa=isa, sizes=sizes).size).view(np.int32)
    arguments = codes.ctypes.data, zeros.ctypes.data, weights.dtype == np.int8, (ctypes.c_int64 * 3)(*sizes)
    load(isa).functions.sdjax_pack_codes(*arguments, out.ctypes.data)
    return out


def _primitive(name: str, result_type: Callable[..., Any], on_device: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(result_type)
    primitive.def_impl(on_device)
    mlir.register_lowering(primitive, mlir.lower_fun(on_device, multiple_results=False))
    return primitive


pack_p = _primitive("native_pack", _packed_type, _pack_on_device)
pack_codes_p = _primitive("native_pack_codes", _packed_codes_type, _pack_codes_on_device)
