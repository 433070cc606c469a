"""Attention, and the positions that it is given. Scores and their softmax are computed in float32 or wider."""

import math

from jax import lax

from sdjax.ir.dtypes import BOOL, is_float
from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import widened, xp
from sdjax.ops.families.activations import softmax
from sdjax.ops.families.diagonals import tri
from sdjax.ops.families.products import wide_product
from sdjax.ops.geometry import need_rank, need_shape
from sdjax.ops.problems import Problem, dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Other


def _default_scale(features: int) -> float:
    return 1 / math.sqrt(max(features, 1))


@op("nn", "op")
def dot_product_attention(
    queries: Float, keys: Float, values: Float, mask: Other | None = None, scaled: bool = True
) -> Array:
    """values @ softmax(keys.T @ queries), with the softmax over the keys, and with **time last**.

    The operands and the result are [batch, features, time] or [batch, heads, features, time]. `scaled` divides the
    scores by sqrt(features). The mask is [batch, keys], with 1 to keep a key and 0 to hide it: (mask - 1) * 1e9 is
    added to the scores. `scaled_dot_product_attention` has the layout of other libraries.
    """
    need_rank(queries, 3, 4)
    need_rank(keys, queries.ndim, queries.ndim)
    need_rank(values, queries.ndim, queries.ndim)
    *leading, features, _ = queries.shape
    steps = keys.shape[-1]
    need_shape(keys, (*leading, features, steps), "keys that differ from the queries only in time, the last axis")
    need_shape(values, (*leading, values.shape[-2], steps), "values that differ from the keys only in features")
    need_shape(mask, (leading[0], steps), "a mask of [batch, keys]")
    scores = wide_product("...fq,...fk->...qk", queries, keys) * (_default_scale(features) if scaled else 1)
    if mask is not None:
        scores += xp.expand_dims(mask.astype(scores.dtype) - 1, range(1, queries.ndim - 1)) * 1e9
    return wide_product("...qk,...fk->...fq", softmax(scores), values).astype(values.dtype)


@op("nn", "op")
def multi_head_dot_product_attention(
    queries: Float,
    keys: Float,
    values: Float,
    wq: Float,
    wk: Float,
    wv: Float,
    wo: Float,
    mask: Other | None = None,
    scaled: bool = True,
) -> Array:
    """`dot_product_attention` on projections of inputs that are [batch, features, time]; gives [batch, out, queries].

    wq, wk and wv are [heads, projected, features], and wo is [heads * projected, out]. There are no biases.
    """
    for x in (queries, keys, values, wq, wk, wv):
        need_rank(x, 3, 3)
    need_rank(wo, 2, 2)
    heads, projected, _ = wq.shape
    need_shape(keys, (len(queries), *keys.shape[1:]), "keys with the batch size of the queries")
    need_shape(values, (len(keys), values.shape[1], keys.shape[2]), "values with the batch size and time of the keys")
    need_shape(wq, (heads, projected, queries.shape[1]), "a wq of [heads, projected, features]")
    need_shape(wk, (heads, projected, keys.shape[1]), "a wk of [heads, projected, features]")
    need_shape(wv, (heads, wv.shape[1], values.shape[1]), "a wv of [heads, projected, features]")
    need_shape(wo, (heads * wv.shape[1], wo.shape[1]), "a wo of [heads * projected, out]")
    q, k, v = (xp.einsum("hpf,bft->bhpt", w, x) for w, x in ((wq, queries), (wk, keys), (wv, values)))
    attended = dot_product_attention(q, k, v, mask, scaled)
    return xp.einsum("bhpt,hpo->bot", attended, wo.reshape(heads, wv.shape[1], wo.shape[1]))


def _masked(scores: Array, mask: Array) -> Array:
    if mask.dtype != bool and not is_float(mask.dtype):
        advice = "Cast it to bool if 1 keeps a key"
        raise dtype_problem(f"needs a mask of booleans or floats, but {{}} is {mask.dtype}. {advice}", mask)
    if mask.ndim == 3 or mask.ndim > 4:  # the first of three axes could be meant as the batch or as the heads
        raise shape_problem(f"needs a mask of rank 4, or of at most 2, but {{}} has rank {mask.ndim}", mask)
    fitting: Ints = tuple(1 if a == 1 else b for a, b in zip(mask.shape, scores.shape[4 - mask.ndim :], strict=True))
    need_shape(mask, fitting, "a mask that broadcasts to [batch, heads, queries, keys]")
    return xp.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)


def _softmax_or_zeros(scores: Array) -> Array:
    greatest = xp.max(lax.stop_gradient(scores), -1, keepdims=True, initial=-math.inf)
    blind = greatest == -math.inf
    weights = xp.exp(scores - xp.where(blind, 0, greatest))
    return weights / xp.where(blind, 1, xp.sum(weights, -1, keepdims=True))


@op("nn", "op")
def scaled_dot_product_attention(
    queries: Float,
    keys: Float,
    values: Float,
    mask: Other | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """softmax(scale * queries @ keys.T + mask) @ values, on [batch, heads, time, features], as in PyTorch.

    `scale` defaults to 1 / sqrt(features). Keys and values may have fewer heads than the queries: each then serves
    a run of neighbouring query heads.

    The mask broadcasts to [batch, heads, queries, keys], so one for padding is [batch, 1, 1, keys]. Booleans keep
    a key where true; floats are added to the scores. With `causal`, query i also sees only the keys 0 to i, so
    queries that follow cached keys need a mask instead. A query that sees no key gives zeros.
    """
    for x in (queries, keys, values):
        need_rank(x, 4, 4)
    (batch, heads, length, features), (_, groups, steps, _) = queries.shape, keys.shape
    need_shape(keys, (batch, groups, steps, features), "keys with the batch size and features of the queries")
    need_shape(values, (batch, groups, steps, values.shape[3]), "values that differ from the keys only in features")
    share = heads // max(groups, 1)
    if share * groups != heads:
        raise shape_problem(f"cannot share the {groups} heads of {{}} among the {heads} of {{}}", keys, queries)
    scores = wide_product("bgqf,bgkf->bgqk", queries.reshape(batch, groups, share * length, features), keys)
    scores = scores.reshape(batch, heads, length, steps) * (_default_scale(features) if scale is None else scale)
    if mask is not None:
        scores = _masked(scores, mask)
    if causal:
        scores = _masked(scores, tri(BOOL, length, steps))
    weights = _softmax_or_zeros(scores).reshape(batch, groups, share * length, steps)
    attended = wide_product("bgqk,bgkf->bgqf", weights, values)
    return attended.reshape(batch, heads, length, values.shape[3]).astype(values.dtype)


@op("nn", "op")
def rotary_embedding(
    x: Float,
    positions: Other | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_size: int | None = None,
) -> Array:
    """x [..., time, features] with its pair of features i turned by the angle position * base^(-2i / rotary_size).

    Only the first `rotary_size` features turn; by default, all. Pair i is the features i and i + rotary_size / 2,
    as in GPT-NeoX, or 2i and 2i + 1 if `interleaved`, as in GPT-J. `positions` is [time] or [batch, time], where
    the batch is the first axis of x, and defaults to 0, 1, 2, ...
    """
    need_rank(x, 2)
    wide, (steps, features) = widened(x), x.shape[-2:]
    size = features if rotary_size is None else rotary_size
    if size % 2 or not 0 <= size <= features:
        raise shape_problem(f"cannot turn {size} of the {features} features of {{}} in pairs", x)
    if not base > 0:
        raise Problem(ArgumentError, f"needs a base above 0, not {base}")
    if positions is None:
        positions = xp.arange(steps, dtype=wide.dtype)
    elif positions.ndim == 2 and x.ndim > 2:
        need_shape(positions, (1 if len(positions) == 1 else len(x), steps), "positions of [batch, time]")
        positions = xp.expand_dims(positions, range(1, x.ndim - 2))
    else:
        need_shape(positions, (steps,), "positions of [time]")
    angles = positions.astype(wide.dtype)[..., None] * base ** (-xp.arange(0, size, 2, dtype=wide.dtype) / size)
    cos, sin = xp.cos(angles), xp.sin(angles)
    a, b = (wide[..., 0:size:2], wide[..., 1:size:2]) if interleaved else xp.split(wide[..., :size], 2, -1)
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return xp.concatenate([turned.reshape(*x.shape[:-1], size).astype(x.dtype), x[..., size:]], -1)
