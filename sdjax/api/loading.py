"""Loading a model from a file."""

from collections.abc import Iterable
from typing import Any

from sdjax.api.onnx_loading import import_onnx
from sdjax.api.samediff import SameDiff
from sdjax.importers.source import read_source, require_onnx
from sdjax.ir.errors import ArgumentError


def load(
    path: Any, *, outputs: str | Iterable[str] | None = None, signature: str | None = None, **options: Any
) -> SameDiff:
    """Read a model, telling its format by its content. ONNX is the format that can be read.

    Args:
        path: A path, bytes, or a file opened in binary mode.
        outputs: Import only what these tensors need, and make them the graph's outputs.
        signature: The signature of a TensorFlow SavedModel.
        options: As for `import_onnx`.
    """
    source = read_source(path)
    require_onnx(source)
    if signature is not None:
        raise ArgumentError(f"signature= is for TensorFlow SavedModels, but {source.label} is an ONNX model.")
    return import_onnx(source, outputs=outputs, **options)
