"""Products, softmax and normalisation."""

from collections.abc import Sequence

from onnx import TensorProto

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value


@rule("MatMul", 1)
def matmul(b: NodeBuilder, x: Value, y: Value) -> Value:
    return b("mmul", x, y)


@rule("Gemm", 7)
def gemm(
    b: NodeBuilder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    return b("gemm", x, y, bias, alpha=alpha, beta=beta, transpose_x=bool(transA), transpose_y=bool(transB))


@rule("Softmax", 1)
def softmax_1(b: NodeBuilder, x: Value, *, axis: int = 1) -> Value:
    return b("trailing_softmax", x, axis)


@rule("Softmax", 13)
def softmax(b: NodeBuilder, x: Value, *, axis: int = -1) -> Value:
    return b("softmax", x, axis)


@rule("LogSoftmax", 1)
def log_softmax_1(b: NodeBuilder, x: Value, *, axis: int = 1) -> Value:
    return b("trailing_softmax", x, axis, log=True)


@rule("LogSoftmax", 13)
def log_softmax(b: NodeBuilder, x: Value, *, axis: int = -1) -> Value:
    return b("log_softmax", x, axis)


# The op is from opset 17, but ONNX Runtime's optimiser writes it into models of any opset.
@rule("LayerNormalization", 1)
def layer_normalization(
    b: NodeBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Sequence[Value]:
    if stash_type != TensorProto.FLOAT:
        raise UnsupportedError(f"with stash_type={stash_type}")
    result, *statistics = b.several("trailing_layer_norm", x, scale, bias, axis=axis, epsilon=epsilon)
    return [result, *(b("cast", each, "float32") for each in statistics[: b.result_count - 1])]
