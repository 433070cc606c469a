import numpy as np

from tests.ops.harness import array, case, floats, ints

DATA = array([[0.5, -1], [2, 0], [-3, 1.5], [1, -2], [0.25, -0.75], [-1.5, 3]])
SORTED, UNSORTED = array([0, 0, 0, 2, 2, 3], np.int32), array([2, 0, 2, 1, 0, 2], np.int64)
REDUCERS = {"sum": (np.sum, 0), "prod": (np.prod, 1), "mean": (np.mean, 0), "max": (np.max, 0), "min": (np.min, 0)}


def segments(reduce, empty, count, dtype=float):
    def reference(data, ids):
        groups = [data[ids == each] for each in range(count)]
        return np.array([reduce(g, 0) if len(g) else np.full(g.shape[1:], empty) for g in groups], dtype)

    return reference


def sqrt_n(rows, axis):
    return rows.sum(axis) / np.sqrt(len(rows))


CASES = [
    *(case(f"segment_{name}", segments(*how, 4), DATA, SORTED).but(batchable=False) for name, how in REDUCERS.items()),
    case("segment_sum", segments(np.sum, 0, 6), DATA, SORTED, size=6),
    case("segment_prod", segments(np.prod, 1, 3), DATA, SORTED, size=3),
    case("segment_max", segments(np.max, 0, 5, np.int32), ints(6), SORTED, size=5),
    case("segment_prod", lambda data, ids: data, floats(0, 2), ints(0)).but(batchable=False),
    *(case(f"unsorted_segment_{name}", segments(*how, 3), DATA, UNSORTED, 3) for name, how in REDUCERS.items()),
    case("unsorted_segment_sqrt_n", segments(sqrt_n, 0, 4), DATA, UNSORTED, 4),
    case("unsorted_segment_sum", segments(np.sum, 0, 4), DATA.reshape(2, 3, 2), UNSORTED.reshape(2, 3), 4),
    case(
        "unsorted_segment_sum",
        lambda data, ids: np.array([0, 400]),
        array([200, 200], np.uint8),
        ints(2, low=1, high=2),
        2,
    ),
    case("unsorted_segment_prod", segments(np.prod, 1, 4, np.int32), ints(6), UNSORTED, 4),
    case("unsorted_segment_mean", segments(np.mean, 0, 4), ints(6), UNSORTED.astype(np.uint8), 4),
    case("unsorted_segment_max", segments(np.max, -128, 4, np.int8), ints(6, dtype=np.int8), UNSORTED, 4),
    case("unsorted_segment_min", segments(np.min, 127, 4, np.int8), ints(6, dtype=np.int8), UNSORTED, 4),
]
