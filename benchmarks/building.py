"""Building a long chain of ops with shape checks on: the time for each op should not grow with the length."""

import time

import numpy as np

import sdjax
from benchmarks.tables import Table, duration

LENGTHS, COLUMN = (2_000, 20_000), "For each op, best of 5"


def chain(length):
    sd = sdjax.SameDiff()
    x, w = sd.placeholder("x", (None, 4)), sd.var("w", np.eye(4, dtype=np.float32))
    for step in range(length // 4):
        x = sd.math.tanh(x @ w * (1 + 1 / (step + 1)) + x)
    return x


def main():
    chain(4)  # the first use of each op's signature is traced, and later ones are looked up
    with Table("Building a chain", COLUMN) as table:
        for length in LENGTHS:
            times = []
            for _ in range(5):
                start = time.perf_counter()
                last = chain(length)
                times.append(time.perf_counter() - start)
            assert last.shape == (None, 4)
            table.add(f"{length:,} ops", {COLUMN: duration(min(times) / length)})
