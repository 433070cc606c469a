"""Selecting and freezing weights, cutting a graph, and LoRA."""

import io

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import sdjax
from tests.serde.onnx.running import assert_close, assert_exports, exported, normal, op_types

ARRAYS = {
    "onnx::MatMul_1": normal(4, 6),
    "layer.0.bias": normal(6),
    "onnx::MatMul_2": normal(5, 6),
    "layer.1.weight": normal(3, 5),
    "mask": np.array([0, 0, -1e9], np.float32),
}
FIRST, BIAS, TURNED, LAST, _ = ARRAYS
X = normal(7, 4)


def reference(arrays, x=X):
    hidden = np.tanh(x @ arrays[FIRST] + arrays[BIAS])
    return hidden @ arrays[TURNED].T @ arrays[LAST].T


@pytest.fixture
def sd():
    nodes = [
        ("MatMul", ["x", FIRST], "product", "/layer.0/query/MatMul", {}),
        ("Add", ["product", BIAS], "sum", "/layer.0/query/Add", {}),
        ("Tanh", ["sum"], "hidden", "/layer.0/Tanh", {}),
        ("Transpose", [TURNED], "turned", "Transpose_7", {}),
        ("MatMul", ["hidden", "turned"], "middle", "/layer.1/value/MatMul", {}),
        ("Gemm", ["middle", LAST], "y", "/layer.1/out/Gemm", {"transB": 1}),
        ("Add", ["y", "mask"], "masked", "/Add", {}),
    ]
    x, y, masked = (
        onnx.helper.make_tensor_value_info(n, 1, ["batch", k]) for n, k in (("x", 4), ("y", 3), ("masked", 3))
    )
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, inputs, [output], name, **more) for op, inputs, output, name, more in nodes],
        "net",
        [x],
        [y, masked],
        [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()],
    )
    return sdjax.import_onnx(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    )


def trainable(sd):
    return {each.name for each in sd.weights() if each.trainable}


def train(sd, output="y"):
    target = sd.placeholder("target", sd[output].shape)
    sd.set_loss_variables(((sd[output] - target) ** 2).mean())
    sd.training_config = sdjax.TrainingConfig(sdjax.train.Adam(0.05))
    losses = sd.fit([{"x": X, "target": normal(7, sd[output].shape[1])}], epochs=30).losses
    assert losses[-1] < losses[0] / 2


def test_weights_are_listed_with_the_decision(sd):
    found = {each.name: each for each in sd.weights()}
    assert (found[TURNED].paths, found[TURNED].shape) == (("Transpose_7", "/layer.1/value/MatMul"), (5, 6))
    assert [(each.trainable, each.role) for each in (found[FIRST], found["mask"])] == [
        (True, "weight"),
        (False, "fixed"),
    ]
    assert str(sd.weights("*query*")).splitlines() == [
        "name            shape   dtype    trainable  role    used by",
        "onnx::MatMul_1  (4, 6)  float32  yes        weight  /layer.0/query/MatMul",
        "layer.0.bias    (6,)    float32  yes        weight  /layer.0/query/Add",
        "2 tensors with 30 numbers, of which 30 are trainable",
    ]


@pytest.mark.parametrize("pattern", ["layer.0.*", "/layer.0/*", "layer.0/*", "*query*"])
def test_one_pattern_finds_the_named_and_the_nameless(sd, pattern):
    assert set(sd.freeze(pattern)) == {FIRST, BIAS}
    train(sd)
    assert {name for name, array in ARRAYS.items() if not np.array_equal(sd[name].value, array)} == {TURNED, LAST}


def test_unfreeze_leaves_out_what_is_no_weight_unless_it_is_named(sd):
    before = trainable(sd)
    sd.freeze("*")
    assert set(sd.unfreeze("*")) == before == trainable(sd)
    assert sd.unfreeze("mask") == ["mask"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda sd: sd.freeze(FIRST, "query"), r"Did you mean '\*query\*'"),
        (lambda sd: sd.freeze(), "at least one"),
        (lambda sd: sd.freeze(sd["hidden"]), "not a stored tensor"),
        (lambda sd: sd.add_lora(), "at least one"),
        (lambda sd: sd.add_lora(FIRST, "*bias"), "no float weights of a product"),
        (lambda sd: sd.add_lora("*", rank=0), "rank"),
        (lambda sd: sd.add_lora("*", alpha=float("nan")), "alpha"),
        (lambda sd: sd.merge_lora(), "no adapter"),
        (lambda sd: sd.cut([]), "at least one"),
        (lambda sd: sd.cut("hidden", inputs="y"), "not computed from it"),
    ],
)
def test_a_refused_call_changes_nothing(sd, call, words):
    before = sd.summary()
    with pytest.raises(sdjax.SdjaxError, match=words):
        call(sd)
    assert sd.summary() == before


def test_cut_at_both_ends(sd):
    front, back = sd.cut("hidden"), sd.cut("y", inputs="hidden")
    assert (trainable(front), trainable(back), back.inputs) == ({FIRST, BIAS}, {TURNED, LAST}, ["hidden"])
    assert_close(back.output(front.output({"x": X}))["y"], reference(ARRAYS))
    assert [node.name for node in exported(front).graph.node][-1] == "/layer.0/Tanh"


def test_a_cut_with_a_new_head_trains_and_leaves_the_original(sd):
    part = sd.cut("hidden")
    (part["hidden"] @ part.var("head", shape=(6, 2), init="xavier")).rename("new")
    train(part, "new")
    assert_exports(part, {"x": X}, outputs="new")
    np.testing.assert_array_equal(sd[FIRST].value, ARRAYS[FIRST])


def test_lora_starts_as_the_model_with_the_random_factor_on_the_input_side(sd):
    sd.var("head", shape=(3,))
    assert set(sd.add_lora("*", rank=2)) == {FIRST, TURNED, LAST}
    assert trainable(sd) == {"head"} | {f"{name}/lora_{side}" for name in (FIRST, TURNED, LAST) for side in "ab"}
    assert [sd[f"{name}/lora_a"].shape for name in (FIRST, TURNED, LAST)] == [(4, 2), (2, 6), (2, 5)]
    assert_close(sd.output({"x": X})["y"], reference(ARRAYS))
    with pytest.raises(sdjax.GraphError, match="already has an adapter"):
        sd.add_lora(FIRST)


def test_lora_trains_survives_a_save_and_merges(sd):
    nodes, tensors = op_types(exported(sd)), set(sd)
    sd.add_lora("*query*", "*Gemm", rank=2, alpha=6)
    added = set(sd) - tensors
    train(sd)
    sd.save(file := io.BytesIO())
    sd = sdjax.load(file.getvalue())
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(sd[name].value, array)
    a, b, c, d = (sd[f"{name}/lora_{side}"].value for name in (FIRST, LAST) for side in "ab")
    merged = ARRAYS | {FIRST: ARRAYS[FIRST] + 3 * a @ b, LAST: ARRAYS[LAST] + 3 * d @ c}
    assert_close(sd.output({"x": X})["y"], reference(merged))

    model = assert_exports(sd, {"x": X})
    assert (op_types(model), {tensor.name for tensor in model.graph.initializer}) == (nodes, set(ARRAYS))

    assert sd.merge_lora("*Gemm") == [LAST]
    assert sd.merge_lora() == [FIRST]
    assert added.isdisjoint(sd)
    assert_close(sd[LAST].value, merged[LAST])
    assert_close(sd.output({"x": X})["y"], reference(merged))
    assert exported(sd) == model
    sd.unfreeze("*")
    sd.fit([{"x": X, "target": normal(7, 3)}])
    assert not np.allclose(sd[LAST].value, merged[LAST])


def test_shared_weights_get_one_adapter_that_every_use_sees():
    sd = sdjax.SameDiff()
    table, ids = sd.var("table", start := normal(5, 3)), sd.placeholder("ids", (None,), "int64")
    _, rows = sd.scan(lambda h, x: (h, sd.mmul(x[None], table, transpose_y=True)), 0.0, sd.gather(table, ids))
    sd.outputs = rows.rename("y")
    assert sd.add_lora(table, rank=1) == ["table"]
    sd["table/lora_b"].value = normal(5, 1)
    adapted, feeds = start + normal(5, 1) @ sd["table/lora_a"].value, {"ids": np.array([4, 0])}
    assert_close(sd.output(feeds)["y"][:, 0], adapted[[4, 0]] @ adapted.T)
    assert_exports(sd, feeds)
    later = (table * 1).rename("later")  # built on the weights themselves, which a merge must then leave alone
    sd.merge_lora()
    assert_close(sd.output(feeds)["y"][:, 0], adapted[[4, 0]] @ adapted.T)
    assert_close(later.eval(), start)


def test_lora_on_a_convolution():
    sd = sdjax.SameDiff()
    sd.cnn.conv2d(sd.placeholder("x", (None, 2, 5, 5)), sd.var("k", normal(3, 3, 2, 4)), name="y")
    sd.add_lora("k", rank=2)
    sd["k/lora_b"].value = normal(2, 4)
    assert sd["k/lora_a"].shape == (18, 2)
    assert op_types(assert_exports(sd, {"x": normal(1, 2, 5, 5)})) == ["Conv"]
