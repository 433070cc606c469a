"""Quantised ops and models, against ONNX Runtime.

Its int8 kernels saturate on x86 processors that lack VNNI, so weights here have 7 bits, and NumPy checks the extremes.
"""

import logging

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import sdjax
from sdjax.ops.quantized.ggml_blocks import FORMATS
from tests.importers.onnx.making import model, node, run_in_onnxruntime
from tests.ops.harness import bools, floats, ints, positive
from tests.support import needs_newest_onnx

MS = "com.microsoft"
Level = onnxruntime.GraphOptimizationLevel


def u8(*shape, seed=0):
    return ints(*shape, low=0, high=256, dtype=np.uint8, seed=seed)


def s8(*shape, seed=0):
    return ints(*shape, low=-64, high=64, dtype=np.int8, seed=seed)


def scale(*shape, size=0.02, seed=0):
    return positive(*shape, seed=seed) * np.float32(size)


def q(x, size=0.02, seed=0):
    """Codes, with a scale and a zero point."""
    return x, *grid(x.dtype, size, seed)


def grid(dtype=np.uint8, size=0.02, seed=0):
    return scale(size=size, seed=seed), np.array((120 if dtype == np.uint8 else -9) + seed, dtype)


def one_node(op, inputs, attributes, opset=21):
    """A model that is fed its first input that ONNX Runtime can be fed, and stores the others."""
    domain, _, op = op.rpartition(".")
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    names = " ".join("_" if x is None else f"x{n}" for n, x in enumerate(inputs))
    outputs = attributes.get("outputs", "y")
    fed = next(name for name, x in arrays.items() if x.dtype.kind != "V" and x.dtype.type is not ml_dtypes.int4)
    call = node(op, names, **attributes, domain=domain and MS)
    proto = model([call], feeds := {fed: arrays.pop(fed)}, outputs, arrays, opset, [MS])
    proto.ir_version = 10
    return proto, feeds


def call(op, *inputs, **attributes):
    return pytest.param(op, inputs, attributes, id=op)


def sampled(calls):
    """The first call of each op, and the others only with --full."""
    first = {each.id: each for each in reversed(calls)}
    return [pytest.param(*c.values, id=c.id, marks=() if first[c.id] is c else pytest.mark.full) for c in calls]


def compare(op, inputs, attributes, **tolerances):
    proto, feeds = one_node(op, inputs, attributes)
    results = sdjax.import_onnx(proto).output(feeds).values()
    for actual, expected in zip(results, run_in_onnxruntime(proto, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, **tolerances, strict=True)
        assert len(np.unique(expected)) > min(expected.size // 4, 4)
    return actual, expected


IMAGE, FILTERS, BIAS = u8(2, 4, 7, 6), s8(6, 4, 3, 2), ints(6, low=-3000, high=3000)
NHWC = u8(2, 7, 6, 4)
EXACT = [
    call("QuantizeLinear", np.arange(-300, 300, dtype=np.float32) * np.float32(0.15), np.float32(0.3), np.int8(1)),
    call("QuantizeLinear", floats(3, 5, 40), scale(5), u8(5), axis=-2),
    call("QuantizeLinear", floats(30, 7), scale(30, 3), s8(30, 3), axis=1, block_size=3),
    call("QuantizeLinear", floats(300).astype("f2"), np.float16(1e-3), np.int16(5)),
    call("ms.QuantizeLinear", floats(300), np.float32(1e-4), np.uint16(30000)),
    call("DequantizeLinear", u8(7, 30), scale(2, 30), u8(2, 30), axis=0, block_size=4),
    call("DequantizeLinear", ints(4, 9, low=-8, high=8).astype(ml_dtypes.int4), scale(4, 3), axis=1, block_size=4),
    call("DequantizeLinear", BIAS, scale(6), axis=0),
    call("ms.DequantizeLinear", u8(4, 6), scale(6), u8(6), axis=1),
    call("DynamicQuantizeLinear", floats(50, 40), outputs="y scale zero"),
    call("DynamicQuantizeLinear", -positive(50), outputs="y scale zero"),
    call("MatMulInteger", u8(2, 5, 33), s8(33, 7), u8(), s8(7)),
    call("MatMulInteger", u8(2, 1, 5, 9), u8(3, 9, 7), u8(), u8(seed=1)),
    call("MatMulInteger", s8(9), s8(2, 9, 7)),
    call("MatMulInteger", u8(6, 9), s8(9), None, s8()),
    call("QLinearMatMul", *q(u8(2, 5, 33)), s8(33, 7), scale(7), s8(7), *grid(size=0.3)),
    call("ConvInteger", IMAGE, FILTERS, u8(), s8(), pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    call("ConvInteger", IMAGE, u8(6, 2, 3, 3), u8(), u8(seed=1), group=2, auto_pad="SAME_LOWER", strides=[2, 2]),
    call("ConvInteger", IMAGE, u8(8, 1, 3, 3), u8(), u8(seed=1), group=4, pads=[1, 1, 1, 1]),
    call("ConvInteger", u8(2, 3, 9), u8(4, 3, 2)),
    call("ConvInteger", u8(1, 2, 4, 5, 3), u8(3, 2, 2, 3, 1), u8()),
    call("QLinearConv", *q(IMAGE), FILTERS, scale(6), np.zeros(6, "i1"), *grid(size=0.3), BIAS, pads=[1, 1, 1, 1]),
    call("ms.QLinearConv", *q(NHWC), *q(FILTERS), *grid(size=0.3), BIAS, channels_last=1),
    call("ms.NhwcMaxPool", NHWC, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1),
    call("ms.QGemm", *q(u8(9, 5)), s8(6, 9), scale(6), s8(6), BIAS, *grid(size=0.1), transA=1, transB=1, alpha=0.5),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), sampled(EXACT))
def test_exactly_as_onnxruntime(op, inputs, attributes):
    compare(op, inputs, attributes, rtol=0)


ROUNDED = [
    call("ms.QLinearAdd", *q(IMAGE), *q(u8(6), seed=1), *grid(size=0.05, seed=2)),
    call("ms.QLinearMul", *q(IMAGE), *q(u8(7, 1), seed=1), *grid(size=0.05, seed=2)),
    call("ms.QLinearSigmoid", *q(IMAGE), np.float32(1 / 256), np.uint8(0)),
    call("ms.QLinearLeakyRelu", *q(s8(9, 9)), *grid(np.int8, seed=1), alpha=0.2),
    call("ms.QLinearSoftmax", *q(IMAGE), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    call("ms.QLinearSoftmax", *q(IMAGE), np.float32(1 / 256), np.uint8(0), axis=2, opset=11),
    call("ms.QLinearWhere", bools(7, 6), *q(IMAGE), *q(u8(6), seed=1), *grid(seed=2)),
    call("ms.QLinearConcat", *grid(seed=2), *q(IMAGE), *q(IMAGE[:, :1], seed=1), axis=1),
    call("ms.QLinearGlobalAveragePool", *q(IMAGE), *grid(size=0.005, seed=1)),
    call("ms.QLinearGlobalAveragePool", *q(NHWC), *grid(size=0.005, seed=1), channels_last=1),
    call("ms.QLinearAveragePool", *q(IMAGE), *grid(seed=1), kernel_shape=[3, 2], pads=[1, 1, 1, 1], strides=[2, 1]),
    call(
        "ms.QLinearAveragePool",
        *q(NHWC),
        *grid(seed=1),
        kernel_shape=[3, 3],
        auto_pad="SAME_UPPER",
        count_include_pad=1,
        channels_last=1,
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), sampled(ROUNDED))
def test_codes_differ_only_at_a_rare_tie(op, inputs, attributes):
    actual, expected = compare(op, inputs, attributes, rtol=0, atol=1)
    assert np.mean(actual != expected) < 0.01


def test_codes_with_no_zero_points_keep_their_dtype():
    x, y, half = s8(9), s8(9, seed=1), np.float32(0.5)
    proto, feeds = one_node("ms.QLinearAdd", (x, half, None, y, half, None, half), {})
    np.testing.assert_array_equal(sdjax.import_onnx(proto).output(feeds)["y"], x + y, strict=True)


ROWS, PICKS = floats(2, 3, 40), np.array([[0, -1], [3, 7]])
TOKENS = ints(2, 5, low=0, high=9)
INT4 = ints(5, 40, low=-8, high=8).astype(ml_dtypes.int4)
FLOATS = [
    call("ms.QGemm", *q(u8(5, 9)), *q(s8(9, 6), seed=1), BIAS),
    call("ms.MatMulIntegerToFloat", u8(2, 5, 9), s8(9, 6), scale(), scale(6), u8(), s8(6), floats(6)),
    call("ms.DynamicQuantizeMatMul", ROWS, s8(40, 6), scale(6), None, floats(6)),
    call("ms.MatMulNBits", ROWS, u8(6, 3, 8), scale(18), K=40, N=6, bits=4, block_size=16),
    call("ms.MatMulNBits", ROWS, u8(6, 3, 8), scale(6, 3), u8(6, 2), None, floats(6), K=40, N=6, block_size=16),
    call("ms.MatMulNBits", ROWS, u8(6, 3, 8), scale(6, 3), positive(6, 3), K=40, N=6, block_size=16),
    call("ms.MatMulNBits", ROWS, u8(6, 2, 32), scale(6, 2), u8(6, 2), K=40, N=6, bits=8, block_size=32),
    call("ms.MatMulNBits", ROWS, u8(6, 3, 4), scale(6, 3), u8(6, 1), K=40, N=6, bits=2, block_size=16),
    call(
        "ms.MatMulNBits",
        floats(3, 32),
        u8(6, 2, 8),
        scale(6, 2),
        None,
        ints(32, low=0, high=2),
        K=32,
        N=6,
        block_size=16,
    ),
    call("ms.MatMulBnb4", ROWS, u8(120), scale(15, size=1), K=40, N=6, block_size=16, quant_type=0),
    call("ms.MatMulBnb4", ROWS, u8(120), scale(8, size=1), K=40, N=6, block_size=32, quant_type=1),
    call("ms.GatherBlockQuantized", u8(8, 24), PICKS, scale(8, 3), block_size=16),
    call("ms.GatherBlockQuantized", u8(8, 24), PICKS, scale(8, 3), u8(8, 2), block_size=16),
    call("ms.GatherBlockQuantized", u8(8, 32), PICKS, scale(8, 2), u8(8, 2), block_size=16, bits=8),
    call("ms.GatherBlockQuantized", INT4, PICKS, scale(5, 3), INT4[:, :3], block_size=16),
    call("ms.GatherBlockQuantized", INT4, PICKS * 5, scale(5, 3), block_size=16, gather_axis=1),
    call(
        "ms.QAttention",
        u8(2, 5, 8),
        s8(8, 24),
        floats(24),
        scale(),
        scale(24),
        np.int32([5, 3]),
        u8(),
        s8(24),
        num_heads=2,
    ),
    call(
        "ms.QAttention",
        u8(2, 5, 8),
        s8(8, 24),
        floats(24),
        scale(),
        scale(seed=1),
        None,
        np.uint8(128),
        None,
        floats(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs="y present",
    ),
    call(
        "ms.QEmbedLayerNormalization",
        TOKENS,
        TOKENS % 2,
        u8(9, 8),
        u8(6, 8),
        u8(2, 8),
        u8(8),
        u8(8, seed=1),
        np.int32(np.arange(5) < [[5], [3]]),
        *(scale(seed=n) for n in range(5)),
        *(u8(seed=n) for n in range(5)),
        outputs="y lengths",
    ),
    # One example, since ONNX Runtime quantises the state of each thread's share of a batch on its own.
    call(
        "ms.DynamicQuantizeLSTM",
        floats(5, 1, 6),
        s8(1, 6, 16),
        s8(1, 4, 16),
        *[None] * 5,
        scale(1),
        s8(1),
        scale(1, seed=1),
        s8(1),
        hidden_size=4,
        outputs="y h c",
    ),
    call(
        "ms.DynamicQuantizeLSTM",
        floats(5, 1, 6),
        s8(2, 6, 16),
        s8(2, 4, 16),
        floats(2, 32),
        None,
        floats(2, 1, 4),
        floats(2, 1, 4, seed=1),
        floats(2, 12),
        scale(2, 16),
        np.zeros((2, 16), "i1"),
        scale(2, 16, seed=1),
        np.zeros((2, 16), "i1"),
        hidden_size=4,
        direction="bidirectional",
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), sampled(FLOATS))
def test_float_results(op, inputs, attributes):
    compare(op, inputs, attributes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("x_dtype", "y_dtype"), [("u1", "i1"), ("u1", "u1"), ("i1", "i1"), ("i1", "u1")])
def test_long_products_of_extreme_codes_are_exact(x_dtype, y_dtype):
    def extremes(dtype, *shape):
        return np.where(floats(*shape) > -1.9, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)

    x, y, x_zero, y_zero = (
        extremes(x_dtype, 17, 4099),
        extremes(y_dtype, 4099, 33),
        s8(17).view(x_dtype),
        s8(33).view(y_dtype),
    )
    proto, feeds = one_node("MatMulInteger", (x, y, x_zero, y_zero), {})
    expected = (x.astype(int) - x_zero[:, None]) @ (y.astype(int) - y_zero)
    assert np.abs(expected).max() > 2**24
    np.testing.assert_array_equal(sdjax.import_onnx(proto).output(feeds)["y"], expected)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "q4_k" else pytest.mark.full) for n in FORMATS])
@needs_newest_onnx
def test_ggml_formats_against_onnxs_reference(name):
    elements, size, _ = FORMATS[name]
    proto, feeds = one_node(
        "DequantizePacked", [u8(40 * size)], {"format": f"gguf:{name}", "shape": [20, 2 * elements]}, 29
    )
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    np.testing.assert_allclose(sdjax.import_onnx(proto).output(feeds)["y"], expected, 1e-6, 1e-36, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        call("DequantizePacked", u8(66), format="gguf:iq2_xxs", shape=[256]),
        *(
            call("Cast", floats(3), to=code)
            for code in helper.get_all_tensor_dtypes()  # onnx 1.21 has no float6
            if helper.tensor_dtype_to_np_dtype(code) == ml_dtypes.float6_e2m3fn
        ),
    ],
)
def test_what_is_missing_is_refused_by_name(op, inputs, attributes):
    with pytest.raises(sdjax.UnsupportedError, match=r"iq2_xxs|float6_e2m3fn"):
        sdjax.import_onnx(one_node(op, inputs, attributes, 29)[0])


def run(path, feeds, level, save_to=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(save_to or "")
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": floats(4, 3, 8, 8, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.full
@pytest.mark.parametrize("optimised", [False, True], ids=["as_written", "optimised"])
@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
def test_what_onnxruntimes_quantiser_writes(tmp_path, caplog, form, optimised):
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1]),
        node("LeakyRelu", "c", "l", alpha=0.1),
        node("Conv", "l d", "e", group=8, pads=[1, 1, 1, 1]),
        node("Sigmoid", "e", "s"),
        node("Mul", "s l", "m"),
        node("Add", "m c", "a"),
        node("Concat", "a s", "j", axis=1),
        node("MaxPool", "j", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", "p", "v", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "v", "g"),
        node("Flatten", "g", "f"),
        node("Gemm", "f u t", "h", transB=1),
        node("MatMul", "h k"),
    ]
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "d": (8, 1, 3, 3), "u": (12, 16), "t": (12,), "k": (12, 5)}
    feeds = {"x": floats(4, 3, 8, 8, seed=9)}
    proto = model(nodes, feeds, stored={name: floats(*shape) / 4 for name, shape in shapes.items()})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (4, 5)))
    onnx.save(proto, source := tmp_path / "float.onnx")
    path, options = tmp_path / "int8.onnx", {"per_channel": form != "dynamic", "reduce_range": True}
    with caplog.at_level(logging.ERROR):
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, **options)
        else:
            options |= {
                "quant_format": quantization.QuantFormat[form],
                "activation_type": quantization.QuantType.QUInt8,
            }
            quantization.quantize_static(source, path, Calibration(), **options)
    if optimised:
        level = (
            Level.ORT_ENABLE_EXTENDED if form == "dynamic" else Level.ORT_ENABLE_ALL
        )  # floats would get a CPU's layout
        run(path, feeds, level, path := tmp_path / "optimised.onnx")
    expected = run(path, feeds, Level.ORT_DISABLE_ALL)
    np.testing.assert_allclose(sdjax.load(path).output(feeds)["y"], expected, atol=np.ptp(expected) / 100)
