"""SavedModels of Keras's applications, against TensorFlow running the same signature. NumPy goes in and comes out."""

import functools
import os

import numpy as np

from benchmarks import models, runners
from benchmarks.runners import ERROR, UNOPTIMISED
from benchmarks.tables import Table
from benchmarks.timing import require

CASES = {"resnet50": "ResNet50", "mobilenetv2": "MobileNetV2"}


def pictures(count):
    return np.ascontiguousarray(models.images(count)["pixel_values"].transpose(0, 2, 3, 1))


def saved_model(name):
    """Its folder. The weights are seeded, with the statistics of a batch, so that the logits depend on the image."""
    if not (path := models.folder() / f"keras-{name}").exists():
        import keras

        keras.utils.set_random_seed(0)
        x = keras.Input((224, 224, 3), name="x")
        model = getattr(keras.applications, name)(weights=None, input_tensor=x, classifier_activation=None)
        for layer in model.layers:
            layer.momentum = 0.0
        model([pictures(4)], training=True)
        model.export(str(partial := path.with_suffix(".partial")), verbose=False)
        partial.replace(path)
    return str(path)


def by_tensorflow(path):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return lambda feeds: model.signatures["serving_default"](**feeds)["output_0"].numpy()


PEERS = {"TensorFlow": by_tensorflow, UNOPTIMISED: functools.partial(runners.by_sdjax, optimize=False)}


def main(names=CASES):
    require("tensorflow", "keras")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    tf.config.list_physical_devices()  # what it logs then comes before the table
    with Table(f"SavedModels of TensorFlow {tf.__version__}", "sdjax", *PEERS, ERROR) as table:
        for name in names:
            with table.attempt(name):
                loaded = table.enter({"sdjax": runners.by_sdjax, **PEERS}, saved_model(CASES[name]))
                runners.compare(table, f"{CASES[name]}, batch 1", loaded, {"x": pictures(1)}, 5e-4)
