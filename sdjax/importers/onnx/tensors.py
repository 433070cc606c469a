"""Reading ONNX's tensors and types, without trusting their declared sizes or paths."""

import math
import os
import stat
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sdjax.ir.dtypes import STRING, SUPPORTED, DType, HostArray, as_strings, bit_width
from sdjax.ir.errors import ModelFileError, UnsupportedError
from sdjax.ir.types import MAX_RANK, TensorType

_DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in SUPPORTED.values()}
_EXTERNAL_KEYS = {"location", "offset", "length", "checksum", "basepath"}


def read_dtype(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        raise UnsupportedError(f"with the element type {onnx.TensorProto.DataType.Name(code) if known else code}")
    return _DTYPES[code]


def read_type(info: onnx.ValueInfoProto) -> tuple[TensorType, tuple[str | None, ...]]:
    """An input's type, and the names of its axes."""
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"of {kind or 'no type'}")
    declared = info.type.tensor_type
    dims = declared.shape.dim
    shape = tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)
    names = tuple(dim.dim_param or None for dim in dims)
    return TensorType(read_dtype(declared.elem_type), shape if declared.HasField("shape") else None), names


def read_tensor(tensor: onnx.TensorProto, folders: Sequence[Path]) -> HostArray:
    """A tensor's array. Its external data must lie in one of `folders`; the first is where it is looked for."""
    dtype, shape = read_dtype(tensor.data_type), tuple(tensor.dims)
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        raise ModelFileError(f"the tensor {tensor.name!r} declares the impossible shape {shape[: MAX_RANK + 1]}.")
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if dtype == STRING:
                raise ValueError("strings cannot be external data")
            data = _external_bytes(tensor, _byte_count(dtype, shape), folders)
            return _from_bytes(data, dtype, shape)
        if dtype == STRING:
            return as_strings(list(tensor.string_data)).reshape(shape)
        if tensor.HasField("raw_data"):
            return _from_bytes(tensor.raw_data, dtype, shape)
        if bit_width(dtype) < 6:  # each entry holds one packed byte
            return _from_bytes(np.array(tensor.int32_data, np.int32).astype(np.uint8), dtype, shape)
        return numpy_helper.to_array(tensor)
    except ModelFileError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelFileError(
            f"the data of the tensor {tensor.name!r} does not fit its shape {shape}: {error}."
        ) from None


def _byte_count(dtype: DType, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * bit_width(dtype) + 7) // 8


def _from_bytes(data: Any, dtype: DType, shape: tuple[int, ...]) -> HostArray:
    """Elements of less than a byte follow each other with no gaps, from the least significant bit on."""
    if len(data) != _byte_count(dtype, shape):
        raise ValueError(f"it has {len(data)} bytes, not {_byte_count(dtype, shape)}")
    if (bits := bit_width(dtype)) >= 8:
        return np.frombuffer(data, dtype).reshape(shape)
    words, count = np.frombuffer(data, np.uint8), 8 // bits
    if bits == 6:
        triples = np.pad(words, (0, -len(words) % 3)).reshape(-1, 3).astype(np.uint32)
        words, count = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16, 4
    codes = words[:, None] >> np.arange(0, bits * count, bits, dtype=np.uint8) & (2**bits - 1)
    return codes.astype(np.uint8, copy=False).reshape(-1)[: math.prod(shape)].view(dtype).reshape(shape)


def _external_bytes(tensor: onnx.TensorProto, size: int, folders: Sequence[Path]) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"the external data {location!r} of the tensor {tensor.name!r}"
    if unknown := entries.keys() - _EXTERNAL_KEYS:
        raise ModelFileError(f"{where} has the unknown key {min(unknown)!r}.")
    if not folders:
        raise ModelFileError(f"{where} cannot be found from a model in memory: give its folder as data_folder=.")
    relative = PureWindowsPath(location)  # which reads either kind of separator
    if not location or "\0" in location or relative.anchor or ".." in relative.parts:
        raise ModelFileError(f"{where} is not a path inside the model's folder.")
    # A Hugging Face cache links both files into a folder of blobs, so the model's real folder counts too.
    path = Path(os.path.realpath(folders[0].joinpath(*relative.parts)))
    if not any(path.is_relative_to(os.path.realpath(folder)) for folder in folders):
        raise ModelFileError(f"{where} is a link that leads out of the model's folder.")
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdecimal() and length.isdecimal()) or int(length) != size:
        raise ModelFileError(f"{where} has offset {offset!r} and length {length!r}, but its shape needs {size} bytes.")
    try:
        # Opened without blocking, so that a pipe in the file's place is refused and not waited for.
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or int(offset) + size > status.st_size:
                raise ModelFileError(
                    f"{where} is cut short, or is no regular file: it needs {int(offset) + size} bytes."
                )
            file.seek(int(offset))
            return file.read(size)
    except OSError as error:
        raise ModelFileError(f"cannot read {where}: {error.strerror}. It must come with the model.") from None
