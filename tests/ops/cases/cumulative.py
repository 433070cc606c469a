import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

X = floats(2, 3, 4)


def after(reduce):
    """Each element gets the reduction of those that follow it in its row."""
    return lambda x: np.array([[reduce(row[k + 1 :]) for k in range(len(row))] for row in x])


CASES = [
    case("cumsum", after(np.sum), X[0], -1, exclusive=True, reverse=True),
    case("cumsum", lambda x: x.cumsum(0), X, 0),
    case("cumsum", lambda x: x.cumsum().reshape(x.shape), bools(2, 3)),
    case("cumsum", lambda x: np.stack([x[:, k].cumsum().reshape(2, 4) for k in range(3)], 1), X, (2, 0)),
    case("cumsum", lambda x: np.array([0, x[0], np.inf]), array([1, np.inf, 2]), exclusive=True).but(gradient=False),
    case("cumsum", lambda x: x, ints(2, 0), 1, exclusive=True),
    case("cumsum", lambda x: x, floats()),
    case("cumprod", after(np.prod), array([[2, 0, 3, 1.5], [0.5, 0, 0, -2]]), 1, exclusive=True, reverse=True),
    case("cumprod", lambda x: x.cumprod(1), X, 1),
    case("cumprod", lambda x: x[::-1].cumprod(dtype=np.int32)[::-1], ints(4, low=1), reverse=True),
]
