"""An Adam step in `fit`, with a `ScoreListener`, against a jitted, donating optax loop and against PyTorch.

Each trainer is a function from NumPy batches to their mean loss. To profile one:

    network = CASES["lenet"]
    train, batches = by_sdjax(network), network.batches()
"""

import contextlib
import functools
import io
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sdjax
from benchmarks.networks import NETWORKS as CASES
from benchmarks.tables import Table
from benchmarks.timing import Skip, race, require

UNGUARDED = "`check_finite=False`"


def by_sdjax(network, check_finite=None, **options):
    sd = network.build(**options)

    def train(batches):
        with contextlib.redirect_stdout(io.StringIO()):
            return sd.fit(batches, listeners=[sdjax.listeners.ScoreListener()], check_finite=check_finite).losses[0]

    return train


def by_hand(network):
    updater = optax.adam(network.rate)

    def loss(params, features, labels):
        return optax.softmax_cross_entropy_with_integer_labels(network.in_jax(params, *features), labels).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, features, labels):
        value, grads = jax.value_and_grad(loss)(params, features, labels)
        updates, state = updater.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.tree.map(jnp.array, network.weights())
    state = updater.init(params)

    def train(batches):
        nonlocal params, state
        losses = []
        for features, labels in batches:
            params, state, value = step(params, state, features, labels)
            losses.append(value)
        return np.mean([float(value) for value in losses])

    return train


def by_torch(network, compiled=False):
    require("torch")
    if compiled and not shutil.which("g++"):
        raise Skip("it needs g++")
    import torch

    torch.set_flush_denormal(True)  # as XLA does: Adam's moments of dead units would slow PyTorch down
    parameters, logits = network.in_torch(network.weights())
    optimizer = torch.optim.Adam([each for each in parameters if each.requires_grad], network.rate, fused=True)

    def loss(features, labels):
        return torch.nn.functional.cross_entropy(logits(*features), labels.long())

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)

    def train(batches):
        losses = []
        for features, labels in batches:
            optimizer.zero_grad()
            value = loss([torch.from_numpy(x) for x in features], torch.from_numpy(labels))
            value.backward()
            optimizer.step()
            losses.append(value.item())
        return np.mean(losses)

    return train


PEERS = {
    "Hand-written JAX": by_hand,
    "PyTorch": by_torch,
    "torch.compile": functools.partial(by_torch, compiled=True),
    UNGUARDED: functools.partial(by_sdjax, check_finite=False),
}
TRAINERS = {"sdjax": by_sdjax, **PEERS}


def check(trainers, batch):
    """From the same weights, all have the same loss, and steps on one batch change it alike."""
    losses = {name: np.array([train([batch]) for _ in range(4)]) for name, train in trainers.items()}
    ours = losses.pop("sdjax")
    assert ours[-1] < ours[0], f"the loss does not fall: {ours}"
    for name, theirs in losses.items():
        np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5, err_msg=name)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-3 * np.ptp(ours), err_msg=name)


def compare(table, network):
    trainers = table.enter(TRAINERS, network)
    batches = network.batches()
    check(trainers, batches[0])
    times = race({name: functools.partial(train, batches) for name, train in trainers.items()}, per=len(batches))
    table.race_row(network.label, times)


def main(names=CASES):
    with Table("Adam step in `fit`", "sdjax", *PEERS) as table:
        for name in names:
            with table.attempt(name):
                compare(table, CASES[name])
