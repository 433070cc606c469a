"""Imported Keras models against Keras itself, on whichever back end KERAS_BACKEND names."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import optax
import pytest

import sdjax
from sdjax.importers.keras.weights import weights_of
from tests.exporters.test_savedmodel import served

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]

RANDOM = np.random.default_rng(0)
IMAGES, TARGETS = RANDOM.normal(size=(6, 6, 6, 2)).astype("float32"), RANDOM.normal(size=(6, 2)).astype("float32")
TOKENS = np.array([[3, 1, 4, 0, 0], [2, 0, 5, 6, 1], [7, 0, 0, 0, 0]], "int32")


@pytest.fixture
def keras():
    import jax

    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield keras


def close(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), rtol=1e-3, atol=2e-5)


def cnn(keras):
    L = keras.layers
    base = keras.Sequential(
        [L.Conv2D(3, 3, padding="same", name="conv"), L.BatchNormalization(name="norm")], name="base"
    )
    x = keras.Input((6, 6, 2), name="x")
    h = L.MaxPooling2D()(L.ReLU()(base(x)))
    h = L.BatchNormalization(name="frozen", trainable=False)(L.DepthwiseConv2D(2)(h))
    shared = L.BatchNormalization(momentum=0.5, name="shared")
    h = L.Flatten(name="features")(L.Add()([shared(h), shared(L.Activation("tanh")(h))]))
    return keras.Model(x, L.Dense(2, kernel_regularizer="l2", name="y")(h))


def fit(sd, steps, x=IMAGES):
    error = sd["y"] - sd.placeholder("target", (None, 2))
    sd.add_loss_variable((error * error).mean())
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.05))
    sd.fit([{"x": x, "target": TARGETS[: len(x)]}] * steps)


def masked_bilstm(keras):
    L = keras.layers
    layers = [L.Embedding(8, 4, mask_zero=True), L.Bidirectional(L.LSTM(3)), L.Dense(2, name="y")]
    return keras.Sequential([keras.Input((None,), dtype="int32", name="x"), *layers])


def encoder(keras):
    L, x = keras.layers, keras.Input((None,), dtype="int32", name="x")
    h = L.Embedding(8, 4)(x)
    h = L.LayerNormalization()(L.Add()([h, L.MultiHeadAttention(2, 3)(h, h, use_causal_mask=True)]))
    h = L.LayerNormalization()(L.Add()([h, L.Dense(4)(L.Dense(6, "gelu")(h))]))
    return keras.Model(x, L.Dense(2, name="y")(L.GlobalAveragePooling1D()(h)))


def assert_trains_alike(keras, model, graphs, x):
    """Five steps in Keras, which is the slow part, and then in each graph, whose weights go back into the model."""
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=keras.backend.backend() == "jax")
    for _ in range(5):
        model.train_on_batch(x, TARGETS[: len(x)])
    expected = model.get_weights()
    for sd in graphs:
        fit(sd, 5, x)
        model.set_weights([np.zeros_like(each) for each in expected])
        sdjax.set_keras_weights(model, sd)
        for found, each in zip(model.get_weights(), expected, strict=True):
            close(found, each)


@pytest.mark.parametrize("build", [cnn, masked_bilstm, encoder])
def test_five_steps_end_at_the_weights_and_statistics_of_keras(keras, build, tmp_path):
    model, x = build(keras), IMAGES if build is cnn else TOKENS
    for path in (paths := [tmp_path / "m.keras", tmp_path / "m.h5"]):
        model.save(path)
    sd, *_ = graphs = list(map(sdjax.load, paths))
    if keras.backend.backend() == "jax":  # on any other, a live model goes through a .keras file
        graphs.append(sdjax.import_keras(model))
    expected, names = model.predict_on_batch(x), {id(named.variable): name for name, named in weights_of(model).items()}
    slopes = list(gradients(keras, model, x))
    for each in graphs:
        assert (each.inputs, each.outputs) == (["x"], ["y"])
        assert build is not cnn or each["features"].shape == (None, 12)
        close(each.output({"x": x})["y"], expected)
    found = sd.calculate_gradients({"x": x}, cotangents={"y": TARGETS[: len(x)]})
    for variable, gradient in zip(model.trainable_variables, slopes, strict=True):
        close(found[names[id(variable)]], gradient)
    assert_trains_alike(keras, model, graphs, x)

    result = model.predict_on_batch(x)
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    sd.save(tmp_path / "served", format="savedmodel")
    serve, again = served(tmp_path / "served"), sdjax.load(tmp_path / "served")
    for rows in (1, 3):
        close(session.run(["y"], {"x": x[:rows]})[0], result[:rows])
        close(serve(x=x[:rows])["y"], result[:rows])
    assert again.num_elements == sd.num_elements
    close(again.output({"x": x})["y"], result)
    with pytest.raises(sdjax.UnsupportedError, match="no gradient for it"):
        again.calculate_gradients({"x": x}, cotangents={"y": TARGETS[: len(x)]})


def test_layers_that_are_frozen_later_train_as_in_keras(keras):
    sd = sdjax.import_keras(model := cnn(keras))
    sd.freeze("base/*")
    model.get_layer("base").trainable = False
    assert_trains_alike(keras, model, [sd], IMAGES)


def gradients(keras, model, x):
    """Those of the inference outputs, weighted by the targets."""
    if keras.backend.backend() == "jax":
        import jax

        others, weights = (
            [v.value for v in each] for each in (model.non_trainable_variables, model.trainable_variables)
        )
        return jax.jit(jax.grad(lambda w: (model.stateless_call(w, others, x)[0] * TARGETS[: len(x)]).sum()))(weights)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        y = model(x)
    return map(tf.convert_to_tensor, tape.gradient(y, model.trainable_variables, tf.constant(TARGETS[: len(x)])))


@pytest.mark.parametrize("build", [cnn, masked_bilstm, encoder])
def test_what_keras_exports_runs_and_has_its_gradients(keras, build, tmp_path):
    """On JAX, that is an `XlaCallModule`."""
    model, x = build(keras), IMAGES if build is cnn else TOKENS
    model.export(str(tmp_path), verbose=False)
    sd = sdjax.load(tmp_path)
    (name,), result = sd.outputs, model.predict_on_batch(x)
    for rows in (1, 3):
        close(sd.output({"x": x[:rows]})[name], result[:rows])
    found = sd.calculate_gradients({"x": x}, cotangents={name: TARGETS[: len(x)]})
    assert len(found) == len(model.trainable_variables)
    for expected in map(np.asarray, gradients(keras, model, x)):  # the file has other names for them
        assert any(each.shape == expected.shape and np.allclose(each, expected, 1e-3, 2e-5) for each in found.values())


def test_the_same_on_the_jax_back_end(keras):
    if keras.backend.backend() == "jax":
        pytest.skip("this is that run")
    chosen = "five_steps or keras_exports or only_training"
    command = [sys.executable, "-m", "pytest", "-m", "tensorflow", "-k", chosen, __file__]
    run = subprocess.run(
        command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout[-3000:]


def bilstm(keras):
    L = keras.layers
    recurrent = L.Bidirectional(L.LSTM(3, return_sequences=True, dropout=0.2, recurrent_dropout=0.2))
    layers = [L.Embedding(8, 4, mask_zero=True), recurrent, L.GRU(2), L.Dense(2, name="y")]
    return keras.Sequential([keras.Input((None,), dtype="int32", name="x"), *layers])


def transformer(keras):
    L = keras.layers
    x = keras.Input((None,), dtype="int32", name="x")
    h = L.Embedding(8, 4, mask_zero=True)(x)
    h = L.LayerNormalization()(L.Add()([h, L.MultiHeadAttention(2, 3, dropout=0.1)(h, h, use_causal_mask=True)]))
    h = L.GlobalAveragePooling1D()(L.Dense(4, "gelu")(h))
    return keras.Model({"x": x}, {"y": L.Dense(2, "softmax")(h), "h": h})


@pytest.mark.parametrize("build", [bilstm, transformer])
def test_masked_sequences_of_any_length(keras, build):
    model = build(keras)
    sd = sdjax.load(sdjax.import_keras(model).as_flat_buffers())
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    for tokens in (TOKENS, TOKENS[:2, :3]):
        expected = model(tokens) if build is bilstm else model({"x": tokens})["y"]
        close(sd.output({"x": tokens})["y"], expected)
        close(session.run(["y"], {"x": tokens})[0], expected)
    assert not np.allclose(sd.output({"x": tokens}, training=True)["y"], expected)


def test_dropout_draws_anew_for_each_layer_and_run(keras):
    x = keras.Input((2000,), name="x")
    sd = sdjax.import_keras(keras.Model(x, [keras.layers.Dropout(0.25, name=name)(x) for name in "ab"]))
    feeds = {"x": np.ones((2, 2000), "float32")}
    close(sd.output(feeds)["a"], 1)
    first, second = (sd.output(feeds, training=True) for _ in range(2))
    close(np.unique(first["a"]), [0, 4 / 3])
    assert (first["a"] == 0).mean() == pytest.approx(0.25, abs=0.03)
    for other in (first["b"], second["a"]):
        assert (first["a"] != other).mean() == pytest.approx(0.375, abs=0.04)


def test_a_constraint_is_not_dropped_in_silence(keras):
    dense = keras.layers.Dense(2, kernel_constraint="non_neg", name="y")
    sd = sdjax.import_keras(keras.Sequential([keras.Input((6, 6, 2), name="x"), keras.layers.Flatten(), dense]))
    with pytest.raises(sdjax.UnsupportedError, match="y/kernel has a Keras constraint"):
        fit(sd, 1)


def test_a_lambda_layer_is_refused_in_a_file_of_either_kind(keras, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 2 * x)])
    for name in ("m.keras", "m.h5"):
        model.save(tmp_path / name)
        with pytest.raises(sdjax.UnsupportedError, match=r"'Lambda'.*import_keras"):
            sdjax.load(tmp_path / name)


@pytest.mark.parametrize("kind", ["link", "storage", "unwritten"])
def test_an_hdf5_file_cannot_name_another_file_or_ask_for_any_memory(kind, tmp_path):
    h5py, other = pytest.importorskip("h5py"), str(tmp_path / "other")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = "{}"
        if kind == "link":
            file["weights"] = h5py.ExternalLink(other, "/")
        else:
            file.create_dataset("weights", (2**40,), "f4", external=other if kind == "storage" else None)
    with pytest.raises(sdjax.ModelFileError, match="max_expansion" if kind == "unwritten" else "another file"):
        sdjax.load(tmp_path / "m.h5")


def test_a_config_cannot_ask_for_any_memory(keras, tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "large.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"units": 3', b'"units": 3000000000000'))
    with pytest.raises(sdjax.ModelFileError, match="max_expansion"):
        sdjax.load(tmp_path / "large.keras")


def test_augmentation_is_off_in_inference_and_image_sizes_stay_open(keras):
    L = keras.layers
    layers = [L.RandomFlip(), L.Conv2D(2, 3, 2, "same"), L.MaxPooling2D(padding="same", name="y")]
    model = keras.Sequential([keras.Input((None, None, 2), name="x"), *layers])
    sd = sdjax.import_keras(model)
    for images in (IMAGES[:, 1:, 3:], IMAGES):
        close(sd.output({"x": images})["y"], expected := model(images, training=False))
    assert not np.allclose(sd.output({"x": IMAGES}, training=True)["y"], expected, atol=1e-3)


def test_a_u_net_takes_any_multiple_of_its_stride(keras):
    L, x = keras.layers, keras.Input((None, None, 2), name="x")
    restored = L.Conv2DTranspose(2, 2, 2, "same")(L.MaxPooling2D()(x))
    sd = sdjax.import_keras(model := keras.Model(x, L.Concatenate()([x, restored])))
    close(sd(IMAGES[:, :4]), model(IMAGES[:, :4]))
    with pytest.raises(sdjax.ShapeError, match="axis_1_must_be_a_multiple_of_2"):
        sd(IMAGES[:, :5])


def test_time_distributed_over_any_length(keras):
    L = keras.layers
    layers = [L.Embedding(8, 4, mask_zero=True), L.TimeDistributed(L.Dense(2)), L.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    close(sdjax.import_keras(model)(TOKENS), model(TOKENS))


def test_inputs_go_by_their_keys_or_layers(keras):
    a, b = keras.Input((2,)), keras.Input((2,), name="other")
    difference, ones = keras.layers.Subtract()([a, b]), np.ones((1, 2), "float32")
    close(sdjax.import_keras(keras.Model({"z": a, "y": b}, difference))(z=3 * ones, y=ones), 2)
    model = keras.Model([a, b], difference)
    assert set(sdjax.import_keras(model).inputs) == {layer.name for layer in model.layers[:2]}


def test_one_frozen_weight_of_a_layer_stays_frozen(keras):
    model = keras.Sequential([keras.Input((2,)), dense := keras.layers.Dense(2, name="y")])
    dense.kernel.trainable = False
    assert list(sdjax.import_keras(model).as_function()[1]) == ["y/bias"]


def test_a_loss_that_only_training_adds(keras):
    if keras.backend.backend() != "jax":
        pytest.skip("a custom layer needs the JAX back end")

    class Penalised(keras.Layer):
        def call(self, x, training=False):
            if training:
                self.add_loss(keras.ops.sum(x))
            return x

    sd = sdjax.import_keras(keras.Sequential([keras.Input((2,), name="x"), Penalised()]))
    for training, expected in ((True, 3), (False, 0)):
        close(sd.output({"x": [[1, 2]]}, ["regularization_loss"], training=training)["regularization_loss"], expected)
