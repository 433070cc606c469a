"""Winograd's convolution (Lavin and Gray, 2015): a 3x3 kernel on tiles of 4x4 takes 36 products for 144."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.rewrites.editor import Editor, rewrite
from sdjax.rewrites.primitives import CONVOLUTION, Convolution
from sdjax.rewrites.target import Job
from sdjax.rewrites.trace import Atom, Equation, Trace

_FEWEST_CHANNELS = 32
_FEWEST_TILES = {4: 32, 2: 32}  # with fewer, reading the larger weights costs more than the products save
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}  # where the polynomials are evaluated, besides infinity


class _Transforms(NamedTuple):
    image: Any
    kernel: Any
    result: Any


@functools.cache
def _transforms(tile: int) -> _Transforms:
    """The Toom-Cook matrices, for which result @ ((kernel @ w) * (image @ x)) is x correlated with w."""
    points = np.array(_POINTS[tile], np.float64)

    def powers(count: int) -> Any:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, n) for n in range(len(points))]
    image = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    scales = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]
    return _Transforms(np.array(image), powers(3) / np.array(scales)[:, None], powers(tile).T)


def use_winograd(trace: Trace, job: Job) -> Trace:
    return rewrite(trace, job, _rule, CONVOLUTION) if job.target.rounding else trace


def _rule(edit: Editor, equation: Equation) -> Atom | None:
    conv, (x, w) = Convolution.of(equation), equation.invars
    if conv is None or conv.kernel != (3, 3) or {conv.groups, *conv.strides, *conv.spacing, *conv.dilation} != {1}:
        return None
    if min(w.aval.shape[2:]) < _FEWEST_CHANNELS or not edit.is_steady(w):
        return None
    for tile, fewest in _FEWEST_TILES.items():
        if x.aval.shape[0] * np.prod([-(-size // tile) for size in conv.sizes]) >= fewest:
            edit.note("Winograd")
            return edit.emit(_convolve, x, w, conv=conv, tile=tile)
    return None


def _convolve(x: Any, w: Any, conv: Convolution, tile: int) -> Any:
    (image, kernel, result), span = _transforms(tile), tile + 2
    down, across = counts = [-(-size // tile) for size in conv.sizes]
    sides = zip(conv.padding, counts, x.shape[1:3], strict=True)
    whole_tiles = tuple((before, count * tile + 2 - size - before) for (before, _), count, size in sides)
    x = conv._replace(padding=whole_tiles).padded(x)
    for new, (axis, count) in enumerate(((1, down), (3, across))):
        x = lax.optimization_barrier(x)  # or XLA computes it again for each slice
        x = _mixed(image, [lax.slice_in_dim(x, n, n + (count - 1) * tile + 1, tile, axis) for n in range(span)], new)
    weights = _both_ways(kernel, w).reshape(span**2, *w.shape[2:])
    y = jnp.matmul(x.reshape(span**2, -1, x.shape[-1]), weights, precision=conv.precision)
    y = _both_ways(result, y).reshape(tile, tile, -1, down, across, w.shape[-1]).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(-1, down * tile, across * tile, w.shape[-1])[:, : conv.sizes[0], : conv.sizes[1]]


def _mixed(matrix: Any, parts: Sequence[Any], axis: int) -> Any:
    """The matrix times the parts, along a new axis. As sums of broadcasts, this is one loop."""
    others = tuple(1 + n for n in range(parts[0].ndim + 1) if n != axis)
    columns = np.expand_dims(matrix.T.astype(np.float32), others)
    terms = [lax.mul(column, lax.expand_dims(part, [axis])) for column, part in zip(columns, parts, strict=True)]
    return functools.reduce(lax.add, terms)


def _both_ways(matrix: Any, x: Any) -> Any:
    """The matrix times both of the first axes, which may be flattened already."""
    both = np.kron(matrix, matrix).astype(np.float32)
    return lax.dot(both, x.reshape(both.shape[1], -1), precision="highest")
