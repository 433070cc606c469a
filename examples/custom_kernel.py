"""Import an ONNX model with an op from an unknown domain, give that op a Pallas kernel, and train the model."""

import jax.numpy as jnp
import numpy as np
import onnx.parser
import optax
from jax.experimental import pallas as pl

import sdjax

MODEL = """<ir_version: 8, opset_import: ["": 17, "com.acme": 1]>
net (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}> {
    h = MatMul(x, w)
    y = com.acme.Snake<alpha = 0.5>(h)
}"""


@sdjax.custom_op(gradient=lambda dy, y, x, *, alpha: dy * (1 + jnp.sin(2 * alpha * x)))
@sdjax.pallas_kernel(
    grid=lambda x: pl.cdiv(len(x), 8),
    in_specs=(rows := pl.BlockSpec((8, 2), lambda block: (block, 0))),
    out_specs=rows,
)
def snake(x_ref, y_ref, *, alpha):
    y_ref[...] = x_ref[...] + jnp.sin(alpha * x_ref[...]) ** 2 / alpha


overrides = {"com.acme.Snake": lambda sd, node: snake(*node.inputs, **node.attributes)}
model = sdjax.import_onnx(onnx.parser.parse_model(MODEL), overrides=overrides)
print(model.explain())

x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
target = snake(x * np.float32([[2, -1]]), alpha=0.5)  # on arrays, a custom op is a JAX function
model.loss.mean_squared_error(model.placeholder("target", (None, 2)), model["y"])
model.training_config = sdjax.TrainingConfig(optax.adam(0.1))
losses = model.fit({"x": x, "target": target}, epochs=200).losses
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.6f}, and w is\n{model['w'].value.round(2)}")
