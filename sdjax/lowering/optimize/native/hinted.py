"""Tree ensembles, RoiAlign, resizing and log-softmax, which their ops mark with hints, as native kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sdjax.kernels.native import calls
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.matching import Dataflow, Fusion, call
from sdjax.lowering.optimize.trace import Atom, Equation

# By the hint's name: the kernel, and the dtypes that it takes.
_KERNELS: dict[str, tuple[Callable[..., Any], list[type]]] = {
    "tree leaves": (calls.tree_leaves, [np.float32, np.float32, np.int32, np.int32]),
    "sum of leaves": (calls.sum_leaves, [np.int32, np.float32]),
    "RoiAlign": (calls.roi_align, [np.float32, np.float32, np.int32]),
    "log-softmax": (calls.log_softmax, [np.float32]),
    "resize": (calls.blend, [np.float32, np.int32, np.float32]),
}


def find_hinted(flow: Dataflow, hint: Equation) -> Fusion | None:
    params, operands = dict(hint.params), hint.invars[1:]
    name = params.pop("kernel")
    if name not in _KERNELS or [atom.aval.dtype for atom in operands] != _KERNELS[name][1]:
        return None

    def emit(edit: Editor) -> Atom:
        return call(edit, _KERNELS[name][0], *edit.read(operands), **params)

    return Fusion(name, operands, hint.outvars[0], emit)
