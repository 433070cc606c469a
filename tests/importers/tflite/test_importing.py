"""Hand-built TFLite models against NumPy, and damaged ones."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sdjax
from sdjax.importers.tflite.translation import SCHEMA
from tools.fuzzing import tflite_models as models
from tools.fuzzing.tflite_models import constant, encoded, operator, tensor

X, Y = tensor("x", shape=(2,)), tensor("y", shape=(2,))
ROWS = np.array([[1, 2], [3.2, -1], [-4, 0.6]], "f4")
W, B = np.array([[0.2, 0.4], [-1.2, 1.6]]), np.array([1, -1])


def variables(sd):
    return sorted(value.name for value in sd._graph.of_kind(sdjax.VariableType.VARIABLE))


def test_an_integer_model_rounds_and_goes_by_its_signature():
    sd = sdjax.load(models.quantised())
    found = sd.output({"x": ROWS}, ["y", "h", "y:0"])
    codes = np.clip(np.rint((np.rint(ROWS * 2) / 2 @ W.T + B) * 10), 0, 255)
    assert_array_equal(found["h"], (codes - 128).astype("i1"), strict=True)
    assert_allclose(found["y"], codes / 10, rtol=1e-6)
    assert sd["x"].shape == (None, 2)
    assert variables(sd) == []


def test_the_mean_of_codes_that_cancel_is_exactly_zero():
    x, y = tensor("x", "i1", (3, 32), 0.029641949, 14), tensor("y", "i1", (3,), 1e-10, 2)
    steps = np.random.default_rng(0).integers(-50, 50, (3, 16))
    data = encoded(([x], [operator("MEAN", [x, constant("axis", 1, "i4")], [y])], [y]))
    codes = np.concatenate([steps, -np.sort(steps)], 1) + 14
    assert_array_equal(sdjax.load(data)["y"].eval({"x": codes.astype("i1")}), [2, 2, 2])


def test_a_dequantised_model_keeps_a_folded_relu_and_trains():
    sd = sdjax.load(sdjax.load(models.quantised(), dequantize=True).as_flat_buffers())
    before = np.maximum(ROWS @ W.T + B, 0)
    assert_allclose(sd["y"].eval({"x": ROWS}), before, atol=1e-6)
    assert variables(sd) == ["b", "w"]
    (sd["y"] * sd.placeholder("t", (None, 2))).sum().mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.1), features="x", labels="t")
    sd.fit([(ROWS, np.ones((3, 2), "f4"))])
    assert_allclose(sd["w"].eval(), W - 0.1 * (before > 0).T @ ROWS, atol=1e-6)


def test_control_flow_and_float16_weights():
    sd = sdjax.load(models.looping())
    assert_array_equal(sd["y"].eval({"x": [1, 2], "c": True}), [8, 54])
    assert_array_equal(sd["y"].eval({"x": [1, 2], "c": False}), [-1, -2])
    sd["y"].sum().mark_as_loss()
    assert_array_equal(sd.calculate_gradients({"x": [1, 2], "c": True}, "w")["w"], np.float32([12, 54]), strict=True)


def test_the_zeros_that_start_a_loop_are_not_weights():
    i, j, going = tensor("i", "i4"), tensor("j", "i4"), tensor("going", "?")
    h, new, w = tensor("h", shape=(1, 2)), tensor("new", shape=(1, 2)), constant("w", W, "f4")
    starts = [constant("zero", 0, "i4"), constant("start", [[0, 0]], "f4")]
    step = [operator("ADD", [i, constant("one", 1, "i4")], [j]), operator("FULLY_CONNECTED", [h, w], [new])]
    data = encoded(
        ([], [operator("WHILE", starts, [j, new], "While", cond_subgraph_index=1, body_subgraph_index=2)], [new]),
        ([i, h], [operator("LESS", [i, constant("two", 2, "i4")], [going])], [going]),
        ([i, h], step, [j, new]),
    )
    assert variables(sdjax.load(data)) == ["w"]


def test_sparse_weights():
    assert_array_equal(sdjax.load(models.sparse())["y"].eval({"x": [[1, 10, 100, 1000]]}), [[2100, 43]])


def test_biases_that_the_converter_merged_train_apart():
    assert variables(sdjax.load(models.convolutional())) == ["bias", "bias_1", "e", "k"]


def test_4_bit_codes_after_the_flatbuffer():
    w = tensor("w", "i1", (3,), 0.5, type="INT4", data=b"")
    model = models.model(([], [operator("DEQUANTIZE", [w], [Y])], [Y]))
    model["buffers"][1] = {"offset": 1024, "size": 2}
    data = SCHEMA.encode(model).ljust(1024) + b"\x7f\x08"
    assert_array_equal(sdjax.load(data, dequantize=True)["y"].eval(), [-0.5, 3.5, -4])
    with pytest.raises(sdjax.ModelFileError, match="beyond the end"):
        sdjax.load(data[:-1])


@pytest.mark.parametrize("dequantize", [False, True])
def test_weights_with_a_scale_for_each_block(dequantize):
    sd = sdjax.load(models.blockwise(), dequantize=dequantize)
    assert_array_equal(sd(np.float32([[1] * 32 + [10] * 32])), [[32 - 1280, 96 - 2560]])
    assert variables(sd) == ["w"] * dequantize


def test_old_files_label_signed_weights_as_unsigned():
    w, x, y = constant("w", [[255, 2]], "u1", scale=0.5), tensor("x", shape=(1, 2)), tensor("y", shape=(1, 1))
    sd = sdjax.load(encoded(([x], [operator("FULLY_CONNECTED", [x, w], [y])], [y])), dequantize=True)
    assert_array_equal(sd["w"].eval(), [[-0.5, 1]])


def test_a_matmul_of_int8_sums_in_int32():
    x, y = tensor("x", "i1", (1, 2)), tensor("y", "i4", (1, 1))
    sd = sdjax.load(encoded(([x], [operator("BATCH_MATMUL", [x, x], [y], "BatchMatMul", adj_y=True)], [y])))
    assert_array_equal(sd(np.int8([[100, -50]])), np.int32([[12500]]), strict=True)


def test_signatures():
    sides = [([X], [operator(op, [X], [Y])], [Y, Y]) for op in ("NEG", "ABS")]
    data = encoded(*sides, signatures=[("neg", ["y"], ["x", "z"]), ("abs", ["a"], ["a", "b"])])
    with pytest.raises(sdjax.ArgumentError, match=r"signatures 'neg'.*'abs'"):
        sdjax.load(data)
    with pytest.raises(sdjax.SdjaxError, match="no signature 'nag'"):
        sdjax.load(data, signature="nag")
    found = sdjax.load(data, signature="neg").output({"y": [1, -2]})
    assert {name: x.tolist() for name, x in found.items()} == {"x": [-1, 2], "z": [-1, 2]}
    assert_array_equal(sdjax.load(data, signature="abs")["a"].eval({"a_input": [1, -2]}), [1, 2])


def test_all_that_is_unsupported_is_in_one_error_unless_it_is_not_needed():
    a, b, c, d, e = (tensor(name, shape=(2,)) for name in "abcde")
    operators = [
        operator("NEG", [X], [a]),
        operator("FlexReadFile", [a], [b]),
        operator("SVDF", [b], [c]),
        operator("ADD", [c, c], [d], "Add", fused_activation_function="SIGN_BIT"),
        operator("GELU", [d], [e], "Gelu", newer_field=0),
        operator("CAST", [e], [text := tensor("text", type="STRING")]),
    ]
    data = encoded(([X], operators, [text]))
    with pytest.raises(sdjax.UnsupportedError) as caught:
        sdjax.load(data)
    for part in ("custom op FlexReadFile", "SVDF", "SIGN_BIT", "GELU with the attribute 'newer_field'", "STRING"):
        assert part in str(caught.value)
    assert_array_equal(sdjax.load(data, outputs="a")["a"].eval({"x": [1, 2]}), [-1, -2])


def adding(w):
    return encoded(([X], [operator("ADD", [X, w], [Y])], [Y]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (models.quantised()[:200], "cut short"),
        *((adding(tensor("w", shape=shape, data=bytes(8))), "shape") for shape in ([3], [-1, -2], [2] + [1] * 64)),
        (adding(tensor("w", shape=(2,))), "before anything computes it"),
        (adding(Y), "before anything computes it"),
        (adding(tensor("w", buffer=7)), "no buffer 7"),
        (adding(constant("w", [1, 2], "i1", scale=[1, 2, 3])), "3 scales"),
        (adding(constant("w", [1, 2], "i1", scale=np.nan)), "impossible scales"),
        (encoded(([X], [operator("NEG", [X], [Y])] * 2, [Y])), "defined twice"),
        (encoded(([X], [operator("WHILE", [X], [Y], "While")], [Y])), "runs itself"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_damage(data, message):
    with pytest.raises(sdjax.ModelFileError, match=message):
        sdjax.load(data)


@pytest.mark.parametrize(("limit", "most"), [("max_nesting", 1), ("max_nodes", 6), ("max_functions", 3)])
def test_limits(limit, most):
    with pytest.raises(sdjax.ModelFileError, match=f"{limit}="):
        sdjax.load(models.looping(), limits=sdjax.Limits(**{limit: most}))


def test_a_sparse_tensor_counts_at_its_dense_size():
    with pytest.raises(sdjax.ModelFileError, match="max_expansion="):
        sdjax.load(adding(tensor("w", shape=(2**30, 2**30), sparsity={})))


def test_a_variable_adds_up_its_inputs_over_calls():
    def opened():
        handle = tensor("handle") | {"type": "RESOURCE"}
        return handle, operator("VAR_HANDLE", [], [handle], "VarHandle", shared_name="total")

    (handle, opening), (own, own_opening), old = opened(), opened(), tensor("old", shape=(2,))
    steps = [
        operator("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1),
        opening,
        operator("READ_VARIABLE", [handle], [old]),
        operator("ADD", [old, X], [Y], "Add"),
        operator("ASSIGN_VARIABLE", [handle, Y], []),
    ]
    start = [own_opening, operator("ASSIGN_VARIABLE", [own, constant("start", [10, 20], "f4")], [])]
    sd = sdjax.load(encoded(([X], steps, [Y]), ([], start, [])))
    assert_allclose([sd.output({"x": row})["y"] for row in ROWS], ROWS.cumsum(0) + np.array([10, 20]), rtol=1e-6)
    assert variables(sd) == []


@pytest.mark.parametrize("options", [b"\x01", b"\xff" * 20, b"\x00\x24\x01"])
@pytest.mark.parametrize("op", ["TFLite_Detection_PostProcess", "FlexErf", "MaxUnpooling2D"])
def test_damaged_custom_options(op, options):
    node = operator(op, [X, X, X], [Y]) | {"custom_options": np.frombuffer(options, "u1")}
    with pytest.raises(sdjax.ModelFileError, match=op):
        sdjax.load(encoded(([X], [node], [Y])))
