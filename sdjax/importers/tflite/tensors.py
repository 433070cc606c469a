"""A tensor of the file: its type, its quantisation and its data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax.formats.flatbuffer import Record
from sdjax.formats.limits import Budget
from sdjax.ir.dtypes import FLOAT32, INT8, UINT8, DType, HostArray, as_dtype, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.types import MAX_RANK, Shape

_PLAIN = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BFLOAT16 FLOAT16 FLOAT32 FLOAT64 COMPLEX64 COMPLEX128"
_DTYPES = {name: as_dtype(name.lower()) for name in _PLAIN.split()} | {"INT4": INT8, "INT2": INT8, "UINT4": UINT8}
PACKED_BITS = {"INT4": 4, "INT2": 2, "UINT4": 4}  # the first code of a byte is in its lowest bits


class Quantization(NamedTuple):
    """A code q stands for (q - zero_point) * scale. Each is a scalar, or has an entry for each slice along `axis`.

    With a `block_size`, they have the tensor's rank, and an entry for each block of that many codes along `axis`.
    """

    scale: HostArray
    zero_point: HostArray
    axis: int
    block_size: int = 0

    def dequantize(self, codes: HostArray) -> HostArray:
        shape = [-1 if axis == self.axis else 1 for axis in range(codes.ndim)]
        scale, zero_point = (
            each.repeat(self.block_size, self.axis) if self.block_size else each.reshape(shape)
            for each in (self.scale, self.zero_point.astype(FLOAT32))
        )
        with np.errstate(over="ignore"):
            return np.asarray((codes.astype(FLOAT32) - zero_point) * scale)

    def bounds(self) -> tuple[float, float]:
        """The least and the greatest number that a code stands for, with one scale for the tensor."""
        codes, scale, zero = np.iinfo(self.zero_point.dtype), self.scale.item(), self.zero_point.item()
        return (codes.min - zero) * scale, (codes.max - zero) * scale


def item(items: Any, index: int, what: str) -> Any:
    """`items[index]` for an index from the file, which must not count from the end."""
    if not 0 <= index < len(items):
        raise ValueError(f"there is no {what} {index}")
    return items[index]


def dtype_of(tensor: Record) -> DType:
    if tensor["type"] not in _DTYPES:
        raise UnsupportedError(f"with a tensor of type {tensor['type']}")
    return _DTYPES[tensor["type"]]


def shape_of(tensor: Record) -> Shape | None:
    """The declared shape, with None for an open size. Older files write a scalar as they do an unknown rank."""
    sizes = tensor["shape_signature"] or tensor["shape"]
    if len(sizes) > MAX_RANK or any(size < -1 for size in sizes):
        raise ValueError(f"the tensor {tensor['name']!r} has an impossible shape")
    return tuple(None if size < 0 else size for size in sizes) if sizes or tensor["has_rank"] else None


def quantization_of(tensor: Record, reader: "TensorReader", tensors: Sequence[Record]) -> Quantization | None:
    """`tensors` are those of its subgraph, where the scales of blocks are."""
    given, dtype = tensor["quantization"], dtype_of(tensor)
    if given is None or dtype.kind not in "iu":  # converters leave ranges on float tensors too
        return None
    if given["details_type"] == "BlockwiseQuantization":
        return _by_block(tensor, reader.array(item(tensors, given["details"]["scales"], "tensor")))
    if given["details_type"] != "NONE":
        raise UnsupportedError("with multi-axis or custom quantisation")
    if not any(given["scale"]):
        return None
    scale, zero_point = np.array(given["scale"], FLOAT32), np.array(given["zero_point"] or [0], dtype)
    if not (np.isfinite(scale) & (scale >= 0)).all() or len(zero_point) not in (1, len(scale)):
        raise ValueError(f"the tensor {tensor['name']!r} has impossible scales or zero points")
    if len(scale) == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()), 0)
    axis = 0 if len(tensor["shape"]) == 1 else given["quantized_dimension"]  # old biases name their filter's axis
    if item(tensor["shape"], axis, "axis") != len(scale):
        raise ValueError(f"the tensor {tensor['name']!r} has {len(scale)} scales, which do not fit its shape")
    return Quantization(scale, np.broadcast_to(zero_point, scale.shape).copy(), axis)


def _by_block(tensor: Record, scales: HostArray) -> Quantization:
    details, shape = tensor["quantization"]["details"], tensor["shape"]
    if len(shape) != 2 or details["zero_points"] >= 0 or details["block_shape"] or dtype_of(tensor) != INT8:
        raise UnsupportedError("with blocks that have zero points, or do not lie along the rows of a matrix")
    size, scales = details["block_size"], scales.astype(FLOAT32)
    if size < 1 or shape[1] % size or scales.size * size != math.prod(shape) or not np.isfinite(scales).all():
        raise ValueError(f"the tensor {tensor['name']!r} has impossible blocks or scales")
    scales = scales.reshape(shape[0], shape[1] // size)
    return Quantization(scales, np.zeros(scales.shape, INT8), 1, size)


def is_filled(array: HostArray) -> bool:
    """Whether it is a tensor of floats that are all the same."""
    return is_float(array.dtype) and array.ndim > 0 and array.size > 0 and bool((array == array.flat[0]).all())


class TensorReader:
    def __init__(self, data: bytes, buffers: list[Record], budget: Budget) -> None:
        self.data, self.buffers, self.budget = data, buffers, budget

    def is_constant(self, tensor: Record) -> bool:
        """Of a tensor that is not an input and that no op computes. An empty one needs no data."""
        return bool(tensor["external_buffer"] or tensor["sparsity"] or 0 in tensor["shape"] or len(self._bytes(tensor)))

    def array(self, tensor: Record) -> HostArray:
        """A copy of a constant's data. Sparse data is made dense, and packed codes get a byte each."""
        if tensor["external_buffer"]:
            raise UnsupportedError("with weights in another file")
        dtype, shape, data = dtype_of(tensor), tensor["shape"], self._bytes(tensor)
        if len(shape) > MAX_RANK or any(size < 0 for size in shape):
            raise ValueError(f"the tensor {tensor['name']!r} has an impossible shape")
        count, bits = math.prod(shape), PACKED_BITS.get(tensor["type"])
        if not tensor["sparsity"] and len(data) != (-(-count * bits // 8) if bits else count * dtype.itemsize):
            raise ValueError(f"the tensor {tensor['name']!r} of shape {tuple(shape)} has {len(data)} bytes")
        self.budget.allocate(count * dtype.itemsize)
        flat: HostArray
        if bits:
            codes = [(data.view(dtype) << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
            flat = np.stack(codes, -1).ravel()[:count]
        else:
            flat = data != 0 if dtype.kind == "b" else np.frombuffer(data.tobytes(), dtype).copy()
        return self._dense(flat, shape, tensor["sparsity"]) if tensor["sparsity"] else flat.reshape(shape)

    def _bytes(self, tensor: Record) -> HostArray:
        if not tensor["buffer"]:  # the first buffer is always empty
            return np.zeros(0, np.uint8)
        buffer = item(self.buffers, tensor["buffer"], "buffer")
        if buffer["offset"] <= 1:  # or else the data follows the FlatBuffer
            return np.asarray(buffer["data"], np.uint8)
        if buffer["offset"] + buffer["size"] > len(self.data):
            raise ValueError(f"the data of {tensor['name']!r} lies beyond the end of the file")
        return np.frombuffer(self.data, np.uint8, buffer["size"], buffer["offset"])

    def _dense(self, values: HostArray, shape: list[int], sparsity: Record) -> HostArray:
        """The axes, and then the axes within blocks, are stored in `traversal_order`, each dense or as CSR."""
        order, blocked, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
        if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
            raise ValueError("a sparse tensor has an impossible order of axes")
        sizes = list(shape)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        for number, axis in enumerate(blocked):
            block = levels[order.index(len(shape) + number)]["dense_size"]
            if block < 1 or item(sizes[: len(shape)], axis, "axis") % block:
                raise ValueError("the blocks of a sparse tensor do not fit its shape")
            sizes, strides = [*sizes, block], [*strides, strides[axis]]
            sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
        places = np.zeros(1, np.int64)
        for axis, level in zip(order, levels, strict=True):
            if level["format"] == "DENSE":
                self.budget.allocate(8 * (len(places) + 1) * sizes[axis])
                places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
                continue
            starts, indices = (np.array(level[f"array_{key}"]["values"], np.int64) for key in ("segments", "indices"))
            counts = np.diff(starts)
            if starts[0] or starts[-1] != len(indices) or (counts < 0).any() or len(counts) != len(places):
                raise ValueError("the segments of a sparse tensor do not fit its indices")
            if ((indices < 0) | (indices >= sizes[axis])).any():
                raise ValueError("an index of a sparse tensor is out of range")
            places = np.repeat(places, counts) + indices * strides[axis]
        if len(places) != len(values):
            raise ValueError(f"a sparse tensor has {len(values)} values for {len(places)} places")
        dense = np.zeros(math.prod(shape), values.dtype)
        dense[places] = values
        return dense.reshape(shape)
