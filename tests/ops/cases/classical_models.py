import numpy as np
import scipy.spatial
import scipy.special
import scipy.stats

from tests.ops.harness import array, case, floats, positive

# Is feature 1 at most 0.5, or missing? If not, is feature 0 above 0?
NODES = array([[1, 1 + 2 + 8, ~0, 1], [0, 4, ~1, ~2]], np.int32)
ROWS = array([[1, 0.25], [1, 2], [-1, 2], [np.nan, 2], [1, np.nan]])
LEAVES = array([[0, 2, 1], [1, 1, 0]], np.int32)


def decisions(kernels, coefficients, intercepts):
    own = [slice(0, 2), slice(2, 3), slice(3, 5)]
    pairs = [(0, 1), (0, 2), (1, 2)]
    sums = [
        kernels[:, own[i]] @ coefficients[j - 1, own[i]] + kernels[:, own[j]] @ coefficients[i, own[j]]
        for i, j in pairs
    ]
    return np.stack(sums, 1) + intercepts


def coupled(scores, slopes, offsets):
    """Wu, Lin and Weng's iteration, for one row at a time."""
    rows = []
    for odds in scipy.special.expit(-scores * slopes - offsets):
        r = np.zeros((3, 3))
        r[np.triu_indices(3, 1)], r.T[np.triu_indices(3, 1)] = odds, 1 - odds
        q, p = np.diag((r**2).sum(0)) - r * r.T, np.full(3, 1 / 3)
        while np.abs(q @ p - p @ q @ p).max() >= 0.005 / 3:
            for t in range(3):
                p[t] += (p @ q @ p - q[t] @ p) / q[t, t]
                p /= p.sum()
        rows.append(p)
    return np.array(rows)


CASES = [
    case(
        "tree_leaves",
        lambda *_: np.int32([[0, 1, 2, 2, 0], [2] * 5]),
        ROWS,
        array([0.5, 0]),
        NODES,
        array([0, ~2], "i4"),
        2,
    ),
    case("combine_leaves", lambda leaves, scores: scores[leaves].mean(0), LEAVES, floats(3, 2), "average"),
    case("combine_leaves", lambda leaves, scores: scores[leaves].max(0), LEAVES, floats(3, 2), "max"),
    case(
        "position_in", lambda x, keys: np.array([3, 1, 4, 2, 4]), array([2, np.nan, 7, 0, -5]), array([2, np.nan, 0, 2])
    ),
    case("mark_categories", lambda i: np.eye(4, 3)[i], LEAVES + 1, 3).but(result_dtype="f4"),
    case("fit_columns", lambda x: np.pad(x.reshape(2, 4), [(0, 0), (0, 1)]), floats(2, 2, 2), 5).but(result_dtype="f4"),
    case("normalize_rows", lambda x: x / np.abs(x).sum(1, keepdims=True), floats(2, 3), "l1"),
    case("normalize_rows", lambda x: x, array([[0, -1]]), "max").but(gradient=False),
    case("transform_scores", scipy.stats.norm.ppf, floats(2, 3, low=0.1, high=0.9), "probit"),
    case(
        "transform_scores", lambda x: np.insert(scipy.special.softmax(x[1:]), 0, 0), array([0, 1, -2]), "softmax_zero"
    ).but(gradient=False),
    case(
        "kernel_matrix",
        lambda x, v: np.exp(-0.3 * scipy.spatial.distance.cdist(x, v) ** 2),
        floats(4, 3),
        floats(5, 3),
        "rbf",
        0.3,
    ),
    case("kernel_matrix", lambda x, v: (0.5 * x @ v.T + 1) ** 3, floats(4, 3), floats(5, 3), "poly", 0.5, 1, 3),
    case("pairwise_decisions", decisions, floats(4, 5), floats(2, 5), floats(3), (2, 1, 2)),
    case("pairwise_votes", lambda x: np.int32([[2, 1, 0], [1, 1, 1]]), array([[1, 1, 1], [0, 1, -1]]), 3),
    case("pairwise_probabilities", coupled, floats(4, 3), -positive(3), floats(3), 3),
]
