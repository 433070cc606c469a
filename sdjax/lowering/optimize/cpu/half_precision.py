"""float16 products and convolutions on the float32 kernels. XLA also sums them in float32, and rounds the result."""

import numpy as np
from jax import lax
from jax.extend import core

from sdjax.lowering.optimize import native
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.native.matmul import MOST_BYTES_TO_PACK
from sdjax.lowering.optimize.primitives import CONVOLUTION, MATMUL
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, size_in_bytes

_FLOAT32 = np.dtype(np.float32)


def widen_products(trace: Trace, job: Job) -> Trace:
    # The float32 weights lie beside the stored ones.
    if not native.is_enabled(job) or 2 * sum(map(size_in_bytes, trace.weights)) > MOST_BYTES_TO_PACK:
        return trace
    return rewrite(trace, job, _rule, MATMUL, CONVOLUTION) if any(map(_is_half, trace.equations)) else trace


def _is_half(equation: Equation) -> bool:
    return (
        equation.primitive.name in (MATMUL, CONVOLUTION)
        and all(atom.aval.dtype == np.float16 for atom in equation.invars)
        and equation.outvars[0].aval.dtype in (np.float16, np.float32)
        and isinstance(equation.params["precision"], tuple | None)
    )


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    if not _is_half(equation):
        return None
    edit.note("float16 product widened")
    (result,) = equation.outvars
    operands = [edit.emit(lax.convert_element_type, x, new_dtype=_FLOAT32) for x in equation.invars]
    wide = core.Var(result.aval.update(dtype=_FLOAT32))
    params = equation.params | {"preferred_element_type": _FLOAT32}
    edit.append(equation.replace(invars=operands, outvars=[wide], params=params))
    return edit.emit(lax.convert_element_type, wide, new_dtype=result.aval.dtype)
