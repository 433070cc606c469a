"""Normalisation and attention."""

import numpy as np
from scipy import special, stats

from tests.ops.harness import array, bools, case, floats, ints, positive

X = floats(2, 3, 4)
IMAGES = floats(2, 4, 3, 2)


def standardized(x, axis, epsilon=0.0):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def group_norm(x, groups, epsilon=1e-5):
    return np.concatenate([standardized(part, (1, 2, 3), epsilon) for part in np.split(x, groups, 1)], 1)


def channels(vector):
    return vector[:, None, None]


def fused(x, scale, offset):
    return standardized(x, (0, 1, 2), 1e-3) * scale + offset, x.mean((0, 1, 2)), x.var((0, 1, 2), ddof=1)


def time_last(q, k, v, mask=None, scaled=True):
    result = np.zeros(v.shape[:-1] + q.shape[-1:])
    for index in np.ndindex(q.shape[:-2]):
        kept = slice(None) if mask is None else mask[index[0]] == 1
        scores = k[index][:, kept].T @ q[index] / (np.sqrt(q.shape[-2]) if scaled else 1)
        result[index] = v[index][:, kept] @ special.softmax(scores, 0)
    return result


def multi_head(q, k, v, wq, wk, wv, wo, mask=None, scaled=True):
    heads = [time_last(a @ q, b @ k, c @ v, mask, scaled) for a, b, c in zip(wq, wk, wv, strict=True)]
    return wo.T @ np.concatenate(heads, 1)


def attention(q, k, v, mask=None, causal=False, scale=None):
    result = np.zeros(q.shape[:3] + v.shape[3:])
    added = 0.0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    added = np.broadcast_to(added, q.shape[:3] + k.shape[2:3])
    for b, h, t in np.ndindex(q.shape[:3]):
        group = h * k.shape[1] // q.shape[1]
        scores = k[b, group] @ q[b, h, t] * (scale or q.shape[3] ** -0.5) + added[b, h, t]
        seen = [s for s in range(k.shape[2]) if scores[s] > -np.inf and (s <= t or not causal)]
        if seen:
            result[b, h, t] = special.softmax(scores[seen]) @ v[b, group, seen]
    return result


def rotary(x, positions, size, base=10000.0, interleaved=False):
    result = x.copy()
    for i in range(size // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + size // 2)
        turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * positions * base ** (-2 * i / size))
        result[..., a], result[..., b] = turned.real, turned.imag
    return result


KEPT = array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], np.int32)
HEADS = floats(2, 3, 2), floats(2, 4, 5), floats(2, 2, 5), *(floats(2, 3, n) / 2 for n in (3, 4)), floats(2, 2, 2)
QKV = floats(2, 4, 3, 2), floats(2, 2, 5, 2), floats(2, 2, 5, 3)
PADDED = array([[0, 1, 1, 0, 1], [1, 1, 0, 0, 0]], bool)[:, None, None]  # under `causal`, one query sees nothing
ADDED = np.where(array([[1, 0, 1, 1, 1], [0] * 5, [1] * 5], bool), floats(3, 5), np.float32(-np.inf))

CASES = [
    case("bias_add", lambda x, b: x + b[:, None], floats(2, 3, 3), floats(3), True),
    case("bias_add", np.add, ints(2, 3), ints(3)),
    case("standardize", lambda x: stats.zscore(x, (0, 2)), X, (0, -1)),
    case("standardize", lambda x: standardized(x, None, 0.5), X, epsilon=0.5),
    case("standardize", lambda x: x, floats(2, 0), 1),
    case("layer_norm", lambda x, g, b: stats.zscore(x, -1) * g + b, X, floats(4), floats(4, seed=1)),
    case(
        "layer_norm",
        lambda x, g: standardized(x, (1, 2), 0.1) * g[:, None],
        *(X, floats(3), None, True, (1, 2)),
        epsilon=0.1,
    ),
    case("layer_norm", lambda x: stats.zscore(x, 1), X, channels_first=True),
    case("rms_norm", lambda x, g: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * g, X, floats(4)),
    case(
        "rms_norm",
        lambda x, g: x / np.sqrt((x * x).mean((0, 2), keepdims=True) + 0.5) * g[:, None],
        *(X, floats(2, 4), (2, 0)),
        epsilon=0.5,
    ),
    case(
        "group_norm",
        lambda x, g, b: group_norm(x, 2) * channels(g) + channels(b),
        *(IMAGES, 2, floats(4), floats(4, seed=1)),
    ),
    case(
        "group_norm",
        lambda x: np.moveaxis(group_norm(np.moveaxis(x, 3, 1), 3, 0.1), 1, 3),
        *(floats(2, 2, 3, 6), 3),
        channels_first=False,
        epsilon=0.1,
    ),
    case(
        "batch_norm",
        lambda x, m, v, g, b: (x - channels(m)) / np.sqrt(channels(v) + 0.1) * channels(g) + channels(b),
        *(IMAGES, floats(4), positive(4), floats(4, seed=1), floats(4, seed=2), 0.1, 1),
    ).but(training=True),
    case("batch_norm", lambda x, m, v: (x - m) / np.sqrt(v + 1e-5), X, floats(4), positive(4), decay=0.9),
    case("batch_norm", lambda x, m, v: (x - m) / np.sqrt(v + 1e-5), X, floats(3, 4), positive(1, 3, 4), axis=(1, 2)),
    case("fused_batch_norm", fused, IMAGES, floats(2), floats(2, seed=1)),
    case(
        "fused_batch_norm",
        lambda x, g, b, m, v: ((x - channels(m)) * channels(g / np.sqrt(v + 1e-3)) + channels(b), m, v),
        *(IMAGES, floats(4), floats(4, seed=1), floats(4, seed=2), positive(4)),
        data_format="NCHW",
        is_training=False,
    ),
    case("dot_product_attention", time_last, X, floats(2, 3, 5), floats(2, 2, 5), KEPT),
    case(
        "dot_product_attention",
        lambda *arrays: time_last(*arrays, scaled=False),
        *(floats(2, 2, 3, 4), floats(2, 2, 3, 5), floats(2, 2, 1, 5), KEPT.astype(bool), False),
    ),
    case("multi_head_dot_product_attention", multi_head, *HEADS, floats(4, 3), KEPT),
    case(
        "multi_head_dot_product_attention",
        lambda *arrays: multi_head(*arrays, scaled=False),
        *HEADS,
        floats(4, 3),
        scaled=False,
    ),
    case("scaled_dot_product_attention", lambda *arrays: attention(*arrays, causal=True), *QKV, PADDED, causal=True),
    case("scaled_dot_product_attention", lambda *arrays: attention(*arrays, scale=0.3), *QKV, ADDED, scale=0.3),
    case("scaled_dot_product_attention", attention, *QKV, bools(1, 4, 3, 5)),
    case("scaled_dot_product_attention", attention, floats(1, 2, 3, 2), floats(1, 2, 0, 2), floats(1, 2, 0, 3)),
    case("rotary_embedding", lambda x: rotary(x, np.arange(3), 6), floats(2, 2, 3, 6)),
    case(
        "rotary_embedding",
        lambda x, p: rotary(x, p[:, None], 4, 100.0, True),
        *(floats(2, 2, 3, 7), ints(2, 3, low=0)),
        base=100,
        interleaved=True,
        rotary_size=4,
    ),
    case("rotary_embedding", lambda x, p: rotary(x, p, 4), floats(3, 5), positive(3), rotary_size=4),
]
