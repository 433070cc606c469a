import numpy as np
from scipy.spatial import distance

from tests.ops.harness import array, bools, case, floats, ints, positive

X, A, B = floats(2, 3, 4), positive(3, 4), positive(3, 4, seed=1)
WITH_ZERO_ROW = array([[3, -4], [0, 0], [0.3, 0.4]])
NORMS = {
    "norm1": lambda x, **a: abs(x).sum(**a),
    "norm2": lambda x, **a: np.sqrt((x * x).sum(**a)),
    "normmax": lambda x, **a: abs(x).max(**a),
    "squared_norm": lambda x, **a: (x * x).sum(**a),
}
PAIRS = {
    "dot": np.dot,
    "euclidean_distance": distance.euclidean,
    "manhattan_distance": distance.cityblock,
    "cosine_distance": distance.cosine,
    "cosine_similarity": lambda x, y: 1 - distance.cosine(x, y),
    "jaccard_distance": lambda x, y: 1 - np.minimum(x, y).sum() / np.maximum(x, y).sum(),
    "hamming_distance": distance.hamming,
}


def by_row(f):
    return lambda x, y: np.array([f(a, b) for a, b in zip(*np.broadcast_arrays(x, y), strict=True)])


def clipped(x, limit, axis=None):
    return x * np.minimum(1, limit / np.linalg.norm(x, axis=axis, keepdims=True))


CASES = [
    *(case(op, lambda x, f=f: f(x, axis=(0, 2), keepdims=True), X, (-1, 0), keepdims=True) for op, f in NORMS.items()),
    *(case(op, lambda x, f=f: f(x.astype(float)), array([-128, 100], np.int8)) for op, f in NORMS.items()),
    case("norm2", lambda x: np.linalg.norm(x, axis=1), WITH_ZERO_ROW, 1),
    case("norm2", np.linalg.norm, array([3000, 4000])),
    case("hamming_distance", by_row(distance.hamming), ints(3, 8, low=0, high=2), ints(3, 8, low=0, high=3), 1),
    *(case(op, by_row(f), A, B[:1], -1) for op, f in PAIRS.items()),
    case("cosine_distance", lambda x, y: distance.cosine(x.ravel(), y.ravel()).reshape(1, 1), A, -B, keepdims=True),
    case("dot", lambda x, y: np.int64(80000), array([200, 200], np.uint8), array([200, 200], np.uint8)),
    case("manhattan_distance", lambda x, y: 254.0, array([1], np.uint8), array([255], np.uint8)),
    case("jaccard_distance", distance.jaccard, bools(9), bools(9, seed=1)),
    case("jaccard_distance", lambda x, y: 0.0, 0 * A, 0 * B).but(gradient=False),
    case("cosine_similarity", lambda x, y: np.array([1.0, 0, 1]), WITH_ZERO_ROW, WITH_ZERO_ROW, 1).but(gradient=False),
    case(
        "count_not_close",
        lambda x, y: np.array([0, 4]),
        array([[0, 100, np.inf, 1], [0, 100, np.inf, np.nan]]),
        array([[0.05, 105, np.inf, 1], [0.2, 120, 1, np.nan]]),
        1,
        eps=0.1,
    ),
    case("clip_by_norm", lambda x: clipped(x, 2, 1), WITH_ZERO_ROW, 2, 1),
    case("clip_by_norm", lambda x: clipped(x, 0.5), X, 0.5),
    case("clip_by_norm", lambda x: clipped(x, 1), array([1.5e38, -2e38]), 1).but(half=False),
    case("clip_by_norm", lambda x: x, X, np.inf),
    case("clip_by_avg_norm", lambda x: clipped(x, 0.8, 1), WITH_ZERO_ROW, 0.4, -1),
    case("clip_by_avg_norm", lambda x: clipped(x, 2.4), X, 0.1),
]
