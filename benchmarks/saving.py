"""The peak memory and the time of saving a 3 GiB model, and of loading and running it, each in a process of its own."""

import tempfile
import time

import numpy as np

import sdjax
from benchmarks import processes
from benchmarks.tables import Table, duration

LAYERS, WIDTH = 12, 8192  # 256 MiB each
SIZE = LAYERS * WIDTH * WIDTH * 4
COLUMNS = "Time", "Peak memory over its size"
FEEDS = {"x": np.ones((1, WIDTH), np.float32)}


def save(path):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, WIDTH))
    for layer in range(LAYERS):
        x = x @ sd.var(f"w{layer}", np.broadcast_to(np.float32(2 / WIDTH), (WIDTH, WIDTH)))
    start = time.perf_counter()
    sd.save(path)
    return [report("Build and save", start)]


def load(path):
    start = time.perf_counter()
    sd = sdjax.load(path)
    rows = [report("Load, with checksums", start)]
    (result,) = sd.output(FEEDS).values()
    assert (result == 2**LAYERS).all()
    rows.append(report("Load and run", start))
    sd.save(path)
    return [*rows, report("Load, run and save", start)]


def report(label, start):
    cells = [duration(time.perf_counter() - start), f"{processes.peak() / SIZE:.2f}"]
    return label, dict(zip(COLUMNS, cells, strict=True))


def main():
    with tempfile.TemporaryDirectory() as folder, Table("A model of 3 GiB", *COLUMNS) as table:
        for part in (save, load):
            for row in processes.fresh(part, f"{folder}/model.sdjax"):
                table.add(*row)
