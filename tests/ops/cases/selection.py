import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

SPARSE = array([[0, 2], [3, 0]], np.int32)
PARTS = array([[2, 0, 2], [0, 0, 1]], np.int32)


def padded(x, size, value=0):
    if size is None:
        return x
    return np.concatenate([x, np.full((size, *x.shape[1:]), value, x.dtype)])[:size]


def unique(x, size=None):
    values, places = [], []
    for value in x.ravel():
        places.append(next((place for place, seen in enumerate(values) if seen == value), len(values)))
        if places[-1] == len(values):
            values.append(value)
    places = array(places, np.int64)
    return padded(array(values, x.dtype), size), places.reshape(x.shape), padded(np.bincount(places), size)


def difference(x, y, size=None):
    positions = array([position for position, value in enumerate(x) if not (y == value).any()], np.int64)
    return padded(x[positions], size), padded(positions, size, -1)


def stitched(*arrays):
    indices, parts = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    rows = max(int(where.max(initial=-1)) for where in indices) + 1
    result = np.zeros((rows, *parts[0].shape[indices[0].ndim :]), parts[0].dtype)
    for where, part in zip(indices, parts, strict=True):
        for position in np.ndindex(where.shape):
            result[where[position]] = part[position]
    return result


CASES = [
    case("argwhere", np.argwhere, SPARSE).but(batchable=False),
    case("argwhere", np.argwhere, 0 * SPARSE).but(batchable=False),
    case("argwhere", lambda x: np.array([[0, 1], [1, 0], [-1, -1]]), SPARSE, size=3),
    case("where_np", np.nonzero, bools(2, 3, 2)).but(batchable=False),
    case("where_np", lambda x: [np.array([0, 1, -1]), np.array([1, 0, -1])], SPARSE, size=3),
    case("where_np", np.nonzero, bools(0)).but(batchable=False),
    case("boolean_mask", lambda x, m: x[:, m], floats(2, 3, 4, 2), bools(3, 4), -3).but(batchable=False),
    case("boolean_mask", lambda x, m: padded(x[m], 4), floats(3, 2), array([1, 0, 1], bool), size=4),
    case("boolean_mask", lambda x, m: x[m][:1], bools(3), array([0, 1, 1], bool), size=1),
    case("boolean_mask", lambda x, m: np.zeros((2, 3)), floats(0, 3), bools(0), size=2),
    case("unique", lambda x: unique(x)[:2], ints(3, 4, low=-2, high=4)).but(batchable=False),
    case("unique", lambda x: unique(x, 7)[:2], floats(5), size=7),
    case("unique", lambda x: unique(x)[:2], array([np.nan, 0, 2, -0.0, np.nan, 2])).but(
        batchable=False, gradient=False
    ),
    case("unique", lambda x: unique(x, 2)[:2], array([1, 1, 1], bool), size=2),
    case("unique_with_counts", lambda x: unique(x, 5), array([7, 0, 7, -1, 0, 7], np.int32), size=5),
    case("unique_with_counts", lambda x: unique(x, 2), array([7, 0, 7, -1, 0, 7], np.int32), size=2),
    case("unique_with_counts", unique, floats(10)).but(batchable=False),
    case("unique_with_counts", unique, ints(0)).but(batchable=False),
    case("set_difference", difference, array([5, 1, 9, 3, 1, 0], np.int32), array([3, 7, 5], np.int32)).but(
        batchable=False
    ),
    case("set_difference", lambda x, y: difference(x, y, 4), floats(3), floats(2), size=4),
    case("set_difference", difference, array([np.nan, -0.0, 1]), array([0, np.nan])).but(
        batchable=False, gradient=False
    ),
    case("set_difference", difference, ints(3), ints(0)).but(batchable=False),
    case("dynamic_partition", lambda x, p: [x[p == k] for k in range(4)], floats(2, 3, 2), PARTS, 4).but(
        batchable=False
    ),
    case(
        "dynamic_partition",
        lambda x, p: [padded(x[p == k], n) for k, n in enumerate((1, 2, 4))],
        floats(2, 3),
        PARTS,
        3,
        size=(1, 2, 4),
    ),
    case("dynamic_partition", lambda x, p: [x[None][:0], x[None]], ints(2), array(1, np.int32), 2).but(batchable=False),
    case(
        "dynamic_stitch",
        stitched,
        [array([[4, 0], [1, 4]], np.int32), array(0, np.int64)],
        [floats(2, 2, 3), floats(3)],
    ).but(batchable=False),
    case("dynamic_stitch", lambda i, x: stitched(i, x)[:3], [array([2, 5, 0, 2], np.int8)], floats(4), size=3),
    case("dynamic_stitch", stitched, [ints(0)], [ints(0, 2)]).but(batchable=False),
    case(
        "broadcast_gradient_args",
        lambda a, b: [np.array([1]), np.array([0, 2])],
        array([2, 1, 4], np.int32),
        array([3, 1], np.int32),
    ).but(batchable=False),
    case("broadcast_gradient_args", lambda a: [np.array([-1])] * 2, array([1, 4], np.int32), [1, 4], size=1),
]
