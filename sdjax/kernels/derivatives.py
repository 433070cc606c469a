"""Derivatives for functions that JAX cannot see through.

`jax.custom_vjp` would rule out forward mode, and `jax.custom_jvp` alone cannot name a backward kernel. So the tangent
is a linear primitive that runs one function when it is evaluated, and another when it is transposed.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays: TypeAlias = Sequence[Any]
Function: TypeAlias = Callable[..., Arrays]  # from arrays to a tuple of arrays, closing over no tracer
# (operands, results, tangents) -> tangents. None stands for zeros on both sides.
Pushforward: TypeAlias = Callable[[Arrays, Arrays, Arrays], Arrays]
# (operands, results, cotangents, whether each gradient is wanted) -> gradients. Integers have None.
Pullback: TypeAlias = Callable[[Arrays, Arrays, Arrays, Sequence[bool]], Arrays]


def with_rules(function: Function, pushforward: Pushforward, pullback: Pullback) -> Function:
    """`function`, which forward mode differentiates by `pushforward` and reverse mode by `pullback`."""
    pushforward, pullback = _in_this_scope(pushforward), _in_this_scope(pullback)
    ruled = jax.custom_jvp(_in_this_scope(lambda *xs: tuple(function(*xs))))

    def jvp(xs: Arrays, dxs: Arrays) -> tuple[Arrays, Arrays]:
        ys, count = ruled(*xs), len(xs)
        moving = [inexact(x) and not isinstance(dx, SymbolicZero) for x, dx in zip(xs, dxs, strict=True)]
        floats = [inexact(y) for y in ys]

        def forward(known: Arrays, tangents: Arrays) -> Arrays:
            xs, ys = known[:count], known[count:]
            return _picked(floats, pushforward(xs, ys, _spread(moving, tangents)), ys)

        def backward(known: Arrays, cotangents: Arrays) -> Arrays:
            xs, ys = known[:count], known[count:]
            return _picked(moving, pullback(xs, ys, _spread(floats, cotangents), moving), xs)

        types = tuple(map(jax.typeof, _picked(floats, ys, ys)))
        tangents = _picked(moving, dxs, xs)
        dys = _tangent.bind(*xs, *ys, *tangents, forward=forward, backward=backward, known=count + len(ys), types=types)
        return ys, _or_zeros(_spread(floats, dys), ys)

    ruled.defjvp(jvp, symbolic_zeros=True)
    return ruled


def differentiated_as(function: Function, twin: Function) -> Function:
    """`function`, with the derivatives of a `twin` that computes the same."""
    ruled, twin = jax.custom_jvp(_in_this_scope(lambda *xs: tuple(function(*xs)))), _in_this_scope(twin)
    ruled.defjvp(lambda xs, dxs: (ruled(*xs), tuple(jax.jvp(twin, xs, dxs)[1])))
    return ruled


def pushforward_of(twin: Function) -> Pushforward:
    return lambda xs, ys, dxs: jax.jvp(twin, tuple(xs), _or_zeros(dxs, xs))[1]


def inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _in_this_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rules are traced long after their op, when the scopes that it was traced in have ended."""
    variables, precision = contextvars.copy_context(), jax.default_matmul_precision.value
    ranks = jax.numpy_rank_promotion.value

    def scoped(*args: Any) -> Any:
        with jax.default_matmul_precision(precision), jax.numpy_rank_promotion(ranks):
            return variables.copy().run(function, *args)

    return scoped


def _picked(chosen: Sequence[bool], items: Arrays, likes: Arrays) -> list[Any]:
    """The chosen items, with zeros in place of None."""
    rows = zip(chosen, items, likes, strict=True)
    return [jnp.zeros_like(like) if item is None else item for keep, item, like in rows if keep]


def _spread(chosen: Sequence[bool], items: Arrays) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if keep else None for keep in chosen]


def _or_zeros(tangents: Arrays, xs: Arrays) -> tuple[Any, ...]:
    def zeros(x: Any) -> Any:
        return jnp.zeros_like(x) if inexact(x) else np.zeros(x.shape, jax.dtypes.float0)

    return tuple(zeros(x) if dx is None else dx for dx, x in zip(tangents, xs, strict=True))


def _evaluate(*args: Any, forward: Callable[..., Arrays], known: int, **_: Any) -> Arrays:
    return forward(args[:known], args[known:])


def _transpose(cotangents: Arrays, *args: Any, backward: Callable[..., Arrays], known: int, **_: Any) -> Arrays:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    gradients = backward(args[:known], [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    linear = [g if ad.is_undefined_primal(x) else None for g, x in zip(gradients, args[known:], strict=True)]
    return [None] * known + linear


def _differentiate(args: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return jax.jvp(functools.partial(_evaluate, **params), tuple(args), _or_zeros(given, args))


def _batch(args: Arrays, axes: Arrays, *, forward: Any, backward: Any, known: int, types: Arrays) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    tangents = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args[known:], axes[known:], strict=True)
    ]
    mapped = functools.partial(jax.vmap, in_axes=(tuple(axes[:known]), 0), axis_size=size)
    types = tuple(jax.core.ShapedArray((size, *each.shape), each.dtype) for each in types)
    params = {"forward": mapped(forward), "backward": mapped(backward), "known": known, "types": types}
    return _tangent.bind(*args[:known], *tangents, **params), [0] * len(types)


_tangent = Primitive("sdjax_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *args, types, **_: types)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
