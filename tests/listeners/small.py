"""A softmax classifier for the built-in listeners' tests, and its training written out in NumPy."""

import numpy as np
from scipy import special

import sdjax

_rng = np.random.default_rng(0)
W = _rng.normal(size=(4, 3)).astype(np.float32)
BATCHES = [(_rng.normal(size=(8, 4)).astype(np.float32), _rng.integers(3, size=8).astype(np.int32)) for _ in range(6)]
FEEDS = dict(zip("xy", BATCHES[0], strict=True))
FORWARD = ["layer/logits", "each", "loss"]


def classifier(updater=None, weight="w", **config):
    sd = sdjax.SameDiff()
    x, y = sd.placeholder("x", (None, 4)), sd.placeholder("y", (None,), "int32")
    logits = (x @ sd.var(weight, W)).rename("layer/logits")
    sd.nn.softmax(logits, name="probs")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits=logits, labels=y, name="each").mean(name="loss"))
    sd.training_config = sdjax.TrainingConfig(updater or sdjax.train.Sgd(0.1), features="x", labels="y", **config)
    return sd


def forward(w, x, y):
    """The loss, the probabilities and the gradient."""
    p = special.softmax(x @ w.astype(np.float64), axis=1)
    return -np.log(p[np.arange(len(y)), y]).mean(), p, x.T @ (p - np.eye(3)[y]) / len(y)


def steps(epochs=1, rate=lambda i: 0.1):
    """For each step: the weights before it, and what `forward` gives."""
    w, found = W, []
    for i, batch in enumerate(BATCHES * epochs):
        found.append((w, *forward(w, *batch)))
        w = w - rate(i) * found[-1][-1]
    return found, w
