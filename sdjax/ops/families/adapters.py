"""Weights that are adapted by fewer numbers than they have."""

from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import need_rank
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float


@op(host=True)
def low_rank_update(weights: Float, left: Float, right: Float, *, scale: float = 1.0) -> Array:
    """weights + scale * left @ right. The product has the elements of the weights, in row-major order."""
    need_rank(left, 2)
    need_rank(right, 2)
    change = xp.matmul(widened(left), widened(right) * scale)
    if change.size != weights.size:
        raise shape_problem(f"cannot add the {change.shape} product of {{}} and {{}} to {{}}", left, right, weights)
    return (widened(weights) + change.reshape(weights.shape)).astype(weights.dtype)
