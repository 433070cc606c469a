"""The neural-network ops against ONNX Runtime: drawn attributes, older opsets, and its own fused ops."""

import functools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import sdjax
from tests.importers.onnx import layer_drawings
from tests.importers.onnx.making import model, node, run_in_onnxruntime
from tests.support import needs_newest_onnx


def one_node(op, opset, operands, results, attributes):
    """A model of one node, and its feeds. `results` is their number, or their names with "_" for one left out."""
    names = ["" if x is None else f"in{position}" for position, x in enumerate(operands)]
    feeds = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    outputs = (
        [f"out{n}" for n in range(results)] if isinstance(results, int) else [n.strip("_") for n in results.split()]
    )
    domain, _, op_type = op.rpartition(".")
    call = helper.make_node(op_type, " ".join(names).rstrip().split(" "), outputs, domain=domain, **attributes)
    return model([call], feeds, " ".join(outputs), opset=opset, domains=[domain] if domain else []), feeds


def run(*description):
    proto, feeds = one_node(*description)
    return list(sdjax.import_onnx(proto).output(feeds).values())


def agrees(*description, tolerance=2e-5):
    expected = run_in_onnxruntime(*one_node(*description))
    for ours, theirs in zip(run(*description), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True, err_msg=str(description[-1]))


RNG = np.random.default_rng(0)
normal = functools.partial(layer_drawings.normal, RNG)
X, IMAGE, VECTOR, CHANNELS = normal(2, 3, 8), normal(2, 4, 5, 6), normal(8), normal(4)
STATISTICS = [CHANNELS, normal(4), normal(4), CHANNELS**2]
IDS = np.int32([[1, 4, 2], [3, 0, 0]])


def draws(functions, sampled, every):
    for function in functions:
        for seed in range(every):
            marks = () if seed < sampled else pytest.mark.full
            yield pytest.param(function, seed, id=f"{function.__name__}-{seed}", marks=marks)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("draw", "seed"), [*draws(layer_drawings.WINDOWS, 10, 80), *draws(layer_drawings.OTHERS, 2, 20)]
)
def test_drawn_attributes_and_shapes(draw, seed):
    agrees(*draw(np.random.default_rng(seed)))


def described(cases):
    return pytest.mark.parametrize("description", cases, ids=[f"{case[0]}-{case[1]}" for case in cases])


@described(
    [
        ("BatchNormalization", 7, [IMAGE, *STATISTICS], 1, {}),
        ("BatchNormalization", 7, [X, *(normal(3, 8) ** 2 for _ in range(4))], 1, {"spatial": 0}),
        ("BatchNormalization", 15, [IMAGE[..., 0, 0], *STATISTICS], 3, {"training_mode": 1, "momentum": 0.8}),
        ("GroupNormalization", 21, [IMAGE, *STATISTICS[:2]], 1, {"num_groups": 2}),
        ("InstanceNormalization", 7, [IMAGE[..., 0], *STATISTICS[:2]], 1, {}),
        ("SimplifiedLayerNormalization", 17, [X, VECTOR], 2, {"epsilon": 0.1}),
        ("LpNormalization", 7, [np.float32([[0, 0], [3, -4]])], 1, {"p": 1}),
        ("Hardmax", 11, [X], 1, {}),
        ("Dropout", 7, [X], 1, {"ratio": 0.3}),
        ("PRelu", 7, [IMAGE, normal(4, 1, 1)], 1, {}),
        ("Shrink", 9, [np.int8([-7, -1, 0, 2, 9])], 1, {"lambd": 1.5, "bias": 0.5}),
        ("ThresholdedRelu", 10, [np.float32([np.nan, 1, 2])], 1, {}),
        ("GlobalLpPool", 7, [IMAGE], 1, {"p": 3}),
        ("GlobalMaxPool", 7, [X], 1, {}),
        ("MaxPool", 7, [IMAGE], 1, {"kernel_shape": [2, 2]}),
        ("AveragePool", 19, [X], 1, {"kernel_shape": [9], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}),
        ("Conv", 11, [IMAGE[:0], normal(3, 4, 1, 1)], 1, {}),
        ("Conv", 11, [normal(1, 2, 3, 3, 3, 3), normal(2, 2, 2, 2, 2, 2)], 1, {}),
        ("ConvTranspose", 7, [X, normal(3, 2, 3)], 1, {"strides": [2], "output_shape": [16]}),
        ("DepthToSpace", 7, [IMAGE], 1, {"blocksize": 2}),
        ("Resize", 13, [np.uint8(IMAGE**2), None, np.float32([1, 1, 2, 0.7])], 1, {}),
        ("Resize", 13, [normal(1, 1, 10), None, np.float32([1, 1, 0.7])], 1, {"mode": "linear"}),
        ("GridSample", 16, [IMAGE, normal(2, 2, 3, 2)], 1, {"mode": "bicubic"}),
        ("RoiAlign", 10, [IMAGE, np.float32([[0.5, 1, 4, 3]]), np.int64([1])], 1, {"output_width": 2}),
        ("RoiAlign", 16, [IMAGE, np.zeros((0, 4), np.float32), np.int64([])], 1, {}),
        ("NonMaxSuppression", 10, [normal(1, 3, 4), normal(1, 2, 3)], 1, {}),
        ("LSTM", 7, [X, normal(1, 8, 8), normal(1, 8, 2)], "_ _ c", {"hidden_size": 2}),
    ]
)
def test_versions_and_corners(description):
    agrees(*description)


@described(
    [
        (f"com.microsoft.{op}", 17, *rest)
        for op, *rest in [
            ("Gelu", [X], 1, {}),
            ("BiasGelu", [X, VECTOR], 1, {}),
            ("FastGelu", [X, VECTOR], 1, {}),
            ("QuickGelu", [X], 1, {}),
            ("ScaledSiLU", [X], 1, {"alpha": 0.5}),
            ("GatedAdd", [X, normal(2, 3, 8), normal(2, 3, 1)], 1, {}),
            ("GatedRMSNorm", [X, CHANNELS, normal(2, 3, 8)], 1, {}),
            ("FusedMatMul", [X, normal(2, 5, 8)], 1, {"transB": 1, "alpha": 0.5}),
            ("FusedMatMul", [IMAGE, normal(2, 4, 5, 3)], 1, {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
            ("TransposeMatMul", [X, normal(3, 2)], 1, {"transA": 1}),
            ("FusedGemm", [X[0], normal(4, 8), CHANNELS], 1, {"transB": 1, "activation": "Relu"}),
            (
                "FusedGemm",
                [X[0], normal(8, 4)],
                1,
                {"activation": "Selu", "activation_alpha": 2.0, "activation_gamma": 3.0},
            ),
            ("FusedConv", [IMAGE, normal(4, 4, 1, 1), CHANNELS, IMAGE], 1, {"activation": "Tanh"}),
            ("FusedConv", [IMAGE, normal(2, 4, 2, 2)], 1, {"activation": "Clip", "activation_params": [0.0, 2.0]}),
            ("FusedConv", [X, normal(2, 3, 2)], 1, {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
            ("SkipLayerNormalization", [X, normal(3, 8), VECTOR, normal(8), normal(8)], "y _ _ sum", {}),
            ("SkipSimplifiedLayerNormalization", [X, normal(2, 3, 8), VECTOR, normal(8)], "y _ _ sum", {}),
            ("EmbedLayerNormalization", [IDS, IDS % 2, *normal(3, 5, 8), VECTOR, normal(8), np.int32(IDS > 0)], 3, {}),
            ("EmbedLayerNormalization", [IDS, None, *normal(2, 5, 8), None, VECTOR, VECTOR, None, IDS[:1]], 2, {}),
            ("GridSample", [IMAGE, normal(2, 2, 3, 2)], 1, {"mode": "bilinear"}),
            ("CausalConvWithState", [X, normal(3, 1, 3), normal(3), normal(2, 3, 2)], 2, {"activation": "silu"}),
            ("LinearAttentionGate", [X, VECTOR, -(VECTOR**2), X], 2, {}),
            (
                "LinearAttention",
                [*normal(2, 2, 3, 4), X, normal(2, 2, 4, 4), -(normal(2, 3, 2) ** 2), normal(2, 3, 1) / 4],
                2,
                {"q_num_heads": 1, "kv_num_heads": 2},
            ),
        ]
    ]
)
def test_fused_ops(description):
    agrees(*description)


def test_the_scores_of_multi_head_attention():
    operands = [*normal(3, 2, 3, 8), None, np.int32([3, 2]), normal(2, 2, 3, 3)]
    proto, feeds = one_node("com.microsoft.MultiHeadAttention", 17, operands, "y k v scores", {"num_heads": 2})
    proto.graph.output[3].type.tensor_type.elem_type = proto.graph.input[0].type.tensor_type.elem_type
    ours = sdjax.import_onnx(proto).output(feeds)["scores"]
    np.testing.assert_allclose(ours, run_in_onnxruntime(proto, feeds)[3], 1e-5, 1e-5)


def to_channels_first(name):
    return node("Transpose", name, f"{name}_first", perm=[0, 3, 1, 2])


TO_CHANNELS_LAST = node("Transpose", "result", perm=[0, 2, 3, 1])
PIXELS = IMAGE.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "nodes"),
    [
        ("BiasAdd", [X, VECTOR, -2 * X], {}, [node("Sum", "in0 in1 in2")]),
        (
            "BiasSplitGelu",
            [X, VECTOR],
            {},
            [
                node("Add", "in0 in1", "s"),
                node("Split", "s", "a b", axis=2, num_outputs=2),
                node("Gelu", "b", "g"),
                node("Mul", "a g"),
            ],
        ),
        (
            "GemmFastGelu",
            [X[0], normal(8, 4), CHANNELS],
            {},
            [node("Gemm", "in0 in1 in2", "h"), node("Gelu", "h", approximate="tanh")],
        ),
        (
            "NhwcConv",
            [PIXELS, normal(3, 2, 1, 4)],
            {},
            [*map(to_channels_first, ["in0", "in1"]), node("Conv", "in0_first in1_first", "result"), TO_CHANNELS_LAST],
        ),
        (
            "GroupNorm",
            [IMAGE, *STATISTICS[:2]],
            {"groups": 2, "activation": 1, "channels_last": 0},
            [
                node("GroupNormalization", "in0 in1 in2", "h", num_groups=2),
                node("Sigmoid", "h", "s"),
                node("Mul", "h s"),
            ],
        ),
        (
            "SkipGroupNorm",
            [PIXELS, *STATISTICS[:2], normal(2, 1, 1, 4), CHANNELS],
            {"groups": 2, "activation": 0},
            [
                node("Sum", "in0 in3 in4", "s"),
                to_channels_first("s"),
                node("GroupNormalization", "s_first in1 in2", "result", num_groups=2),
                TO_CHANNELS_LAST,
            ],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fused_ops_without_a_cpu_kernel_match_what_they_fuse(op, operands, attributes, nodes):
    feeds = {f"in{n}": x for n, x in enumerate(operands)}
    (expected,) = run_in_onnxruntime(model(nodes, feeds, opset=21), feeds)
    np.testing.assert_allclose(run(f"com.microsoft.{op}", 17, operands, 1, attributes)[0], expected, 2e-5, 2e-5)


def test_packed_heads_match_separate_ones():
    parts, description = normal(3, 2, 3, 8), (1, {"num_heads": 2})
    packed = np.stack([part.reshape(2, 3, 2, 4) for part in parts], 3)
    (expected,) = run_in_onnxruntime(*one_node("com.microsoft.MultiHeadAttention", 17, list(parts), *description))
    for operands in ([packed], [parts[0], packed[:, :, :, 1:]]):
        np.testing.assert_allclose(
            run("com.microsoft.MultiHeadAttention", 17, operands, *description)[0], expected, 0, 1e-5
        )


@described(
    [
        ("Conv", 11, [X, normal(2, 3, 2)], 1, {"auto_pad": "SAME_LOWER", "dilations": [3]}),
        ("LpPool", 18, [X], 1, {"kernel_shape": [2], "auto_pad": "SAME_UPPER", "dilations": [3]}),
        ("LRN", 13, [X], 1, {"size": 2, "alpha": 0.5}),
        ("GroupNormalization", 18, [IMAGE, normal(2), normal(2)], 1, {"num_groups": 2}),
        ("BatchNormalization", 15, [np.float16(IMAGE), *STATISTICS], 1, {}),
        ("Resize", 19, [np.uint8([[0, 255, 255, 0]]), None, np.float32([1, 3])], 1, {"mode": "cubic"}),
        (
            "GRU",
            14,
            [X, normal(2, 6, 8), normal(2, 6, 2)],
            2,
            {"layout": 1, "direction": "bidirectional", "hidden_size": 2},
        ),
        (
            "Attention",
            23,
            [normal(1, 1, 1, 4), *normal(2, 1, 1, 2, 4), None, *normal(2, 1, 1, 3, 4)],
            3,
            {"is_causal": 1},
        ),
    ]
)
@needs_newest_onnx
def test_what_onnxruntime_lacks_matches_the_reference_evaluator(description):
    proto, feeds = one_node(*description)
    for ours, theirs in zip(run(*description), ReferenceEvaluator(proto).run(None, feeds), strict=True):
        tolerance = 2e-3 if ours.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def test_same_padding_is_never_negative():
    ramp, same = np.arange(6, dtype=np.float32)[None, None], {"strides": [3], "auto_pad": "SAME_UPPER"}
    assert run("MaxPool", 12, [ramp], 1, same | {"kernel_shape": [1]})[0].tolist() == [[[0, 3]]]
    assert run("ConvTranspose", 11, [ramp[..., 1:3], ramp[..., 1:2]], 1, same)[0].tolist() == [[[1, 0, 0, 2, 0, 0]]]


def test_a_batch_norm_of_opset_9_trains_if_it_gives_statistics():
    result, running, _, mean, variance = run("BatchNormalization", 9, [IMAGE, *STATISTICS], 5, {})
    expected = run_in_onnxruntime(*one_node("BatchNormalization", 15, [IMAGE, *STATISTICS], 3, {"training_mode": 1}))
    np.testing.assert_allclose(result, expected[0], 1e-5, 1e-5)
    np.testing.assert_allclose(
        [running, mean, variance], [expected[1], IMAGE.mean((0, 2, 3)), IMAGE.var((0, 2, 3))], 0, 1e-5
    )


def test_image_scaler():
    (result,) = run("ImageScaler", 8, [IMAGE], 1, {"scale": 0.5, "bias": CHANNELS.tolist()})
    np.testing.assert_allclose(result, IMAGE * 0.5 + CHANNELS[:, None, None], 0, 1e-6, strict=True)


def test_an_old_dropout_drops_only_in_training():
    proto, feeds = one_node("Dropout", 10, [np.ones(4000, np.float32)], 1, {"ratio": 0.75})
    sd = sdjax.import_onnx(proto)
    assert (sd.output(feeds)["out0"] == 1).all()
    dropped = sd.output(feeds, training=True)["out0"]
    assert set(dropped) == {0, 4} and dropped.mean() == pytest.approx(1, abs=0.1)


def test_padding_reaches_no_gradient_of_a_recurrent_layer():
    x = np.where(np.arange(2)[:, None, None] < np.int32([2, 1, 2])[:, None], X, np.nan)
    proto, feeds = one_node("GRU", 14, [x, normal(1, 6, 8), normal(1, 6, 2), None, np.int32([2, 1, 2])], 1, {})
    gradients = sdjax.import_onnx(proto).calculate_gradients(feeds, ["in1"], cotangents={"out0": normal(2, 1, 3, 2)})
    assert np.isfinite(gradients["in1"]).all() and gradients["in1"].any()


@pytest.mark.parametrize(
    ("description", "error", "message"),
    [
        (("Conv", 11, [IMAGE, normal(2, 3, 1, 1)], 1, {}), sdjax.ShapeError, "4 channels != 3"),
        (("Conv", 11, [X, normal(2, 3, 9)], 1, {}), sdjax.ShapeError, "cannot fit a window"),
        (("Conv", 11, [X, normal(2, 3, 1)], 1, {"auto_pad": "SAME"}), sdjax.UnsupportedError, "auto_pad='SAME'"),
        (("Resize", 13, [X], 1, {}), sdjax.ArgumentError, "either scales or sizes"),
        (("Resize", 13, [X, None, normal(3)], 1, {"mode": "area"}), sdjax.SdjaxError, "'area'"),
        (
            ("RNN", 14, [X, normal(1, 2, 8), normal(1, 2, 2), None, np.int32([1, 3, 1])], 1, {}),
            sdjax.OutOfRangeError,
            "length 3",
        ),
        (("RNN", 14, [X, X, X], 1, {"activations": ["Gelu"]}), sdjax.UnsupportedError, "activation 'Gelu'"),
        (("RoiAlign", 16, [IMAGE, normal(1, 4), np.int64([2])], 1, {}), sdjax.OutOfRangeError, "batch index 2"),
        (("SoftmaxCrossEntropyLoss", 13, [X[0], np.int64([0, 8, 1])], 1, {}), sdjax.OutOfRangeError, "label 8"),
        (
            ("RotaryEmbedding", 23, [X, *normal(2, 4, 2), np.int64(IDS)], 1, {"num_heads": 2}),
            sdjax.OutOfRangeError,
            "position 4",
        ),
        (
            ("com.microsoft.Attention", 17, [X, X], 1, {"num_heads": 2, "do_rotary": 1}),
            sdjax.UnsupportedError,
            "do_rotary",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_nodes_and_feeds_are_named(description, error, message):
    with pytest.raises(error, match=message):
        run(*description)
