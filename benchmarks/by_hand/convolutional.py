"""What ResNet-50 and MobileNetV2 share. Both are channels-last, with batch norm folded in, as the exporter left it."""

import jax
import onnx


def read_weights(path):
    """The kernel and the bias of each layer, in the order of their use."""
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers = [[stored[name] for name in node.input[1:]] for node in graph.node if node.op_type in ("Conv", "Gemm")]
    return [(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T, b) for w, b in layers]


def conv(x, layer, stride=1):
    kernel, bias = layer
    padding, groups = [(len(kernel) // 2,) * 2] * 2, x.shape[-1] // kernel.shape[2]
    layout = "NHWC", "HWIO", "NHWC"
    return bias + jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, feature_group_count=groups
    )


def classify(x, layer):
    return jax.numpy.matmul(x.mean((1, 2)), layer[0]) + layer[1]
