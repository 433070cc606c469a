import numpy as np
from scipy import special

from tests.ops.harness import array, case, floats, ints, positive

X, P = floats(2, 3, 4), floats(3, 4, low=0.05, high=0.9)


def sufficient(x, shift=0):
    return [np.float64(8), (x - shift).sum((0, 2)), ((x - shift) ** 2).sum((0, 2))]


def normalized(n, sums, squares, shift=0):
    return [sums / n + shift, squares / n - (sums / n) ** 2]


CASES = [
    case("variance", lambda x: x.var((0, 2), ddof=1, keepdims=True), X, True, (-1, 0), keepdims=True),
    case("variance", np.var, ints(7), bias_corrected=False),
    case("variance", np.var, array([10000, 10001, 10002]), False).but(half=False),
    case("variance", lambda x: np.nan, floats(), True).but(gradient=False),
    case("standard_deviation", lambda x: x.std(1, ddof=1), X, True, 1),
    case("standard_deviation", lambda x: x.std(1), array([[2, 2], [-400, 400]]), False, 1),
    case("moments", lambda x: [x.mean((0, 1)), x.var((0, 1))], X, (0, 1)),
    case("moments", lambda x: [x.mean(keepdims=True), x.var(keepdims=True)], ints(2, 3), keepdims=True),
    case("sufficient_statistics", sufficient, X, (0, 2), floats(3, 1)),
    case("sufficient_statistics", sufficient, X, (0, 2)),
    case("normalize_moments", lambda *given: normalized(*given, 0.5), array(4), floats(3), positive(3), 0.5),
    case("normalize_moments", normalized, array(5, np.int64), floats(3), positive(3)),
    case("entropy", lambda x: special.entr(x).sum(1), P, 1),
    case("entropy", lambda x: special.entr(x).sum() / np.log(2), array([0.5, 0, 0.5]), base=2).but(gradient=False),
    case("log_entropy", lambda x: np.log(special.entr(x).sum(0, keepdims=True)), P, 0, keepdims=True),
    case("shannon_entropy", lambda x: special.entr(x).sum() / np.log(2), array([0.5, 0.1, 0.3, 2])),
]
