"""MobileNetV2."""

import jax
from jax.nn import relu6

from benchmarks.by_hand.convolutional import classify, conv, read_weights

__all__ = ["apply", "read_weights"]


@jax.jit
def apply(weights, pixel_values):
    layers = iter(weights)
    x = relu6(conv(pixel_values.transpose(0, 2, 3, 1), next(layers), 2))
    x = conv(relu6(conv(x, next(layers))), next(layers))
    for blocks, first_stride in [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]:
        for block in range(blocks):
            y = relu6(conv(x, next(layers)))
            y = conv(relu6(conv(y, next(layers), 1 if block else first_stride)), next(layers))
            x = x + y if block else y
    return classify(relu6(conv(x, next(layers))), next(layers))
