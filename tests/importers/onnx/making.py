"""Small ONNX models for tests."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import sdjax
from tests.support import central_difference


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


def parsed(text, opset=18):
    """A model from ONNX's text syntax: its graph, and then any functions of the domain `local`."""
    imports = f'"": {opset}, "ai.onnx.ml": 3, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def assert_same(actual, expected, tolerance=1e-5):
    """For results in any of ONNX's containers."""
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif expected is None or isinstance(expected, dict):
        assert actual == (expected and pytest.approx(expected, rel=tolerance))
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def matches_onnxruntime(proto, *runs):
    """The imported model, once it has given ONNX Runtime's outputs for each dict of feeds."""
    sd = sdjax.import_onnx(proto)
    for feeds in runs:
        results = sd.output(feeds)
        assert_same([results[info.name] for info in proto.graph.output], run_in_onnxruntime(proto, feeds))
    return sd


def gradient_matches_onnxruntime(sd, proto, feeds, wrt="x"):
    """The gradient of the first output's sum of sines, against finite differences of ONNX Runtime's, in float64."""
    name = proto.graph.output[0].name
    expected = central_difference(lambda x: np.sin(run_in_onnxruntime(proto, feeds | {wrt: x})[0]).sum(), feeds[wrt])
    cotangent = np.cos(sd.output(feeds, name)[name])
    found = sd.calculate_gradients(feeds, wrt, cotangents={name: cotangent})[wrt]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
