"""MiniLM."""

import jax
import jax.numpy as jnp
import onnx

LAYERS, HEADS = 6, 12


def read_weights(path):
    """The weights by PyTorch's names. The exporter leaves matrices nameless, so their nodes name them."""
    graph = onnx.load(path).graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            weights[node.name.strip("/").replace("/", ".").replace("MatMul", "weight")] = weights.pop(node.input[1])
    del weights["embeddings.position_ids"]
    return weights


@jax.jit
def apply(weights, input_ids, attention_mask, token_type_ids):
    def dense(x, name):
        return jnp.matmul(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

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
        scores = jnp.matmul(q, k.swapaxes(-1, -2)) / q.shape[-1] ** 0.5 + hidden
        mixed = jnp.matmul(jax.nn.softmax(scores), v).transpose(0, 2, 1, 3).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = dense(x, f"{layer}.intermediate.dense")
        inner = inner * 0.5 * (1 + jax.lax.erf(inner * 0.5**0.5))
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x
