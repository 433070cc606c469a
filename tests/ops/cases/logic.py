import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

COMPARISONS = {
    "eq": np.equal,
    "neq": np.not_equal,
    "lt": np.less,
    "lte": np.less_equal,
    "gt": np.greater,
    "gte": np.greater_equal,
}
LOGIC = {"logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor}
BITS = {"bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor}

CASES = [
    *(case(op, f, array([[1], [2], [np.nan]]), array([1, 2, 3, np.nan])) for op, f in COMPARISONS.items()),
    *(case(op, lambda x, f=f: f(x, 0.5), array([0, 1], np.int32), 0.5) for op, f in COMPARISONS.items()),
    *(case(op, f, array([2**53, 2**53 + 1], np.int64), array(2**53, np.int64)) for op, f in COMPARISONS.items()),
    *(case(op, f, array([[True], [False]], bool), array([True, False], bool)) for op, f in (LOGIC | BITS).items()),
    *(case(op, f, ints(2, 3), ints(3)) for op, f in BITS.items()),
    case("invert", np.invert, ints(4)),
    case("invert", np.invert, bools(4)),
    case("is_nan", np.isnan, array([1, np.nan, np.inf])),
    case("is_nan", np.isnan, ints(2)),
    case("where", np.where, bools(2, 3), floats(3), floats(2, 1)),
    case("where", lambda c, x: np.where(c, x, -9.0), bools(5), floats(5), -9.0),
    case("where", np.where, bools(4), ints(4), ints(dtype=np.int64)),
]
