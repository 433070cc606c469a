"""A random forest: sdjax against ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

from benchmarks import runners
from benchmarks.runners import ERROR, ONNX_RUNTIME
from benchmarks.tables import Table

TREES, DEPTH, FEATURES = 100, 10, 30


def forest(rng):
    """Full trees with random tests, in which the children of node n are 2n + 1 and 2n + 2."""
    size = 2 ** (DEPTH + 1) - 1
    trees, ids = np.divmod(np.arange(TREES * size), size)
    leaf = ids >= size // 2
    node = helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=rng.integers(FEATURES, size=len(ids)),
        nodes_values=rng.normal(size=len(ids)),
        nodes_truenodeids=np.where(leaf, 0, 2 * ids + 1),
        nodes_falsenodeids=np.where(leaf, 0, 2 * ids + 2),
        target_treeids=trees[leaf],
        target_nodeids=ids[leaf],
        target_ids=0 * ids[leaf],
        target_weights=rng.normal(size=leaf.sum()),
    )
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (None, None)) for name in "xy")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "forest", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def main():
    rng = np.random.default_rng(0)
    source, rows = forest(rng), rng.standard_normal((10_000, FEATURES), np.float32)
    makers = {"sdjax": runners.by_sdjax, ONNX_RUNTIME: runners.by_onnxruntime}
    with Table(f"A forest of {TREES} trees", "sdjax", ONNX_RUNTIME, ERROR) as table:
        loaded = table.enter(makers, source)
        for count in (1, len(rows)):
            runners.compare(table, f"Batch {count:,}", loaded, {"x": rows[:count]}, 1e-5)
