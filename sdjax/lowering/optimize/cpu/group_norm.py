"""Group and instance norms with their channels last, and marked for their native kernel.

PyTorch exports a group norm as an instance norm between two reshapes, which no transpose can sink through.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.kernels.native.hints import GROUP_NORM, hint_p
from sdjax.lowering.optimize import native
from sdjax.lowering.optimize.cpu.layout import convolved
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.matching import RESHAPES, Dataflow, is_reshape, other_operand
from sdjax.lowering.optimize.native.normalization import match_normalization
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, Var

_FEW_CHANNELS = 8  # with fewer, vectors of channels are mostly empty


class _GroupNorm(NamedTuple):
    """Of [batch, channels, ...]. The gain and the bias have one entry, or one for each group."""

    images: Atom
    result: Var
    groups: int
    epsilon: float
    affine: dict[str, Atom]  # by primitive


def mark_group_norms(trace: Trace, job: Job) -> Trace:
    if not (job.target.rounding and native.is_enabled(job) and (images := convolved(trace))):
        return trace
    flow = Dataflow(trace, rounding=True)
    matches = (_match(flow, each) for each in trace.equations if each.primitive.name in ("mul", "div"))
    found = {norm.result: norm for norm in matches if norm and norm.result in images}

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        if not equation.outvars or (norm := found.get(equation.outvars[0])) is None:
            return None
        x, *affine = edit.read([norm.images, *norm.affine.values()])
        last, options = x.aval.ndim - 1, {"groups": norm.groups, "epsilon": norm.epsilon, "names": tuple(norm.affine)}
        y = edit.emit(_normalized, edit.transposed(x, (0, *range(2, last + 1), 1)), *affine, **options)
        return edit.transposed(y, (0, last, *range(1, last)))

    return Editor(trace, job).run(rule) if found else trace


def _match(flow: Dataflow, equation: Equation) -> _GroupNorm | None:
    norm = match_normalization(flow, equation)
    if norm is None or not norm.centered or len(kept := norm.x.aval.shape[: -norm.axes]) not in (1, 2):
        return None
    images, result, groups, affine = flow.before_reshapes(norm.x), equation.outvars[0], math.prod(kept[1:]), {}
    shape = images.aval.shape
    if len(shape) < 3 or shape[0] != kept[0] or shape[1] % groups or shape[1] < _FEW_CHANNELS:
        return None
    for name in ("mul", "add"):
        if (user := flow.only_user(result, name)) and (other := other_operand(user, result)) is not None:
            other = flow.unbroadcast(other)
            if other.aval.size == 1 or other.aval.size == other.aval.shape[1] == groups:
                affine[name], result = other, user.outvars[0]
    while result.aval.shape != shape and (user := flow.only_user(result, *RESHAPES)) and is_reshape(user):
        result = user.outvars[0]
    return _GroupNorm(images, result, groups, norm.epsilon, affine) if result.aval.shape == shape else None


def _normalized(x: Any, *affine: Any, groups: int, epsilon: float, names: tuple[str, ...]) -> Any:
    given = {"mul": np.float32(1), "add": np.float32(0)} | dict(zip(names, affine, strict=True))
    gain, bias = (jnp.broadcast_to(each.reshape(-1, 1), (groups, 1)) for each in given.values())
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    deviations = grouped - grouped.mean((1, 3), keepdims=True)
    y = deviations / lax.sqrt(lax.square(deviations).mean((1, 3), keepdims=True) + epsilon) * gain + bias
    return hint_p.bind(y.reshape(x.shape), x, gain, bias, kernel=GROUP_NORM, epsilon=epsilon)
