"""Small ONNX models for tests."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def model(nodes, inputs, outputs="y", stored=None, opset=17, domains=()):
    """A model whose inputs have the types of the arrays in `inputs`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()],
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in [("", opset), *((d, 1) for d in domains)]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, [name.strip("_") for name in inputs.split()], outputs.split(), **attributes)


def run_in_onnxruntime(source, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, options).run(None, feeds)
