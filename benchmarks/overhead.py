"""A warm `sd.output` on a graph of one op, against a bare jitted call. Each is given a NumPy array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sdjax
from benchmarks.tables import Table
from benchmarks.timing import race

CALLS, CONVERTED, BLOCKING = 200, "A jitted call with a NumPy result", "A jitted call that only blocks"


def repeat(call):
    for _ in range(CALLS):
        call()


def main():
    sd, bare, x = sdjax.SameDiff(), jax.jit(jnp.tanh), np.linspace(-1, 1, 8, dtype=np.float32)
    sd.math.tanh(sd.placeholder("x", (None,)), name="y")
    calls = {
        "sdjax": lambda: sd.output({"x": x}, ["y"])["y"],
        CONVERTED: lambda: np.asarray(bare(x)),
        BLOCKING: lambda: bare(x).block_until_ready(),
    }
    for name, call in calls.items():
        np.testing.assert_allclose(call(), np.tanh(x), atol=1e-6, err_msg=name)
    with Table("A warm call", *calls) as table:
        times = race({name: functools.partial(repeat, call) for name, call in calls.items()}, per=CALLS)
        table.race_row("`sd.output` of one op", times)
