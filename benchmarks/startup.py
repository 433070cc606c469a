"""From a file to its first result, each time in a fresh process, with the file in the system's cache.

The clock and the count of memory start once the library is imported and JAX has found its devices. What `sdjax.load`
imports in its turn counts against it.
"""

import importlib
import os
import statistics
import time
from typing import Any, NamedTuple

from benchmarks import models, processes, runners
from benchmarks.runners import BY_HAND, ONNX_RUNTIME
from benchmarks.tables import Table, duration, ratios, spread
from benchmarks.timing import require

CASES = {
    "minilm": ("MiniLM, 1x128", "minilm", lambda: models.sentences(1, 128)),
    "minilm-short": ("MiniLM, 1x32", "minilm", lambda: models.sentences(1, 32)),
    "resnet50": ("ResNet-50, batch 1", "resnet50-torchscript", lambda: models.images(1)),
}
LOAD, FIRST, MEMORY = "Load", "File to first result", "Peak memory growth over the file's size"
COMPILING = "Over hand-written JAX's time to trace and compile"


class Start(NamedTuple):
    load: float
    first: float
    growth: int
    result: Any


def start(make, path, feeds):
    before, began = processes.baseline(), time.perf_counter()
    run = make(path)
    loaded = time.perf_counter()
    result = run(feeds)
    return Start(loaded - began, time.perf_counter() - began, processes.peak() - before, result)


def start_sdjax(path, feeds):
    importlib.import_module("sdjax")
    importlib.import_module("jax").devices()
    return start(runners.by_sdjax, path, feeds)


def start_onnxruntime(path, feeds):
    require("onnxruntime")
    importlib.import_module("onnxruntime")
    return start(runners.by_onnxruntime, path, feeds)


def compile_by_hand(name, path, feeds):
    module = importlib.import_module(f"benchmarks.by_hand.{name.removesuffix('-short')}")
    weights = importlib.import_module("jax").device_put(module.read_weights(path))
    began = time.perf_counter()
    module.apply.lower(weights, **feeds).compile()
    return time.perf_counter() - began


def measure(table, name):
    label, file, make_feeds = CASES[name]
    path, feeds = models.path_of(file), make_feeds()
    starts, compiling = {"sdjax": [], ONNX_RUNTIME: []}, []
    for _ in processes.rounds():
        starts["sdjax"].append(processes.fresh(start_sdjax, path, feeds))
        compiling.append(processes.fresh(compile_by_hand, name, path, feeds))
        with table.attempt(ONNX_RUNTIME):
            starts[ONNX_RUNTIME].append(processes.fresh(start_onnxruntime, path, feeds))
    for who, each in starts.items():
        if each:
            loads, firsts, growths, results = zip(*each, strict=True)
            assert runners.difference(starts["sdjax"][0].result, results[0]) < 1e-4, f"sdjax differs from {who}"
            cells = {
                LOAD: duration(statistics.median(loads)),
                FIRST: duration(statistics.median(firsts)),
                COMPILING: spread(ratios(firsts, compiling)),
                MEMORY: spread([growth / os.path.getsize(path) for growth in growths]),
            }
            table.add(f"{label}: {who}", cells)
    table.note(f"{label}: {BY_HAND} traces and compiles in {duration(statistics.median(compiling))}.")


def main(names=CASES):
    with Table("A fresh process", LOAD, FIRST, COMPILING, MEMORY) as table:
        for name in names:
            with table.attempt(name):
                measure(table, name)
