"""GPT-2 for one text, with a cache of a fixed size that stays on the device and is updated in place."""

import functools

import jax
import jax.numpy as jnp
import onnx

LAYERS, HEADS, FEATURES, PREFIX = 6, 12, 64, "model.transformer."


def read_weights(path):
    stored = [tensor for tensor in onnx.load(path).graph.initializer if tensor.name.startswith(PREFIX)]
    return {tensor.name.removeprefix(PREFIX): onnx.numpy_helper.to_array(tensor) for tensor in stored}


def empty_cache(size):
    return [[jnp.zeros((HEADS, size, FEATURES)) for _ in "kv"] for _ in range(LAYERS)]


@functools.partial(jax.jit, donate_argnums=1)
def apply(weights, cache, ids, start):
    """The logits after each of `ids`, which begin at position `start`, and the cache with them in it."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions, updated = start + jnp.arange(len(ids)), []
    x = weights["wte.weight"][ids] + weights["wpe.weight"][positions]
    for number, past in enumerate(cache):
        layer = f"h.{number}"
        projected = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, *new = projected.reshape(len(ids), 3, HEADS, FEATURES).transpose(1, 2, 0, 3)
        k, v = (jax.lax.dynamic_update_slice(old, part, (0, start, 0)) for old, part in zip(past, new, strict=True))
        updated.append([k, v])
        seen = jnp.arange(k.shape[1]) <= positions[:, None]
        shares = jax.nn.softmax(q @ k.swapaxes(1, 2) / FEATURES**0.5, where=seen)
        x += dense((shares @ v).swapaxes(0, 1).reshape(x.shape), f"{layer}.attn.c_proj")
        x += dense(jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    # With `x @ table.T`, XLA transposes the table at every token.
    return jnp.einsum("tf,vf->tv", norm(x, "ln_f"), weights["wte.weight"]), updated
