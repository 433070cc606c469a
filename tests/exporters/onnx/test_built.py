"""Graphs built in sdjax, in ONNX Runtime."""

import math

import numpy as np
import onnx
import optax
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import sdjax
from tests.exporters.onnx.running import assert_close, assert_exports, exported, normal, op_types, run
from tests.support import classifier


def weight(sd, name, *shape):
    return sd.var(name, normal(*shape, seed=len(name)) / np.float32(np.sqrt(np.prod(shape[:-1]))))


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def names(items):
    return [item.name for item in items]


@pytest.mark.parametrize("opset", [None, 7, 9, 11, 13, 18, 23])
def test_mlp(opset):
    sd = sdjax.SameDiff()
    hidden = sd.nn.relu(sd.placeholder("x", (None, 6)) @ weight(sd, "w1", 6, 8) + weight(sd, "b1", 8))
    sd.nn.softmax(sd.nn.linear(sd.nn.dropout(hidden, rate=0.5), weight(sd, "w2", 8, 3), weight(sd, "b2", 3)), name="p")
    model = assert_exports(sd, {"x": normal(1, 6)}, {"x": normal(5, 6)}, opset=opset)
    assert op_types(model) == ["MatMul", "Add", "Relu", "Gemm", "Softmax"]
    assert sorted(names(model.graph.initializer)) == ["b1", "b2", "w1", "w2"]
    assert (dims(model.graph.input[0]), dims(model.graph.output[0])) == (["x_axis0", 6], ["p_axis0", 3])
    assert model.opset_import[0].version == (opset or 20)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_cnn(layout):
    sd, channel = sdjax.SameDiff(), layout.index("C")
    x = sd.placeholder("x", [3 if letter == "C" else None for letter in layout])
    x = sd.cnn.conv2d(x, weight(sd, "k1", 3, 3, 3, 4), weight(sd, "b", 4), stride=2, padding="same", data_format=layout)
    mean, variance = sd.constant("mean", normal(4)), sd.constant("variance", normal(4) ** 2 + 1)
    x = sd.nn.batch_norm(x, mean, variance, weight(sd, "gamma", 4), weight(sd, "beta", 4), axis=channel, decay=0.9)
    x = sd.cnn.max_pooling2d(sd.nn.relu(x), 2, stride=2, padding="same", data_format=layout)
    x = sd.cnn.depthwise_conv2d(
        x, weight(sd, "k2", 3, 3, 4, 2), stride=2, dilation=2, padding="same", data_format=layout
    )
    x.mean(axis=[axis for axis in (1, 2, 3) if axis != channel]) @ weight(sd, "w", 8, 2)
    images = [np.moveaxis(normal(*shape), 1, channel) for shape in ((1, 3, 16, 16), (2, 3, 21, 30))]
    model = assert_exports(sd, *({"x": np.ascontiguousarray(each)} for each in images))
    assert {"k1", "k2"} <= set(names(model.graph.initializer))


@pytest.mark.parametrize(("options", "op"), [({}, "LSTM"), ({"cell_clip": 0.5}, "Loop")])
def test_lstm(options, op):
    sd = sdjax.SameDiff()
    sd.outputs = sd.rnn.lstm_layer(
        sd.placeholder("x", (None, None, 3)),
        max_ts_length=sd.placeholder("lengths", (None,), "int32"),
        weights=weight(sd, "w", 2, 3, 16),
        r_weights=weight(sd, "rw", 2, 4, 16),
        bias=weight(sd, "bias", 2, 16),
        data_format="nts",
        direction_mode="bidir_concat",
        ret_last_h=True,
        **options,
    )
    feeds = [{"x": normal(len(n), max(n), 3), "lengths": np.array(n, np.int32)} for n in ([4], [7, 0, 3])]
    assert op in op_types(assert_exports(sd, *feeds))


@pytest.mark.sample(2)
@pytest.mark.parametrize("opset", [None, 11])
def test_transformer_block(opset):
    sd = sdjax.SameDiff()
    x = sd.gather(weight(sd, "embedding", 20, 16), sd.placeholder("ids", (None, None), "int64"))
    keep = sd.placeholder("keep", (None, None), "bool")
    batch, steps = sd.size_at(x, 0), sd.size_at(x, 1)
    normed = sd.nn.layer_norm(x, weight(sd, "gain", 16), weight(sd, "shift", 16), epsilon=1e-5)
    q, k, v = (
        sd.permute((normed @ weight(sd, n, 16, 16)).reshape([batch, steps, 4, 4]), (0, 2, 1, 3))
        for n in ("q", "kk", "vvv")
    )
    q, k = sd.nn.rotary_embedding(q), sd.nn.rotary_embedding(k)
    mixed = sd.nn.scaled_dot_product_attention(q, k, v, keep[:, None, None, :], causal=True)
    x = x + sd.permute(mixed, (0, 2, 1, 3)).reshape([batch, steps, 16])
    x + sd.nn.gelu(sd.nn.rms_norm(x) @ weight(sd, "up", 16, 32), approximate="none") @ weight(sd, "down", 32, 16)
    rng = np.random.default_rng(0)
    feeds = [{"ids": rng.integers(0, 20, shape), "keep": rng.random(shape) < 0.7} for shape in ((1, 3), (3, 9))]
    assert_exports(sd, *feeds, opset=opset)


def test_loop_with_a_branch_inside():
    sd = sdjax.SameDiff()
    x, n, w = sd.placeholder("x", (None, 3)), sd.placeholder("n", (), "int64"), weight(sd, "w", 3, 3)

    def step(i, h):
        return i + 1, sd.if_cond(sd.eq(i % 2, 0), lambda: sd.math.tanh(h @ w), lambda: h)

    sd.outputs = sd.while_loop([0, x], lambda i, h: i < n, step)
    assert_exports(sd, *({"x": normal(rows, 3), "n": np.array(n)} for rows, n in ((1, 0), (4, 5))))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    sd = sdjax.SameDiff()
    xs, w = sd.placeholder("xs", (None, None, 3)), weight(sd, "w", 3, 3)
    last, (ys, same) = sd.scan(lambda h, x: (h := sd.math.tanh(h @ w + x), (h * 2, x)), xs[0], xs, reverse=reverse)
    sd.outputs = last, ys, same
    assert_exports(sd, {"xs": normal(1, 1, 3)}, {"xs": normal(5, 2, 3)})


def test_tensor_array_filled_by_a_loop():
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, 2))
    rows, n = sd.tensor_array().unstack(x), sd.size_at(x, 0)
    _, filled = sd.while_loop(
        [0, sd.tensor_array(size=n)], lambda i, _: i < n, lambda i, a: (i + 1, a.write(n - 1 - i, rows.read(i) * 2))
    )
    sd.outputs = filled.stack(), filled.size()
    assert_exports(sd, {"x": normal(1, 2)}, {"x": normal(4, 2)})


def test_switch_and_merge():
    sd = sdjax.SameDiff()
    no, yes = sd.switch_op(sd.placeholder("x", (None,)), sd.placeholder("p", (), "bool"))
    sd.outputs = sd.merge(no + 1, yes * 3)
    assert_exports(sd, *({"x": normal(3), "p": np.array(p)} for p in (True, False)))


DTYPES = st.sampled_from(["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"])


@pytest.mark.full
@given(
    DTYPES,
    DTYPES | st.sampled_from([3, 2.5]),
    st.sampled_from(["add", "mul", "truediv", "lt", "ge"]),
    st.sampled_from([9, 20]),
)
def test_operands_promote_as_in_numpy(first, second, name, opset):
    sd, feeds = sdjax.SameDiff(), {"x": np.array([1, 100, 7]).astype(first)}
    x, y, other = sd.placeholder("x", (None,), first), second, second
    if isinstance(second, str):
        y, other = sd.placeholder("y", (None,), second), feeds.setdefault("y", np.array([2, 90, 7]).astype(second))
    getattr(x, f"__{name}__")(y).rename("z")
    try:
        model = exported(sd, opset=opset)
    except sdjax.UnsupportedError as error:
        assert opset == 9 and "before opset" in str(error)
        reject()
    expected = getattr(feeds["x"], f"__{name}__")(other)
    assert_close(run(model, feeds)["z"], expected, 1e-3 if expected.dtype == np.float16 else 1e-6)


BOUNDS = st.none() | st.integers(-7, 7)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -2]))
ITEMS = SLICES | st.integers(-2, 1) | st.none() | st.sampled_from([[0, -1], [[1], [0]]])


@pytest.mark.full
@given(st.lists(ITEMS, max_size=3), st.integers(0, 4))
def test_subscripts_mean_what_they_do_in_numpy(items, dots):
    key = (*items[:dots], ..., *items[dots:]) if dots < 4 else tuple(items)
    sd = sdjax.SameDiff()
    sd.identity(sd.placeholder("x", (None, None, None))[key], name="y")
    model = exported(sd)
    for x in (normal(2, 3, 4), normal(5, 2, 9)):
        np.testing.assert_array_equal(run(model, {"x": x})["y"], x[key], strict=True)


def test_outputs_may_be_inputs_constants_or_the_same_tensor():
    sd = sdjax.SameDiff()
    y = (sd.placeholder("x", (None,)) * sd.var("w", [2.0])).rename("y")
    sd.outputs = "x", "w", y, sd.identity(y, name="again"), sd.math.eye(2, name="eye")
    assert names(assert_exports(sd, {"x": normal(3)}).graph.output) == ["x", "w", "y", "again", "eye"]


def test_a_loss_forces_no_label_on_the_file():
    sd = classifier()
    assert names(exported(sd).graph.output) == ["loss"]  # there is nothing else, and no word of what the labels are
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.1), features=["x"], labels=["y"])
    assert names(exported(sd).graph.output) == ["logits"]
    sd.eq(sd.argmax(sd.nn.softmax(sd["logits"], name="probs"), 1, name="label"), sd["y"], name="right")
    graph = exported(sd).graph
    assert (names(graph.input), names(graph.output)) == (["x"], ["label"])
    model = assert_exports(sd, {"x": normal(3, 4), "y": np.array([0, 2, 1], np.int32)}, outputs=["probs", sd["loss"]])
    assert names(model.graph.input) == ["x", "y"]


def test_all_that_has_no_onnx_form_is_reported_before_anything_is_written(tmp_path):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (3, 3))
    sd.linalg.cholesky(sd.op("lgamma", sd.op("lgamma", x)) + sd.cumsum(x, 0))
    sd.grad(x, of=sd.math.exp(x, name="fine"))
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(sdjax.UnsupportedError) as caught:
        sd.save(path, opset=9)
    for words in ("cholesky: ", "lgamma: 'lgamma' and 1 more", "gradient: ", "cumsum before opset 11", "test_built.py"):
        assert words in str(caught.value)
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("model.onnx", b"old")]
    sd.save(path, outputs="fine")
    assert op_types(onnx.load(path)) == ["Exp"]


def test_an_assignment_is_refused():
    sd = sdjax.SameDiff()
    total = sd.var("total", [0.0])
    sd.outputs = sd.assign_variable(total, total + sd.placeholder("x", (1,)))
    with pytest.raises(sdjax.UnsupportedError, match="assign_variable"):
        exported(sd)


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 6},
        {"opset": 999},
        {"opset": "13"},
        {"outputs": []},
        {"outputs": "lgits"},
        {"external_data": "yes"},
        {"opsett": 13},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(sdjax.SdjaxError):
        exported(classifier(), **options)


def test_erfc_keeps_its_digits_in_the_tail():
    sd, x = sdjax.SameDiff(), np.float32([-np.inf, -3, 0, 1.9, 2.01, 4, 8, np.inf])
    sd.math.erfc(sd.placeholder("x", (None,)), name="y")
    np.testing.assert_allclose(run(exported(sd), {"x": x})["y"], list(map(math.erfc, x)), rtol=5e-5)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_a_cast_to_integers_saturates(source, dtype):
    sd, limits = sdjax.SameDiff(), np.iinfo(dtype)
    sd.placeholder("x", (None,), source).astype(dtype).rename("y")
    numbers = [-1e30, -300.5, -0.5, 2.75, 255.5, 300, 2**31, 2**63, 1e30]
    expected = [min(max(int(n), limits.min), limits.max) for n in numbers]
    found = run(exported(sd), {"x": np.array([*numbers, math.inf, math.nan], source)})["y"]
    assert found.tolist() == [*expected, limits.max, 0]
