"""Interpolation filters: the weight of a pixel as a function of its distance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.kernels.native.hints import hint, may_round
from sdjax.ops.context import xp
from sdjax.ops.signature import Array


class Filter(NamedTuple):
    radius: float
    weigh: Callable[[Array], Array]  # of distances in [0, radius)
    steps: int | None = None  # positions are rounded to this many to a pixel
    repeats_edge: bool = False  # otherwise taps beyond the edge are left out


def _where(condition: Any, x: Any, y: Any) -> Any:
    """A `where` that keeps NumPy arrays on the host."""
    return (np if isinstance(condition, np.ndarray) else jnp).where(condition, x, y)


def cubic(b: float, c: float) -> Callable[[Array], Array]:
    """Mitchell and Netravali's family, up to a factor. Keys' cubic with the coefficient a is b = 0, c = -a."""

    def weigh(d: Any) -> Any:
        near = ((12 - 9 * b - 6 * c) * d + (12 * b + 6 * c - 18)) * d * d + (6 - 2 * b)
        return _where(d < 1, near, (2 - d) ** 2 * ((2 * b + 6 * c) - (b + 6 * c) * d))

    return weigh


def lanczos(radius: int) -> Filter:
    return Filter(radius, lambda d: xp.sinc(d) * xp.sinc(d / radius))


TRIANGLE = Filter(1, lambda d: 1 - d)
KEYS = Filter(2, cubic(0, 0.5))
MITCHELL = Filter(2, cubic(1 / 3, 1 / 3))
GAUSSIAN = Filter(1.5, lambda d: xp.exp(-2 * d * d))


def as_resize(result: Array, x: Array, axis: int, places: Any, weights: Any) -> Array:
    """`result`, marked as weighted sums of x along an axis for the native kernel. The tables are [taps, new size]."""
    if not may_round() or x.dtype != np.float32:
        return result
    return hint(result, "resize", *lax.stop_gradient((x, places.astype(np.int32), weights)), axis=axis)


def cubic_kernel(distance: Any, a: float) -> Any:
    """Keys' cubic convolution kernel, for NumPy's or JAX's arrays of distances of 0 or more."""
    return _where(distance >= 2, 0, cubic(0, -a)(distance) / 6)
