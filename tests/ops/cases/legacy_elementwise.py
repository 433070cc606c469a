import numpy as np

from tests.ops.harness import array, case, floats, ints, positive

ALONG_AXES = {
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda x, y: y - x,
    "mul": np.multiply,
    "div": np.divide,
    "rdiv": lambda x, y: y / x,
    "max": np.maximum,
    "min": np.minimum,
    "amax": lambda x, y: np.where(abs(x) > abs(y), x, y),
    "amin": lambda x, y: np.where(abs(x) < abs(y), x, y),
    "copy": lambda x, y: y + 0 * x,
}
COMPARISONS = {
    "eq": np.equal,
    "neq": np.not_equal,
    "lt": np.less,
    "lte": np.less_equal,
    "gt": np.greater,
    "gte": np.greater_equal,
}
SQUARE = positive(3, 3) * array([1, -1, 1])
COUNTS = array([[0, 1, 2]] * 3, np.int32), array([1, 2, 0], np.int32)
PAIR = array([1, -2, 100, 0.001, 3]), array([1.5, 2, 101, 0.002, 3.0625])


def by_rows(reference):
    return lambda x, y: reference(x, y[:, None])


def relative_error(x, y):
    return abs(x - y) / (abs(x) + abs(y))


CASES = [
    *(case(f"broadcast_{op}", by_rows(f), SQUARE, array([1.5, -0.75, 2]), 0) for op, f in ALONG_AXES.items()),
    *(case(f"broadcast_{op}", by_rows(f), *COUNTS, 0) for op, f in COMPARISONS.items()),
    case("broadcast_add", np.add, floats(2, 3), floats(3)),
    case("broadcast_add", by_rows(np.add), floats(2, 3, 4), floats(2, 4), axis=(0, -1)),
    case("broadcast_mul", np.multiply, ints(2, 3), ints(1, 3), 1),
    case("broadcast_div", lambda x: x / 2, floats(0, 3), 2, ()),
    case("overwrite", lambda x, y: y + 0 * x, floats(2, 3), floats(3)),
    case("overwrite", lambda x: x, ints(2)),
    case("scalar_set", lambda x: np.full_like(x, 1.5), array([[1, np.nan]]), 1.5),
    case("scalar_set", lambda x: np.full_like(x, 7), ints(3, dtype=np.int64), 7),
    case("replace_nans", lambda x: np.where(np.isnan(x), 3, x), array([1, np.nan, -2]), 3),
    case("replace_nans", lambda x: np.array([np.inf, 0]), array([np.inf, np.nan])).but(gradient=False),
    case("one_minus", lambda x: 1 - x, floats(3)),
    case("times_one_minus", lambda x: x - x**2, floats(3)),
    case("axpy", lambda x, y: -0.5 * x + y, floats(2, 3), floats(3), -0.5),
    case("axpy", np.add, ints(3), ints(3, seed=1)),
    case("apply_gradient_descent", lambda x, g, rate: x - rate * g, floats(3), floats(3, seed=1), array(0.1)),
    case("stabilize", lambda x: np.clip(-2 * x, -3.79297773665, 3.79297773665) / -2, array([-3, 1, 2.5]), -2),
    case("stabilize", lambda x: x, array([-30, 1]), 0),
    case("set_range", lambda x: np.where(abs(x) <= 1, x, np.floor(2 * x) - 1), array([-1.75, 0.5, 2.25]), -1, 1),
    case("set_range", lambda x: x * [0, 1, 0], array([-1.75, 0.5, 2.25])),
    case("relative_error", relative_error, floats(2, 3), floats(3)),
    case("relative_error", lambda x, y: np.array([0.0, 1]), array([0, 0]), array([0, 2])).but(gradient=False),
    case("binary_relative_error", lambda x, y: np.array([1.0, 1, 0, 1, 0]), *PAIR, 0.1),
    case("binary_minimal_relative_error", lambda x, y: np.array([1.0, 1, 0, 0, 0]), *PAIR, 0.1, 0.01),
]
