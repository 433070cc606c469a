import numpy as np

from tests.ops.harness import array, bools, case, floats, ints, positive

REF = floats(4, 3)
ROWS = array([[2, 0, -2], [2, 3, 0]], np.int32)
UPDATES = floats(2, 3, 3)
POINTS = array([[1, 2], [0, 0], [-1, -1], [0, 1]], np.int64)
BLOCK, SLICES = floats(2, 3, 2), floats(4, 2)


def looped(function, coordinates=False):
    def reference(ref, indices, updates):
        result = ref.copy()
        for position in np.ndindex(indices.shape[:-1] if coordinates else indices.shape):
            where = tuple(indices[position]) if coordinates else indices[position]
            result[where] = function(result[where], updates[position] if np.ndim(updates) else updates)
        return result

    return reference


def replace(old, new):
    return new


CASES = [
    case("scatter_update", looped(replace), REF, ROWS, UPDATES),
    case("scatter_update", looped(replace), bools(4, 3), array(1, np.uint8), bools(3)),
    case("scatter_update", looped(replace), ints(0, 2), ints(0), ints(0, 2)),
    case("scatter_add", looped(np.add), REF, ROWS, UPDATES),
    case("scatter_add", lambda x, i: looped(np.add)(x, i, 1), ints(300), array([-1, 127, -1], np.int8), 1),
    case("scatter_add", lambda x, u: looped(np.add)(x, np.array([1, 1]), u), floats(3), [1, 1], floats(2)),
    case("scatter_sub", looped(np.subtract), REF, ROWS, UPDATES),
    case(
        "scatter_sub", looped(np.subtract), array([9, 200], np.uint8), array([1, 1], np.int32), array([3, 90], np.uint8)
    ),
    case("scatter_mul", looped(np.multiply), REF, ROWS, UPDATES),
    case(
        "scatter_mul", looped(np.multiply), array([2, 0, 3]), array([0, 1, 0, 2, 2], np.int32), array([0, 4, 5, 0, 0])
    ),
    case("scatter_mul", looped(np.multiply), ints(3), array([1, 1, 1], np.int32), array(-2, np.int32)),
    case("scatter_div", looped(np.divide), REF, ROWS, positive(2, 3, 3)),
    case(
        "scatter_div",
        lambda x, i, u: array([-3, 5, -8], np.int32),
        array([-7, 5, 50], np.int32),
        array([2, 0, 2], np.int32),
        array([3, 2, -2], np.int32),
    ),
    case("scatter_max", looped(np.maximum), REF, ROWS, UPDATES),
    case("scatter_max", looped(np.maximum), ints(4), ROWS, ints(2, 3)),
    case("scatter_min", looped(np.minimum), REF, ROWS, UPDATES),
    case("scatter_nd_update", looped(replace, True), BLOCK, POINTS, SLICES),
    case("scatter_nd_update", looped(replace, True), ints(2, 3), array([1, 2], np.int32), ints()),
    case("scatter_nd_add", looped(np.add, True), BLOCK, POINTS, SLICES),
    case("scatter_nd_add", looped(np.add, True), ints(3), ints(2, 0), ints(2, 3)),
    case("scatter_nd_sub", looped(np.subtract, True), BLOCK, POINTS, SLICES),
    case("scatter_nd", lambda i, u: looped(np.add, True)(np.zeros((2, 3, 2)), i, u), POINTS, SLICES, (2, 3, 2)),
    case("scatter_nd", lambda i, u: np.zeros(3, np.int32), ints(0, 1), ints(0), 3),
]
