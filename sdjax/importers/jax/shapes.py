"""Primitives that move elements by a pattern which the shapes decide."""

from collections.abc import Sequence
from typing import Any

from sdjax.importers.jax.translation import JaxBuilder, ints, is_open, rule
from sdjax.ir.graph import Value


@rule("copy copy_p stage device_put reshard sharding_constraint optimization_barrier")
def unchanged(b: JaxBuilder, *operands: Value, **_: Any) -> Sequence[Value]:
    return operands


@rule("dim_as_value")
def dim_as_value(b: JaxBuilder, *, dim: Any) -> Value:
    return b("cast", b.size(dim), b.dtype)


@rule("reshape")
def reshape(b: JaxBuilder, x: Value, *, new_sizes: Any, dimensions: Sequence[int] | None) -> Value:
    return b.reshaped(b.permuted(x, dimensions or ()), b.shape)


@rule("squeeze")
def squeeze(b: JaxBuilder, x: Value, *, dimensions: Sequence[int]) -> Value:
    return b("squeeze", x, ints(dimensions)) if dimensions else x


@rule("transpose")
def transpose(b: JaxBuilder, x: Value, *, permutation: Sequence[int]) -> Value:
    return b.permuted(x, permutation)


@rule("broadcast_in_dim")
def broadcast(b: JaxBuilder, x: Value, *, shape: Sequence[Any], broadcast_dimensions: Sequence[int]) -> Value:
    sizes = dict(zip(broadcast_dimensions, b.shape_of(0), strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    x = b.permuted(x, [list(sizes).index(axis) for axis in sorted(sizes)])
    x = x if len(sizes) == len(shape) else b.reshaped(x, aligned)
    return x if aligned == tuple(shape) else b("broadcast_to", x, b.sizes(shape))


@rule("iota")
def iota(b: JaxBuilder, *, dtype: Any, shape: Sequence[Any], dimension: int) -> Value:
    steps = b("cast", b.positions(shape[dimension], dimension, len(shape)), b.dtype)
    return steps if len(shape) == 1 else b("broadcast_to", steps, b.sizes(shape))


@rule("empty empty2")
def empty(b: JaxBuilder, **_: Any) -> Value:
    return b("fill", b.sizes(b.shape), b.dtype, 0)


@rule("concatenate")
def concatenate(b: JaxBuilder, *operands: Value, dimension: int) -> Value:
    return b("concat", *operands, axis=dimension)


@rule("stack")
def stack(b: JaxBuilder, *operands: Value, axis: int) -> Value:
    return b("stack", *operands, axis=axis)


@rule("unstack")
def unstack(b: JaxBuilder, x: Value, *, axis: int) -> Sequence[Value]:
    return b.several("unstack", x, axis, len(b.equation.outvars))


@rule("split")
def split(b: JaxBuilder, x: Value, *, sizes: Sequence[Any], axis: int) -> Sequence[Value]:
    return b.several("split", x, len(sizes), int(axis), sizes=b.sizes(sizes))


@rule("tile")
def tile(b: JaxBuilder, x: Value, *, reps: Sequence[Any]) -> Value:
    return b("tile", x, b.sizes(reps))


@rule("rev")
def rev(b: JaxBuilder, x: Value, *, dimensions: Sequence[int]) -> Value:
    return b("reverse", x, ints(dimensions)) if dimensions else x


@rule("slice")
def slice_(b: JaxBuilder, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    axes = [axis for axis, size in enumerate(b.shape_of(0)) if size != b.shape[axis]]
    bounds = (start_indices, limit_indices, strides or (1,) * len(b.shape))
    starts, ends, steps = (b.sizes([each[axis] for axis in axes]) for each in bounds)
    return b("slice_axes", x, starts, ends, axes, steps) if axes else x


@rule("pad")
def pad(b: JaxBuilder, x: Value, fill: Value, *, padding_config: Sequence[Any]) -> Value:
    return padded(b, x, b.shape_of(0), fill, padding_config)


def padded(b: JaxBuilder, x: Value, shape: Sequence[Any], fill: Value, config: Sequence[Sequence[Any]]) -> Value:
    """As `lax.pad`: `config` has for each axis the counts before, after and between its elements."""
    sizes, pairs = list(shape), []
    for axis, (before, after, between) in enumerate(config):
        if between != 0 and sizes[axis] != 0:
            x = b("pad_axes", b("expand_dims", x, axis + 1), [0, b.size(between)], fill, [axis + 1])
            sizes[axis] *= between + 1
            x, after = b.reshaped(x, sizes), after - between
        pairs.append((before, after))
    counts = [pair[side] for side in (0, 1) for pair in pairs]
    if all(count == 0 for count in counts):
        return x
    if any(is_open(count) or count < 0 for count in counts):
        # Padding first and cropping after is right even where one end's crop reaches into the other's padding.
        x = b("pad_axes", x, [b("maximum", b.size(n), 0) if is_open(n) else max(int(n), 0) for n in counts], fill)
        return b("pad_axes", x, [b("minimum", b.size(n), 0) if is_open(n) else min(int(n), 0) for n in counts], fill)
    return b("pad_axes", x, ints(counts), fill)
