"""Keras models, as TensorFlow's converter writes them, against LiteRT."""

import jax
import numpy as np
import optax
import pytest
from jax import lax

import sdjax
from sdjax.formats.limits import Budget
from sdjax.importers.tflite.translation import SCHEMA
from tests.importers.tflite.oracle import assert_same, both, interpreter
from tests.transforms.test_open_batch import assert_trains_saves_and_exports

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]


def cnn(keras):
    layers, image = keras.layers, keras.Input((24, 24, 3))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(image)))
    h = layers.DepthwiseConv2D(5, padding="same", activation="swish")(layers.Conv2D(96, 1)(x))
    gate = layers.Conv2D(96, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(h))
    x = layers.Conv2DTranspose(8, 3, 2, "same", activation="relu")(x + layers.Conv2D(16, 1)(h * gate))
    return keras.Model(image, layers.Dense(10)(layers.Flatten()(layers.MaxPooling2D(4)(x))))


def transformer(keras):
    layers, tokens = keras.layers, keras.Input((7, 32))
    x = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 16)(tokens, tokens))
    return keras.Model(tokens, x + layers.Dense(32)(layers.Dense(64, activation="gelu")(x)))


def lstm(keras):
    steps = keras.Input((6, 40), batch_size=2)
    return keras.Model(steps, keras.layers.Dense(3)(keras.layers.Bidirectional(keras.layers.LSTM(32))(steps)))


def unrolled_lstm(keras):
    steps = keras.Input((3, 40), batch_size=2)
    return keras.Model(steps, keras.layers.LSTM(32, unroll=True)(steps))


def mobilenet(keras):
    return keras.applications.MobileNetV2((64, 64, 3), weights=None, classes=10, classifier_activation=None)


def efficientnet(keras):
    options = {"weights": None, "input_shape": (64, 64, 3), "classes": 10, "classifier_activation": None}
    return keras.applications.EfficientNetB0(**options)


def converter(make, batch=None):
    """A function from a form to a file, and a batch of inputs."""
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    model = make(keras)
    x = np.random.default_rng(0).normal(size=(model.input.shape[0] or 8, *model.input.shape[1:])).astype("f4")
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)  # without statistics, the activations of a deep untrained model vanish
    function = tf.function(lambda x: model(x)).get_concrete_function(
        tf.TensorSpec((batch or model.input.shape[0], *x.shape[1:]))
    )
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)

    def convert(form):
        lite = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
        lite.optimizations = [] if form == "float32" else [tf.lite.Optimize.DEFAULT]
        lite.target_spec.supported_types = [tf.float16] if form == "float16" else []
        lite.representative_dataset = (lambda: [[x[:batch]]]) if form == "integer" else None
        return lite.convert()

    return convert, x[:2]


def assert_each_op_within_one_code(data, x):
    """Each op becomes a model of its own, which is fed what LiteRT gave that op."""
    lite = interpreter(data, [x], experimental_preserve_all_tensors=True)
    model = SCHEMA.decode(data, Budget(None, ""))
    (main,), buffers = model["subgraphs"], [each if len(each["data"]) else {} for each in model["buffers"]]
    for node in main["operators"]:
        used = list(dict.fromkeys(i for i in (*node["inputs"], *node["outputs"]) if i >= 0))
        tensors = [main["tensors"][i] | {"buffer": n + 1, "name": f"t{n}"} for n, i in enumerate(used)]
        own = [{}, *(buffers[main["tensors"][i]["buffer"]] for i in used)]
        ends = {side: [used.index(i) if i >= 0 else i for i in node[side]] for side in ("inputs", "outputs")}
        fed = [n for n in dict.fromkeys(ends["inputs"]) if n >= 0 and not own[n + 1]]
        alone = {"tensors": tensors, "inputs": fed, "outputs": ends["outputs"], "operators": [node | ends]}
        single = SCHEMA.encode(model | {"subgraphs": [alone], "buffers": own, "signature_defs": []})
        assert_same(single, [lite.get_tensor(used[n]) for n in fed])


def with_float_weights(data):
    """A dynamic-range model with its weights multiplied out, so that LiteRT rounds nothing."""
    model = SCHEMA.decode(data, Budget(None, ""))
    buffers = model["buffers"] = [each if len(each["data"]) else {} for each in model["buffers"]]
    for each in (each for graph in model["subgraphs"] for each in graph["tensors"] if each["type"] == "INT8"):
        codes, given = buffers[each["buffer"]]["data"].view("i1").reshape(each["shape"]), each["quantization"]
        others = [axis for axis in range(codes.ndim) if axis != given["quantized_dimension"]]
        buffers.append({"data": (codes * np.expand_dims(np.float32(given["scale"]), others)).ravel().view("u1")})
        each.update(type="FLOAT32", quantization=None, buffer=len(buffers) - 1)
    return SCHEMA.encode(model)


def error(data, x, **options):
    """Relative to the size of LiteRT's result."""
    ((found, details),) = both(data, [x], **options)
    return np.linalg.norm(found - details["value"]) / np.linalg.norm(details["value"])


LARGE = [pytest.param(make, marks=pytest.mark.full) for make in (mobilenet, efficientnet)]


@pytest.mark.parametrize("make", [cnn, transformer, lstm, unrolled_lstm, *LARGE])
def test_converted(make):
    convert, x = converter(make)
    assert error(convert("float32"), x) < 1e-3
    assert error(convert("float16"), x) < 1e-3
    dynamic = convert("dynamic")
    assert error(dynamic, x, reference=with_float_weights(dynamic)) < 1e-3
    if make not in (mobilenet, efficientnet):  # which, untrained, amplify LiteRT's rounding of each layer's input
        assert error(dynamic, x) < 0.03
    if make is not lstm:  # the converter cannot calibrate its loops
        assert_each_op_within_one_code(convert("integer"), x)


def test_an_integer_model_is_dequantised_and_tuned():
    convert, x = converter(cnn)
    data = convert("integer")
    assert error(data, x, dequantize=True) < 0.05
    sd = sdjax.load(data, dequantize=True)
    target = np.eye(10, dtype="f4")[:2] * 5  # far outside the range that the last layer was calibrated to
    ((sd["Identity"] - sd.placeholder("target", (None, 10))) ** 2).mean().mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.adam(3e-3), features="x", labels="target")
    sd.fit([(x, target)], epochs=150)
    np.testing.assert_allclose(sd["Identity"].eval({"x": x}), target, atol=0.2)


def test_the_fused_integer_lstm():
    import tensorflow as tf
    import tf_keras  # whose LSTM the converter fuses

    tf_keras.utils.set_random_seed(0)
    x, steps = np.random.default_rng(0).normal(size=(2, 20, 8)).astype("f4"), tf_keras.Input((20, 8), 2, name="x")
    model = tf_keras.Model(steps, tf_keras.layers.LSTM(16, return_sequences=True)(steps))
    lite = tf.lite.TFLiteConverter.from_keras_model(model)
    lite.optimizations, lite.representative_dataset = [tf.lite.Optimize.DEFAULT], lambda: [[x]]
    lite.inference_input_type = lite.inference_output_type = tf.int8
    lite.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    data = lite.convert()
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in {node.origin.op for node in sdjax.load(data)._graph.nodes}
    scale, zero = interpreter(data, [x.astype("i1")]).get_input_details()[0]["quantization"]
    assert_same(data, [np.clip(np.rint(x / scale + zero), -128, 127).astype("i1")])
    (found,) = sdjax.load(data, dequantize=True).output({"x": x}).values()
    np.testing.assert_allclose(found, model(x), atol=0.03)


def test_variables_keep_their_values_between_calls(tmp_path):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    module = tf.Module()
    module.history = tf.Variable(np.float32([[1, 2, 3]]))

    @tf.function(input_signature=[tf.TensorSpec((1, 1), name="x")])
    def step(x):
        before = tf.reduce_sum(module.history)
        module.history.assign(tf.concat([module.history[:, 1:], x], 1))
        return {"y": module.history * before}

    tf.saved_model.save(module, tmp_path, signatures=step)
    data = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    lite, sd = Interpreter(model_content=data).get_signature_runner(), sdjax.load(data)
    for x in np.float32([5, -1, 7]).reshape(3, 1, 1):
        np.testing.assert_allclose(sd.output({"x": x})["y"], lite(x=x)["y"])
        sd = sdjax.load(sd.as_flat_buffers())
    assert not any(each.trainable for each in sd.weights())


def converted_function(function, shape, flex=False):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(tf.TensorSpec(shape))
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    lite = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    if flex:
        lite.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        lite._experimental_lower_tensor_list_ops = False
    return lite.convert()


@pytest.mark.parametrize(
    ("op", "function", "runs_in_litert"),
    [
        ("REDUCE_WINDOW", lambda x: lax.cummax(x, 0) + lax.cumprod(x, 1, reverse=True), True),
        ("REDUCE_WINDOW", lambda x: lax.reduce_window(x, np.inf, lax.min, (2, 2), (1, 2), ((1, 0), (0, 1))), True),
        ("SCATTER", lambda x: x.at[np.arange(4), x.argmax(1)].set(7.0).at[:, 2].set(1.0), True),
        ("SCATTER", lambda x: x.at[x.argmax(1) % 4].add(x).at[np.arange(4), x.argmin(1)].max(0.5), False),
        ("CASE", lambda x: lax.map(lambda row: lax.switch(row.argmax(), [lax.sin, lax.cos, lax.abs], row), x), False),
    ],
)
def test_stablehlo_ops_from_jax(op, function, runs_in_litert):
    from jax.experimental import jax2tf

    data = converted_function(jax2tf.convert(function, with_gradient=False), (4, 5))
    assert f"STABLEHLO_{op}" in {node.origin.op for node in sdjax.load(data)._graph.nodes}
    x = np.random.default_rng(0).normal(size=(4, 5)).astype("f4")
    np.testing.assert_allclose(sdjax.load(data)(x), jax.jit(function)(x), atol=1e-6)
    if runs_in_litert:
        assert_same(data, [x])


def test_flex_ops_give_tensorflow_s_results_and_gradients():
    """LiteRT cannot run these. Recurrent layers with an open batch need them."""
    import keras
    import tensorflow as tf

    layers = keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True)), keras.layers.GRU(3)
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.set_weights([each + 0.1 for each in model.get_weights()])  # the converter would drop a bias of zeros
    sd = sdjax.load(converted_function(lambda x: tf.math.erf(model(x)), (None, None, 4), flex=True))
    assert {"FlexErf", "FlexTensorListStack"} <= {node.origin.op for node in sd._graph.nodes}
    assert sum(each.trainable for each in sd.weights()) >= len(model.weights)
    sd["Identity"].sum().mark_as_loss()
    for shape in ((2, 5, 4), (3, 2, 4)):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.random.stateless_normal(shape, (0, 1)))
            y = tf.math.erf(model(x))
        np.testing.assert_allclose(sd["Identity"].eval({"x": x.numpy()}), y, atol=1e-5)
    np.testing.assert_allclose(sd.calculate_gradients({"x": x.numpy()}, "x")["x"], tape.gradient(y, x), atol=1e-5)


def sequence_lstm(keras):
    steps = keras.Input((6, 8))
    return keras.Model(steps, keras.layers.Dense(3)(keras.layers.LSTM(5, return_sequences=True)(steps)))


def test_the_batch_of_stacked_masked_layers_is_opened():
    import keras

    layers = keras.layers.Masking(), keras.layers.GRU(3, return_sequences=True), keras.layers.SimpleRNN(2)
    model, x = keras.Sequential([keras.Input((4, 3), 1), *layers]), np.random.default_rng(0).random((3, 4, 3), "f4")
    x[1, 2:] = 0
    sd = sdjax.load(converted_function(model, (1, 4, 3)), shapes={"x": (None, 4, 3)})
    np.testing.assert_allclose(sd(x), np.concatenate([model(row[None]) for row in x]), atol=1e-5)


@pytest.mark.parametrize(("make", "form"), [(cnn, "integer"), (transformer, "float32"), (sequence_lstm, "float32")])
def test_a_fixed_batch_is_opened(make, form):
    convert, x = converter(make, batch=1)
    sd = sdjax.load(data := convert(form), shapes={"x": (None, *x.shape[1:])})
    expected = np.concatenate([both(data, [row[None]])[0][0] for row in x])
    np.testing.assert_allclose(sd.output({"x": x})["Identity"], expected, atol=1e-5, strict=True)
    assert sum(node.op == "scan" for node in sd._graph.nodes) == (make is sequence_lstm)
    if form == "float32":
        assert_trains_saves_and_exports(sd, {"x": x})


@pytest.mark.parametrize("make", [cnn, sequence_lstm])
def test_a_saved_model_s_fixed_batch_is_opened(make, tmp_path):
    import keras
    import tensorflow as tf

    model = make(keras)
    x = np.random.default_rng(0).normal(size=(3, *model.input.shape[1:])).astype("f4")
    model.export(str(tmp_path), input_signature=[tf.TensorSpec((1, *x.shape[1:]), name="x")], verbose=False)
    sd = sdjax.load(tmp_path, shapes={"x": (None, *x.shape[1:])})
    np.testing.assert_allclose(sd(x), model(x), atol=1e-5)
    assert sum(node.op == "scan" for node in sd._graph.nodes) == (make is sequence_lstm)
    if make is cnn:  # whose batch norm is written as arithmetic
        assert len(sd.train_batch_norms(decay=0.99)) == 1
        np.testing.assert_allclose(sd(x), model(x), atol=1e-5)
        np.testing.assert_allclose(sd.output({"x": x}, training=True)["output_0"], model(x, training=True), atol=1e-4)
        np.testing.assert_allclose(sd(x), model(x), atol=1e-5)
