"""Importing a graph, and one ten times as large, in each format: CPU time and the growth of peak memory."""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import sdjax
from benchmarks import processes
from benchmarks.tables import Table, duration, spread
from tests.importers.tensorflow import making

OPS, WIDTH, OPS_IN_LAYER = (8, 2_000, 20_000), 8, 4  # the first size pays for what a reader imports
COLUMNS = f"{OPS[1]:,} ops", f"{OPS[2]:,} ops", "Time, large over small", "Memory, large over small"


def layers(ops):
    """The names and weights of layers that each compute x + tanh(x @ w + b). The last one gives y."""
    rng, count = np.random.default_rng(0), ops // OPS_IN_LAYER
    names = [*(f"x{n}" for n in range(count)), "y"]
    for n in range(count):
        yield n, names[n], names[n + 1], *(rng.standard_normal(s, np.float32) for s in [(WIDTH, WIDTH), WIDTH])


def write_onnx(ops):
    nodes, stored = [], []
    for n, x, y, w, b in layers(ops):
        stored += [onnx.numpy_helper.from_array(w, f"w{n}"), onnx.numpy_helper.from_array(b, f"b{n}")]
        nodes += [
            helper.make_node("MatMul", [x, f"w{n}"], [f"product{n}"]),
            helper.make_node("Add", [f"product{n}", f"b{n}"], [f"sum{n}"]),
            helper.make_node("Tanh", [f"sum{n}"], [f"tanh{n}"]),
            helper.make_node("Add", [x, f"tanh{n}"], [y]),
        ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("batch", WIDTH)) for name in ("x0", "y"))
    graph = helper.make_graph(nodes, "layers", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def write_graph_def(ops):
    nodes = [making.placeholder("x0", None, WIDTH)]
    for n, x, y, w, b in layers(ops):
        nodes += [
            making.const(f"w{n}", w),
            making.const(f"b{n}", b),
            making.node(f"product{n}", "MatMul", x, f"w{n}"),
            making.node(f"sum{n}", "BiasAdd", f"product{n}", f"b{n}"),
            making.node(f"tanh{n}", "Tanh", f"sum{n}"),
            making.node(y, "AddV2", x, f"tanh{n}"),
        ]
    proto = making.message("GraphDef")
    proto.node.extend(nodes)
    return proto.SerializeToString()


def built(ops):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x0", (None, WIDTH))
    for n, _, y, w, b in layers(ops):
        x = (x + sd.math.tanh(x @ sd.var(f"w{n}", w) + sd.var(f"b{n}", b))).rename(y)
    return sd


CASES = {
    "onnx": ("ONNX", write_onnx),
    "graphdef": ("TensorFlow GraphDef", write_graph_def),
    "java": ("Java .fb", lambda ops: built(ops).as_flat_buffers(format="samediff")),
    "native": ("Native", lambda ops: built(ops).as_flat_buffers()),
}


def check(path):
    x = expected = np.ones((1, WIDTH), np.float32)
    for *_, w, b in layers(OPS[0]):
        expected = expected + np.tanh(expected @ w + b)
    np.testing.assert_allclose(sdjax.load(path).output({"x0": x}, ["y"])["y"], expected, atol=1e-5)


def cpu_time(path, ops):
    gc.collect()
    began = time.process_time()
    sd = sdjax.load(path)
    spent = time.process_time() - began
    assert len(sd.variables) > ops
    return spent


def load_each(paths):
    """The time and the memory for the small graph, and then for the large one."""
    sdjax.load(paths[0])
    before, costs = processes.baseline(), []
    for ops, path, repeats in zip(OPS[1:], paths[1:], (3, 1), strict=True):
        first, growth = cpu_time(path, ops), processes.peak() - before
        costs.append((statistics.median([first, *(cpu_time(path, ops) for _ in range(repeats - 1))]), growth))
    return costs


def measure(table, label, write):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / str(ops) for ops in OPS]
        for ops, path in zip(OPS, paths, strict=True):
            path.write_bytes(write(ops))
        check(paths[0])
        small, large = np.transpose([processes.fresh(load_each, paths) for _ in processes.rounds()], (1, 2, 0))
    cells = [f"{duration(np.median(t))}, {np.median(m) / processes.MEGABYTE:.1f} MB" for t, m in (small, large)]
    table.add(label, dict(zip(COLUMNS, [*cells, *map(spread, large / small)], strict=True)))


def main(names=CASES):
    with Table("Import", *COLUMNS) as table:
        for name in names:
            with table.attempt(name):
                measure(table, *CASES[name])
