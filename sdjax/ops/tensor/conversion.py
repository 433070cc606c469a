"""Ops that change only a tensor's dtype or its gradient."""

from typing import Any

import jax
from jax import lax

from sdjax.ir.dtypes import DType, bit_width, kind_of
from sdjax.ir.errors import UnsupportedError, printable
from sdjax.ops.context import available, xp
from sdjax.ops.geometry import stretches_to
from sdjax.ops.problems import dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Exact, Other, Real, Shaped, Tensor


@op("sd", "op", "op.noop", host=True, strings=True)
def identity(x: Tensor) -> Array:
    """x itself, under another name."""
    return x


@op("sd", "var", "op")
def stop_gradient(x: Tensor) -> Array:
    """x itself, treated as a constant by differentiation."""
    return lax.stop_gradient(x)


@op()
def refuse_gradient(x: Tensor, *arguments: Other, source: str, reason: str = "", vjp: str = "") -> Array:
    """x itself, for an imported node `source` whose custom gradient is unknown. Differentiating it is an error.

    That holds for the node's `arguments` too, since a step or a rounding leaves x no derivative to ask for.
    `reason` replaces the text of the error. `vjp` describes a StableHLO module of the arguments and its saved gradient:
    it is then an error only if that differs from the gradient of the module's ops.
    """

    def refuse(primals: Any, tangents: Any) -> Any:
        if vjp:
            from sdjax.importers.jax.stablehlo.saved_vjp import mismatch

            if not (finding := mismatch(vjp, [jax.numpy.shape(each) for each in primals[1:]])):
                return primals[0], tangents[0]
            raise UnsupportedError(printable(f"{source!r} cannot be differentiated: {finding}. {reason}"))
        text = "has a custom gradient that sdjax cannot apply. Replace it with overrides= in load."
        raise UnsupportedError(printable(reason) or f"{printable(source)!r} {text}")

    same = jax.custom_jvp(lambda x, *_: x)
    same.defjvp(refuse, symbolic_zeros=True)
    return same(x, *arguments)


@op()
def with_derivative(x: Tensor, surrogate: Tensor, *arguments: Other) -> Array:
    """x itself, with the derivative of `surrogate`, for an imported function of `arguments` that declares its own.

    The surrogate is linear, and so says nothing of a second derivative, which is an error.
    """
    dtype, reason = x.dtype, "a function with a custom derivative can be differentiated only once."

    def tangent(primals: Any, tangents: Any) -> Any:
        one = refuse_gradient(jax.numpy.ones((), dtype), *primals[2:], source="", reason=reason)
        return same(*primals), one * tangents[1]

    same = jax.custom_jvp(lambda x, *_: x)
    same.defjvp(tangent)
    return same(x, xp.broadcast_to(surrogate, x.shape), *arguments)


@op("sd.cast_to", "var.cast_to", "var.astype", "op", host=True)
def cast(x: Exact, dtype: DType) -> Array:
    """x as another dtype. Floats become integers by rounding toward zero."""
    x = xp.asarray(x)
    return (x.real if kind_of(x.dtype) == "c" and kind_of(dtype) in "iuf" else x).astype(dtype)


@op(host=True)
def cast_like(x: Tensor, like: Shaped) -> Array:
    """x in the dtype of `like`."""
    return cast(x, like.dtype)


@op("op", "op.old_assign", host=True)
def assign(x: Shaped, y: Exact) -> Array:
    """A new tensor: y, broadcast to the shape of x and cast to its dtype. x does not change."""
    stretches_to(y, x)
    return xp.broadcast_to(cast(y, available(x.dtype)), x.shape)


@op("op", bits=True)
def bitcast(x: Real, dtype: DType) -> Array:
    """The bits of x, read as integers or floats of another dtype. It has no gradient.

    A narrower dtype adds a last axis for the pieces, least significant first; a wider one consumes such an axis.
    """
    if kind_of(dtype) not in "iuf":
        raise dtype_problem(f"can read the bits of {{}} as integers or floats, but not as {dtype}", x)
    pieces = dtype.itemsize // x.dtype.itemsize
    if pieces > 1 and x.shape[-1:] != (pieces,):
        reason = f"{x.shape[-1:]} != {(pieces,)}"
        raise shape_problem(f"needs a last axis of size {pieces} in {{}} to make {dtype} of {x.dtype}: {reason}", x)
    return lax.bitcast_convert_type(x, dtype)


@op(bits=True)
def reinterpret(x: Tensor, dtype: DType) -> Array:
    """The bits of each element as a number of another dtype of the same width. It has no gradient."""
    if bit_width(dtype) != bit_width(x.dtype):
        widths = f"{bit_width(x.dtype)} bits != {bit_width(dtype)}"
        raise dtype_problem(f"cannot read the {x.dtype} of {{}} as {dtype}: {widths}", x)
    return x[..., None].view(dtype)[..., 0]
