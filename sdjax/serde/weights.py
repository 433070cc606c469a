"""Named arrays to and from safetensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdjax.ir.dtypes import SUPPORTED, HostArray
from sdjax.ir.errors import DTypeError, ModelFileError, ModelNotFoundError, UnsupportedError
from sdjax.ir.paths import as_path
from sdjax.serde.atomic import replacing

_CODES = "BOOL I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64 C64 F8_E4M3 F8_E5M2"
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
_DTYPES = {
    code: SUPPORTED[name]
    for code, name in zip(_CODES.split(), [*_NAMES.split(), "float8_e4m3fn", "float8_e5m2"], strict=True)
}


def can_hold(dtype: Any) -> bool:
    return dtype in _DTYPES.values()


def write_weights(arrays: Mapping[str, Any], path: Any) -> None:
    from safetensors.numpy import save

    for name, array in arrays.items():
        if not can_hold(array.dtype) or name == "__metadata__":
            raise DTypeError(f"safetensors cannot hold {name!r}, of the dtype {array.dtype}. Use sd.save.")
    data = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    with replacing(path) as file:
        file.write(data)


def read_weights(source: Any) -> dict[str, HostArray]:
    """The arrays of a path, of bytes or of a binary file."""
    from safetensors import SafetensorError, deserialize

    label = "the data"
    try:
        if hasattr(source, "read"):
            source = source.read()
        elif not isinstance(source, bytes | bytearray | memoryview):
            label = repr(str(as_path(source)))
            source = as_path(source).read_bytes()
        entries = dict(deserialize(bytes(source)))
    except FileNotFoundError:
        raise ModelNotFoundError(f"there is no file {label}.") from None
    except (SafetensorError, OSError, TypeError, UnicodeDecodeError) as error:
        raise ModelFileError(f"{label} is no whole safetensors file: {error}.") from None
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"{name!r} in {label} has the dtype {entry['dtype']}, which sdjax cannot read.")
    return {
        n: np.frombuffer(e["data"], np.uint8).view(_DTYPES[e["dtype"]]).reshape(e["shape"]) for n, e in entries.items()
    }
