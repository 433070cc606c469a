"""Ops that keep every element in its place, and change at most its dtype or its gradient."""

from jax import lax

from sdjax.ir.dtypes import DType, kind_of
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Shaped, Tensor


@op("sd", host=True)
def identity(x: Tensor) -> Array:
    """x itself, under another name."""
    return x


@op("sd", "var")
def stop_gradient(x: Tensor) -> Array:
    """x itself, treated as a constant by differentiation."""
    return lax.stop_gradient(x)


@op("sd.cast_to", "var.cast_to", "var.astype", host=True)
def cast(x: Tensor, dtype: DType) -> Array:
    """x as another dtype. Floats become integers by rounding toward zero."""
    return (x.real if kind_of(x.dtype) == "c" and kind_of(dtype) in "iuf" else x).astype(dtype)


@op(host=True)
def cast_like(x: Tensor, like: Shaped) -> Array:
    """x in the dtype of `like`."""
    return cast(x, like.dtype)
