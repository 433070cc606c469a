"""The built-in kernels, as stand-ins for ops. Each op's own rule is the twin that its kernel is tested against.

A kernel gets a platform in `_MEASURED_WINS` once `benchmarks/kernels.py` shows it to be faster there.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import FLOAT32, DType, is_float
from sdjax.kernels import attention, recurrence, suppression
from sdjax.kernels.backends import BACKENDS, Backend
from sdjax.ops.choosing import KERNELS, Kernel
from sdjax.ops.context import settle, widened
from sdjax.ops.families.attention import scaled_dot_product_attention
from sdjax.ops.families.detection import suppress_by_class
from sdjax.ops.families.recurrent import narrowed, project, start_state
from sdjax.ops.signature import Array, Ints

_MEASURED_WINS: dict[str, tuple[str, ...]] = {"attention": (), "sru": (), "non_max_suppression": ()}


def _stand_in(op: str, name: str, rule: Callable[..., Any], limits: Callable[..., str | None]) -> None:
    def refusal(platform: str, *args: Any, **kwargs: Any) -> str | None:
        if any(isinstance(x, jax.Array) and not x.size for x in (*args, *kwargs.values())):
            return "an operand is empty"
        return limits(BACKENDS[platform], *args, **kwargs)

    KERNELS[op] = Kernel(name, rule, refusal, frozenset(_MEASURED_WINS[name]))


def _computed_in(*arrays: Array) -> DType:
    """The widest dtype that the rules on lax compute in."""
    return max((x.dtype for x in arrays if is_float(x.dtype) and x.dtype.itemsize > 4), default=FLOAT32)


def _attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, *, causal: bool = False, scale: float | None = None
) -> Array:
    def twin(*operands: Array) -> tuple[Array]:
        return (scaled_dot_product_attention(*operands, causal=causal, scale=scale),)

    masks = [] if mask is None else [mask.reshape((1,) * (4 - mask.ndim) + mask.shape)]
    factor = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    return attention.attention(twin, q, k, v, *masks, causal=causal, scale=factor)


def _attention_limits(backend: Backend, q: Array, k: Array, v: Array, *_: Any, **__: Any) -> str | None:
    return attention.refusal(backend, q.dtype, max(q.shape[2], k.shape[2]), max(q.shape[3], v.shape[3]))


def _time_last_attention(q: Array, k: Array, v: Array, mask: Array | None, scaled: bool) -> Array:
    bias = None if mask is None else (mask.astype(FLOAT32)[:, None, None] - 1) * 1e9
    turned = [jnp.swapaxes(x if x.ndim == 4 else x[:, None], 2, 3) for x in (q, k, v)]
    attended = _attention(turned[0], turned[1], turned[2], bias, scale=None if scaled else 1.0)
    return jnp.swapaxes(attended, 2, 3).reshape(*v.shape[:-1], q.shape[-1])


def _time_last_limits(backend: Backend, q: Array, k: Array, v: Array, *_: Any) -> str | None:
    return attention.refusal(backend, q.dtype, max(q.shape[-1], k.shape[-1]), max(q.shape[-2], v.shape[-2]))


def _multi_head_attention(*args: Any) -> Array:
    inputs, weights, (wo, mask, scaled) = args[:3], args[3:6], args[6:]
    q, k, v = (jnp.einsum("hpf,bft->bhpt", w, x) for w, x in zip(weights, inputs, strict=True))
    return jnp.einsum("bhpt,hpo->bot", _time_last_attention(q, k, v, mask, scaled), wo.reshape(*v.shape[1:3], -1))


def _multi_head_limits(backend: Backend, q: Array, k: Array, v: Array, wq: Array, wk: Array, wv: Array, *_: Any) -> Any:
    return attention.refusal(backend, q.dtype, max(q.shape[2], k.shape[2]), max(wq.shape[1], wv.shape[1]))


def _sru(x: Array, first: Array | None, mask: Array | None, *, weights: Array, bias: Array | None) -> tuple[Array, ...]:
    x = jnp.moveaxis(x, 2, 0)
    x, n = x if mask is None else x * mask, x.shape[2]
    candidate, f, r = jnp.split(project(x, weights.T, None if bias is None else jnp.pad(bias, (n, 0))), 3, -1)
    f, r = lax.logistic(f), lax.logistic(r)
    c = recurrence.recurrence(f, (1 - f) * candidate, start_state(first, x.shape[1:], x, "a cell state"))
    return tuple(jnp.moveaxis(each, 0, 2) for each in narrowed((r * lax.tanh(c) + (1 - r) * widened(x), c), x))


def _sru_limits(backend: Backend, x: Array, *_: Any, **__: Any) -> str | None:
    return recurrence.refusal(backend, _computed_in(x), x.shape[2])


def _suppression(*, strict: bool) -> Callable[..., Array]:
    def rule(boxes: Array, scores: Array, limit: int, iou: float, least: float, *, size: Ints | None) -> Array:
        scores, limit = lax.stop_gradient(scores.astype(_computed_in(scores))), min(limit, len(boxes))
        order = jnp.argsort(-scores, stable=True).astype(np.int32)
        corners, scores = jnp.take(boxes.astype(FLOAT32), order, 0, mode="clip"), jnp.take(scores, order, mode="clip")
        low, high = jnp.minimum(corners[:, :2], corners[:, 2:]), jnp.maximum(corners[:, :2], corners[:, 2:])
        kept = suppression.suppress(low, high, scores > least if strict else scores >= least, iou, limit, strict=strict)
        (length,) = settle(jnp.sum(kept >= 0), size)
        kept = jnp.where(kept >= 0, jnp.take(order, kept, mode="clip"), -1)
        return jnp.pad(kept[:length], (0, max(length - limit, 0)), constant_values=-1)

    return rule


def _suppression_limits(backend: Backend, boxes: Array, scores: Array, limit: int, *_: Any, **__: Any) -> str | None:
    return suppression.refusal(backend, _computed_in(boxes), boxes.shape[-2], min(limit, boxes.shape[-2]))


def _by_class(*args: Any, centred: bool, size: Ints | None) -> Array:
    boxes, scores, limit, iou, least = args
    return suppress_by_class(suppression.suppress, boxes, scores, limit, iou, least, centred, size)


_stand_in("scaled_dot_product_attention", "attention", _attention, _attention_limits)
_stand_in("dot_product_attention", "attention", _time_last_attention, _time_last_limits)
_stand_in("multi_head_dot_product_attention", "attention", _multi_head_attention, _multi_head_limits)
_stand_in("sru", "sru", _sru, _sru_limits)
_stand_in("non_max_suppression", "non_max_suppression", _suppression(strict=False), _suppression_limits)
_stand_in("non_max_suppression_v3", "non_max_suppression", _suppression(strict=True), _suppression_limits)
_stand_in("batched_non_max_suppression", "non_max_suppression", _by_class, _suppression_limits)
