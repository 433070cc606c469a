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
EXTREMES = array([1, np.nan, np.inf, -np.inf])
BYTES = array([[-128], [-3], [0], [77]], np.int8)


def on_bits(move):
    """A reference that moves the characters of each element's binary digits."""

    def reference(x, shift):
        width = 8 * x.itemsize
        moved = [int(move(np.binary_repr(int(a), width), int(n)), 2) for a, n in np.broadcast(x, shift)]
        return np.array(moved, f"uint{width}").view(x.dtype).reshape(np.broadcast(x, shift).shape)

    return reference


def rotated(digits, places):
    return digits[places % len(digits) :] + digits[: places % len(digits)]


shifted_left = on_bits(lambda digits, n: (digits + "0" * n)[-len(digits) :])
shifted_right = on_bits(lambda digits, n: (digits[0] * n + digits)[: len(digits)])
rotated_left, rotated_right = on_bits(rotated), on_bits(lambda digits, n: rotated(digits, -n))


def differing_bits(x, y):
    return np.unpackbits((x ^ y).view(np.uint8)).sum(dtype=np.int64)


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
    case(
        "select", lambda c, x, y: np.where(c[:, None], x, y), array([1, 0, 0], bool), floats(3, 3), floats(3, 3, seed=1)
    ),
    case("select", np.where, bools(2, 3), ints(2, 3), ints(3)),
    case("oldeq", lambda x, y: (x == y).astype(x.dtype), array([1, 2, np.nan]), array([1, 3, np.nan])).but(
        gradient=False
    ),
    case("oldeq", lambda x, y: (x == y).astype(x.dtype), floats(3), floats(3, seed=1)),
    case("oldeq", lambda x, y: (x == y).astype(x.dtype), ints(8, low=0, high=2), ints(8, low=0, high=2, seed=1)),
    case("is_finite", np.isfinite, EXTREMES),
    case("is_finite", np.isfinite, ints(2)),
    case("is_infinite", np.isinf, EXTREMES),
    case("logical_not", np.logical_not, bools(4)),
    case("numeric_not", np.logical_not, array([0, 2, np.nan])),
    case("numeric_not", lambda x: x == 77, BYTES, 77),
    *(case(op.replace("logical", "numeric"), f, array([[0], [-2]]), array([0, 0.5])) for op, f in LOGIC.items()),
    case("numeric_and", lambda x, y: (x != 1) & (y != 1), array([[0], [1]], np.int32), array([0, 1], np.int32), 1),
    case("numeric_xor", np.logical_xor, bools(4), bools(4, seed=1)),
    case("left_shift", shifted_left, BYTES, array([0, 1, 7, 8, 257], np.int32)),
    case("left_shift", lambda x: x << 3, ints(4), 3),
    case("right_shift", shifted_right, BYTES, array([0, 1, 7, 8, 257], np.int32)),
    case("right_shift", lambda x: x >> 60, array([2**64 - 1, 5], np.uint64), 60),
    case("left_shift_cyclic", rotated_left, BYTES, array([0, 1, 7, 8, 259, -2], np.int32)),
    case("left_shift_cyclic", lambda x: rotated_left(x, 40), array([2**62 + 1, -5], np.int64), 40),
    case("right_shift_cyclic", rotated_right, BYTES, array([0, 1, 7, 8, 259, -2], np.int32)),
    case("right_shift_cyclic", rotated_right, array([1, 2**31], np.uint32), array([1, 33], np.uint8)),
    case("bits_hamming_distance", differing_bits, ints(2, 30), ints(2, 30, seed=1)),
    case("bits_hamming_distance", differing_bits, bools(9), bools(9, seed=1)),
    case("compare_and_bitpack", lambda x: np.packbits(x > 0.5, -1), floats(2, 16), 0.5),
    case("compare_and_bitpack", lambda x, t: np.packbits(x > t, -1), ints(8), array(0, np.int32)),
]
