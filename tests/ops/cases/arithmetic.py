import math

import numpy as np

from tests.ops.harness import array, bools, case, floats, ints, positive

DIVIDENDS = array([7, -7, 7, -7, 0, 6, -6], np.int32)
DIVISORS = array([2, 2, -2, -2, 5, 3, 3], np.int32)
HUGE = array([2**62 + 1, -(2**62) - 1], np.int64)
HALVES = array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 8388609])
SIGNED = array([-128, 127, -3, 3, 5], np.int8), array([127, -128, 3, -3, -4], np.int8)


def away_from_zero(x):
    return np.sign(x) * np.floor(np.abs(x) + 0.5)


def by_magnitude(pick):
    return lambda x, y: np.array([pick(int(b), int(a), key=abs) for a, b in zip(x, y, strict=True)], x.dtype)


def truncated(x, y):
    return np.array([abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in np.broadcast(x, y)], x.dtype)


def broadcasting(op, reference, right=floats):
    return [
        case(op, reference, floats(2, 3), right(3, seed=1)),
        case(op, reference, floats(2, 1), right(4, 1, 3, seed=1)),
        case(op, reference, floats(), right(seed=1)),
        case(op, reference, floats(0, 3), right(3, seed=1)),
        case(op, lambda x: reference(x, 1.5), floats(4), 1.5),
    ]


CASES = [
    *broadcasting("add", np.add),
    case("add", np.add, HUGE, ints(2, dtype=np.int64)),
    case("add", np.add, ints(3, dtype=np.int8), ints(3, low=0, dtype=np.uint8)),
    case("add", np.add, bools(4), bools(4, seed=1)),
    *broadcasting("sub", np.subtract),
    case("sub", lambda x: 1 - x, 1, bools(4)),
    *broadcasting("mul", np.multiply),
    case("mul", lambda x: x * 0.5, ints(4), 0.5),
    case("mul", np.multiply, floats(4), bools(4)),
    *broadcasting("true_divide", np.divide, positive),
    case("true_divide", np.divide, DIVIDENDS, DIVISORS),
    case("true_divide", np.divide, array([1, -1, 0, np.nan]), array([0, 0, 0, 2])).but(gradient=False),
    *broadcasting("div", np.divide, positive),
    case("div", truncated, DIVIDENDS, DIVISORS),
    case("div", lambda x: truncated(x, 3), HUGE, 3),
    case("div", truncated, array([200, 7], np.uint8), array([3, 255], np.uint8)),
    case("floor_div", np.floor_divide, floats(2, 3), positive(3)).but(half=False),
    case("floor_div", np.floor_divide, DIVIDENDS, DIVISORS),
    case("floor_div", lambda x: x // -3, HUGE, -3),
    case("floor_mod", np.mod, floats(2, 3), -positive(3)),
    case("floor_mod", np.mod, DIVIDENDS, DIVISORS),
    case("fmod", np.fmod, floats(2, 3), positive(3)),
    case("fmod", np.fmod, DIVIDENDS, DIVISORS),
    case("pow", np.power, positive(2, 3), floats(3)),
    case("pow", lambda x: x**2, array([-1.5, 0, 2]), 2),
    case("pow", lambda x: x**-3.0, floats(4), -3.0),
    case("pow", lambda x: x**0.5, positive(4), 0.5),
    case("pow", lambda y: 2.0**y, 2, floats(4)),
    case("pow", np.power, array([0, -1, -1, 1, 3, -2, 0], np.int32), array([64, 64, 65, 99, 5, 3, 0], np.int32)),
    case("pow_as_base", np.power, floats(2, 3), array([1, 2, 3], np.int64)),
    case("pow_as_base", lambda x, y: (x**y).astype(x.dtype), array([2, 9], np.int32), array([3, 0.5])).but(half=False),
    case(
        "pow_as_base",
        lambda x, y: (x ** y.astype(float)).astype(x.dtype),
        array([2, -1, 3], np.int32),
        array([-1, -3, 2], np.int64),
    ),
    *broadcasting("maximum", np.maximum),
    case("maximum", np.maximum, array([np.nan, 1]), array([1, np.nan])).but(gradient=False),
    *broadcasting("minimum", np.minimum),
    case("minimum", np.minimum, ints(5), ints(5, seed=1)),
    case("clip", np.clip, floats(4, 3), array(-0.5), array(0.75)),
    case("clip", lambda x: np.minimum(x, 2), ints(6), high=2),
    case("clip", lambda x: np.full_like(x, -1), floats(6), 1, -1),
    case("neg", np.negative, floats(2, 3)),
    case("neg", np.negative, ints(3)),
    case("abs", np.abs, array([-1.5, 0, 2])),
    case("abs", np.abs, ints(5, dtype=np.int8)),
    case("sign", np.sign, floats(2, 3)),
    case("sign", np.sign, DIVIDENDS),
    case("square", np.square, floats(2, 3)),
    case("square", np.square, ints(3)),
    case("floor", np.floor, floats(2, 3)),
    case("floor", np.floor, ints(3)),
    case("ceil", np.ceil, floats(2, 3)),
    case("rsub", lambda x, y: y - x, floats(2, 3), floats(3)),
    case("rsub", lambda x: 1 - x, ints(3), 1),
    case("rdiv", lambda x, y: y / x, positive(2, 3), floats(3)),
    case("rdiv", lambda x, y: truncated(y, x), DIVISORS, DIVIDENDS),
    case("truncate_div", lambda x, y: np.trunc(x / y), floats(2, 3), positive(3)).but(half=False),
    case("truncate_div", truncated, DIVIDENDS, DIVISORS),
    case("divide_no_nan", np.divide, floats(2, 3), positive(3)),
    case("divide_no_nan", lambda x, y: np.where(y == 0, 0, x / y), array([1, 0, 3]), array([0, 0, 2])).but(
        gradient=(0,)
    ),
    case("mod", np.mod, floats(2, 3), -positive(3)),
    case("mod", np.fmod, DIVIDENDS, DIVISORS),
    case("remainder", np.vectorize(math.remainder), floats(4, 3, low=-9, high=9), array([1.5, -2, 0.75])),
    case("remainder", np.vectorize(math.remainder), array([1, 3, 5, -7, 4, 6e4]), array([[2], [7], [np.inf]])).but(
        gradient=False
    ),
    case("amax_pairwise", lambda x, y: np.where(abs(x) > abs(y), x, y), floats(4, 3), floats(3)),
    case("amax_pairwise", by_magnitude(max), *SIGNED),
    case("amin_pairwise", lambda x, y: np.where(abs(x) < abs(y), x, y), floats(4, 3), floats(3)),
    case("amin_pairwise", by_magnitude(min), *SIGNED),
    case("amin_pairwise", np.minimum, array([np.nan, 1]), array([1, np.nan])).but(gradient=False),
    case("clip_by_value", np.clip, floats(4, 3), array(-0.5), array(0.75)),
    case("clip_by_value", lambda x: np.clip(x, -2, 3), ints(8), -2, 3),
    case("clip_by_value", lambda x: np.clip(x, 2, 3), array([np.nan, np.inf, 0]), 2, 3).but(gradient=False),
    case("cube", lambda x: x**3, floats(2, 3)),
    case("cube", lambda x: x**3, ints(3)),
    case("squared_difference", lambda x, y: (x - y) ** 2, floats(2, 3), floats(3)),
    case("squared_difference", lambda x: (x - 2) ** 2, ints(3), 2),
    case("round", away_from_zero, HALVES).but(gradient=False, half=False),
    case("round", away_from_zero, floats(2, 3)),
    case("round", np.rint, HALVES, half_to_even=True).but(gradient=False, half=False),
    case("round", lambda x: x, HUGE),
    case("rint", np.rint, HALVES).but(gradient=False, half=False),
    case("rint", np.rint, floats(2, 3)),
]
