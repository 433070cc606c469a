"""Running simple work on weights in NumPy, which avoids a compilation for each shape, and undoing pure moves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdjax.ir.memory import aligned_empty
from sdjax.kernels.native.packing import pack_codes_on_host, pack_codes_p, pack_on_host, pack_p
from sdjax.lowering.optimize.trace import Equation, Trace, is_literal

# From an equation's operands and parameters to its result, up to a reshape.
_MOVES: dict[str, Callable[..., Any]] = {
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reshape": lambda x, dimensions, **_: x if dimensions is None else x.transpose(dimensions),
    "optimization_barrier": lambda x: x,
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, **_: x,
    pack_p.name: pack_on_host,
    pack_codes_p.name: pack_codes_on_host,
}


def _broadcast(x: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(broadcast_dimensions).tolist()), added), shape)


# What quantised layers and batch norms do to their scales and biases.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "sub": lambda x, y, **_: x - y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y: x / y,
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x, dtype=np.float64),
    "eq": lambda x, y: x == y,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": lambda x, **_: x,
    "broadcast_in_dim": _broadcast,
}
_MIXING = ("eq", "select_n", "convert_element_type")  # the others take operands of their result's dtype
_RULES = _MOVES | _ARITHMETIC
_DTYPES = set(map(np.dtype, ("bool", "int8", "uint8", "int32", "float32")))
_MOST_COMPUTED = 1 << 16  # elements. XLA computes more without the arrays in between.
_REVERSIBLE = ("transpose", "concatenate", "rev", "reshape", "optimization_barrier", "squeeze", pack_p.name)
_FIRST_LABEL, _MOST_LABELS = 1 << 30, 1 << 29  # as floats, these bits are finite, and 2 or more


def suits_numpy(trace: Trace) -> bool:
    return all(
        len(each.outvars) == 1 and (each.primitive.name in _MOVES or _is_plain(each)) for each in trace.equations
    )


def _is_plain(equation: Equation) -> bool:
    """Whether it is small arithmetic that NumPy defines as XLA does. Not so for integer quotients or saturation."""
    name, result = equation.primitive.name, equation.outvars[0].aval
    dtypes = {atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}
    if name == "convert_element_type" and (equation.invars[0].aval.dtype, result.dtype) == (np.float16, np.float32):
        return True
    if name not in _ARITHMETIC or result.size > _MOST_COMPUTED or not dtypes <= _DTYPES:
        return False
    if len(dtypes) > 1 and name not in _MIXING:  # it has an `out_dtype`
        return False
    return result.dtype == np.float32 or name == "eq" or (name != "div" and np.dtype(np.float32) not in dtypes)


@np.errstate(all="ignore")
def run_in_numpy(trace: Trace, arrays: Sequence[Any], dtype: Any = None) -> list[Any]:
    """The results, which share no memory with `arrays`. A `dtype` takes the place of all those in the trace."""
    known = trace.constants | dict(zip(trace.inputs, arrays, strict=True))
    for equation in trace.equations:
        operands = [np.asarray(x.val if is_literal(x) else known[x], dtype or x.aval.dtype) for x in equation.invars]
        rule, (result,) = _RULES[equation.primitive.name], equation.outvars
        known[result] = (
            np.asarray(rule(*operands, **equation.params))
            .astype(dtype or result.aval.dtype, copy=False)
            .reshape(result.aval.shape)
        )
    packed = {each.outvars[0] for each in trace.equations if each.primitive in (pack_p, pack_codes_p)}
    return [known[var] if var in packed else _aligned(known[var]) for var in trace.outputs]


def _aligned(array: Any) -> Any:
    copy = aligned_empty(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def is_reversible(trace: Trace) -> bool:
    """Whether its one result holds every element of its inputs, bit for bit."""
    return (
        not trace.constants
        and not any(is_literal(atom) for each in trace.equations for atom in each.invars)
        and suits_numpy(trace)
        and all(var.aval.size <= _MOST_LABELS and var.aval.dtype == trace.outputs[0].aval.dtype for var in trace.inputs)
        and all(each.primitive.name in _REVERSIBLE and not each.params.get("winograd") for each in trace.equations)
    )


def recover(trace: Trace, position: int, result: Any) -> Any:
    """One input of a reversible trace, from its result. Running it on labels shows where each element went."""
    aval = trace.inputs[position].aval
    labels = [np.broadcast_to(np.float32(0), var.aval.shape) for var in trace.inputs]
    labels[position] = (
        np.arange(_FIRST_LABEL, _FIRST_LABEL + aval.size, dtype=np.uint32).view(np.float32).reshape(aval.shape)
    )
    places = run_in_numpy(trace, labels, np.float32)[0].reshape(-1).view(np.uint32)
    del labels
    places -= _FIRST_LABEL
    assert np.count_nonzero(places < aval.size) >= aval.size, "the derived array lacks some of its weights"
    found = aligned_empty((aval.size + 1) * aval.dtype.itemsize).view(aval.dtype)
    found[np.minimum(places, aval.size, out=places)] = np.asarray(result).reshape(-1)  # the last one takes the rest
    return found[:-1].reshape(aval.shape)
