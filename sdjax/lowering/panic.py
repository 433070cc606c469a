"""Stopping at the first op that gives NaN or infinity."""

from typing import Any

import jax
import numpy as np

from sdjax.ir.dtypes import kind_of
from sdjax.ir.errors import NonFiniteError, printable
from sdjax.ir.graph import Value
from sdjax.lowering.stepwise import Execution


def panic(execution: Execution, *, nan: bool = True, inf: bool = False) -> None:
    """Raise if one of the op's results holds what is looked for."""
    node = execution.node
    for array in map(np.asarray, jax.tree.leaves(list((execution.outputs or {}).values()))):
        if kind_of(array.dtype) in "fc" and (bad := (nan & np.isnan(array)) | (inf & np.isinf(array))).any():
            sources = "".join(_span(value, found) for value, found in execution.inputs.items())
            raise NonFiniteError(
                f"{node!r} gave {array[bad][0]} in {int(bad.sum())} of {array.size} elements.{sources}\n  {node.origin}"
            )


def _span(value: Value, found: Any) -> str:
    arrays = jax.tree.leaves(found)
    if len(arrays) != 1 or not (array := np.asarray(arrays[0])).size or kind_of(array.dtype) not in "biuf":
        return ""
    with np.errstate(invalid="ignore"):
        return f"\n  its input {printable(value.name)} runs from {array.min()} to {array.max()}"
