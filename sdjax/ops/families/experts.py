"""Products in which each row chooses its matrices, as in a mixture of experts."""

import jax.numpy as jnp

from sdjax.ops.context import nan_unless, require_range
from sdjax.ops.geometry import need_rank, need_shape
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Index, Number


@op()
def grouped_mmul(
    x: Number, weights: Number, choices: Index, bias: Number | None = None, *, transpose_weights: bool = False
) -> Array:
    """[rows, picks, out], where each is x[row] @ weights[choices[row, pick]] + bias[choices[row, pick]].

    The weights are [groups, in, out], or transposed [groups, out, in]. x is [rows, in], or [rows, picks, in].
    """
    need_rank(x, 2, 3)
    need_rank(weights, 3, 3)
    need_rank(choices, 2, 2)
    matrices = jnp.swapaxes(weights, 1, 2) if transpose_weights else weights
    (groups, inputs, outputs), (rows, picks) = matrices.shape, choices.shape
    need_shape(x, (*choices.shape[: x.ndim - 1], inputs), "rows with the features that the weights take")
    need_shape(bias, (groups, outputs), "a bias of [groups, out]")
    require_range(choices, 0, groups, f"got the group {{value}} for {groups} groups")
    if choices.size == 0 or groups == 0:
        return jnp.zeros((rows, picks, outputs), x.dtype)
    choices, x = jnp.asarray(choices), x if x.ndim == 3 else x[:, None]
    if choices.size <= groups:  # as in decoding, where copying the few chosen matrices is the least work
        result = jnp.einsum(
            "rpi,rpio->rpo", jnp.broadcast_to(x, (rows, picks, inputs)), jnp.take(matrices, choices, 0, mode="clip")
        )
    else:
        every = jnp.einsum("rpi,gio->rpgo", x, matrices)
        result = jnp.take_along_axis(every, choices[:, :, None, None], 2, mode="clip")[:, :, 0]
    if bias is not None:
        result += jnp.take(bias, choices, 0, mode="clip")
    return nan_unless(((choices >= 0) & (choices < groups))[..., None], result)
