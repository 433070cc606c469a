"""From other tools' files to a graph, one folder to a format."""

from sdjax.importers import onnx

__all__ = ["onnx"]
