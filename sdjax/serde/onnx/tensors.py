"""Arrays as ONNX's tensors."""

import numpy as np
import onnx
from onnx import numpy_helper

from sdjax.ir.dtypes import STRING, HostArray, bit_width
from sdjax.serde.onnx.wires import element_type


def tensor_proto(name: str, array: HostArray) -> onnx.TensorProto:
    return numpy_helper.from_array(array.astype(object) if array.dtype == STRING else array, name)


def bare_tensor(name: str, array: HostArray) -> onnx.TensorProto:
    """The tensor without its data."""
    return onnx.TensorProto(name=name, data_type=element_type(array.dtype), dims=array.shape)


def raw_data(array: HostArray) -> memoryview:
    """The bytes that a file holds for an array of numbers. They are copied only if they must be."""
    if bit_width(array.dtype) < 8:
        return memoryview(tensor_proto("", array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
