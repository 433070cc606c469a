"""SameDiff on JAX: build or import a graph, jit it, differentiate it, train it."""

from sdjax import importers, listeners, train
from sdjax.api.executioner import ExecutorConfiguration, GraphExecutioner, OutputMode, ProfilingMode
from sdjax.api.loading import import_onnx, load
from sdjax.api.samediff import SameDiff
from sdjax.api.subscript import SDIndex
from sdjax.api.surgery import SubGraph
from sdjax.api.tensor_array import TensorArray
from sdjax.api.variable import SDVariable
from sdjax.ir.errors import (
    ArgumentError,
    DTypeError,
    FeedError,
    GraphError,
    ModelFileError,
    NonFiniteError,
    OutOfRangeError,
    RecompileWarning,
    SdjaxError,
    ShapeError,
    UnsupportedError,
)
from sdjax.ir.graph import VariableType
from sdjax.ops.options import LossReduce
from sdjax.passes.matching import OpPredicate, SameDiffOp, SubGraphPredicate
from sdjax.train import TrainingConfig

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "DTypeError",
    "ExecutorConfiguration",
    "FeedError",
    "GraphError",
    "GraphExecutioner",
    "LossReduce",
    "ModelFileError",
    "NonFiniteError",
    "OpPredicate",
    "OutOfRangeError",
    "OutputMode",
    "ProfilingMode",
    "RecompileWarning",
    "SDIndex",
    "SDVariable",
    "SameDiff",
    "SameDiffOp",
    "SdjaxError",
    "ShapeError",
    "SubGraph",
    "SubGraphPredicate",
    "TensorArray",
    "TrainingConfig",
    "UnsupportedError",
    "VariableType",
    "import_onnx",
    "importers",
    "listeners",
    "load",
    "train",
]
