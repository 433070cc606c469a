"""MiniLM in int8 and a random forest: sdjax against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper

import sdjax
from benchmarks.timing import race, report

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


def compare(source, cases):
    model, session = sdjax.load(source), onnxruntime.InferenceSession(source)
    for label, feeds in cases.items():
        contestants = {
            "sdjax": lambda feeds=feeds: model.output(feeds),
            "ONNX Runtime": lambda feeds=feeds: session.run(None, feeds),
        }
        report(label, race(contestants))


def main():
    rng, cases = np.random.default_rng(0), {}
    for shape in [(1, 32), (1, 128), (16, 128)]:
        ids = rng.integers(0, 30522, shape)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        cases[f"MiniLM int8 {shape[0]}x{shape[1]}"] = feeds
    compare(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), cases)
    rows = rng.normal(size=(10_000, FEATURES)).astype(np.float32)
    compare(forest(rng), {f"Forest of {TREES}, {n} rows": {"x": rows[:n]} for n in (1, len(rows))})
