"""SavedModels, as TensorFlow serves them, and the folders that writing one may replace."""

import io
import sys

import jax
import numpy as np
import onnx.parser
import pytest

import sdjax
from sdjax.api.cli import main
from sdjax.exporters.savedmodel.folder import replacing_folder
from sdjax.lowering.symbolic import symbolic_sizes

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS, SHIFT = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((7, 4), (4, 3), (3,)))


def classifier():
    sd = sdjax.SameDiff()
    ids, scale = sd.placeholder("input.1", (None, None), "int64"), sd.placeholder("scale:0", (None, 1))
    hidden = sd.nn.dropout(sd.gather(sd.var("table", TABLE), ids, axis=0).mean(1), rate=0.5).rename("hidden")
    sd.outputs = (hidden @ sd.var("head/w", WEIGHTS) * scale + sd.constant("shift", SHIFT)).rename("head/logits")
    return sd


def served(path):
    import tensorflow as tf

    model = tf.saved_model.load(str(path))
    return lambda **feeds: {
        name: x.numpy()
        for name, x in model.signatures["serving_default"](**{k: tf.constant(x) for k, x in feeds.items()}).items()
    }


@pytest.mark.tensorflow
def test_tensorflow_serves_it_at_any_size(tmp_path):
    sd = classifier()
    sd.save(tmp_path / "served/1", format="savedmodel", outputs="hidden")
    ids = RANDOM.integers(7, size=(2, 3))
    np.testing.assert_allclose(served(tmp_path / "served/1")(**{"input.1": ids})["hidden"], TABLE[ids].mean(1), 1e-5)
    sd.save(tmp_path / "m.sdjax")
    assert main(["convert", str(tmp_path / "m.sdjax"), str(tmp_path / "served/1"), "--format", "savedmodel"]) == 0
    assert [each.name for each in (tmp_path / "served").iterdir()] == ["1"]
    serve = served(tmp_path / "served/1")
    for batch, length in ((1, 5), (6, 2)):
        ids, scale = RANDOM.integers(7, size=(batch, length)), RANDOM.random((batch, 1), np.float32)
        found = serve(**{"input.1": ids, "scale_0": scale})
        assert list(found) == ["head/logits"]
        np.testing.assert_allclose(found["head/logits"], TABLE[ids].mean(1) @ WEIGHTS * scale + SHIFT, atol=1e-5)


def with_shape_arithmetic():
    """As exporters write it: positions from a table, heads by a computed shape, and a division by a size."""
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[batch, length, 4] x) => (y, steps) {
        zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()  two = Constant<value_ints = [2]>()
        sizes = Shape(x)  length = Slice(sizes, one, two)  positions = Slice(table, zero, length)
        sum = Add(x, positions)  batch = Gather(sizes, zero)  rows = Mul(length, two)
        shape = Concat<axis = 0>(batch, rows, two)  heads = Reshape(sum, shape)
        count = Cast<to = 1>(rows)  y = Div(heads, count)
        start = Squeeze(zero)  stop = Squeeze(length)  step = Squeeze(one)  steps = Range(start, stop, step)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return sdjax.load(model)


def assert_follows_its_sizes(run):
    for batch, length in ((1, 7), (3, 2)):
        found = run(x := RANDOM.random((batch, length, 4), np.float32))
        np.testing.assert_allclose(found["y"], (x + TABLE[:length]).reshape(batch, -1, 2) / (2 * length), 1e-5)
        np.testing.assert_array_equal(found["steps"], range(length))


def test_shape_arithmetic_runs_on_symbols():
    function, params = with_shape_arithmetic().as_function()
    shape = jax.export.symbolic_shape("batch, length, 4", constraints=["length <= 7"])
    with symbolic_sizes(bounds := set()):
        exported = jax.export.export(jax.jit(lambda x: function(params, {"x": x})))(jax.ShapeDtypeStruct(shape, "f4"))
    assert bounds == {"length <= 7"}
    assert_follows_its_sizes(exported.call)


def on_open_sizes(sd, sizes):
    function, params = sd.as_function()
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), "f4")
    with symbolic_sizes(set()):
        return jax.export.export(jax.jit(lambda x: function(params, {"x": x})))(spec).call


@pytest.mark.full
def test_an_open_axis_is_sliced():
    sd, keys = sdjax.SameDiff(), np.s_[1:, :-1, ::-1, -2:, :3, 1::2, 2 : 2**63 - 1, 3:0:-2, : -(2**63) : -1]
    x = sd.placeholder("x", (None, None))
    sd.outputs = [x[:, key].rename(f"y{at}") for at, key in enumerate(keys)]
    call = on_open_sizes(sd, "batch, length")
    for length in (1, 2, 5):
        found = call(x := RANDOM.random((2, length), np.float32))
        for at, key in enumerate(keys):
            np.testing.assert_array_equal(found[f"y{at}"], x[:, key], strict=True)


@pytest.mark.full
@pytest.mark.parametrize(("width", "padding"), [(3, "same"), (1, "same"), (3, "valid")])
def test_a_strided_convolution_slides_along_an_open_axis(width, padding):
    sd, kernel = sdjax.SameDiff(), RANDOM.random((width, 4, 2), np.float32)
    x = sd.placeholder("x", (None, None, 4))
    sd.cnn.conv1d(x, sd.var("w", kernel), stride=2, padding=padding, data_format="NWC").rename("y")
    call = on_open_sizes(sd, "batch, length, 4")
    for length in (5, 6):
        x = RANDOM.random((2, length, 4), np.float32)
        expected = jax.lax.conv_general_dilated(x, kernel, (2,), padding, dimension_numbers=("NWC", "WIO", "NWC"))
        np.testing.assert_allclose(call(x)["y"], expected, 1e-5)


@pytest.mark.tensorflow
def test_each_call_draws_new_random_numbers(tmp_path):
    sd = sdjax.SameDiff()
    (sd.placeholder("x", (None, 1)) + sd.random.normal(0.0, 1.0, "float32", (2000,))).rename("y")
    sd.save(tmp_path / "m", format="savedmodel")
    serve = served(tmp_path / "m")
    first, second = (serve(x=np.zeros((1, 1), np.float32))["y"] for _ in range(2))
    assert np.std(first - second) == pytest.approx(2**0.5, rel=0.15)


@pytest.mark.tensorflow
def test_a_length_is_open_as_far_as_its_table_goes(tmp_path):
    with_shape_arithmetic().save(tmp_path / "m", format="savedmodel")
    serve = served(tmp_path / "m")
    assert_follows_its_sizes(lambda x: serve(x=x))
    with pytest.raises(Exception, match="XlaCallModule"):
        serve(x=np.zeros((1, 8, 4), np.float32))


@pytest.mark.tensorflow
def test_a_graph_that_is_not_one_program_leaves_nothing_behind(tmp_path):
    sd = sdjax.SameDiff()
    sd.op("unique", sd.placeholder("x", (None,)))
    with pytest.raises(sdjax.UnsupportedError):
        sd.save(tmp_path / "m", format="savedmodel")
    sd.outputs = sd.linalg.cholesky(sd.placeholder("matrices", (None, 3, 3)))
    with pytest.raises(sdjax.UnsupportedError, match="kernel TensorFlow lacks"):
        sd.save(tmp_path / "m", format="savedmodel")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("files", [["notes"], ["variables"], ["notes", "saved_model.pb"]])
def test_a_folder_with_anything_else_is_kept(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text("mine")
    for target in (tmp_path, tmp_path / files[0]):
        with pytest.raises(sdjax.SaveError, match="cannot write a SavedModel"):
            classifier().save(target, format="savedmodel")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == dict.fromkeys(files, "mine")


def test_a_failed_write_keeps_the_old_model(tmp_path):
    (target := tmp_path / "m").mkdir()
    (target / "saved_model.pb").write_text("old")
    with pytest.raises(sdjax.SaveError, match="disk full"), replacing_folder(target) as folder:
        folder.mkdir()
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == [target] and (target / "saved_model.pb").read_text() == "old"


def test_it_needs_a_path_and_tensorflow(tmp_path, monkeypatch):
    with pytest.raises(sdjax.ArgumentError, match="is a folder"):
        classifier().save(io.BytesIO(), format="savedmodel")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(sdjax.UnsupportedError, match=r"sdjax\[tensorflow\]"):
        classifier().save(tmp_path / "m", format="savedmodel")
