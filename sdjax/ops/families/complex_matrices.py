"""Making and conjugating complex numbers, and the eigenvectors of symmetric matrices."""

from jax import lax

from sdjax.ops.context import widened, xp
from sdjax.ops.geometry import broadcastable, need_rank, need_shape
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Number


@op()
def complex_of(real: Float, imag: Float) -> Array:
    """real + i * imag."""
    broadcastable(real, imag)
    return lax.complex(*xp.broadcast_arrays(widened(real), widened(imag)))


@op()
def conjugate(x: Number) -> Array:
    """x with its imaginary part negated."""
    return xp.conj(x)


@op(results=2)
def symmetric_eigen(x: Float) -> tuple[Array, Array]:
    """The ascending eigenvalues of symmetric matrices, read from their lower triangles, and the vectors as columns."""
    need_rank(x, 2)
    need_shape(x, (*x.shape[:-1], x.shape[-2]), "square matrices")
    values, vectors = xp.linalg.eigh(xp.tril(widened(x)) + xp.tril(widened(x), -1).mT)
    return values.astype(x.dtype), vectors.astype(x.dtype)
