"""Getting at the bytes of a model, and telling what they are."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ArgumentError, ModelFileError, ModelNotFoundError, UnsupportedError, did_you_mean

MAX_BYTES = 2**31 - 1  # what one protobuf or FlatBuffer can hold

_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; run `git lfs pull`",
    b"<!doctype html": "a web page; download the raw file",
    b"<html": "a web page; download the raw file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}
_TO_ONNX = "Export the model to ONNX to load it."
_FROM_KERAS = (
    "Load it with keras.models.load_model, write a SavedModel with model.export(folder), and load that folder."
)
_OTHER_FORMATS = {
    (0, b"PK\x03\x04"): f"a zip archive, as PyTorch and Keras write. If it holds a SavedModel, unpack it. {_TO_ONNX}",
    (0, b"\x89HDF"): f"an HDF5 file (.h5), as Keras writes. {_FROM_KERAS}",
    (0, b"\x80\x02"): f"a pickle. {_TO_ONNX}",
    (0, b"\x80\x04"): f"a pickle. {_TO_ONNX}",
    (0, b"GGUF"): f"a GGUF file. {_TO_ONNX}",
    (4, b"TFL3"): "a TensorFlow Lite model (.tflite). Load the SavedModel that it was converted from, or convert it "
    "to ONNX with `python -m tf2onnx.convert --tflite`.",
    (4, b"ORTM"): f"in ONNX Runtime's own .ort format. {_TO_ONNX}",
    (8, b'{"'): f"a safetensors file, which has weights and no graph. {_TO_ONNX}",
}


@dataclass(frozen=True)
class ModelSource:
    data: bytes
    label: str  # how messages name it
    path: Path | None = None


def read_source(source: Any) -> ModelSource:
    """The content of a path, of bytes, or of a binary file."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _within_limit(ModelSource(bytes(source), "the data"))
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(os.path.expanduser(os.fsdecode(source))))
    if not hasattr(source, "read"):
        raise ArgumentError(f"a model is given as a path, bytes or a binary file, not a {type(source).__name__}.")
    if hasattr(source, "encoding"):
        raise ArgumentError("the model's file is open in text mode; open it with 'rb'.")
    name = getattr(source, "name", None)
    path = Path(name) if isinstance(name, str) and os.path.isfile(name) else None
    return _within_limit(ModelSource(source.read(), "the file" if path is None else repr(name), path))


def folder_of(source: Any) -> Path | None:
    """The folder that `source` is the path of, if it is one."""
    path = os.path.expanduser(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else ""
    return Path(path) if os.path.isdir(path) else None


def _read_path(path: Path) -> ModelSource:
    label = repr(str(path))
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            inside = sorted(each.name for each in path.glob("*.onnx"))
            hint = f" Did you mean {str(path / inside[0])!r}?" if inside else ""
            raise ModelFileError(f"{label} is a folder.{hint}")
        _check_size(status.st_size, label)
        with path.open("rb") as file:
            data = file.read() if stat.S_ISREG(status.st_mode) else file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise ModelNotFoundError(f"there is no file {label}.{did_you_mean(path.name, beside)}") from None
    except OSError as error:
        raise ModelFileError(f"cannot read {label}: {error.strerror}.") from None
    return _within_limit(ModelSource(data, label, path))


def _within_limit(source: ModelSource) -> ModelSource:
    _check_size(len(source.data), source.label)
    return source


def _check_size(size: int, label: str) -> None:
    if size > MAX_BYTES:
        raise ModelFileError(f"{label} is over 2 GiB, which no model file can be: its weights belong in external data.")


def require_model(source: ModelSource) -> None:
    """Refuse, by name, what is plainly something else. An ONNX file has no signature to look for."""
    data = source.data
    if not data:
        raise ModelFileError(f"{source.label} is empty.")
    for start, description in _NOT_MODELS.items():
        if data[:64].lstrip().lower().startswith(start):
            raise ModelFileError(f"{source.label} is {description}.")
    if data.startswith(b"PK\x03\x04") and b"model.weights." in data[-4096:]:
        raise UnsupportedError(f"{source.label} is a Keras archive (.keras), which has no graph. {_FROM_KERAS}")
    for (offset, magic), description in _OTHER_FORMATS.items():
        if data.startswith(magic, offset):
            raise UnsupportedError(f"{source.label} is {description}")
