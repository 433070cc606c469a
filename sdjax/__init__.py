"""SameDiff on JAX: build or import a graph, jit it, differentiate it, train it."""

from sdjax import evaluation, importers, listeners, train
from sdjax.api.activation import Activation
from sdjax.api.custom import CustomOp, custom_op
from sdjax.api.debug.executioner import ExecutorConfiguration, GraphExecutioner, OutputMode, ProfilingMode
from sdjax.api.debug.gradient_check import GradientCheck, GradientFailure, check_activation_gradients, check_gradients
from sdjax.api.debug.validation import TestCase, validate
from sdjax.api.debug.verify import TensorComparison, Verification, verify
from sdjax.api.display.drawing import Drawing
from sdjax.api.graph.subgraphs import SubGraph
from sdjax.api.graph.tensor_array import TensorArray
from sdjax.api.graph.weights import Weight
from sdjax.api.inspection import Explanation
from sdjax.api.language_model import LanguageModel
from sdjax.api.loading import (
    import_jax,
    import_keras,
    import_onnx,
    import_samediff,
    import_tensorflow,
    import_torch,
    load,
    set_keras_weights,
)
from sdjax.api.overrides import register_importer
from sdjax.api.samediff import SameDiff
from sdjax.api.samediff_loss import SameDiffLoss
from sdjax.api.subscript import SDIndex
from sdjax.api.variable import SDVariable
from sdjax.formats.limits import Limits
from sdjax.importers.foreign import ImportedNode
from sdjax.ir.errors import (
    ArgumentError,
    DTypeError,
    FeedError,
    GraphError,
    ModelFileError,
    NoGradientWarning,
    NonFiniteError,
    OutOfMemoryError,
    OutOfRangeError,
    RecompileWarning,
    SaveError,
    SdjaxError,
    ShapeError,
    UnsupportedError,
)
from sdjax.ir.graph import VariableType
from sdjax.kernels.pallas.custom import pallas_kernel
from sdjax.ops.conditions import Condition, Conditions
from sdjax.ops.image.resizing import ImageResizeMethod
from sdjax.ops.nn.lstm_options import LSTMActivations, LSTMDataFormat, LSTMDirectionMode, RnnDataFormat
from sdjax.ops.nn.windows import DataFormat, PaddingMode, WeightsFormat
from sdjax.ops.options import LossReduce
from sdjax.ops.tensor.indexing import PartitionMode
from sdjax.ops.tensor.rearranging import PadMode
from sdjax.runtime.buckets.axes import Buckets
from sdjax.runtime.disk_cache import DiskCache
from sdjax.runtime.executable import Program
from sdjax.runtime.explain import ExplainedNode
from sdjax.train import TrainingConfig
from sdjax.train.batches import DataSet, MultiDataSet
from sdjax.transforms.matching import OpPredicate, SameDiffOp, SubGraphPredicate

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ArgumentError",
    "Buckets",
    "Condition",
    "Conditions",
    "CustomOp",
    "DTypeError",
    "DataFormat",
    "DataSet",
    "DiskCache",
    "Drawing",
    "ExecutorConfiguration",
    "ExplainedNode",
    "Explanation",
    "FeedError",
    "GradientCheck",
    "GradientFailure",
    "GraphError",
    "GraphExecutioner",
    "ImageResizeMethod",
    "ImportedNode",
    "LSTMActivations",
    "LSTMDataFormat",
    "LSTMDirectionMode",
    "LanguageModel",
    "Limits",
    "LossReduce",
    "ModelFileError",
    "MultiDataSet",
    "NoGradientWarning",
    "NonFiniteError",
    "OpPredicate",
    "OutOfMemoryError",
    "OutOfRangeError",
    "OutputMode",
    "PadMode",
    "PaddingMode",
    "PartitionMode",
    "ProfilingMode",
    "Program",
    "RecompileWarning",
    "RnnDataFormat",
    "SDIndex",
    "SDVariable",
    "SameDiff",
    "SameDiffLoss",
    "SameDiffOp",
    "SaveError",
    "SdjaxError",
    "ShapeError",
    "SubGraph",
    "SubGraphPredicate",
    "TensorArray",
    "TensorComparison",
    "TestCase",
    "TrainingConfig",
    "UnsupportedError",
    "VariableType",
    "Verification",
    "Weight",
    "WeightsFormat",
    "check_activation_gradients",
    "check_gradients",
    "custom_op",
    "evaluation",
    "import_jax",
    "import_keras",
    "import_onnx",
    "import_samediff",
    "import_tensorflow",
    "import_torch",
    "importers",
    "listeners",
    "load",
    "pallas_kernel",
    "register_importer",
    "set_keras_weights",
    "train",
    "validate",
    "verify",
]
