"""Normalisation layers."""

from jax import lax

from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import one_axis, stretches_to
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float


@op(results=3)
def trailing_layer_norm(
    x: Float, gain: Float, bias: Float | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    """Layer normalisation over all the axes from `axis` on; also the mean, and 1 / sqrt(variance + epsilon)."""
    axes = tuple(range(one_axis(x, axis), x.ndim))
    wide = widened(x)
    mean = xp.mean(wide, axes, keepdims=True)
    centred = wide - mean
    scale = lax.rsqrt(xp.mean(centred * centred, axes, keepdims=True) + epsilon)
    stretches_to(gain, x)
    result = (centred * scale).astype(x.dtype) * gain
    if bias is not None:
        stretches_to(bias, x)
        result += bias
    return result, mean, scale
