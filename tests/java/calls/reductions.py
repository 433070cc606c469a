"""Reductions, losses and linear algebra."""

import numpy as np

from sdjax import Conditions
from tests.java.calling import Constant, Test, imported, method, op_class
from tests.ops.harness import array, bools, floats, ints, positive

X, Y, P = floats(2, 3, 4), floats(2, 3, 4, seed=1), positive(2, 3, 4)
WHOLE, SPARSE = ints(2, 3, 4), np.where(X > 0, X, 0)
M, N, SQUARE = floats(3, 4), floats(4, 2), floats(3, 3) + 3 * np.eye(3, dtype=np.float32)
DEFINITE = SQUARE @ SQUARE.T
HOT, SCORES, CHANCES = np.eye(4, dtype=np.float32)[[0, 3, 1]], floats(3, 4, seed=2), floats(3, 4, low=0.1, high=0.9)
WEIGHTS = array([[2], [0], [0.5]])
SORTED, UNSORTED, ROWS = array([0, 0, 1, 3, 3], np.int32), array([3, 0, 1, 3, 0], np.int32), floats(5, 2)
MODES = ("NONE", "SUM", "MEAN_BY_WEIGHT", "MEAN_BY_NONZERO_WEIGHT_COUNT")


def reduction(name, x, *middle, forms=((True, [1]), (False, [0, 2]), (False, []))):
    for keep, axes in forms:
        yield method(name, x, *middle, keep, axes).like(
            lambda f, x, keep=keep, axes=axes: f(x, *middle, axis=axes or None, keepdims=keep)
        )


def along(name, *operands, axes=(1,)):
    return method(name, *operands, list(axes)).like(lambda f, *x: f(*x, axis=axes or None))


def _first_over_half(f, x):
    return f(x, Conditions.greater_than(0.5), axis=1, keepdims=True)


_ONE = ((True, [1]),)
CALLS = [
    *(call for name in ("sum", "mean", "max", "argmax") for call in reduction(name, X)),
    *(
        call
        for name in str.split(
            "min prod norm1 norm2 normmax squaredNorm argmin math.asum math.reduceAMax math.reduceAmin "
            "math.reduceAmean math.iamax math.iamin"
        )
        for call in reduction(name, X, forms=_ONE)
    ),
    *(call for name in ("sum", "mean", "norm2", "prod") for call in reduction(name, WHOLE, forms=((False, [-1]),))),
    *(call for name in ("math.countZero", "math.countNonZero") for call in reduction(name, SPARSE, forms=_ONE)),
    *(along(f"math.{name}", P / 4) for name in ("entropy", "logEntropy", "shannonEntropy")),
    along("math.entropy", SPARSE),
    *(call for name in ("variance", "standardDeviation") for call in reduction(name, X, True)),
    *(call for name in ("variance", "standardDeviation") for call in reduction(name, X, False, forms=_ONE)),
    *(along(name, bools(3, 2), axes=axes) for name in ("all", "any") for axes in ([1], [])),
    method("mean", X, Constant([0, 2]), True).but(is_method=False),
    *(along("math.logSumExp", X, axes=axes) for axes in ([1], [])),
    along("math.standardize", X, axes=[1, 2]),
    method("math.zeroFraction", SPARSE),
    method("math.isMax", X),
    *(method(f"math.{name}", array([1, 2, 2, 3])) for name in ("isNonDecreasing", "isStrictlyIncreasing")),
    *(
        along(f"math.{name}", P, abs(Y), axes=axes)
        for name in ("cosineDistance", "cosineSimilarity", "euclideanDistance", "jaccardDistance", "manhattanDistance")
        for axes in ([1], [])
    ),
    method("math.euclideanDistance", X, Y, True, False, [1]).like(lambda f, x, y: f(x, y, 1, keepdims=True)),
    along("math.euclideanDistance", M, floats(4)),
    along("math.hammingDistance", SPARSE, X),
    *(along("dot", X, Y, axes=axes) for axes in ([1], [])),
    *(
        method(name, X, Test("greaterThan", 0.5), True, [1]).like(_first_over_half)
        for name in ("matchConditionCount", "math.firstIndex", "math.lastIndex")
    ),
    method("matchConditionCount", X, Test("lessThan", 0.5)),
    *(
        method(name, X, exclusive, reverse, [1]).like(
            lambda f, x, e=exclusive, r=reverse: f(x, 1, exclusive=e, reverse=r)
        )
        for name in ("cumsum", "cumprod")
        for exclusive, reverse in ((False, False), (True, False), (False, True))
    ),
    along("cumsum", X, axes=[0, 2]),
    *(method(f"math.{name}", X.astype("f8"), 0.4, [1]) for name in ("clipByNorm", "clipByAvgNorm")),
    *(
        method(f"math.{name}", X.astype("f8"), 0.1, []).like(lambda f, x: f(x, 0.1))
        for name in ("clipByNorm", "clipByAvgNorm")
    ),
    method("math.moments", X, [1], True).like(lambda f, x: f(x, 1, keepdims=True)),
    method("math.moments", X, Constant([0, 2]), False).like(lambda f, x: f(x, (0, 2))),
    method("math.normalizeMoments", *(x.astype("f8") for x in (array(5), floats(3), positive(3) + 3)), 0.5),
    op_class("impl.reduce.SufficientStatistics", X, Constant([1]), array(0.5)),
    *(method(f"segment{kind}", ROWS, SORTED) for kind in ("Max", "Mean", "Min", "Prod", "Sum")),
    method("segmentMean", ints(5, 2), SORTED),
    *(method(f"unsortedSegment{kind}", ROWS, UNSORTED, 4) for kind in ("Max", "Mean", "Min", "Prod", "SqrtN", "Sum")),
    method("unsortedSegmentSum", ROWS, UNSORTED, Constant(4)),
    method("math.confusionMatrix", SORTED, UNSORTED, 5).like(lambda f, a, b: f(a, b, None, 5)),
    method("math.confusionMatrix", SORTED, UNSORTED, "FLOAT").like(lambda f, a, b: f(a, b, dtype="float32")),
    method("math.confusionMatrix", SORTED, UNSORTED, SORTED + 1, 4),
    method("math.confusionMatrix", SORTED, UNSORTED, positive(5)),
    method("math.confusionMatrix", SORTED, SORTED, UNSORTED + 1, 4),
    method("nn.topK", M, 2.0, True).but(is_method=False),
    op_class("impl.transforms.custom.TopK", M, 2, True),
    op_class("impl.transforms.custom.TopK", M, 3, False),
    op_class("impl.transforms.custom.InTopK", M, array([0, 1, 2], np.int32), 2),
    imported("impl.transforms.NthElement", M, array(1, np.int32), i=[1]),
    imported("impl.transforms.BinCount", UNSORTED, i=[6, 8]),
    imported("impl.transforms.BinCount", UNSORTED, SORTED),
    imported("impl.transforms.BinCount", UNSORTED, Constant(1), Constant(2)),
    op_class("impl.transforms.HistogramFixedWidth", X, array([-1, 1]), array(4, np.int32)),
    op_class("impl.reduce3.EqualsWithEps", SPARSE, X, 1e-3, [1]),
    *(op_class(f"impl.reduce.bool.{name}", array([[1, np.nan], [np.inf, 0]]), [1]) for name in ("IsNaN", "IsInf")),
    op_class("impl.shape.ReductionShape", array([2, 3, 4], np.int64), array([1], np.int32), True),
    # Losses
    *(method("loss.meanSquaredError", HOT, SCORES, WEIGHTS, mode) for mode in MODES),
    method("loss.meanSquaredError", HOT, SCORES, None, MODES[3]),
    *(method(f"loss.{name}", HOT, SCORES, WEIGHTS, MODES[3]) for name in ("absoluteDifference", "hingeLoss")),
    *(method("loss.meanPairwiseSquaredError", HOT, SCORES, WEIGHTS, mode) for mode in MODES),
    *(method("loss.cosineDistance", HOT, SCORES, WEIGHTS, mode, 1) for mode in MODES),
    method("loss.huberLoss", HOT, SCORES, WEIGHTS, MODES[2], 0.7),
    method("loss.logLoss", HOT, CHANCES, WEIGHTS, MODES[1], 0.01),
    method("loss.logLoss", HOT, CHANCES),
    *(method("loss.logPoisson", positive(3, 4), SCORES, WEIGHTS, MODES[3], full) for full in (False, True)),
    method("loss.sigmoidCrossEntropy", HOT, SCORES, WEIGHTS, MODES[3], 0.2),
    *(method("loss.softmaxCrossEntropy", HOT, SCORES, WEIGHTS[:, 0].copy(), mode, 0.2) for mode in MODES),
    *(method("loss.softmaxCrossEntropy", HOT, SCORES, None, mode, 0.0) for mode in MODES[::3]),
    *(method("loss.cosineDistance", HOT, HOT[[0, 1, 1]], WEIGHTS + 1, mode, 1) for mode in MODES[2:]),
    method("loss.softmaxCrossEntropy", np.stack([HOT, HOT]), X, None, MODES[3], 0.2),
    method("loss.sparseSoftmaxCrossEntropy", SCORES, array([0, 3, 1], np.int32)),
    op_class("impl.loss.WeightedCrossEntropyLoss", HOT, SCORES, positive(4)),
    imported("impl.loss.WeightedCrossEntropyLoss", HOT, SCORES, positive(4)),
    op_class("impl.loss.SoftmaxCrossEntropyWithLogitsLoss", SCORES, HOT, 1),
    method("loss.l2Loss", X),
    method("loss.ctcLoss", array([[1, 2], [3, 1]], np.int32), -P, array([2, 1], np.int32), array([3, 3], np.int32)),
    imported(
        "impl.loss.CtcLoss",
        array([[1, 2], [3, 1]], np.int32),
        -P,
        array([2, 1], np.int32),
        array([3, 3], np.int32),
        i=[0],
    ),
    # Linear algebra
    method("mmul", M, N),
    method("mmul", M, floats(2, 3), True, True, False),
    method("mmul", M, floats(2, 4), False, True, True),
    method("mmul", X, floats(2, 4, 2)),
    method("mmul", X, N),
    method("mmul", M, floats(4)),
    method("linalg.mmul", M, M, True, False, False),
    method("linalg.matmul", M, N),
    imported("impl.reduce.Mmul", M, N, i=[0, 0, 0], t=[2.0, 0.0]),
    method("batchMmul", [SQUARE, SQUARE + 1], [DEFINITE.round(), SQUARE * 2], False, False),
    method("batchMmul", [SQUARE], [SQUARE + 1], True, False),
    method("tensorMmul", X, floats(4, 3, 2), [2], [0], False, False, False),
    method("tensorMmul", X, floats(4, 3, 2), [2, 1], [0, 1], False, False, False),
    method("tensorMmul", SQUARE, DEFINITE, [1], [0], True, False, True),
    *(method(f"nn.{name}", M, N, floats(2)) for name in ("linear", "reluLayer")),
    *(method(f"{namespace}.cross", floats(2, 3), floats(2, 3, seed=1)) for namespace in ("math", "linalg")),
    *(method(f"{namespace}.diag", floats(3)) for namespace in ("math", "linalg")),
    *(method(name, SQUARE) for name in ("math.diagPart", "linalg.diag_part", "math.trace", "linalg.lu")),
    *(method(f"math.matrix{name}", SQUARE) for name in ("Determinant", "Inverse")),
    method("math.setDiag", SQUARE, floats(3)),
    method("linalg.cholesky", DEFINITE),
    method("linalg.logdet", DEFINITE[None]),
    *(method("linalg.lstsq", floats(4, 2), floats(4, 3), 0.5, fast) for fast in (True, False)),
    method("linalg.matrixBandPart", M, 1, 0),
    *(method("linalg.qr", floats(4, 3), full) for full in (False, True)),
    *(method("linalg.solve", SQUARE, M, adjoint) for adjoint in (False, True)),
    method("linalg.triangularSolve", np.tril(SQUARE), M, True, False),
    method("linalg.triangularSolve", np.triu(SQUARE), M, False, True),
    method("linalg.svd", M, False, False, 16),
    method("linalg.svd", M, False, True, 16),
    imported("impl.transforms.custom.Svd", floats(4, 3), i=[0, 1, 16], computeUv=True),
    method("linalg.tri", "FLOAT", 3, 4, 1),
    method("linalg.triu", M, 1),
    op_class("impl.transforms.custom.MatrixDiag", M, False),
    op_class("impl.transforms.custom.MatrixDiagPart", X, False),
    op_class("impl.transforms.custom.LogMatrixDeterminant", SQUARE, False),
    imported("custom.Lu", SQUARE, i=[9]),
]
