"""An Adam step on an MLP: `fit` with a `ScoreListener`, against a hand-written, jitted, donating optax loop."""

import contextlib
import functools
import io
import itertools

import jax
import numpy as np
import optax

import sdjax
from benchmarks.timing import race, report

NETWORKS = [((64, 32, 10), 32, 200), ((784, 512, 256, 10), 128, 50)]  # layer sizes, batch size, steps


def build(sizes):
    sd = sdjax.SameDiff(seed=0)
    x, y = sd.placeholder("x", (None, sizes[0])), sd.placeholder("y", (None,), "int32")
    for layer, shape in enumerate(itertools.pairwise(sizes)):
        x = sd.nn.relu(x) if layer else x
        x = x @ sd.var(f"w{layer}", shape=shape, init="xavier") + sd.var(f"b{layer}", shape=shape[1:])
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(x, y).mean())
    sd.training_config = sdjax.TrainingConfig(optax.adam(1e-3), features=["x"], labels=["y"])
    return sd


class ByHand:
    def __init__(self, params):
        updater = optax.adam(1e-3)

        def loss(params, x, y):
            for layer in range(len(params) // 2):
                x = jax.nn.relu(x) if layer else x
                x = x @ params[f"w{layer}"] + params[f"b{layer}"]
            return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, x, y):
            value, grads = jax.value_and_grad(loss)(params, x, y)
            updates, state = updater.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        self.step, self.params, self.state = step, params, updater.init(params)

    def epoch(self, batches):
        losses = []
        for x, y in batches:
            self.params, self.state, value = self.step(self.params, self.state, x, y)
            losses.append(value)
        return np.mean([float(value) for value in losses])


def fit(sd, batches, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return sd.fit(batches, listeners=[sdjax.listeners.ScoreListener()], **options).losses[0]


def main():
    rng = np.random.default_rng(0)
    for sizes, batch, steps in NETWORKS:
        batches = [
            (rng.normal(size=(batch, sizes[0])).astype(np.float32), rng.integers(0, 10, batch, np.int32))
            for _ in range(steps)
        ]
        sd = build(sizes)
        contestants = {
            "sdjax": lambda sd=sd, batches=batches: fit(sd, batches),
            "with check_finite": functools.partial(fit, sd.dup(), batches, check_finite=True),
            "hand-written optax": functools.partial(ByHand(sd.as_function()[1]).epoch, batches),
        }
        *ours, theirs = (run() for run in contestants.values())
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
        report(f"Step of {'-'.join(map(str, sizes))} at {batch}", race(contestants), per=steps)
