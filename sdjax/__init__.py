"""SameDiff on JAX: build or import a graph, jit it, differentiate it, train it."""

from sdjax import importers, listeners, train
from sdjax.api.loading import import_onnx, load
from sdjax.api.samediff import SameDiff
from sdjax.api.variable import SDVariable
from sdjax.ir.errors import (
    ArgumentError,
    DTypeError,
    FeedError,
    GraphError,
    ModelFileError,
    OutOfRangeError,
    RecompileWarning,
    SdjaxError,
    ShapeError,
    UnsupportedError,
)
from sdjax.ir.graph import VariableType
from sdjax.ops.options import LossReduce
from sdjax.train import TrainingConfig

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "DTypeError",
    "FeedError",
    "GraphError",
    "LossReduce",
    "ModelFileError",
    "OutOfRangeError",
    "RecompileWarning",
    "SDVariable",
    "SameDiff",
    "SdjaxError",
    "ShapeError",
    "TrainingConfig",
    "UnsupportedError",
    "VariableType",
    "import_onnx",
    "importers",
    "listeners",
    "load",
    "train",
]
