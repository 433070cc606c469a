"""Random numbers. Each run draws new ones, from the graph's seed."""

import jax

from sdjax.ir.dtypes import FLOAT32, DType
from sdjax.ops.context import random_key
from sdjax.ops.geometry import need_sizes
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Ints, Static


@op("random.normal", "op.distribution_gaussian", random=True)
def random_normal(mean: float = 0.0, stddev: float = 1.0, dtype: DType = FLOAT32, shape: Static[Ints] = ()) -> Array:
    """Draws from a normal distribution."""
    need_sizes(shape)
    return mean + stddev * jax.random.normal(random_key(), shape, dtype)
