"""Trains the Keras model of the TensorFlow notebook, and records what TensorFlow computes with it.

It needs TensorFlow: run it in the environment that `make test-tensorflow` sets up.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

FOLDER = Path(__file__).resolve().parent.parent / "notebooks" / "digit_reader"
TRAINED, RECORDED = 1400, 64

keras.utils.set_random_seed(0)
digits = load_digits()
images, labels = digits.images.astype(np.float32) / 16, digits.target
layers = [
    keras.Input((8, 8), name="image"),
    keras.layers.Conv1D(16, 3, padding="same", activation="relu", name="conv"),
    keras.layers.BatchNormalization(name="norm"),
    keras.layers.LSTM(24, name="lstm"),
    keras.layers.Dense(10, name="head"),
]
model = keras.Sequential(layers, name="reader")
model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(images[:TRAINED], labels[:TRAINED], epochs=30, verbose=0)

archive = keras.export.ExportArchive()
archive.track(model)
signature = [tf.TensorSpec((None, 8, 8), name="image")]
archive.add_endpoint("serve", lambda image: {"logits": model(image, training=False)}, input_signature=signature)
archive.write_out(FOLDER, verbose=False)
(FOLDER / "fingerprint.pb").unlink()

image = tf.constant(images[TRAINED : TRAINED + RECORDED])
with tf.GradientTape() as tape:
    tape.watch(image)
    logits = model(image, training=False)
    best = tf.reduce_max(logits, axis=1)
np.savez_compressed(FOLDER / "recorded.npz", logits=logits, gradient=tape.gradient(best, image))
