"""A jitted, donating update of an MLP's weights: Java's updaters against optax's nearest."""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax

from benchmarks.tables import Table
from benchmarks.timing import race
from sdjax import train

SIZES, STEPS = (784, 512, 256, 10), 20
PAIRS = [
    (train.Adam(1e-3), optax.adam(1e-3)),
    (train.Nesterovs(1e-3), optax.sgd(1e-3, 0.9, nesterov=True)),
    (train.RmsProp(1e-3), optax.rmsprop(1e-3)),
]


def stepping(updater):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(carried, grads):
        updates, state = updater.update(grads, carried[1], carried[0])
        return optax.apply_updates(carried[0], updates), state

    grads = [jnp.full(shape, 0.01) for shape in itertools.pairwise(SIZES)]
    carried = jax.tree.map(jnp.ones_like, grads), updater.init(grads)

    def run():
        nonlocal carried
        for _ in range(STEPS):
            carried = step(carried, grads)
        jax.block_until_ready(carried)

    return run


def main():
    with Table("An update", "sdjax", "optax") as table:
        for ours, theirs in PAIRS:
            table.race_row(type(ours).__name__, race({"sdjax": stepping(ours), "optax": stepping(theirs)}, per=STEPS))
