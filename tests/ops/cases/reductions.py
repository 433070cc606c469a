import numpy as np
from scipy import special

from tests.ops.harness import array, bools, case, floats, ints

X = floats(2, 3, 4)
AXES = [{"axis": 1}, {}, {"axis": (-1, 0), "keepdims": True}, {"axis": ()}]
SMOOTH = {
    "reduce_sum": np.sum,
    "reduce_prod": np.prod,
    "reduce_mean": np.mean,
    "reduce_max": np.max,
    "reduce_min": np.min,
}
COUNTS = {"reduce_all": np.all, "reduce_any": np.any, "count_non_zero": np.count_nonzero}
TIES = array([[3, 1, 3, 1], [0, 0, 5, 5]], np.int32)
ABSOLUTE = {"amax": np.max, "amin": np.min, "amean": np.mean, "asum": np.sum}
LEAST = array([[-128, 127, -3], [2, -2, 5]], np.int8)
ZEROS = array([[0, 1.5, 0], [-0.0, 2, -1]])
ODD = array([[1, np.inf], [np.nan, 0], [-np.inf, 2]])
SHAPE = array([2, 3, 4], np.int32)

CASES = [
    *(case(op, lambda x, f=f, a=a: f(x, **a), X, **a) for op, f in SMOOTH.items() for a in AXES),
    *(case(op, f, floats()) for op, f in SMOOTH.items()),
    *(
        case(op, lambda x, f=f, a=a: f(x, **a), ints(2, 3, 4, low=0, high=3), **a)
        for op, f in COUNTS.items()
        for a in AXES
    ),
    case("reduce_sum", lambda x: x.sum(0), floats(0, 3), 0),
    case("reduce_sum", lambda x: x.sum(dtype=np.int32), ints(5)),
    case("reduce_sum", lambda x: x.sum(dtype=np.int64), array([200, 200], np.uint8)),
    case("reduce_sum", np.sum, bools(9)),
    case("reduce_sum", np.sum, np.ones(4100, np.float32)),
    case("reduce_sum", lambda x, axis: x.sum(tuple(axis)), X, axis=array([0, 2], np.int64)).but(batchable=False),
    case("reduce_prod", lambda x: x.prod(1), array([[2, 0, 3], [0, 0, 1]]), 1),
    case("reduce_prod", np.prod, array([2**20, 2**20], np.int64)),
    case("reduce_mean", np.mean, ints(7)),
    case("reduce_mean", np.mean, bools(7)),
    case("reduce_mean", lambda x: array([-1, 2], np.int32), array([[-1, -2], [2, 3]], np.int32), 1, truncate=True),
    case("reduce_max", lambda x: np.full(3, -np.inf), floats(0, 3), 0).but(gradient=False),
    case("reduce_max", np.max, array([1, np.nan, 2])).but(gradient=False),
    case("reduce_max", lambda x: x.max(1), bools(4, 2), 1),
    case("reduce_min", lambda x: np.full(2, 127, np.int8), ints(2, 0, dtype=np.int8), 1),
    case("argmax", lambda x: x.argmax(1), TIES, 1),
    case("argmax", lambda x: np.array([[2], [3]]), TIES, -1, keepdims=True, last=True),
    case("argmax", np.argmax, X).but(half=False),
    case("argmax", lambda x: np.array([x[:, k].argmax() for k in range(3)]), X, (2, 0)).but(half=False),
    case("argmin", lambda x: x.argmin(1), TIES, 1),
    case("argmin", lambda x: np.array([3, 1]), TIES, 1, last=True),
    case("argmin", lambda x: x.argmin(keepdims=True), X, keepdims=True).but(half=False),
    *(case(op, lambda x, f=f, a=a: f(abs(x), **a), X, **a) for op, f in ABSOLUTE.items() for a in AXES[::2]),
    case("amax", lambda x: np.zeros(3), floats(0, 3), 0),
    case("amax", lambda x: np.int32(7), array([3, -7], np.int32)),
    case("amin", lambda x: array([3, 2], np.int8), LEAST, 1),
    case("amean", lambda x: np.array([86.0, 3.0]), LEAST, 1),
    case("asum", lambda x: np.array([258, 9]), LEAST, 1),
    case("iamax", lambda x: np.array([0, 2]), LEAST, 1),
    case("iamax", lambda x: abs(x).argmax(keepdims=True), X, keepdims=True).but(half=False),
    case("iamin", lambda x: np.array([2, 0]), LEAST, -1),
    case("is_max", lambda x: np.eye(4, dtype=bool)[[0, 2]], TIES, 1),
    case("is_max", lambda x: x == x.max((0, 2), keepdims=True), X, (2, 0)).but(half=False),
    case("is_max", lambda x: np.arange(8).reshape(2, 4) == 6, TIES),
    case("is_max", lambda x: x > 0, ints(2, 0), 1),
    case("count_zero", lambda x: (x == 0).sum(1), ZEROS, 1),
    case("zero_fraction", lambda x: 0.5, ZEROS).but(gradient=False),
    case("zero_fraction", lambda x: np.zeros((2, 1, 4)), X, 1, keepdims=True),
    case("zero_fraction", lambda x: np.array([0, 0.5]), TIES, 1),
    case("has_inf", lambda x: np.isinf(x).any(1), ODD, 1),
    case("has_nan", lambda x: np.isnan(x).any(1), ODD, 1),
    case("has_nan", lambda x: False, TIES),
    *(case("log_sum_exp", lambda x, a=a: special.logsumexp(x, **a), X, **a) for a in AXES[:3]),
    case("log_sum_exp", lambda x: special.logsumexp(x, 1), array([[500, 501], [-np.inf, -500]]), 1),
    case("log_sum_exp", lambda x: np.array([np.inf, np.nan, x[2, 1]]), ODD, 1).but(gradient=False),
    case("log_sum_exp", lambda x: np.full(2, -np.inf), floats(2, 0), 1).but(gradient=False),
    case("reduction_shape", lambda s: np.array([2, 1, 1]), SHAPE, (1, -1), keepdims=True),
    case("reduction_shape", lambda s: np.array([2, 4]), SHAPE, 1),
    case("reduction_shape", lambda s: np.zeros(0, np.int64), SHAPE),
]
