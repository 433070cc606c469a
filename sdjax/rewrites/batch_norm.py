"""Folding a scale and a shift of each channel, such as batch norm outside training, into the convolution before."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from sdjax.rewrites.editor import Editor
from sdjax.rewrites.primitives import CONVOLUTION, Convolution
from sdjax.rewrites.target import Job
from sdjax.rewrites.trace import Atom, Equation, Trace, Var, variables

_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul}


class _Affine(NamedTuple):
    """A value that is a convolution plus a shift."""

    convolution: Equation
    shift: Atom | None


def fold_batch_norms(trace: Trace, job: Job) -> Trace:
    if not (job.target.rounding and trace.weights and trace.has(CONVOLUTION)):
        return trace
    known: dict[Var, _Affine] = {}

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        name, result = equation.primitive.name, equation.outvars[0]
        if name == CONVOLUTION and Convolution.of(equation) and edit.is_steady(equation.invars[1]):
            known[result] = _Affine(equation, None)
        if name not in _ARITHMETIC:
            return None
        x, other = equation.invars if name == "sub" or _among(equation.invars[0], known) else equation.invars[::-1]
        if not (_among(x, known) and edit.uses[x] == 1 and x.aval == result.aval and _is_per_channel(edit, other)):
            return None
        convolution, shift = known[x]
        if name == "mul":
            edit.note("batch norm folded")
            images, weights = convolution.invars
            scaled = edit.again(convolution, [images, edit.emit(_scaled, weights, other)], result.aval.shape)
            convolution = edit.maker(scaled, CONVOLUTION)
        if shift is not None:
            shift = edit.emit(_combined, shift, other, name=name)
        elif name != "mul":
            shift = other if name == "add" else edit.emit(lax.neg, other)
        folded = convolution.outvars[0] if shift is None else edit.emit(lax.add, convolution.outvars[0], shift)
        known[folded] = _Affine(convolution, shift)
        return folded

    return Editor(trace, job).run(rule)


def _among(atom: Atom, known: dict[Var, _Affine]) -> bool:
    return any(var in known for var in variables([atom]))


def _is_per_channel(edit: Editor, atom: Atom) -> bool:
    return edit.is_steady(atom) and set(atom.aval.shape[:-1]) <= {1}


def _scaled(weights: Any, scale: Any) -> Any:
    return weights * jnp.ravel(scale)


def _combined(shift: Any, other: Any, name: str) -> Any:
    return _ARITHMETIC[name](shift, other)
