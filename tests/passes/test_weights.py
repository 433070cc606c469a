import numpy as np
import pytest
from onnx import helper, numpy_helper

import sdjax
from sdjax.passes.weights import find_weights
from tests.importers.onnx.making import model, node

X = np.ones((2, 2), np.float32)
VARIED = np.random.default_rng(0).normal(size=(6, 2))
ANGLES = np.arange(6)[:, None] * [1, 0.01]
LOOKUP = [node("Shape", "x", "i"), node("Gather", "s i", "t"), node("Mul", "x t")]


@pytest.mark.parametrize(
    ("nodes", "array", "kind"),
    [
        ([node("MatMul", "x s")], X, "variable"),
        ([node("Transpose", "s", "t"), node("MatMul", "x t")], np.eye(2), "variable"),
        ([node("Mul", "x s")], [1, 1], "variable"),
        ([node("Add", "x s")], [0, 0], "variable"),
        ([node("MatMul", "x x", "h"), node("Add", "h s")], [0.5], "variable"),
        ([node("Mul", "x s")], 0.5, "constant"),
        ([node("Mul", "x s")], [0.5], "constant"),
        ([node("Mul", "x s")], np.tri(2), "constant"),
        ([node("Add", "x s")], [0, -np.inf], "constant"),
        ([node("Add", "x s")], [0, -1e4], "constant"),
        ([node("Sub", "x s")], [0.485, 0.456], "constant"),
        ([node("Pow", "x s")], [2, 3], "constant"),
        ([node("Shape", "s", "t"), node("Reshape", "x t")], X, "constant"),
        ([node("Cast", "s", "t", to=10), node("Cast", "t", "u", to=1), node("Conv", "x u")], [[[1]]], "variable"),
        ([node("PRelu", "x s")], [0.25], "variable"),
        (LOOKUP, VARIED, "variable"),
        (LOOKUP, VARIED * (np.arange(6) > 0)[:, None], "variable"),
        (LOOKUP, np.cos(ANGLES), "constant"),
        (LOOKUP, np.sin(ANGLES) * 1.2, "constant"),
        ([node("MatMul", "s x", "t"), node("Concat", "t t", "u", axis=0), node("Cos", "u")], [[1], [0.01]], "constant"),
        ([node("MatMul", "x s", "t"), node("Sin", "t")], VARIED[:2], "variable"),
        ([node("RotaryEmbedding", "x s s")], VARIED, "constant"),
        ([node("Concat", "s x", "t", axis=0), node("Resize", "x _ t")], [1, 1], "constant"),
        ([node("Mul", "x s", "t"), node("Cast", "t", to=7)], [2, 3], "constant"),
        ([node("Add", "x s", "t"), node("Greater", "t x")], [2, 3], "constant"),
        ([node("QuantizeLinear", "x s", "q"), node("DequantizeLinear", "q s")], [2, 3], "constant"),
        ([node("DynamicQuantizeLinear", "x", "q k z"), node("Mul", "k s")], [2, 3], "constant"),
    ],
)
def test_weights_are_found_by_their_use(nodes, array, kind):
    assert sdjax.import_onnx(model(nodes, {"x": X}, stored={"s": np.float32(array)}, opset=23))["s"].kind == kind


def variables(nodes, names, **options):
    sd = sdjax.import_onnx(model(nodes, {"x": X}, stored=dict.fromkeys(names.split(), np.float32([2, 3])), **options))
    return set(sd.as_function()[1])


def test_statistics_and_states_are_no_weights():
    assert variables([node("BatchNormalization", "x g b m v")], "g b m v") == {"g", "b"}
    assert variables([node("LSTM", "x w r b _ h c p")], "w r b h c p") == {"w", "r", "b", "p"}


def test_a_batch_norm_that_is_spelt_out_as_keras_does():
    sd = sdjax.SameDiff()
    gain, offset, mean, variance = (sd.constant(name, np.float32([2, 3])) for name in ("gain", "offset", "m", "v"))
    scale = sd.math.rsqrt(variance + 1e-3) * gain
    sd.placeholder("x", (None, 2)) * scale + (offset - mean * scale)
    assert [value.name for value in find_weights(sd._graph, sd._graph.arrays)] == ["gain", "offset"]


@pytest.mark.parametrize(("array", "kind"), [(VARIED[:2], "variable"), (np.zeros((2, 2)), "constant")])
def test_constant_nodes_hold_weights_but_also_filling(array, kind):
    nodes = [node("Constant", "", "s", value=numpy_helper.from_array(np.float32(array))), node("Add", "x s")]
    assert sdjax.import_onnx(model(nodes, {"x": X}))["s"].kind == kind


def test_weights_are_followed_into_a_loop_body():
    inputs, outputs = ([helper.make_tensor_value_info(n, 1, None) for n in names] for names in (["h", "row"], ["next"]))
    body = helper.make_graph([node("MatMul", "h captured", "p"), node("Mul", "p row", "next")], "body", inputs, outputs)
    assert variables([node("Scan", "x rows", body=body, num_scan_inputs=1)], "captured rows") == {"captured", "rows"}
