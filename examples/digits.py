"""Build a classifier, train it on scikit-learn's handwritten digits, and test it on some that it never saw."""

import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sdjax


def build() -> sdjax.SameDiff:
    sd = sdjax.SameDiff(seed=0)
    x = sd.placeholder("x", (None, 64))
    y = sd.placeholder("y", (None,), dtype="int32")
    with sd.name_scope("hidden"):
        hidden = sd.nn.relu(x @ sd.var("w", shape=(64, 128), init="relu") + sd.var("b", shape=(128,)))
    with sd.name_scope("head"):
        logits = hidden @ sd.var("w", shape=(128, 10), init="xavier") + sd.var("b", shape=(10,))
    logits.argmax(axis=-1, name="digit")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits=logits, labels=y).mean(name="loss"))
    sd.training_config = sdjax.TrainingConfig(updater=optax.adam(3e-3), features=["x"], labels=["y"])
    return sd


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(pixels / 16, digits, test_size=0.25, random_state=0, stratify=digits)
    batches = [(x[start : start + 32], y[start : start + 32]) for start in range(0, len(x), 32)]

    sd = build()
    print(sd.summary(), end="\n\n")
    history = sd.fit(batches, epochs=40)
    print(f"Training loss: {history.losses[0]:.3f} in the first epoch, {history.losses[-1]:.3f} in the last")
    accuracy = np.mean(sd["digit"].eval({"x": test_x}) == test_y)
    print(f"Held-out accuracy: {accuracy:.2%} of {len(test_y)} digits")


if __name__ == "__main__":
    main()
