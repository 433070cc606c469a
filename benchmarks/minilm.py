"""MiniLM inference: sdjax against ONNX Runtime, and against the same network written by hand in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import sdjax
from benchmarks.timing import race, report

SHAPES = [(1, 8), (1, 32), (3, 41), (1, 128), (16, 128)]
LAYERS, HEADS = 6, 12


def read_weights(path):
    """The weights by PyTorch's names. The exporter leaves matrices nameless, so their nodes name them."""
    graph = onnx.load(path).graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            weights[node.name.strip("/").replace("/", ".").replace("MatMul", "weight")] = weights.pop(node.input[1])
    del weights["embeddings.position_ids"]
    return jax.device_put(weights)


@jax.jit
def by_hand(weights, input_ids, attention_mask, token_type_ids):
    def dense(x, name):
        return jnp.matmul(x, weights[f"{name}.weight"], precision="highest") + weights[f"{name}.bias"]

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-12)
        return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    batch, length = input_ids.shape
    x = weights["embeddings.word_embeddings.weight"][input_ids]
    x += weights["embeddings.token_type_embeddings.weight"][token_type_ids]
    x = norm(x + weights["embeddings.position_embeddings.weight"][:length], "embeddings")
    hidden = (1.0 - attention_mask[:, None, None, :]) * jnp.finfo(jnp.float32).min
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        scores = jnp.matmul(q, k.swapaxes(-1, -2), precision="highest") / q.shape[-1] ** 0.5 + hidden
        mixed = jnp.matmul(jax.nn.softmax(scores), v, precision="highest").transpose(0, 2, 1, 3).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = dense(x, f"{layer}.intermediate.dense")
        inner = inner * 0.5 * (1 + jax.lax.erf(inner * 0.5**0.5))
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x


def main():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, session, weights = sdjax.load(path), onnxruntime.InferenceSession(path), read_weights(path)
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        lengths = rng.integers(shape[1] // 2, shape[1] + 1, (shape[0], 1))
        feeds = {
            "input_ids": rng.integers(0, 30522, shape),
            "attention_mask": (np.arange(shape[1]) < lengths).astype(np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        contestants = {
            "sdjax": lambda feeds=feeds: model.output(feeds)["last_hidden_state"],
            "hand-written JAX": lambda feeds=feeds: np.asarray(by_hand(weights, **feeds)),
            "ONNX Runtime": lambda feeds=feeds: session.run(None, feeds)[0],
        }
        for run in contestants.values():
            np.testing.assert_allclose(run(), contestants["ONNX Runtime"](), atol=1e-4)
        report(f"MiniLM {shape[0]}x{shape[1]}", race(contestants))
