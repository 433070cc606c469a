"""One op, snake(x) = x + sin(alpha x)^2 / alpha, defined in each way that there is."""

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import sdjax


def expected(x, alpha=2.0):
    return x + np.sin(alpha * x) ** 2 / alpha


def slope(x, alpha=2.0):
    return 1 + np.sin(2 * alpha * x)


def formula(x, *, alpha=2.0):
    return x + jnp.sin(alpha * x) ** 2 / alpha


def gradient(dy, y, x, *, alpha):
    return dy * (1 + jnp.sin(2 * alpha * x))


def rows(x, *_):
    return pl.BlockSpec((8, x.shape[1]), lambda block: (block, 0))


by_rows = sdjax.pallas_kernel(grid=lambda x, *_: pl.cdiv(len(x), 8), in_specs=rows, out_specs=rows)


@by_rows
def snake_forward(x_ref, y_ref, *, alpha=2.0):
    y_ref[...] = formula(x_ref[...], alpha=alpha)


@by_rows
def snake_backward(dy_ref, x_ref, dx_ref, *, alpha):
    dx_ref[...] = gradient(dy_ref[...], None, x_ref[...], alpha=alpha)


def gradient_by_kernel(dy, y, x, *, alpha):
    return snake_backward(dy, x, alpha=alpha)


function_only = sdjax.custom_op(formula, name="snake_function")
kernel_only = sdjax.custom_op(snake_forward, name="snake_kernel", gradient=gradient)
both = sdjax.custom_op(
    formula,
    name="snake_both",
    kernel=snake_forward,
    kernel_gradient=gradient_by_kernel,
    platforms=["cpu", "gpu", "tpu"],
    when=lambda x: x.dtype == np.float32,
)
