"""Loading a model from a file of any format."""

import os
from collections.abc import Iterable
from typing import Any

from sdjax.api.native_loading import is_native, load_native
from sdjax.api.onnx_loading import import_onnx
from sdjax.api.samediff import SameDiff
from sdjax.api.saving import call_with
from sdjax.importers.source import read_source, require_onnx
from sdjax.ir.errors import ArgumentError


def load(
    path: Any, *, outputs: str | Iterable[str] | None = None, signature: str | None = None, **options: Any
) -> SameDiff:
    """Read a model, telling its format by its content: native, ONNX, TensorFlow or Java SameDiff.

    Args:
        path: A path, bytes, or a file opened in binary mode.
        outputs: Read only what these tensors need, and make them the graph's outputs.
        signature: The signature of a TensorFlow SavedModel.
        options: As for `import_onnx`, `import_tensorflow` and `import_samediff`. Besides `limits` and the arguments
            of `SameDiff`, the native format takes `load_updater_state`, `memory_map`, and `updater`, for a config
            whose optax chain must be given again.
    """
    options["outputs"] = outputs
    native = _native_source(path)
    if native is None:
        source = read_source(path)
        native = (source.data, source.label) if is_native(source.data[:8]) else None
    if signature is not None:
        raise ArgumentError("signature= is for TensorFlow SavedModels, and this is none.")
    if native is not None:
        return call_with(load_native, "a native file", *native, **options)
    require_onnx(source)
    options.pop("load_updater_state", None)
    return call_with(import_onnx, "an ONNX model", source, **options)


def _native_source(given: Any) -> tuple[Any, str] | None:
    """A native file's path or bytes, and its label. It is looked for first, since it alone may exceed 2 GiB."""
    try:
        if isinstance(given, bytes | bytearray | memoryview):
            return (bytes(given), "the data") if is_native(bytes(given[:8])) else None
        if isinstance(given, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(given)):
            with open(path, "rb") as file:
                return (path, repr(path)) if is_native(file.read(8)) else None
        if hasattr(given, "seekable") and not hasattr(given, "encoding") and given.seekable():
            position, start = given.tell(), given.read(8)
            given.seek(position)
            return (given.read(), "the file") if is_native(start) else None
    except OSError:
        pass  # reading it as any other format says what is wrong
    return None
