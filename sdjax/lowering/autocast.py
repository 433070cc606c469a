"""Mixed precision: products and convolutions take 16-bit operands, and all else stays in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from sdjax.ir.dtypes import FLOAT32, DType
from sdjax.ops import Op
from sdjax.ops.promotion import Weak

# The families whose time goes into matrix products. A name that ends so is one of them.
_FAMILIES = ("products", "convolutions", "attention")


def autocast(
    op: Op, params: Sequence[str], operands: list[Any], dtype: DType, run: Callable[[list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """`run(operands)`, in `dtype` where that pays. The results have the dtypes that they would have had."""
    shared = [
        position
        for position, name in enumerate(params)
        if (marker := op.params[name].operand) and marker.shared and not isinstance(operands[position], Weak)
    ]
    if not op.rule.__module__.endswith(_FAMILIES) or any(operands[p].dtype != FLOAT32 for p in shared):
        return run(operands)
    narrowed = [jnp.asarray(x).astype(dtype) if position in shared else x for position, x in enumerate(operands)]
    return [result.astype(FLOAT32) if shared and result.dtype == dtype else result for result in run(narrowed)]
