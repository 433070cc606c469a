"""Which quantised ONNX nodes run on the native kernels, and that the results are ONNX Runtime's."""

import re

import numpy as np
import onnx.parser
import pytest

import sdjax
from sdjax.runtime.executable import recording
from tests.native.test_choice import native
from tests.optimize.comparing import assert_near, assert_same_as_unoptimised, normal

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("best_isa")


def parsed(signature, body, stored):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]> g {signature} {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return model


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 3, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def n_bits(bits, rows, depth, zeros, level=0, columns=70):
    rng, blocks = np.random.default_rng(0), -(-depth // 32)
    stored = {"w": rng.integers(256, size=(columns, blocks, 4 * bits), dtype="u1"), "s": normal(rng, columns * blocks)}
    if zeros:
        stored["z"] = rng.integers(256, size=columns * -(-blocks * bits // 8), dtype="u1")
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size=32, accuracy_level={level}"
    signature = f"(float[1, {rows}, {depth}] x) => (float[1, {rows}, {columns}] y)"
    model = parsed(signature, f"y = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(stored)})", stored)
    return model, {"x": normal(rng, 1, rows, depth)}


@pytest.mark.parametrize(
    ("bits", "rows", "depth", "zeros", "level"), [(4, 1, 128, False, 0), (4, 9, 100, True, 3), (8, 2, 96, True, 1)]
)
def test_matmul_n_bits_reads_its_weights_as_they_are_stored(bits, rows, depth, zeros, level):
    model, feeds = n_bits(bits, rows, depth, zeros, level)
    sd = sdjax.import_onnx(model)
    assert native(sd, feeds) == {f"native {bits}-bit matmul"}
    assert_near(sd.output(feeds)["y"], by_onnxruntime(n_bits(bits, rows, depth, zeros)[0], feeds))
    assert all(each.result.size <= 70 * 4 for each in sd._runtime.derived.arrays.values())
    assert_same_as_unoptimised(sd, feeds, "y")


@pytest.mark.parametrize(("bits", "rows", "zeros"), [(4, 1, False), (4, 9, True), (8, 9, False)])
def test_an_accuracy_level_of_4_rounds_the_activations(bits, rows, zeros, tmp_path):
    (model, feeds), (plain, _) = n_bits(bits, rows, 128, zeros, level=4), n_bits(bits, rows, 128, zeros)
    sdjax.import_onnx(model).save(tmp_path / "model.sdjax")
    sd, blocks = sdjax.load(tmp_path / "model.sdjax"), feeds["x"].reshape(-1, 32)
    step = np.abs(blocks).max(1, keepdims=True) / 127
    rounded = {"x": (np.rint(blocks / step) * step).reshape(1, rows, 128)}
    assert native(sd, feeds) == {f"native {bits}-bit matmul with int8 activations"}
    assert_near(sd.output(feeds)["y"], by_onnxruntime(plain, rounded))
    assert_near(sd.output(feeds, training=True)["y"], by_onnxruntime(plain, feeds))
    sd.optimize = "exact"
    assert_near(sd.output(feeds)["y"], by_onnxruntime(plain, feeds))
    sd.save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.node[0].attribute == model.graph.node[0].attribute


def test_gradients_are_not_rounded_and_form_no_float_matrix():
    (model, feeds), (plain, _) = n_bits(4, 9, 100, True, level=4), n_bits(4, 100, 100, True)
    sd, weights = sdjax.import_onnx(model), by_onnxruntime(plain, {"x": np.eye(100, dtype="f")[None]})[0]
    sd.set_loss_variables((sd["y"] * sd["y"]).sum())
    with recording() as programs:
        found = sd.calculate_gradients(feeds, "x")["x"]
    assert_near(found, 2 * feeds["x"] @ weights @ weights.T)
    assert not any("dot_general" in each.stablehlo for each in programs)


def quantized_network():
    """Codes, scales and zero points for two convolutions and two matmuls of 16 channels."""
    rng = np.random.default_rng(0)
    shapes = {"full": (16, 16, 3, 3), "deep": (16, 1, 3, 3), "wide": (16, 16), "many": (2, 16, 9, 9)}
    stored = {name: rng.integers(-63, 64, shape, "i1") for name, shape in shapes.items()}
    stored |= {"ws": np.float32(rng.random(16) / 400 + 1e-3), "wz": np.zeros(16, "i1"), "z8": np.int8(3)}
    stored |= {
        "s": np.float32(0.03),
        "z": np.uint8(120),
        "t": np.float32(0.0417),
        "odd": np.float32(0.02931),
        "shift": normal(rng, 16),
    }
    stored |= {"bias": rng.integers(-999, 999, 16, "i4"), "bs": stored["ws"] * stored["s"], "rows": np.int64([-1, 16])}
    return stored, {"x": normal(rng, 2, 16, 9, 9)}


CODES = "q = QuantizeLinear(x, s, z) "
FLOATS = CODES + "d = DequantizeLinear(q, s, z) b = DequantizeLinear<axis=0>(bias, bs) "
ROWS = "r = Reshape(x, rows) q = QuantizeLinear(r, s, z) "
RESULT = " y = DequantizeLinear(p, t, z)"
DYNAMIC = "q, qs, qz = DynamicQuantizeLinear(r) "
NETWORKS = {
    "QLinearConv": (
        CODES + "h = QLinearConv<pads=[1,0,1,2], strides=[1,2]>(q, s, z, full, ws, wz, s, z, bias) "
        "p = QLinearConv<group=16, dilations=[2,1], pads=[1,1,1,1]>(h, s, z, deep, ws, wz, t, z)" + RESULT,
        ["int8 convolution + scale + requantize", "int8 depthwise convolution + scale + requantize"],
    ),
    "ConvInteger": (
        "r = Relu(x) " + DYNAMIC + "i = ConvInteger<pads=[1,1,1,1]>(q, full, qz, z8) f = Cast<to=1>(i) h = Mul(f, qs) "
        "u, us, uz = DynamicQuantizeLinear(h) j = ConvInteger(u, full, uz) y = Cast<to=1>(j)",
        ["dynamic quantization", "int8 convolution + scale"],
    ),
    "QLinearMatMul": (
        ROWS + "p = QLinearMatMul(q, s, z, wide, ws, wz, t, z)" + RESULT,
        ["int8 matmul + scale + requantize"],
    ),
    "a batch of MatMulInteger": (
        CODES + "i = MatMulInteger(q, many, z, z8) j = Abs(i) y = Cast<to=1>(j)",
        ["int8 matmul"],
    ),
    "DynamicQuantizeMatMul": (
        "r = Reshape(x, rows) h = com.microsoft.DynamicQuantizeMatMul(r, wide, ws, wz, shift) "
        "g = Add(h, r) y = Relu(g)",
        ["dynamic quantization", "int8 matmul + scale + bias + residual + clip"],
    ),
    "QDQ Conv": (
        FLOATS + "w = DequantizeLinear<axis=0>(full, ws, wz) c = Conv<pads=[1,1,1,1]>(d, w, b) h = Relu(c) "
        "p = QuantizeLinear(h, t, z)" + RESULT,
        ["int8 convolution + scale + bias + clip + requantize"],
    ),
    "QDQ Conv whose floats are read too": (
        FLOATS + "w = DequantizeLinear<axis=0>(deep, ws, wz) c = Conv<group=16>(d, w) p = QuantizeLinear(c, t, z) "
        "e = DequantizeLinear(p, t, z) y = Max(e, c)",
        ["int8 depthwise convolution + scale"],
    ),
    "QDQ Conv with a residual": (
        FLOATS + "w = DequantizeLinear<axis=0>(full, ws, wz) c = Conv<pads=[1,1,1,1]>(d, w, b) "
        "u = QuantizeLinear(c, odd, z) e = DequantizeLinear(u, odd, z) g = Add(d, e) h = Relu(g) "
        "p = QuantizeLinear(h, t, z)" + RESULT,
        ["int8 convolution + scale + int8 residual + bias + clip + requantize"],
    ),
    "QLinearAdd of signed codes": (
        "q = QuantizeLinear(x, s, z8) h = QLinearConv<pads=[1,1,1,1]>(q, s, z8, full, ws, wz, odd, z8) "
        "p = com.microsoft.QLinearAdd(h, odd, z8, q, s, z8, t, z8) y = DequantizeLinear(p, t, z8)",
        ["int8 convolution + scale + int8 residual + requantize"],
    ),
    "a max pool of codes": (
        CODES + "h = QLinearConv<pads=[1,1,1,1]>(q, s, z, full, ws, wz, t, z) "
        "p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,2]>(h)" + RESULT,
        ["int8 convolution + scale + requantize"],
    ),
    "a max pool of dequantised codes": (
        CODES + "h = QLinearConv<pads=[1,1,1,1]>(q, s, z, full, ws, wz, t, z) d = DequantizeLinear(h, t, z) "
        "y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[2,0,1,1]>(d)",
        ["int8 convolution + scale + requantize", "int8 max pool"],
    ),
    "QDQ Gemm": (
        ROWS + "d = DequantizeLinear(q, s, z) w = DequantizeLinear<axis=0>(wide, ws, wz) h = Gemm<transB=1>(d, w) "
        "p = QuantizeLinear(h, t, z)" + RESULT,
        ["int8 matmul + scale + requantize"],
    ),
    "QDQ MatMul with scales along its depth": (
        ROWS + "d = DequantizeLinear(q, s, z) w = DequantizeLinear<axis=0>(wide, ws, wz) y = MatMul(d, w)",
        ["packed matmul"],
    ),
    "QDQ Conv with scales for its inputs": (
        FLOATS + "w = DequantizeLinear<axis=1>(full, ws, wz) y = Conv<strides=[2,2]>(d, w)",
        ["convolution"],
    ),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", NETWORKS)
def test_int8_networks(name):
    (body, kernels), (stored, feeds) = NETWORKS[name], quantized_network()
    words = set(re.findall(r"\w+", body))
    model = parsed("(float[2, 16, 9, 9] x) => (float[] y)", body, {k: v for k, v in stored.items() if k in words})
    sd = sdjax.import_onnx(model)
    assert native(sd, feeds) == {f"native {each}" for each in kernels}
    found, sd.kernels = sd.output(feeds)["y"], False
    for expected in (sd.output(feeds)["y"], by_onnxruntime(model, feeds)):
        differs = ~np.isclose(found, expected, 1e-5, 1e-5)
        # Float sums round, and so may land on the other side of a tie.
        assert differs.mean() <= (0.002 if name.startswith(("QDQ", "QLinearAdd")) else 0)
        assert np.abs(found - expected)[differs].max(initial=0) < 1.01 * stored["t"]


def test_a_negative_scale_reverses_the_order_in_a_max_pool():
    stored, feeds = quantized_network()
    body = NETWORKS["a max pool of dequantised codes"][0].replace("(h, t, z)", "(h, minus, z)")
    model = parsed("(float[2, 16, 9, 9] x) => (float[] y)", body, stored | {"minus": -stored["t"]})
    np.testing.assert_array_equal(sdjax.import_onnx(model).output(feeds)["y"], by_onnxruntime(model, feeds))


def test_small_operands_of_int8_layers_are_one_argument_for_each_dtype():
    (stored, feeds), rng, body = quantized_network(), np.random.default_rng(0), "q0 = QuantizeLinear(x, s, z) "
    for n in range(8):
        groups = 16 if n % 4 == 1 else 1
        stored[f"w{n}"], stored[f"z{n}"] = (rng.integers(-9, 9, x, "i1") for x in ((16, 16 // groups, 3, 3), 16))
        stored[f"s{n}"], stored[f"b{n}"] = np.float32(rng.random(16) / 40 + 0.01), rng.integers(-99, 99, 16, "i4")
        body += f"q{n + 1} = QLinearConv<group={groups}, pads=[1,1,1,1]>(q{n}, s, z, w{n}, s{n}, z{n}, t, z, b{n}) "
    model = parsed("(float[2, 16, 9, 9] x) => (float[] y)", body + "y = DequantizeLinear(q8, t, z)", stored)
    with recording() as programs:
        found = sdjax.import_onnx(model).output(feeds)["y"]
    np.testing.assert_array_equal(found, by_onnxruntime(model, feeds))
    (forward,) = (each for each in programs if each.name == "forward")
    assert sorted(each.dtype.name for each in forward.jaxpr.in_avals) == ["float32", "float32", "int32", "int8"]


def test_no_transpose_lies_between_integer_convolutions():
    stored, feeds = quantized_network()
    sd = sdjax.import_onnx(parsed("(float[2, 16, 9, 9] x) => (float[] y)", NETWORKS["ConvInteger"][0], stored))
    with recording() as programs:
        sd.output(feeds)
    (forward,) = (each for each in programs if each.name == "forward")
    assert len(re.findall(r"stablehlo.transpose.*tensor<2x", forward.stablehlo)) == 2
