import numpy as np

from tests.ops.harness import array, case

SPARSE = array([[0, 2], [3, 0]], np.int32)

CASES = [
    case("argwhere", np.argwhere, SPARSE).but(batchable=False),
    case("argwhere", np.argwhere, 0 * SPARSE).but(batchable=False),
    case("argwhere", lambda x: np.array([[0, 1], [1, 0], [-1, -1]]), SPARSE, size=3),
]
