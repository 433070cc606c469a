import numpy as np

from tests.ops.harness import case, floats, ints

FLOATS = [floats(2, 3, seed=seed) for seed in range(3)]
INTS = [ints(8, low=0, high=3, seed=seed) for seed in range(3)]

CASES = [
    case("merge_add", lambda *xs: sum(xs), *FLOATS),
    case("merge_add", lambda *xs: sum(xs), INTS),
    case("merge_avg", lambda *xs: np.mean(xs, 0), *FLOATS),
    case("merge_avg", lambda *xs: np.mean(xs, 0), *INTS),
    case("merge_max", lambda *xs: np.max(xs, 0), *FLOATS),
    case("merge_max", lambda x: x, ints()),
    case("merge_max_index", lambda *xs: np.argmax(xs, 0).astype(np.int32), FLOATS),
    case("merge_max_index", lambda *xs: np.argmax(xs, 0), INTS, "int64"),
]
