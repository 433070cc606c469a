"""Transposed convolutions without their zeros.

One of stride s spreads its input out with s - 1 zeros between cells, and multiplies by them all. But each of the s
phases of its result meets the input with only every s-th cell of the kernel. So it is a plain convolution with a
shorter kernel and s times the channels, which are then interleaved.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.rewrites.editor import Editor, rewrite
from sdjax.rewrites.primitives import CONVOLUTION, Convolution, channels_last, strided
from sdjax.rewrites.target import Job
from sdjax.rewrites.trace import Atom, Equation, Trace


def split_into_phases(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, CONVOLUTION) if job.target.rounding else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    conv = Convolution.of(equation)
    if conv is None or max(conv.spacing) == 1 or {conv.groups, *conv.strides, *conv.dilation} != {1}:
        return None
    edit.note("transposed convolution in phases")
    return edit.emit(_phases, *equation.invars, conv=conv)


def _phases(x: Any, w: Any, conv: Convolution) -> Any:
    rank, outputs = len(conv.kernel), w.shape[-1]
    # Cell m of the shorter kernel, in phase r, is cell m * s + (s - 1 - r) of the kernel once that is padded in front.
    lengths = [-(-k // s) for k, s in zip(conv.kernel, conv.spacing, strict=True)]
    fronts = [n * s - k for n, s, k in zip(lengths, conv.spacing, conv.kernel, strict=True)]
    w = jnp.pad(w, [*((front, 0) for front in fronts), (0, 0), (0, 0)])
    w = w.reshape(*(size for pair in zip(lengths, conv.spacing, strict=True) for size in pair), *w.shape[-2:])
    cells, phases = list(range(0, 2 * rank, 2)), list(range(1, 2 * rank, 2))
    w = jnp.flip(w, phases).transpose(*cells, 2 * rank, *phases, 2 * rank + 1).reshape(*lengths, x.shape[-1], -1)
    margins, starts = [], []
    for (before, _), front, s, n, size, given in zip(
        conv.padding, fronts, conv.spacing, lengths, conv.sizes, x.shape[1:-1], strict=True
    ):
        first, start = divmod(s - 1 - before - front, s)
        margins.append((-first, first + -(-(start + size) // s) + n - 1 - given, 0))
        starts.append(start)
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *margins, (0, 0, 0)])
    y = lax.conv_general_dilated(
        x, w, (1,) * rank, "VALID", None, None, channels_last(x.ndim), precision=conv.precision
    )
    counts = y.shape[1:-1]
    order = (axis for n in range(1, rank + 1) for axis in (n, n + rank))
    y = y.reshape(len(x), *counts, *conv.spacing, outputs).transpose(0, *order, 2 * rank + 1)
    y = y.reshape(len(x), *map(math.prod, zip(counts, conv.spacing, strict=True)), outputs)
    return strided(y, starts, conv.sizes, (1,) * rank)
