import numpy as np

from sdjax.ops.conditions import Conditions
from tests.ops.harness import array, bools, case, floats, ints

X = array([[1, -2, -3, 4], [5, 6, 7, 8], [-1, 2, 3, -4]])
NEGATIVE = Conditions.less_than(0)
EXTREMES = array([-128, 127, 5, 0], np.int8), array([127, -128, 6, -1], np.int8)


def chosen(x, met, size=None):
    found = x[met] if size is None else np.append(x[met], np.zeros(size, x.dtype))[:size]
    return [found, met.sum()]


CASES = [
    case("match_condition", lambda x: abs(x) > 2.5, X, Conditions.abs_greater_than(2.5)),
    case("match_condition", lambda x: x > 0.5, bools(5), Conditions.greater_than(0.5)),
    case("match_condition", lambda x: x < 2.5, ints(20), Conditions.less_than(2.5)),
    case("match_condition_count", lambda x: (x < 0).sum(-1, keepdims=True), X, NEGATIVE, -1, keepdims=True),
    case("match_condition_count", lambda x: (x < 0).sum(), ints(2, 3), NEGATIVE),
    case("first_index", lambda x: np.array([1, -1, 0]), X, NEGATIVE, 1),
    case("first_index", lambda x: np.array([[5]]), X, Conditions.greater_than(5.5), keepdims=True),
    case("first_index", lambda x: np.array([-1, -1]), floats(2, 0), NEGATIVE, -1),
    case("last_index", lambda x: np.array([2, -1, 3]), X, NEGATIVE, 1),
    case("last_index", lambda x: np.array(11), X, NEGATIVE, (1, 0)),
    case("last_index", lambda x: np.array(-1), floats(0), NEGATIVE),
    case("replace_where", lambda x, y: np.where(x < 0, y, x), X, floats(4), NEGATIVE),
    case("replace_where", np.nan_to_num, array([1, np.nan]), 0, Conditions.is_nan()),
    case("compare_and_set", lambda x: np.where(x < 0, 9, x), X, 9, NEGATIVE),
    case("compare_and_set", lambda x: np.where(x < 0, 9, x), ints(6), 9, NEGATIVE),
    case("choose", lambda x: chosen(x, x < 0), X, NEGATIVE).but(batchable=False),
    case("choose", lambda x: chosen(x, x < 0, 6), X, NEGATIVE, size=6),
    case("choose", lambda x, y: chosen(x, x < y, 2), X, NEGATIVE, floats(4), size=2),
    case(
        "choose", lambda x, y: [x[[0, 1, 3]], np.array(3)], EXTREMES[0], Conditions.abs_greater_than(), EXTREMES[1]
    ).but(batchable=False),
    case("choose", lambda x: chosen(x, x < 0), floats(0, 2), NEGATIVE).but(batchable=False),
    case("choose", lambda x: chosen(x, x < 0, 2), floats(0), NEGATIVE, size=2),
    case(
        "eps_equals",
        lambda x, y: np.isclose(x, y, 0, 1e-5),
        array([0, 0, np.inf, np.nan]),
        array([1e-6, 1e-4, np.inf, np.nan]),
    ),
    case("eps_equals", lambda x, y: np.array([False, False, True, True]), *EXTREMES, 1),
]
