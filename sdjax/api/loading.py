"""Loading a model from a file."""

from collections.abc import Iterable
from typing import Any

from sdjax.api.samediff import SameDiff
from sdjax.importers.source import ModelSource, read_source, require_onnx
from sdjax.ir.errors import ArgumentError
from sdjax.lowering.cache import CAPACITY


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


def import_onnx(
    path: Any,
    *,
    outputs: str | Iterable[str] | None = None,
    data_folder: Any = None,
    seed: int = 0,
    device: Any = None,
    precision: Any = "highest",
    max_executables: int = CAPACITY,
) -> SameDiff:
    """Read an ONNX model. Its tensors keep their names, and its weights are trainable variables.

    Args:
        path: A path, bytes, a file opened in binary mode, or an `onnx.ModelProto`.
        outputs: Import only what these tensors need, and make them the graph's outputs.
        data_folder: Where the model's external data is, if not beside the file.
        seed, device, precision, max_executables: As for `SameDiff`, but products default to full precision,
            which is what the model's own runtime gives.
    """
    from sdjax.importers.onnx.model import import_model  # onnx is slow to import, and most programs need none

    names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    names = names and [getattr(name, "name", name) for name in names]
    parsed = hasattr(path, "SerializeToString") or isinstance(path, ModelSource)
    graph = import_model(path if parsed else read_source(path), names, data_folder)
    return SameDiff._of(graph, seed, device, precision, max_executables)
