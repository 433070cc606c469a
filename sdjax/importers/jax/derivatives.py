"""Functions with a derivative of their own."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from sdjax.importers.jax.translation import CALLS, JaxBuilder, rule
from sdjax.ir.dtypes import is_float
from sdjax.ir.graph import Value


def _logaddexp(b: JaxBuilder, x: Value, y: Value) -> Value:
    gap = b("sub", x, y)
    undefined = b("is_nan", gap)  # also for two infinities of one sign
    # Not `maximum` and `abs`, whose slopes where x == y would cost the second derivative there.
    first = b("gt", gap, 0)
    lesser = b("where", undefined, 0, b("where", first, b("neg", gap), gap))
    return b("where", undefined, b("add", x, y), b("add", b("where", first, x, y), b("log1p", b("exp", lesser))))


# JAX's own functions with a custom derivative, as ops that have the same one.
_LIBRARY: dict[str, Callable[..., Value]] = {
    "relu": lambda b, x: b("relu", x),
    "relu6": lambda b, x: b("relu6", x),
    "logaddexp": _logaddexp,
    "_logaddexp": _logaddexp,
}
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


@rule("custom_jvp_call custom_vjp_call")
def custom_derivative(b: JaxBuilder, *operands: Value, call_jaxpr: Any, num_consts: int = 0, **_: Any) -> list[Value]:
    equation, source = b.equation, getattr(call_jaxpr, "jaxpr", call_jaxpr).debug_info
    is_library = (source.func_filename or "").startswith(_JAX_FOLDER)
    floats = [position for position in range(len(operands)) if is_float(b.dtype_of(position))]
    same_dtype = all(b.dtype_of(position) == b.dtype for position in range(len(operands)))
    if is_library and source.func_name in _LIBRARY and same_dtype and floats:
        return [_LIBRARY[source.func_name](b, *operands)]
    moving = [position for position in floats if position >= num_consts]
    if b.in_derivative or (is_library and source.func_name == "_softmax"):  # whose rule only saves memory
        return b.inline(call_jaxpr, operands)
    held = [b("stop_gradient", x) if position in floats else x for position, x in enumerate(operands)]
    results, arguments = b.inline(call_jaxpr, operands), [operands[position] for position in floats]
    smooth = [position for position, result in enumerate(equation.outvars) if is_float(np.dtype(result.aval.dtype))]
    b.in_derivative = True
    try:
        tangents = b.inline(_derivative(equation, moving, smooth), [*held, *(operands[n] for n in moving)])
        for position, tangent in zip(smooth, tangents, strict=True):
            results[position] = b("with_derivative", b("stop_gradient", results[position]), tangent, *arguments)
    except Exception as error:  # a user's rule may raise anything, and the forward pass is of use without it
        reason = (
            f"the JAX function {source.func_name} has a custom derivative that a graph cannot hold "
            f"({str(error).partition(chr(10))[0][:200]}). Make it a sdjax.custom_op."
        )
        for position in smooth:
            results[position] = b("refuse_gradient", results[position], *arguments, source="", reason=reason)
    b.in_derivative, b.equation = False, equation
    return results


def _derivative(equation: Any, moving: Sequence[int], smooth: Sequence[int]) -> Any:
    """The jaxpr from the operands and the tangents of those at `moving`, to the tangents of the results at `smooth`."""
    inner = getattr(equation.params["call_jaxpr"], "jaxpr", equation.params["call_jaxpr"])
    alone = inner.replace(eqns=[equation.replace(invars=inner.invars)], outvars=equation.outvars)
    operands = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    cotangents = [jax.ShapeDtypeStruct(equation.outvars[n].aval.shape, equation.outvars[n].aval.dtype) for n in smooth]

    def function_at(given: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        def function(moved: list[Any]) -> list[Any]:
            arguments = dict(enumerate(given)) | dict(zip(moving, moved, strict=True))
            results = jax.core.eval_jaxpr(
                alone, getattr(equation.params["call_jaxpr"], "consts", ()), *arguments.values()
            )
            return [results[position] for position in smooth]

        return function

    def backward(given: Sequence[Any], incoming: list[Any]) -> Any:
        return jax.vjp(function_at(given), [given[n] for n in moving])[1](incoming)[0]

    def forward(given: Sequence[Any], tangents: list[Any]) -> Any:
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(function_at(given), ([given[n] for n in moving],), (tangents,))[1]
        pull = jax.vjp(function_at(given), [given[n] for n in moving])[1]
        return jax.linear_transpose(lambda incoming: pull(incoming)[0], cotangents)(tangents)[0]

    pulled = jax.make_jaxpr(backward)(operands, cotangents).jaxpr  # which fails for a JVP that is not linear
    is_vjp, zeros = equation.primitive.name == "custom_vjp_call", [False] * len(operands) + [True] * len(cotangents)
    if is_vjp and not all(_zeros(pulled, zeros)):
        raise ValueError("it is not linear in the incoming gradient")
    return jax.make_jaxpr(forward)(operands, [operands[n] for n in moving])


# For each linear primitive, which operands must be 0 for its results to be 0: any one, or all in a slice.
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
_MOVES = (
    "neg div convert_element_type reshape squeeze transpose broadcast_in_dim rev slice dynamic_slice gather split "
    "unstack tile reduce_sum cumsum reduce_window_sum copy copy_p stage name"
)
_TERMS = dict.fromkeys(_MOVES.split(), slice(1)) | {"select_n": slice(1, None), "dynamic_update_slice": slice(2)}
_TERMS |= dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "pad"), slice(None))
_TERMS |= dict.fromkeys(("scatter", "scatter-add", "scatter_add"), slice(None, None, 2))


def _zeros(jaxpr: Any, given: Sequence[bool]) -> list[bool]:
    """Which results are 0 if these operands are. Transposing would drop a constant term in silence."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else known.get(atom, False)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            known.update(zip(equation.outvars, _zeros(getattr(inner, "jaxpr", inner), operands), strict=True))
        else:
            is_zero = any(operands) if name in _PRODUCTS else name in _TERMS and all(operands[_TERMS[name]])
            known.update(dict.fromkeys(equation.outvars, is_zero))
    return list(map(read, jaxpr.outvars))
