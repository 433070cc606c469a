import numpy as np
from scipy import special

from tests.ops.harness import array, case, floats, ints

LABELS, LOGITS = floats(3, 4, low=0, high=1), floats(3, 4)
WEIGHTS = array([[2], [0], [0.5]])


def binary(y, z):
    return -y * special.log_expit(z) - (1 - y) * special.log_expit(-z)


def categorical(y, z):
    return -(y * special.log_softmax(z, -1)).sum(-1)


def sparse(z, y):
    return categorical(np.eye(z.shape[-1])[y], z)


CASES = [
    case("mean_squared_error", lambda y, p: np.mean((y - p) ** 2), LABELS, LOGITS),
    case("mean_squared_error", lambda y, p, w: w * (y - p) ** 2, LABELS, LOGITS, WEIGHTS, "none"),
    case("mean_squared_error", lambda y, p, w: np.sum(w * (y - p) ** 2), LABELS, LOGITS, WEIGHTS, "SUM"),
    case(
        "mean_squared_error",
        lambda y, p, w: np.sum(w * (y - p) ** 2) / (4 * w.sum()),
        LABELS,
        LOGITS,
        WEIGHTS,
        "mean_by_weight",
    ),
    case("mean_squared_error", lambda y, p, w: np.sum(w * (y - p) ** 2) / 8, LABELS, LOGITS, WEIGHTS),
    case("mean_squared_error", lambda y, p, w: 0.0, LABELS, LOGITS, 0 * WEIGHTS).but(gradient=(0, 1)),
    case("mean_squared_error", lambda y, p: 0.0, floats(0, 2), floats(0, 2)),
    case("mean_squared_error", lambda y, p: np.mean((y - p) ** 2), ints(3, 4), LOGITS),
    case("sigmoid_cross_entropy", lambda y, z: binary(y, z).mean(), LABELS, LOGITS),
    case("sigmoid_cross_entropy", binary, array([1, 0, 0.25]), array([-200, 200, 0]), loss_reduce="none"),
    case("sigmoid_cross_entropy", lambda y, z: binary(0.8 * y + 0.1, z).mean(), LABELS, LOGITS, label_smoothing=0.2),
    case("softmax_cross_entropy", lambda y, z: categorical(y, z).mean(), LABELS, LOGITS),
    case("softmax_cross_entropy", lambda y, z, w: (w * categorical(y, z)).sum() / 2, LABELS, LOGITS, WEIGHTS[:, 0]),
    case("softmax_cross_entropy", lambda y, z, w: (w[:, 0] * categorical(y, z)).sum() / 2, LABELS, LOGITS, WEIGHTS),
    case(
        "softmax_cross_entropy", lambda y, z: categorical(0.8 * y + 0.05, z).mean(), LABELS, LOGITS, label_smoothing=0.2
    ),
    case("softmax_cross_entropy", lambda y, z: categorical(y[:2], z[:2]), array([1, 0, 0]), array([1, 2, -np.inf])).but(
        gradient=(1,)
    ),
    case("sparse_softmax_cross_entropy", sparse, LOGITS, array([3, 0, 1], np.int32)),
    case("sparse_softmax_cross_entropy", sparse, floats(2, 3, 4), ints(2, 3, low=0, high=4, dtype=np.uint8)),
    case("sparse_softmax_cross_entropy", sparse, floats(4), array(2, np.int64)),
]
