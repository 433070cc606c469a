"""SavedModels that TensorFlow and Keras write here and now, against what TensorFlow makes of them."""

import numpy as np
import onnxruntime
import optax
import pytest

import sdjax
from tests.importers.tensorflow.oracle import (
    assert_same,
    compare_saved,
    keras,
    normal,
    spec_of,
    text,
    tf,
    tf_keras,
    whole,
)

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]

SENTENCES = text("The cat sat; on the MAT.", "", "a dog, and a cat!", "ünknown words here")
WORDS = text("cat", "dog", "bird", "", "emu", "yak").reshape(6, 1)


def recurrent(L, x):
    masked = L.Masking()(x)
    return [
        *L.LSTM(3, return_sequences=True, return_state=True)(masked),
        L.GRU(3, go_backwards=True, reset_after=False)(masked),
        L.Bidirectional(L.SimpleRNN(2, return_sequences=True))(masked),
        L.RNN([L.GRUCell(2), L.LSTMCell(3)])(x),
        L.TimeDistributed(L.Dense(2))(x),
    ]


def sequences(L, x):
    return [
        L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        L.Attention(use_scale=True)([x, x]),
        L.AdditiveAttention()([x, x]),
        L.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d")(x),
        L.Conv1D(4, 2, padding="causal", dilation_rate=2, groups=2)(x),
        L.SeparableConv1D(3, 2, strides=2)(x),
        L.DepthwiseConv1D(2, depth_multiplier=2)(x),
        L.Conv1DTranspose(2, 3, strides=2, padding="same")(x),
        L.GlobalAveragePooling1D()(L.Masking()(x)),
        L.Cropping1D(1)(L.UpSampling1D(2)(L.ZeroPadding1D(1)(L.MaxPooling1D(2, padding="same")(x)))),
        L.Dot(2, normalize=True)([x, L.LayerNormalization()(x)]),
        L.Softmax(1)(L.UnitNormalization()(L.PReLU(shared_axes=[1])(x))),
    ]


def images(L, x):
    return [
        L.BatchNormalization()(L.Conv2D(4, 3, groups=2, padding="same")(x)),
        L.SeparableConv2D(3, 2, dilation_rate=2)(x),
        L.Conv2DTranspose(2, 3, strides=2)(x),
        L.GroupNormalization(2)(x),
        L.LayerNormalization([1, 2, 3])(L.Resizing(5, 4, crop_to_aspect_ratio=True)(x)),
        L.CenterCrop(3, 3)(L.Rescaling(0.5, 1)(L.Normalization(mean=normal(4), variance=normal(4) ** 2)(x))),
        *(L.UpSampling2D(2, interpolation=how)(x) for how in ("nearest", "bilinear", "bicubic", "lanczos3")),
        L.GlobalMaxPooling2D()(L.AveragePooling2D(3, 2, "same")(x)),
        L.ReLU(2.0, 0.1, 0.3)(L.Dropout(0.5)(L.GaussianNoise(1.0)(L.Permute((2, 1, 3))(x)))),
    ]


def augmentations(L, x):
    """Keras 3 exports these switched on, with their seeds as variables."""
    return [L.RandomFlip()(L.RandomRotation(0.1)(x))]


def volumes(L, x):
    return [
        L.MaxPooling3D(2, padding="same")(L.BatchNormalization()(L.Conv3D(2, 2)(x))),
        L.AveragePooling3D(2)(L.Conv3DTranspose(2, 2, strides=2)(x)),
        L.ConvLSTM2D(2, 2, padding="same", return_sequences=True)(x),
        L.UpSampling3D()(x),
    ]


def tokens(L, x):
    return [
        L.LSTM(2)(L.Embedding(6, 3, mask_zero=True)(x)),
        *(L.CategoryEncoding(6, mode)(x) for mode in ("multi_hot", "count")),
        L.IntegerLookup(vocabulary=[4, 1, 9], num_oov_indices=2)(x),
        L.IntegerLookup(vocabulary=[4, 1, 9], invert=True)(x),
        L.Hashing(7)(x),
        L.HashedCrossing(11)((x[:, :1], x[:, 1:2])),
        L.Discretization([1.0, 2.5])(x),
    ]


def sentences(L, x):
    layers = [
        L.TextVectorization(),
        L.TextVectorization(output_sequence_length=4, ngrams=2),
        L.TextVectorization(output_mode="tf_idf"),
        L.TextVectorization(output_mode="multi_hot", split="character"),
    ]
    for layer in layers:
        layer.adapt(SENTENCES[:3].astype(str))
    return [layer(x) for layer in layers]


def words(L, x):
    lookup = L.StringLookup(vocabulary=["dog", "cat"], num_oov_indices=3)
    back = L.StringLookup(vocabulary=["dog", "cat"], num_oov_indices=3, invert=True)
    one_hot = L.StringLookup(vocabulary=["bird", "cat"], output_mode="one_hot")
    return [lookup(x), back(lookup(x)), one_hot(x), L.Hashing(5, salt=[1, 2])(x)]


def padded(*shape):
    x = normal(*shape)
    x[0, -2:] = 0
    return x


LAYERS = {
    recurrent: ((None, 4), padded(2, 5, 4), padded(3, 3, 4)),
    sequences: ((None, 4), padded(2, 5, 4), padded(1, 7, 4)),
    images: ((7, 6, 4), normal(2, 7, 6, 4)),
    augmentations: ((7, 6, 4), normal(2, 7, 6, 4), normal(3, 7, 6, 4)),
    volumes: ((3, 4, 4, 2), normal(2, 3, 4, 4, 2)),
    tokens: ((4,), whole(3, 4, high=6, dtype=np.int64), whole(1, 4, high=6, dtype=np.int64)),
    sentences: ((1,), SENTENCES[:, None], SENTENCES[2:, None]),
    words: ((1,), WORDS),
}


def export(model, folder, library=keras):
    """Save a model whose every weight is random, as those of a trained one are."""
    for seed, weight in enumerate([] if model.inputs[0].dtype == "string" else model.weights):
        if "float" in str(weight.dtype) and not any(word in weight.name for word in ("kernel", "count", "idf")):
            noise = 0.1 * normal(*weight.shape, seed=seed)
            weight.assign(weight.numpy() + (np.abs(noise) if "variance" in weight.name else noise))
    model.export(str(folder), verbose=False) if library is keras else model.save(str(folder))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("layers", LAYERS)
def test_layers(layers, library, tmp_path):
    shape, *arrays = LAYERS[layers]
    library.utils.set_random_seed(0)
    x = library.Input(shape, name="x", dtype="string" if arrays[0].dtype == object else arrays[0].dtype.name)
    export(library.Model(x, layers(library.layers, x)), tmp_path, library)
    # TensorFlow's gradient of a warp is the inverse warp, which is only near the true one.
    compare_saved(tmp_path, *({"x": array} for array in arrays), gradient=layers is not augmentations)


def traced_in_training(layers, folder):
    model = keras.Sequential([keras.Input((6, 6, 3)), *layers])
    call, specs = lambda x: {"y": model(x, training=True)}, [tf.TensorSpec([None, 6, 6, 3], name="x")]
    (archive := keras.export.ExportArchive()).track(model)
    archive.add_endpoint("serve", call, specs)
    archive.write_out(str(folder), verbose=False)
    return model, sdjax.load(folder)


def test_random_layers_with_default_names_are_off_in_inference(tmp_path):
    L, x = keras.layers, np.abs(normal(4, 6, 6, 3))
    layers = [L.RandomFlip(), L.RandomRotation(0.2), L.RandomContrast(0.5), L.Conv2D(5, 2)]
    model, sd = traced_in_training([*layers, L.GaussianNoise(1.0), L.Flatten(), L.GaussianDropout(0.3)], tmp_path)
    assert_same(sd.output({"x": x}, training=False)["y"], expected := model(x, training=False).numpy())
    assert not np.allclose(sd.output({"x": x})["y"], expected, atol=0.1)


def always_on(library, name, draw):
    return type(name, (library.layers.Layer,), {"call": lambda _, x: x + draw(tf.shape(x))})()


UNKNOWN = {
    "cut": lambda: keras.layers.RandomCrop(3, 4, name="cut"),
    "mirror": lambda: keras.layers.RandomFlip(name="mirror"),
    "jitter": lambda: always_on(keras, "Jitter", tf.random.normal),
    "random_invert": lambda: always_on(keras, "RandomInvert", tf.random.uniform),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_random_layer_that_may_be_on_or_off_has_no_inference_mode(name, tmp_path):
    (model, sd), x = traced_in_training([UNKNOWN[name]()], tmp_path), normal(2, 6, 6, 3)
    assert sd.output({"x": x})["y"].shape == model(x).shape
    with pytest.raises(sdjax.UnsupportedError, match=rf"what the random layer '.*/{name}.*' gives in inference"):
        sd.output({"x": x}, training=False)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_layer_that_draws_in_keras_own_signature_does_so_in_inference(library, tmp_path):
    noise, shift = always_on(library, "GaussianNoise", tf.random.normal), always_on(library, "Shift", tf.random.uniform)
    x = library.Input((6, 6, 3), name="x")
    export(library.Model(x, shift(noise(library.layers.RandomBrightness(0.9)(x)))), tmp_path, library)
    (y,) = sdjax.load(tmp_path).output({"x": np.zeros((40, 6, 6, 3), "float32")}, training=False).values()
    assert (y.mean(), y.var()) == pytest.approx((0.5, 1 + 1 / 12), abs=0.1)


def test_a_layer_that_samples_by_design_does_so_in_inference(tmp_path):
    class Sampling(keras.layers.Layer):
        def call(self, x):
            return x[..., :1] + tf.exp(x[..., 1:]) * tf.random.normal(tf.shape(x[..., 1:]))

    _, sd = traced_in_training([Sampling()], tmp_path)
    assert sd.output({"x": np.zeros((9, 6, 6, 3), "float32")}, training=False)["y"].std() == pytest.approx(1, abs=0.1)


def application(name, folder):
    keras.utils.set_random_seed(0)
    x = keras.Input((64, 64, 3), name="x")
    model = getattr(keras.applications, name)(weights=None, input_tensor=x, classes=5, classifier_activation=None)
    # With the statistics of a batch, the signal neither dies nor explodes, so that the logits depend on the image.
    for layer in model.layers:
        layer.momentum = 0.0
    model(pictures(8), training=True)
    model.export(str(folder), verbose=False)


def pictures(count):
    return 128 + 50 * normal(count, 64, 64, 3)


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_application(name, tmp_path):
    application(name, tmp_path)
    sd = compare_saved(tmp_path, {"x": pictures(2)}, gradient=False, tolerance=2e-4)
    assert np.ptp(sd.output({"x": pictures(2)})["output_0"], axis=0).max() > 0.01


def test_an_application_is_fine_tuned_and_exported_to_onnx(tmp_path):
    application("MobileNetV2", tmp_path / "model")
    sd, x, y = sdjax.load(tmp_path / "model"), pictures(8), whole(8)
    before = sd.output({"x": x})["output_0"]
    labels = sd.placeholder("y", (None,), "int32")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(sd["output_0"], labels).mean(name="loss"))
    sd.training_config = sdjax.TrainingConfig(updater=optax.adam(1e-5), features=["x"], labels=["y"])
    losses = sd.fit([(x, y)], epochs=4).losses
    after = sd.output({"x": x}, ["output_0"])["output_0"]
    assert losses[-1] < losses[0] and np.abs(after - before).max() > 0.05
    sd.save(tmp_path / "tuned.onnx", outputs=["output_0"])
    (exported,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(["output_0"], {"x": x})
    assert_same(exported, after, 5e-4)


def save(module, function, folder, **arrays):
    specs = {name: spec_of(array, name) for name, array in arrays.items()}
    tf.saved_model.save(module, str(folder), tf.function(function).get_concrete_function(**specs))


def test_variables_are_updated_in_branches_and_loops(tmp_path):
    module = tf.Module()
    module.total, module.rows = tf.Variable(tf.zeros(4), trainable=False), tf.Variable(normal(3, 4), trainable=False)
    module.count, module.w = tf.Variable(0), tf.Variable(normal(4))

    def step(x):
        before = module.total + 0
        for row in x:
            module.total.assign_add(row * module.w)
            if row[0] > 0:
                module.count.assign_add(1)
                module.rows.scatter_nd_add([[1]], [module.total])
        module.rows[2, ::2].assign(x[0, :2])
        return {
            "before": before,
            "total": module.total + 0,
            "count": module.count + 0,
            "rows": tf.gather(module.rows, [2, 1]),
        }

    save(module, step, tmp_path, x=normal(3, 4))
    sd = compare_saved(tmp_path, {"x": normal(5, 4)}, {"x": normal(2, 4)}, {"x": normal(4, 4)}, gradient=False)
    assert sd.num_elements == 4


def test_tables_are_filled_from_tensors_assets_and_checkpoints(tmp_path):
    (tmp_path / "words.txt").write_text("cat\t5\r\ndog\t7\r\n")
    module, lookup = tf.Module(), tf.lookup
    module.file = lookup.StaticVocabularyTable(
        lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, 0, tf.int64, -1), 3
    )
    module.numbers = lookup.StaticHashTable(lookup.KeyValueTensorInitializer(np.int64([3, 1]), [0.5, 2.0]), -1.0)
    module.mutable = lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.mutable.insert(["emu"], np.int64([8]))

    def find(x):
        return {"a": module.file[x], "b": module.numbers[module.file[x]], "c": module.mutable.lookup(x)}

    save(module, find, tmp_path / "model", x=WORDS)
    compare_saved(tmp_path / "model", {"x": WORDS})


def test_a_reloaded_model_that_is_saved_again(tmp_path):
    x = keras.Input((4,), name="x")
    export(keras.Model(x, keras.layers.Dense(2)(keras.layers.BatchNormalization()(x))), tmp_path / "inner")
    module = tf.Module()
    module.inner = tf.saved_model.load(str(tmp_path / "inner"))
    save(module, lambda x: {"y": tf.nn.silu(module.inner.serve(x))}, tmp_path / "outer", x=normal(2, 4))
    assert compare_saved(tmp_path / "outer", {"x": normal(3, 4)}).num_elements == 18


@pytest.mark.parametrize("resource", [False, True])
def test_tensorflow_1_with_partitions_shards_and_a_dynamic_rnn(resource, tmp_path):
    v1, feeds = tf.compat.v1, {"ids": whole(3, 5, high=200), "lengths": np.int32([2, 4, 1])}
    v1.disable_control_flow_v2()
    try:
        with v1.Graph().as_default(), v1.Session() as session, v1.variable_scope("", use_resource=resource):
            ids, lengths = v1.placeholder(tf.int32, [None, None], "ids"), v1.placeholder(tf.int32, [None], "lengths")
            table = v1.get_variable("table", [200, 3], partitioner=v1.fixed_size_partitioner(3))
            w, calls = v1.get_variable("w", [3, 3]), v1.get_variable("calls", initializer=0.0, trainable=False)
            x = tf.nn.embedding_lookup(table, ids)
            step = lambda t, h: (t + 1, tf.where((t < lengths)[:, None], tf.tanh(x[:, t] + h @ w), h))  # noqa: E731
            h = v1.while_loop(lambda t, _: (t < tf.shape(ids)[1]) & (t < tf.reduce_max(lengths)), step, (0, x[:, 0]))[1]
            with tf.control_dependencies([v1.assign_add(calls, 1.0)]):
                y = tf.identity(h * calls.read_value(), "y")
            v1.train.AdamOptimizer().minimize(tf.reduce_sum(h))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / "model"), {"ids": ids, "lengths": lengths}, {"y": y})
            v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
            want = [session.run(y, {ids: feeds["ids"], lengths: feeds["lengths"]}) for _ in range(2)]
    finally:
        v1.enable_control_flow_v2()
    for sd in (sdjax.load(tmp_path / "model"), sdjax.load(tmp_path / "model.ckpt.meta", outputs="y")):
        assert sd.num_elements == 609
        for each in want:
            assert_same(sd.output(feeds)["y"], each)
