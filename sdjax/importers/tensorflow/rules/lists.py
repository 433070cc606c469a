"""Tensor lists, and the tensor arrays of TensorFlow 1, whose "flow" is here the array itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sdjax.importers.tensorflow.registry import INT32, TfBuilder, rule
from sdjax.importers.values import as_list, is_settled
from sdjax.ir.dtypes import DType
from sdjax.ir.graph import Value
from sdjax.ir.types import MAX_RANK, Shape


def _written(b: TfBuilder, array: Value, indices: Value, items: Value, grows: bool) -> Value:
    return as_list(b("list_write", array, indices, items, indices if grows else None))


def _shaped(b: TfBuilder, array: Value, element_shape: Value) -> Value:
    """A list that nothing has been written to takes its elements' shape from the op that reads it."""
    unwritten = array.node is not None and array.node.op in ("list_new", "list_resize")
    return as_list(b("list_with_shape", array, element_shape)) if unwritten and is_settled(element_shape) else array


@rule("TensorListReserve")
def reserve(b: TfBuilder, element_shape: Value, size: Value | int, *, element_dtype: DType) -> Value:
    return as_list(b("list_new", element_dtype, size, element_shape, zeros=True))


@rule("EmptyTensorList")
def empty(b: TfBuilder, element_shape: Value, most: Value, *, element_dtype: DType) -> Value:
    return reserve(b, element_shape, 0, element_dtype=element_dtype)


@rule("TensorListFromTensor")
def from_tensor(b: TfBuilder, x: Value, element_shape: Value, *, element_dtype: DType) -> Value:
    return as_list(b("list_unstack", x))


@rule("TensorListSplit")
def split(b: TfBuilder, x: Value, element_shape: Value, lengths: Value, *, element_dtype: DType) -> Value:
    return as_list(b("list_split", x, lengths))


@rule("TensorListScatter TensorListScatterV2")
def scatter(
    b: TfBuilder, x: Value, indices: Value, element_shape: Value, size: Value | int = 0, *, element_dtype: DType
) -> Value:
    array = reserve(b, element_shape, b("maximum", size, 0), element_dtype=element_dtype)
    return _written(b, array, indices, x, grows=True)


@rule("TensorListScatterIntoExistingList")
def scatter_into(b: TfBuilder, array: Value, x: Value, indices: Value, *, element_dtype: DType) -> Value:
    return _written(b, array, indices, x, grows=is_settled(indices))


@rule("TensorListSetItem")
def set_item(
    b: TfBuilder,
    array: Value,
    index: Value,
    item: Value,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    return _written(b, array, index, item, resize_if_index_out_of_bounds)


@rule("TensorListGetItem TensorListGather")
def get_items(b: TfBuilder, array: Value, indices: Value, element_shape: Value, *, element_dtype: DType) -> Value:
    return b("list_gather", _shaped(b, array, element_shape), indices)


@rule("TensorListStack")
def stack(b: TfBuilder, array: Value, element_shape: Value, *, element_dtype: DType, num_elements: int = -1) -> Value:
    stacked, sizes = b("list_stack", _shaped(b, array, element_shape)), b.known(element_shape)
    if sizes is None or sizes.ndim != 1 or len(sizes) >= MAX_RANK or (sizes >= 0).all():
        return stacked
    return b("ensure_shape", stacked, (None,) * (1 + len(sizes)))  # a rank that inference lacks, and ONNX needs


@rule("TensorListConcat TensorListConcatV2", "tensor lengths")
def concat(
    b: TfBuilder, array: Value, *hints: Value, element_dtype: DType, element_shape: Shape | None = None
) -> Sequence[Value]:
    return b("list_concat", array), b("list_lengths", array)


@rule("TensorListPushBack")
def push_back(b: TfBuilder, array: Value, item: Value, *, element_dtype: DType) -> Value:
    return as_list(b("list_append", array, item))


@rule("TensorListPopBack", "output_handle tensor")
def pop_back(b: TfBuilder, array: Value, element_shape: Value, *, element_dtype: DType) -> Sequence[Value]:
    last = b("sub", b.length(array), 1)
    return resize(b, array, last), b("list_gather", _shaped(b, array, element_shape), last)


@rule("TensorListResize")
def resize(b: TfBuilder, array: Value, size: Value) -> Value:
    return as_list(b("list_resize", array, size))


@rule("TensorListLength")
def length(b: TfBuilder, array: Value) -> Value:
    return b.cast(b.length(array), INT32)


@dataclass(frozen=True)
class _Handle:
    grows: bool


@rule("TensorArrayV3", "handle flow")
def array(
    b: TfBuilder,
    size: Value,
    *,
    dtype: DType,
    element_shape: Shape | None = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> Sequence[Any]:
    sizes = None if element_shape is None or None in element_shape else element_shape
    return _Handle(dynamic_size), as_list(b("list_new", dtype, size, sizes, zeros=True))


@rule("TensorArrayWriteV3 TensorArrayScatterV3")
def write(b: TfBuilder, handle: _Handle, indices: Value, items: Value, array: Value) -> Value:
    return _written(b, array, indices, items, handle.grows)


@rule("TensorArrayReadV3 TensorArrayGatherV3")
def read(
    b: TfBuilder, handle: _Handle, indices: Value, array: Value, *, dtype: DType, element_shape: Shape | None = None
) -> Value:
    return b("list_gather", array, indices)


@rule("TensorArraySplitV3")
def split_array(b: TfBuilder, handle: _Handle, x: Value, lengths: Value, array: Value) -> Value:
    return as_list(b("list_split", x, lengths))


@rule("TensorArrayConcatV3", "value lengths")
def concat_array(
    b: TfBuilder, handle: _Handle, array: Value, *, dtype: DType, element_shape_except0: Shape | None = None
) -> Sequence[Value]:
    return concat(b, array, element_dtype=dtype)


@rule("TensorArraySizeV3")
def size(b: TfBuilder, handle: _Handle, array: Value) -> Value:
    return length(b, array)


@rule("TensorArrayCloseV3")
def close(b: TfBuilder, handle: _Handle) -> Sequence[Value]:
    return ()
