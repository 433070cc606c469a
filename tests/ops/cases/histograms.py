import numpy as np
from sklearn import metrics

from tests.ops.harness import array, case, floats, ints, positive

VALUES, PREDICTED = array([1, 3, 1, 0, 3, 3], np.int32), array([1, 0, 2, 0, 3, 0], np.int64)


def confusion(classes, dtype):
    def reference(labels, predictions, weights=None):
        matrix = metrics.confusion_matrix(labels, predictions, labels=range(classes), sample_weight=weights)
        return matrix.astype(dtype)

    return reference


CASES = [
    case("bincount", np.bincount, VALUES, floats(6)).but(batchable=False),
    case("bincount", lambda x: np.bincount(x, minlength=6), VALUES, min_length=6).but(batchable=False),
    case("bincount", lambda x: np.array([1, 2]), VALUES, max_length=2).but(batchable=False),
    case("bincount", lambda x: np.array([1, 2, 0, 0]), VALUES.reshape(2, 3), max_length=2, size=4),
    case("bincount", np.bincount, ints(0)).but(batchable=False),
    case(
        "histogram_fixed_width",
        lambda x, r: np.array([2, 1, 1, 0, 2]),
        array([-1, 0, 1.5, 2, 5, np.inf]),
        array([0, 5]),
        5,
    ),
    case(
        "histogram_fixed_width", lambda x: np.histogram(x, 6, (0, 246))[0], np.arange(246, dtype=np.int32), (0, 246), 6
    ),
    case("confusion_matrix", confusion(4, float), VALUES, PREDICTED, positive(6)).but(batchable=False),
    case("confusion_matrix", confusion(5, np.int32), VALUES, PREDICTED, num_classes=5),
    case("confusion_matrix", confusion(4, np.int64), VALUES, PREDICTED, None, 4, dtype="int64"),
]
