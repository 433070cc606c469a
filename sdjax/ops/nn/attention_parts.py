"""Helpers around `scaled_dot_product_attention` in imported models: heads, KV caches, masks and scores."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import FLOAT32, is_float
from sdjax.ir.types import TensorType
from sdjax.ops.context import nan_unless, require_range, widened
from sdjax.ops.geometry import clash, need_rank, need_shape
from sdjax.ops.math.arithmetic import rounded
from sdjax.ops.nn.attention import scaled_scores, weighted_values
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index, Other, OwnFloat, Shaped, Static


def unpack_heads(x: Array, heads: int) -> Array:
    """x [batch, time, heads * features] as [batch, heads, time, features], unless it is that already."""
    need_rank(x, 3, 4)
    if x.ndim == 4:
        return x
    if heads < 1 or x.shape[2] % heads:
        raise shape_problem(f"cannot split the {x.shape[2]} features of {{}} into {heads} heads", x)
    return jnp.swapaxes(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)


@op(results=3)
def split_heads(
    queries: OwnFloat,
    keys: OwnFloat | None = None,
    values: OwnFloat | None = None,
    bias: OwnFloat | None = None,
    *,
    heads: int = 0,
    key_heads: int = 0,
) -> tuple[Array, ...]:
    """Queries, keys and values [batch, time, heads * features] as [batch, heads, time, features].

    One that has four axes stays as it is; the others get their part of the joined bias. Those that are left out are
    packed in the last one given: along its features, or along axis 3 of [batch, time, heads, parts, features].
    """
    parts, counts = [each for each in (queries, keys, values) if each is not None], (heads, key_heads, key_heads)
    if len(parts) < 3:
        packed, shares = parts.pop(), counts[len(parts) :]
        if packed.ndim == 5:
            need_shape(packed, (*packed.shape[:2], heads, len(shares), packed.shape[4]), "parts along axis 3")
            parts += [lax.collapse(each, 2) for each in jnp.unstack(packed, axis=3)]
        else:
            need_rank(packed, 3, 3)
            parts += jnp.split(packed, np.cumsum(shares[:-1]) * unpack_heads(packed, sum(shares)).shape[3], 2)
    results = [unpack_heads(part, count) for part, count in zip(parts, counts, strict=True)]
    if bias is not None:
        widths = [each.shape[1] * each.shape[3] for each in results]
        need_shape(bias, (sum(widths),), "a bias for the features of the queries, keys and values")
        for n, share in enumerate(jnp.split(bias, np.cumsum(widths[:-1]))):
            if parts[n].ndim == 3:
                results[n] += unpack_heads(share[None, None].astype(results[n].dtype), counts[n])
    return tuple(results)


def _merged_type(x: TensorType, like: TensorType) -> TensorType:
    """Inference can lose the rank in attention over a cache, whose open sizes must agree in several ways."""
    batch, heads, time, features = x.shape if x.shape and len(x.shape) == 4 else (None,) * 4
    if like.shape is None or len(like.shape) == 4:
        return TensorType(like.dtype, like.shape and (batch, heads, time, features))
    return TensorType(like.dtype, (batch, time, None if heads is None or features is None else heads * features))


@op(infer=_merged_type)
def merge_heads(x: Float, like: Shaped) -> Array:
    """x [batch, heads, time, features] in the dtype of `like`, with its heads joined unless `like` has four axes."""
    need_rank(x, 4, 4)
    x = x.astype(jnp.result_type(like.dtype))
    return x if like.ndim == 4 else lax.collapse(jnp.swapaxes(x, 1, 2), 2)


def each_example(numbers: Array, batch: int, role: str) -> Array:
    """A scalar or per-example integer, reshaped to rank 4."""
    if numbers.size not in (1, batch):
        raise shape_problem(f"needs {role} for each of {batch} examples, but {{}} has {numbers.size}", numbers)
    return jnp.asarray(numbers).astype(np.int32).reshape(numbers.size, 1, 1, 1)


def _rank4_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Check that a mask broadcasts to the scores, and expand it to rank 4."""
    if mask.ndim > 4 or clash(mask.shape, shape) or np.broadcast_shapes(mask.shape, shape) != shape:
        raise shape_problem(f"needs a mask that broadcasts to [batch, heads, queries, keys] {shape}, not {{}}", mask)
    return jnp.expand_dims(mask, range(4 - mask.ndim))


@op()
def attention_mask(
    queries: Shaped,
    keys: Shaped,
    mask: Other | None = None,
    lengths: Index | None = None,
    offsets: Index | None = None,
    *,
    before: int | None = None,
    after: int | None = None,
    pad_mask: bool = False,
) -> Array:
    """The mask for `scaled_dot_product_attention` that combines `mask` with length and window limits.

    Each example sees only its first `lengths` keys. Its query i stands at key i + offsets, and sees at most `before`
    keys before that and `after` keys after it. There is one offset, one for each example, or [batch or 1, queries].
    With `pad_mask`, keys beyond the end of the mask are hidden.
    """
    need_rank(queries, 4, 4)
    need_rank(keys, 4, 4)
    batch, steps = len(queries), keys.shape[2]
    places, seen = lax.iota(np.int32, steps).reshape(1, 1, 1, steps), jnp.ones((1, 1, 1, 1), bool)
    if lengths is not None:
        require_range(lengths, 0, steps + 1, f"got the length {{value}} for {steps} keys")
        seen &= places < each_example(lengths, batch, "a length")
    ahead = places - lax.broadcasted_iota(np.int32, (1, 1, queries.shape[2], 1), 2)
    if offsets is not None and offsets.shape in ((1, queries.shape[2]), (batch, queries.shape[2])):
        ahead -= jnp.asarray(offsets).astype(np.int32)[:, None, :, None]
    elif offsets is not None:
        ahead -= each_example(offsets, batch, "an offset")
    for distance, most in ((-ahead, before), (ahead, after)):
        if most is not None:
            seen &= distance <= min(most, np.iinfo(np.int32).max)
    if mask is None:
        return seen
    if mask.dtype != bool and not is_float(mask.dtype):
        mask = mask.astype(FLOAT32)
    hidden = jnp.asarray(False if mask.dtype == bool else -math.inf, mask.dtype)
    if pad_mask and mask.ndim and mask.shape[-1] < steps:
        mask = jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, steps - mask.shape[-1])], constant_values=hidden)
    return jnp.where(seen, _rank4_mask(mask, (*queries.shape[:3], steps)), hidden)


@op()
def key_padding_bias(padding: Index, keys: Shaped, *, fill: float = -10000.0) -> Array:
    """What to add to attention scores: `fill` for the keys [batch, heads, time, features] that are padding, else 0.

    `padding` is [batch, keys] or [batch, queries, keys] with 0 for padding; or each example's end; or all the ends and
    then all the starts.
    """
    need_rank(padding, 1, 3)
    need_rank(keys, 4, 4)
    (batch, _, steps, _), padding = keys.shape, jnp.asarray(padding)
    if padding.ndim > 1:
        kept = jnp.expand_dims(padding > 0, range(1, 5 - padding.ndim))
    else:
        # 3 * batch + 2 numbers are the ends too, followed by offsets that only packed kernels read.
        if len(padding) not in (batch, 2 * batch, 3 * batch + 2):
            raise shape_problem(f"needs an end, or an end and a start, for each of {batch} examples, not {{}}", padding)
        places = lax.iota(np.int32, steps).reshape(1, 1, 1, steps)
        kept = places < each_example(padding[:batch], batch, "an end")
        if len(padding) == 2 * batch:
            kept &= places >= each_example(padding[batch:], batch, "a start")
    return jnp.where(kept, np.float32(0), np.float32(fill))


@op()
def extend_cache(new: Float, cache: Float | None = None, *, starts: Index, least_size: Static[int]) -> Array:
    """A cache [batch, heads, time, features] of at least `least_size` steps, with `new` from each example's start on.

    Zeros follow it.
    """
    need_rank(new, 4, 4)
    (batch, heads, steps, features), cache = new.shape, new[:, :, :0] if cache is None else cache
    need_rank(cache, 4, 4)
    need_shape(cache, (batch, heads, held := cache.shape[2], features), "a cache that differs only in time")
    size = max(held, least_size)
    limit = min(held, size - steps)
    require_range(starts, 0, limit + 1, f"cannot write {steps} steps after {{value}} of {held}, in a cache of {size}")
    first = each_example(starts, batch, "a start")
    places = lax.iota(np.int32, size).reshape(1, 1, size, 1) - first
    written = jnp.take_along_axis(new, places, 2, mode="fill", fill_value=0) if steps else 0
    kept = jnp.pad(cache, ((0, 0), (0, 0), (0, size - held), (0, 0)))
    return nan_unless((first >= 0) & (first <= limit), jnp.where(places < 0, kept, written))


def _evicted(lengths: Array, cache: Array, window: int) -> Array:
    """How many of each example's steps a windowed cache has dropped. When it is full, it drops all that it can."""
    need_rank(cache, 4, 4)
    block = max(cache.shape[2] - window + 1, 1)
    return (jnp.maximum(each_example(lengths, len(cache), "a length") - cache.shape[2], 0) + block - 1) // block * block


def _steps_from(cache: Array, first: Array, size: int) -> Array:
    places = first + lax.iota(np.int32, size).reshape(1, 1, size, 1)
    return jnp.where(places < 0, 0, jnp.take_along_axis(cache, places, 2, mode="fill", fill_value=0))


@op(infer=lambda cache, like, **_: TensorType(cache.dtype, like.shape))
def window_cache(cache: Float, like: Shaped, lengths: Index, *, window: int) -> Array:
    """The latest of each example's `lengths` steps of a cache [batch, heads, time, features], in the shape of `like`.

    They start at row 0, and are at least `window` steps if there are so many.
    """
    first = _evicted(lengths, like, window)
    if like.shape[2] < window:
        raise shape_problem(f"needs room for a window of {window} steps, but {{}} has {like.shape[2]}", like)
    return _steps_from(cache, first, like.shape[2])


@op()
def unwindow_cache(cache: Float, lengths: Index, size: Static[int], *, window: int) -> Array:
    """Undoes `window_cache`: `size` steps, each at its position in the sequence, with zeros for the dropped ones."""
    return _steps_from(cache, -_evicted(lengths, cache, window), size)


@op(results=2)
def attention_with_scores(
    queries: Float,
    keys: Float,
    values: Float,
    mask: Other | None = None,
    sinks: Float | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    stage: Literal["scaled", "capped", "masked", "weights"] = "weights",
) -> tuple[Array, Array]:
    """`scaled_dot_product_attention`, and its scores [batch, heads, queries, keys] as they are after some stage.

    A `softcap` above 0 turns the scaled scores into softcap * tanh(scores / softcap). `sinks`, one for all heads or
    one for each, is the score of a further key that has no value.
    """
    scaled = scaled_scores(queries, keys, values, scale)
    shape = scaled.shape
    masked = capped = softcap * jnp.tanh(scaled / softcap) if softcap > 0 else scaled
    if mask is not None:
        mask = _rank4_mask(mask, shape)
        masked = jnp.where(mask, capped, -math.inf) if mask.dtype == bool else capped + mask.astype(capped.dtype)
    masked = rounded(masked)
    sink = (
        jnp.asarray(-math.inf, scaled.dtype) if sinks is None else _rank4_mask(widened(sinks).reshape(-1, 1, 1), shape)
    )
    greatest = lax.stop_gradient(jnp.maximum(jnp.max(masked, -1, keepdims=True, initial=-math.inf), sink))
    shift = jnp.where(blind := greatest == -math.inf, 0, greatest)
    weights = jnp.exp(masked - shift)
    weights /= jnp.where(blind, 1, jnp.sum(weights, -1, keepdims=True) + jnp.exp(sink - shift))
    scores = {"scaled": scaled, "capped": capped, "masked": masked, "weights": weights}[stage]
    return weighted_values(weights, values), scores.astype(queries.dtype)
