import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

X = array([[0.5, -1, 2, 1.5], [3, 0.25, -2, 1], [-0.5, 4, 0.75, -3]])
TIES = array([[3, 0, 3, 0, 255], [1, 1, 1, 0, 1]], np.uint8)
ODD = array([-0.0, -np.nan, 0.0, np.inf, np.nan, -np.inf, -0.0])


def top(k, sign=-1, axis=-1, in_place=False):
    def reference(x):
        positions = np.argsort(sign * x.astype(float), axis, kind="stable").take(range(k), axis)
        positions = np.sort(positions, axis) if in_place else positions
        return [np.take_along_axis(x, positions, axis), positions]

    return reference


def at(*positions):
    return lambda x: [x[list(positions)], np.array(positions)]


CASES = [
    case("sort", lambda x: -np.sort(-x, 0), X, 0, descending=True),
    case("sort", np.sort, ODD).but(gradient=False),
    case("sort", np.sort, bools(2, 5)),
    case("argsort", lambda x: top(5)(x)[1], TIES, descending=True),
    case("argsort", lambda x: np.argsort(x, kind="stable"), ODD),
    case("argsort", lambda x: np.argsort(x, 0), X, -2),
    case("top_k", top(2, axis=0), X, 2, axis=0),
    case("top_k", top(3), TIES, 3),
    case("top_k", top(3, sign=1), TIES, 3, largest=False),
    case("top_k", top(3, in_place=True), X, 3, sorted=False),
    case("top_k", at(1, 4, 3, 0, 2, 6), ODD, 6).but(gradient=False),
    case("top_k", at(5, 0, 2, 6, 3, 1), ODD, 6, largest=False).but(gradient=False),
    case("top_k", top(0), X, 0),
    case("top_k", lambda x, k: top(k)(x), X, array(2, np.int64)).but(batchable=False),
    case("nth_element", lambda x: np.sort(x)[:, 1], X, 1),
    case("nth_element", lambda x: np.sort(x)[:, -2], TIES, 1, True),
    case("in_top_k", lambda x, y: np.array([True, False, True]), X, array([3, 1, 1], np.int32), 2),
    case("in_top_k", lambda x, y: np.array([True, False]), TIES, array([2, 3], np.int64), 2),
    case("in_top_k", lambda x, y: False, array([np.nan, 1]), array(0, np.int32), 2),
    case("is_non_decreasing", lambda x: True, array([[1, 2], [2, 3]])),
    case("is_non_decreasing", lambda x: False, array([[1, 3], [2, 4]], np.uint8)),
    case("is_non_decreasing", lambda x: True, ints(0)),
    case("is_strictly_increasing", lambda x: False, array([[1, 2], [2, 3]])),
    case("is_strictly_increasing", lambda x: True, array([-1, 2, 5], np.int32)),
    case("is_strictly_increasing", lambda x: True, floats()),
]
