"""Dtypes: reading them, classifying them, and converting arrays without silent loss."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from sdjax.ir.errors import DTypeError, did_you_mean

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

_NUMPY_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
SUPPORTED: dict[str, DType] = {name: np.dtype(name) for name in _NUMPY_NAMES.split()} | {"bfloat16": BFLOAT16}

# Java's DataType names, and PyTorch's, where "float" has 32 bits and not NumPy's 64.
_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "long": "int64"}


def as_dtype(spec: object) -> DType:
    """The supported dtype that a name, a NumPy or JAX dtype, or a Python type stands for."""
    if isinstance(spec, str) and (name := _ALIASES.get(spec.lower(), spec.lower())) in SUPPORTED:
        return SUPPORTED[name]
    try:
        name = "None" if spec is None else _name_of(np.dtype(spec))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        name = str(spec)
    if name not in SUPPORTED:
        hint = did_you_mean(name, SUPPORTED) or f" Use one of {', '.join(SUPPORTED)}."
        raise DTypeError(f"{name!r} is not a dtype that sdjax supports.{hint}")
    return SUPPORTED[name]


@functools.cache
def _name_of(dtype: DType) -> str:
    return dtype.name  # NumPy computes this in Python at each use


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the dtype ("b", "i", "u", "f" or "c"), with bfloat16 counted as a float."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_float(dtype: DType | None) -> bool:
    return dtype is not None and kind_of(dtype) == "f"


def as_array(data: object) -> HostArray:
    """`data` as a NumPy array of numbers. Error messages continue a sentence about the data."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise DTypeError("has masked entries; fill them first, with .filled(value)")
    try:
        array = np.asarray(data)
        if array.dtype == object:  # as pandas gives for columns of mixed types
            array = np.asarray(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"cannot be read as an array: {error}") from None
    if kind_of(array.dtype) not in "biufc":
        found = "text" if array.dtype.kind in "US" else f"{type(data).__name__} data of dtype {array.dtype}"
        raise DTypeError(f"must hold numbers, but is {'None' if data is None else found}")
    return array


def default_dtype(array: HostArray) -> DType:
    """The dtype for Python numbers and lists, which declare none."""
    return {"f": FLOAT32, "c": SUPPORTED["complex64"]}.get(array.dtype.kind, array.dtype)


def convert(array: HostArray, dtype: DType) -> HostArray:
    """`array` as `dtype`. Floats may round; any other change of value raises.

    Error messages continue a sentence about the array.
    """
    if array.dtype == dtype:
        return array
    source, target = kind_of(array.dtype), kind_of(dtype)
    if source == "c" and target != "c":
        raise DTypeError(f"is complex, and {dtype} would drop the imaginary part")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if target in "fc":
            if not (lost := np.isinf(result)).any():
                return result
            lost &= ~np.isinf(array)
        else:
            lost = result != array
    if lost.any():
        example = array[lost].flat[0]
        advice = "; round it first if that is meant" if source == "f" and target not in "fc" else ""
        raise DTypeError(f"holds {example} ({array.dtype}), which {dtype} cannot hold{advice}")
    return result
