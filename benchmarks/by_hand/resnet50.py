"""ResNet-50."""

import jax
import numpy as np
from jax.nn import relu

from benchmarks.by_hand.convolutional import classify, conv, read_weights

__all__ = ["apply", "read_weights"]


@jax.jit
def apply(weights, pixel_values):
    layers = iter(weights)
    x = relu(conv(pixel_values.transpose(0, 2, 3, 1), next(layers), 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for blocks, first_stride in [(3, 1), (4, 2), (6, 2), (3, 2)]:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = conv(relu(conv(relu(conv(x, next(layers))), next(layers), stride)), next(layers))
            x = relu(y + (x if block else conv(x, next(layers), stride)))
    return classify(x, next(layers))
