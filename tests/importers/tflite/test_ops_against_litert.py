"""Every rule against LiteRT, in models of one op. Most run on int8 codes too."""

import numpy as np
import pytest

from sdjax.importers.tflite.translation import RULES
from tests.importers.tflite.oracle import assert_same, both, interpreter
from tools.fuzzing import tflite_models as models
from tools.fuzzing.tflite_models import constant, encoded, operator, tensor

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]

RANDOM = np.random.default_rng(0)
CASES = []


def f(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def case(ops, *inputs, out="f4", table="", codes="", **options):
    """Arrays are fed, and numbers and lists are int32 constants. `codes` lists the dtypes to quantise it to as well."""
    for op in ops.split():
        for dtype in ("", *codes.split()):
            given = (op, inputs, out.split(), table, dtype, options)
            CASES.append(pytest.param(*given, id=f"{op}-{dtype or 'plain'}-{len(CASES)}"))


def c(array):
    return constant("w", array)


X, Y, IMAGE, VOLUME = 2 * f(3, 4), f(4), f(2, 7, 6, 4), f(1, 4, 5, 6, 2)
POSITIVE, MASK = abs(X) + 0.5, X > 0
INTS, DIVISORS = RANDOM.integers(-20, 20, (3, 4), "i4"), np.int32([3, -4, 5, 7])
RELU6 = {"fused_activation_function": "RELU6"}
STRIDES = {"stride_h": 2, "stride_w": 1}

case("NEG SQUARE SIGN SIN COS FLOOR CEIL ZEROS_LIKE", X)
case("ABS EXP LOGISTIC TANH ELU HARD_SWISH RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LOG_SOFTMAX", X, codes="i1")
case("SQRT LOG", POSITIVE)
case("RSQRT", POSITIVE, codes="i1")
case("ROUND", np.float32([0.5, 1.5, -2.5, 0.7]))
case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3, codes="i1")
case("PRELU", IMAGE, c(f(1, 1, 4)), codes="i1")
case("GELU", X, table="Gelu", codes="i1")
case("GELU", X, table="Gelu", approximate=True)
case("SOFTMAX", X, table="Softmax", beta=0.7, codes="i1 u1")
case("L2_NORMALIZATION", X * np.float32([[1], [0], [1e-7]]), table="L2Norm")
for name in ("Add", "Sub", "Mul"):
    case(name.upper(), X, Y, table=name, codes="i1 u1", **RELU6)
    case(name.upper(), INTS, DIVISORS, out="i4", table=name, fused_activation_function="RELU")
case("DIV", X, Y, table="Div", fused_activation_function="RELU_N1_TO_1")
case("DIV", INTS, DIVISORS, out="i4", table="Div")
case("FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM", INTS, DIVISORS, out="i4")
case("FLOOR_DIV", np.float32([1, 0.9, 6, -1, 82]), np.float32([0.1, 0.3, 0.2, 0.1, 41]))
case("FLOOR_MOD MAXIMUM MINIMUM", X, Y)
case("SQUARED_DIFFERENCE", X, Y, codes="i1")
case("POW ATAN2 ADD_N", POSITIVE, X)
case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", INTS % 8, DIVISORS, out="?")
case("LOGICAL_AND LOGICAL_OR", MASK, Y > 0, out="?")
case("LOGICAL_NOT", MASK, out="?")
case("BITWISE_XOR RIGHT_SHIFT", INTS, abs(DIVISORS) // 2, out="i4")
case("SELECT", MASK[:, 0], X, POSITIVE)
case("SELECT_V2", MASK[0], X, Y)
case("REAL IMAG COMPLEX_ABS", X + 1j * Y)
case("RFFT2D", f(2, 3, 9), [4, 8], out="c8")
for dtype in ("i4", "?", "f2"):
    case("CAST", X, out=dtype)
case("BITCAST", X, out="u1")
case("BUCKETIZE", np.float32([-2, 0, 0.5, 1, 3]), out="i4", table="Bucketize", boundaries=[0, 1, 2])
case("FAKE_QUANT", X, table="FakeQuant", min=-1.1, max=2, num_bits=8)

case("SHAPE", X, out="i8", table="Shape", out_type="INT64")
case("RANK", X, out="i4")
case("WHERE", MASK, out="i8")
case("MATRIX_DIAG", X)
case("MATRIX_SET_DIAG", X, f(3))
case("TRANSPOSE", IMAGE, [3, 0, 2, 1], codes="i1")
case("TILE", X, [2, 3])
case("BROADCAST_TO", X, [2, 3, 4])
case("BROADCAST_ARGS", np.int32([3, 1]), np.int32([2, 1, 4]), out="i4")
case("PAD", X, [[1, 0], [2, 3]], codes="i1 u1")
case("PADV2", X, [[1, 0], [2, 3]], c(np.float32([7])))
case("MIRROR_PAD", X, [[1, 0], [2, 3]], table="MirrorPad")
case("MIRROR_PAD", X, [[1, 0], [2, 3]], table="MirrorPad", mode="SYMMETRIC")
case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [1, 2]], codes="i1")
case("BATCH_TO_SPACE_ND", IMAGE, [2, 1], [[1, 0], [1, 2]])
case("SPACE_TO_DEPTH", IMAGE[:, 1:], table="SpaceToDepth", block_size=2)
case("DEPTH_TO_SPACE", f(1, 2, 3, 8), table="DepthToSpace", block_size=2)
case("FILL", [2, 3], np.array(1.5, "f4"))
case("RANGE", 7, -2, -3, out="i4")
case("RANGE", *(c(np.float32(n)) for n in (0, 0.3, 0.1)))
case("ONE_HOT", np.int32([[0, 2], [-1, 5]]), 3, c(np.float32(2)), c(np.float32(-1)), table="OneHot", axis=1)
case("RESHAPE", X, [2, -1], codes="i1")
case("RESHAPE", X, table="Reshape", new_shape=[-1, 2])
case("EXPAND_DIMS", X, [-1])
case("SQUEEZE", f(1, 3, 1), table="Squeeze", squeeze_dims=[-1])
case("SQUEEZE", f(1, 3, 1), table="Squeeze")
case("CONCATENATION", X, POSITIVE, table="Concatenation", axis=-1, codes="u1")
case("PACK", X, POSITIVE, table="Pack", values_count=2, axis=1)
case("UNPACK", X, out="f4 f4 f4", table="Unpack", num=3)
case("SPLIT", -1, X, out="f4 f4", table="Split", num_splits=2)
case("SPLIT_V", X, [1, -1], [1], out="f4 f4", table="SplitV", num_splits=2)
case("REVERSE_V2", X, [1])
case("REVERSE_SEQUENCE", X, np.int32([2, 4, 0]), table="ReverseSequence", seq_dim=1)
case("SLICE", X, [1, 1], [-1, 2], codes="i1")
case("SLICE", X, np.int32([1, 1]), [1, 2])
case(
    "STRIDED_SLICE", IMAGE, [1, 0, -1], [2, 0, 0], [1, 1, -2], table="StridedSlice", shrink_axis_mask=1, ellipsis_mask=2
)
case(
    "STRIDED_SLICE", X, [0, 1, 1], [0, 2, 3], [1, 1, 1], table="StridedSlice", new_axis_mask=1, begin_mask=2, end_mask=4
)
case("STRIDED_SLICE", X, [1, 1], [1, 2], [1, 1], table="StridedSlice", offset=True)
case("GATHER", X, np.int32([[3, 0]]), table="Gather", axis=-1, codes="i1")
case("GATHER", X, np.int32([[3], [0], [1]]), table="Gather", axis=1, batch_dims=1)
case("GATHER_ND", IMAGE, np.int32([[1, 2], [0, 6]]))
case("EMBEDDING_LOOKUP", np.int32([2, 0]), c(X))
case("EMBEDDING_LOOKUP", np.int32([2, 0]), constant("w", INTS, "i1", scale=[0.1, 0.2, 0.3]))
case("SCATTER_ND", np.int32([[1], [4], [1]]), X, [5, 4])
case("DYNAMIC_UPDATE_SLICE", IMAGE, f(1, 2, 3, 4), np.int32([1, 6, -1, 0]))

for axes in ([1, 2], [-1, 3], []):
    case("SUM MEAN REDUCE_MAX", IMAGE, axes, table="Reducer", keep_dims=len(set(axes)) > 1)
case("SUM MEAN REDUCE_MIN", IMAGE, [1, 2], table="Reducer", codes="i1")
case("MEAN REDUCE_PROD", INTS, 1, out="i4", table="Reducer")
case("REDUCE_ANY REDUCE_ALL", MASK, [0], out="?", table="Reducer")
case("ARG_MAX", X, [1], out="i4", table="ArgMax", output_type="INT32", codes="i1")
case("ARG_MIN", X, 0, out="i8", table="ArgMin", output_type="INT64")
case("CUMSUM", X, 1, table="Cumsum", exclusive=True, reverse=True)
case("TOPK_V2", X.round(), 2, out="f4 i4")
case("UNIQUE", np.int32([4, 1, 4, 2, 1]), out="i4 i4", table="Unique")
case("SEGMENT_SUM", X, np.int32([0, 0, 1]))
for name in ("SUM", "PROD", "MAX", "MIN"):
    case(f"UNSORTED_SEGMENT_{name}", f(4, 2), np.int32([2, -1, 0, 2]), [4])
BOXES = np.float32([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [2, 2, 3, 3], [4, 4, 5, 5]])
case("NON_MAX_SUPPRESSION_V4", BOXES, np.float32([0.5, 0.9, 0.6, 0.2]), 3, *map(c, np.float32([0.5, 0.2])), out="i4 i4")
SOFT = np.float32([0.5, 0.9, 0.6, 0.2]), 3
for iou, sigma in ((0.5, 0), (0.5, 0.8), (0.9, 0.8)):
    case("NON_MAX_SUPPRESSION_V5", BOXES, *SOFT, *map(c, np.float32([iou, 0.1, sigma])), out="i4 f4 i4")
case("STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM", X, POSITIVE)
EDGES = {"edge_padding_low": [1, -1], "edge_padding_high": [0, 2], "interior_padding": [2, 1]}
case("STABLEHLO_PAD", X, c(np.float32(7)), table="StablehloPad", **EDGES)
case("DILATE", X, [2, 3], c(np.float32(7)))

case("FULLY_CONNECTED", f(2, 3, 4), c(f(5, 6)), c(f(5)), table="FullyConnected", codes="i1 u1 i2", **RELU6)
case("FULLY_CONNECTED", f(2, 3, 4), c(f(5, 4)), None, table="FullyConnected", keep_num_dims=True)
case("BATCH_MATMUL", *(6 * x.astype("i1") for x in (INTS, INTS.T)), out="i4", table="BatchMatMul")
# These inputs and weights are on the grid that LiteRT rounds to.
GRID, SIGNED = np.float32([[127, -3, 8, 50]]), constant("w", INTS.astype("u1"), scale=0.5)
case("FULLY_CONNECTED", GRID, SIGNED, c(f(3)), table="FullyConnected")
case("CONV_2D", GRID[None, None], SIGNED | {"shape": [3, 1, 1, 4]}, c(f(3)), table="Conv2D", **STRIDES)
case("EMBEDDING_LOOKUP", np.int32([2, 0]), SIGNED)
for kind, size in (("INT4", 8), ("UINT4", 8), ("INT2", 4)):
    case("DEQUANTIZE", tensor("w", shape=(2, 8), scale=0.5, zero=1, type=kind, data=RANDOM.bytes(size)))
case("BATCH_MATMUL", f(2, 1, 4, 3), f(3, 5, 4), table="BatchMatMul", adj_x=True, adj_y=True, codes="i1")
for padding in ("SAME", "VALID"):
    window = {"padding": padding, **STRIDES, **RELU6}
    case("CONV_2D", IMAGE, c(f(6, 3, 2, 4)), c(f(6)), table="Conv2D", dilation_w_factor=2, codes="i1 u1 i2", **window)
    case(
        "DEPTHWISE_CONV_2D",
        IMAGE,
        c(f(1, 2, 3, 8)),
        c(f(8)),
        table="DepthwiseConv2D",
        depth_multiplier=2,
        codes="i1 u1",
        **window,
    )
    window |= {"filter_height": 2, "filter_width": 3}
    case("MAX_POOL_2D AVERAGE_POOL_2D", IMAGE, table="Pool2D", codes="i1", **window)
    case("L2_POOL_2D", IMAGE, table="Pool2D", **window)
case("CONV_2D", IMAGE, c(f(6, 3, 2, 2)), c(f(6)), table="Conv2D", **STRIDES)
for height, width, padding in ((14, 6, "SAME"), (13, 6, "SAME"), (15, 7, "VALID"), (16, 7, "VALID")):
    window = {"padding": padding, **STRIDES, **RELU6}
    case(
        "TRANSPOSE_CONV",
        [2, height, width, 5],
        c(f(5, 3, 2, 4)),
        IMAGE,
        c(f(5)),
        table="TransposeConv",
        codes="i1",
        **window,
    )
case("CONV_3D", VOLUME, c(f(2, 3, 2, 2, 3)), c(f(3)), table="Conv3D", stride_d=3, dilation_w_factor=2, **STRIDES)
case("CONV_3D_TRANSPOSE", [1, 4, 10, 6, 3], c(f(2, 3, 2, 3, 2)), VOLUME, c(f(3)), table="Conv3D", stride_d=1, **STRIDES)
case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, table="LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.7)
for name, table in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
    for corners in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        case(name, IMAGE, [10, 4], table=table, codes="i1", **corners)


def state(*shape):
    return tensor("state", shape=shape, is_variable=True)


def lstm(coupled=False, peepholes=False, projected=False, normalised=False):
    def gates(*shape, given=True, count=4):
        return [c(f(*shape)) if given and (n or not coupled) else None for n in range(count)]

    size = 2 if projected else 5
    projection = [c(f(2, 5)), c(f(2))] if projected else [None, None]
    weights = [*gates(5, 4), *gates(5, size), *gates(5, given=peepholes, count=3), *gates(5), *projection]
    return [f(3, 3, 4), *weights, state(3, size), state(3, 5), *gates(5, given=normalised)]


TANH = {"table": "UnidirectionalSequenceLSTM", "fused_activation_function": "TANH"}
case("UNIDIRECTIONAL_SEQUENCE_LSTM", *lstm(), **TANH)
case("UNIDIRECTIONAL_SEQUENCE_LSTM", *lstm(coupled=True, peepholes=True), time_major=True, cell_clip=0.5, **TANH)
case(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    *lstm(peepholes=True, projected=True, normalised=True),
    proj_clip=0.8,
    **TANH | RELU6,
)
case(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    f(2, 3, 4),
    c(f(5, 4)),
    c(f(5, 5)),
    c(f(5)),
    state(2, 5),
    **TANH | {"table": "SequenceRNN"},
)

# The ops whose integer kernels need one scale for the input and the result, or a certain scale for the result.
SAME_SCALE = ("PAD", "TRANSPOSE", "RES", "SLICE", "GATHER", "SPACE", "MAX_POOL", "AVERAGE", "REDUCE_MIN")
RANGES = {"SOFTMAX": (0, 255 / 256), "LOGISTIC": (0, 255 / 256), "TANH": (-1, 127 / 128), "LOG_SOFTMAX": (-255 / 16, 0)}
BIASES = {"FULLY_CONNECTED": 2, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "TRANSPOSE_CONV": 3}


def scale_for(values, dtype):
    limits, low, high = np.iinfo(dtype), min(np.min(values), 0), max(np.max(values), 0)
    if dtype == "i2":
        return {"scale": max(-low, high) / limits.max, "zero": 0}
    return {"scale": (scale := (high - low) / 255), "zero": int(limits.min - np.rint(low / scale))}


def codes_of(array, dtype, scale, zero=0, axis=0):
    steps = array / np.reshape(scale, [-1 if each == axis else 1 for each in range(array.ndim)])
    return np.clip(np.rint(steps) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def quantised(op, tensors, arrays, dtype):
    """The float tensors as a converter would write them, their arrays, and the first one's scale."""
    scales = {n: scale_for(x, dtype) for n, x in arrays.items() if x.dtype == "f4"}
    dtypes = dict.fromkeys(scales, dtype)
    first = next(scales[n] for n in scales if "data" not in tensors[n])
    if op in BIASES:
        if dtype != "u1":
            axis = 3 * op.startswith("DEPTHWISE")
            largest = abs(np.moveaxis(arrays[1], axis, 0)).reshape(arrays[1].shape[axis], -1).max(1)
            scales[1], dtypes[1] = {"scale": largest / 127, "axis": axis}, "i1"
        scales[BIASES[op]] = {"scale": first["scale"] * scales[1]["scale"]}
        dtypes[BIASES[op]] = "i8" if dtype == "i2" else "i4"
    for n, given in scales.items():
        arrays[n] = codes_of(arrays[n], dtypes[n], **given)
        data = {"data": arrays[n].tobytes()} if "data" in tensors[n] else {}
        tensors[n] = tensor(tensors[n]["name"], dtypes[n], arrays[n].shape, **given, **data)
    return first


@pytest.mark.parametrize(("op", "inputs", "out", "table", "dtype", "options"), CASES)
def test_op(op, inputs, out, table, dtype, options):
    fed = [n for n, x in enumerate(inputs) if isinstance(x, np.ndarray)]
    tensors = [
        tensor(f"x{n}", x.dtype, x.shape) if n in fed else constant("k", x, "i4") if isinstance(x, int | list) else x
        for n, x in enumerate(inputs)
    ]
    arrays = {n: inputs[n] for n in fed}
    results = [tensor(f"y{n}", each) for n, each in enumerate(out)]

    def model():
        return encoded(([tensors[n] for n in fed], [operator(op, tensors, results, table, **options)], results))

    if dtype:
        lite = interpreter(model(), list(arrays.values()))
        floats = lite.get_tensor(lite.get_output_details()[0]["index"])
        weights = {n: x for n, x in enumerate(inputs) if isinstance(x, dict)}
        arrays |= {n: np.frombuffer(x["data"], "f4").reshape(x["shape"]) for n, x in weights.items()}
        first = quantised(op, tensors, arrays, dtype)
        if out == ["f4"]:
            given = first if op.startswith(SAME_SCALE) else scale_for(RANGES.get(op, floats), dtype)
            results[0] = tensor("y0", dtype, **given)
    assert_same(model(), [arrays[n] for n in fed])


def composite():
    x, y = tensor("x", shape=(2,)), tensor("y", shape=(2,))
    call = operator("STABLEHLO_COMPOSITE", [x], [y], "StableHLOComposite", name="minus", decomposition_subgraph_index=1)
    call["builtin_options_2"]["composite_attributes"] = []
    return encoded(([x], [call], [y]), ([x], [operator("NEG", [x], [y])], [y]))


@pytest.mark.parametrize(
    ("make", "feeds"),
    [
        (models.quantised, [f(5, 2)]),
        (models.looping, [f(2), np.array(True)]),
        (models.looping, [f(2), np.array(False)]),
        (models.sparse, [f(1, 4)]),
        (composite, [f(2)]),
    ],
)
def test_models_of_several_ops(make, feeds):
    assert_same(make(), feeds)


@pytest.mark.parametrize(("indices", "shape"), [([[0, 1], [2, 0]], [3, 2]), ([1, 3], [5])])
def test_sparse_to_dense(indices, shape):
    inputs = [constant("i", indices, "i4"), constant("s", shape, "i4"), tensor("x", shape=(2,)), c(np.float32(7))]
    node = operator("SPARSE_TO_DENSE", inputs, [y := tensor("y")])
    assert_same(encoded(([inputs[2]], [node], [y])), [f(2)])


@pytest.mark.parametrize("codes", [False, True])
@pytest.mark.parametrize(
    ("regular", "per_box", "least"), [(False, 1, 0.0), (False, 2, 0.9), (True, 1, 0.0), (True, 1, 0.95)]
)
def test_detection_post_process(regular, per_box, least, codes):
    from flatbuffers import flexbuffers

    random = np.random.default_rng(1)
    arrays = [
        random.normal(size=(1, 40, 4)),
        random.permutation(160).reshape(1, 40, 4) / 160,
        random.uniform(0.3, 0.6, (40, 4)),
    ]
    scales = [{"scale": 1 / 32, "zero": 128}, {"scale": 1 / 160}, {"scale": 1 / 255}] if codes else [{}] * 3
    arrays = [codes_of(x, "u1", **given) if codes else x.astype("f4") for x, given in zip(arrays, scales, strict=True)]
    fed = [tensor(f"x{n}", arrays[n].dtype, arrays[n].shape, **scales[n]) for n in range(2)]
    results = [tensor(f"y{n}") for n in range(4)]
    options = {"max_detections": 8, "max_classes_per_detection": per_box, "num_classes": 3, "_output_quantized": True}
    options |= {"nms_score_threshold": least, "nms_iou_threshold": 0.4, "use_regular_nms": regular}
    options |= {"detections_per_class": 3, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    node = operator("TFLite_Detection_PostProcess", [*fed, constant("anchors", arrays[2], **scales[2])], results)
    node["custom_options"] = np.frombuffer(flexbuffers.Dumps(options), "u1")
    pairs = both(encoded((fed, [node], results)), arrays[:2])
    count = int(pairs[3][1]["value"][0])
    assert count == pairs[3][0][0] > 1
    for found, details in pairs[:3]:  # LiteRT does not always clear the rest
        assert (found.dtype, found.shape) == (details["value"].dtype, details["value"].shape)
        np.testing.assert_allclose(found[:, : count * per_box], details["value"][:, : count * per_box], atol=1e-6)


@pytest.mark.parametrize("op", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"])
def test_random_ops_have_litert_s_distributions(op):
    inputs = (
        [c(np.float32([[0, 1, 2]])), constant("n", 4000, "i4")]
        if op == "MULTINOMIAL"
        else [constant("s", [1, 4000], "i4")]
    )
    node = operator(op, inputs, [y := tensor("y", "i8" if op == "MULTINOMIAL" else "f4")])
    node |= {"builtin_options_type": "RandomOptions", "builtin_options": {}}
    ((found, details),) = both(encoded(([], [node], [y])), [])
    assert (found.dtype, found.shape) == (details["value"].dtype, details["value"].shape)
    np.testing.assert_allclose(*([x.mean(), x.std()] for x in (found, details["value"])), atol=0.12)


@pytest.mark.parametrize(
    ("indices", "axes", "along"),
    [([[2, 1], [0, 3], [1, 0]], [0, 1], 1), ([[2, 1, 0], [0, 2, 1]], [0, 1], 0), ([2, 0, 1], [0], 1)],
)
def test_stablehlo_gather(indices, axes, along):
    x, y = tensor("x", shape=X.shape), tensor("y", shape=(3, 2))
    options = {"offset_dims": [1], "collapsed_slice_dims": [0], "slice_sizes": [1, 2], "start_index_map": axes}
    inputs = [x, constant("indices", indices, "i4")]
    node = operator("STABLEHLO_GATHER", inputs, [y], "StablehloGather", index_vector_dim=along, **options)
    assert_same(encoded(([x], [node], [y])), [X])


@pytest.mark.parametrize("index", [0, 1, 2, 7, -1])
def test_stablehlo_case(index):
    i, x, y = tensor("i", "i4"), tensor("x", shape=Y.shape), tensor("y", shape=Y.shape)
    node = operator("STABLEHLO_CASE", [i, x], [y], "StablehloCase", branch_subgraph_indices=[1, 2, 3])
    branches = [([x], [operator(op, [x], [y])], [y]) for op in ("SIN", "COS", "NEG")]
    assert_same(encoded(([i, x], [node], [y]), *branches), [np.array(index, "i4"), Y])


def test_blockwise_weights():
    assert_same(models.blockwise(), [np.float32([[-127, 127, *range(62)]])], 0.01, xnnpack=True)


def custom(op, inputs, outputs, *numbers):
    return operator(op, inputs, outputs) | {"custom_options": np.int32(numbers).view("u1")}


@pytest.mark.parametrize(("padding", "size"), [(1, (14, 6)), (2, (15, 7))])
def test_mediapipe_s_transposed_convolution(padding, size):
    x, y = tensor("x", shape=IMAGE.shape), tensor("y", shape=(2, *size, 5))
    node = custom("Convolution2DTransposeBias", [x, c(f(5, 3, 2, 4)), c(f(5))], [y], padding, 1, 2)
    assert_same(encoded(([x], [node], [y])), [IMAGE], xnnpack=True)


def test_mediapipe_s_pooling_and_unpooling():
    x, y = (tensor(name, shape=(2, 4, 6, 3)) for name in "xy")
    pooled, window = [tensor(name, shape=(2, 2, 3, 3)) for name in ("maxima", "positions")], (2, 2, 2, 2, 2, *[0] * 5)
    nodes = [custom("MaxPoolingWithArgmax2D", [x], pooled, *window), custom("MaxUnpooling2D", pooled, [y], *window)]
    assert_same(encoded(([x], nodes, [y])), [f(2, 4, 6, 3)], xnnpack=True)


def test_every_rule_is_compared():
    elsewhere = {"QUANTIZE", "DEQUANTIZE", "IF", "WHILE", "DENSIFY", "STABLEHLO_COMPOSITE", "SPARSE_TO_DENSE"}
    elsewhere |= {"TFLite_Detection_PostProcess", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}
    elsewhere |= {"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"}
    elsewhere |= {"STABLEHLO_GATHER", "STABLEHLO_SCATTER", "STABLEHLO_REDUCE_WINDOW", "STABLEHLO_CASE"}
    assert {each.values[0] for each in CASES} | elsewhere == {op for op in RULES if not op.startswith("Flex")}
