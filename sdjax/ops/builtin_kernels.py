"""Registers the built-in kernels for accelerators. Each is tested against its op's own rule on lax.

None is a default: attention's compete with lax on the user's own device, and the others are opt-in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import FLOAT32, DType, is_float
from sdjax.kernels import library_attention
from sdjax.kernels.pallas import attention
from sdjax.kernels.pallas import nms as suppression
from sdjax.kernels.pallas import sru as recurrence
from sdjax.kernels.pallas.backends import BACKENDS, Backend
from sdjax.kernels.registry import Kernel, register
from sdjax.ops.image.nms import suppress, suppress_by_class
from sdjax.ops.nn.attention import default_scale, scaled_dot_product_attention
from sdjax.ops.nn.recurrent import simple_layer
from sdjax.ops.signature import Array, Ints

_ACCELERATORS = frozenset({"cuda", "rocm", "tpu"})
_LIBRARIES = {
    "cudnn": library_attention.by_jax("cudnn"),
    "tokamax": library_attention.by_tokamax,
    "tpu_flash": library_attention.by_tpu_flash,
}


def _register(op: str, name: str, rule: Callable[..., Any], limits: Callable[..., str | None], **more: Any) -> None:
    def refusal(platform: str, *args: Any, **kwargs: Any) -> str | None:
        if any(isinstance(x, jax.Array) and not x.size for x in (*args, *kwargs.values())):
            return "an operand is empty"
        return limits(platform, *args, **kwargs)

    register(Kernel(name, op, rule, refusal, **more))


def _register_pallas(op: str, name: str, rule: Callable[..., Any], limits: Callable[..., Any], **more: Any) -> None:
    """Its limits take the Pallas backend in place of the platform."""
    _register(op, name, rule, lambda platform, *args, **kwargs: limits(BACKENDS[platform], *args, **kwargs), **more)


def _computed_in(*arrays: Array) -> DType:
    """The widest dtype that the rules on lax compute in."""
    return max((x.dtype for x in arrays if is_float(x.dtype) and x.dtype.itemsize > 4), default=FLOAT32)


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    kernel: Callable[..., Array] = attention.attention,
) -> Array:
    def twin(*operands: Array) -> tuple[Array]:
        return (scaled_dot_product_attention(*operands, causal=causal, scale=scale),)

    masks = [] if mask is None else [mask.reshape((1,) * (4 - mask.ndim) + mask.shape)]
    factor = default_scale(q.shape[3]) if scale is None else scale
    return kernel(twin, q, k, v, *masks, causal=causal, scale=factor)


def attention_examples(rng: np.random.Generator, *types: Any) -> list[Any]:
    """Random operands. The mask has what kernels get wrong: a query with no key, -inf and the lowest finite number."""
    arrays = [rng.standard_normal(each.shape, np.float32).astype(each.dtype) for each in types]
    for mask in arrays[3:]:
        rows = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1)
        hidden = rng.random(rows.shape) < 0.25
        hidden[1:2] = True
        if is_float(mask.dtype):
            rows[hidden] = rng.choice([-np.inf, float(jnp.finfo(mask.dtype).min)], rows.shape)[hidden]
            rows[1:2] = -np.inf
        else:
            rows[...] = ~hidden
    return arrays


def _attention_limits(backend: Backend, q: Array, k: Array, v: Array, *_: Any, **__: Any) -> str | None:
    return attention.refusal(backend, q.dtype, max(q.shape[2], k.shape[2]), max(q.shape[3], v.shape[3]))


def _library_limits(name: str, platform: str, q: Array, k: Array, v: Array, *_: Any, **__: Any) -> str | None:
    return library_attention.refusal(name, platform, q, k, v)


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


def _cell_states(gates: Array, candidates: Array, first: Array) -> Array:
    return recurrence.recurrence(gates, (1 - gates) * candidates, first)


def _sru_limits(backend: Backend, x: Array, *_: Any, **__: Any) -> str | None:
    return recurrence.refusal(backend, _computed_in(x), x.shape[2])


_suppression = functools.partial(suppress, suppression.suppress)


def _suppression_limits(backend: Backend, boxes: Array, scores: Array, limit: int, *_: Any, **__: Any) -> str | None:
    return suppression.refusal(backend, _computed_in(boxes), boxes.shape[-2], min(limit, boxes.shape[-2]))


def _by_class(*args: Any, centred: bool, size: Ints | None) -> Array:
    boxes, scores, limit, iou, least = args
    return suppress_by_class(suppression.suppress, boxes, scores, limit, iou, least, centred, size)


_ATTENTION = "scaled_dot_product_attention"
_COMPETES = {"candidate_on": _ACCELERATORS, "examples": attention_examples}
_register_pallas(_ATTENTION, "attention", _attention, _attention_limits, **_COMPETES)
for _name, _library in _LIBRARIES.items():
    _rule = functools.partial(_attention, kernel=functools.partial(library_attention.attention, _library))
    _register(_ATTENTION, _name, _rule, functools.partial(_library_limits, _name), needs_triton=False, **_COMPETES)
_register_pallas("dot_product_attention", "attention", _time_last_attention, _time_last_limits)
_register_pallas("multi_head_dot_product_attention", "attention", _multi_head_attention, _multi_head_limits)
_register_pallas("sru", "sru", functools.partial(simple_layer, _cell_states), _sru_limits)
for _op, _strict in (("non_max_suppression", False), ("non_max_suppression_v3", True)):
    _register_pallas(_op, "non_max_suppression", functools.partial(_suppression, strict=_strict), _suppression_limits)
_register_pallas("batched_non_max_suppression", "non_max_suppression", _by_class, _suppression_limits)
