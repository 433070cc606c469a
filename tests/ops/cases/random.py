import numpy as np
from scipy import stats

from tests.ops.harness import random_case


def follows(distribution, shape, dtype=np.float32):
    def check(x, *arrays):
        assert (x.shape, x.dtype) == (shape, dtype)
        assert stats.kstest(x.ravel().astype(float), distribution.cdf).pvalue > 1e-4

    return check


CASES = [
    random_case("random_normal", follows(stats.norm(1, 2), (50, 100)), 1, 2, shape=(50, 100)),
]
