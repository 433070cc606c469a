import numpy as np
from scipy import stats

from tests.ops.harness import array, case, floats, positive, random_case

SHAPE = (50, 100)
FED_SHAPE = array(SHAPE, np.int64)


def assert_follows(x, distribution):
    x = x.ravel().astype(float)
    if not hasattr(distribution, "pmf"):
        assert stats.kstest(x, distribution.cdf).pvalue > 1e-4
        return
    assert (distribution.pmf(x) > 0).all()
    # Spreading each count over its step of the distribution function makes it uniform.
    spread = distribution.cdf(x) - np.random.default_rng(0).random(x.size) * distribution.pmf(x)
    assert stats.kstest(spread, "uniform").pvalue > 1e-4


def follows(distribution, shape=SHAPE, dtype=np.float32):
    def check(x, *arrays):
        assert (x.shape, x.dtype) == (shape, dtype)
        assert_follows(x, distribution)

    return check


def each_follows(family, dtype=np.float32):
    """For 4000 draws from each of the distributions that the arrays describe."""

    def check(x, *arrays):
        parameters = np.broadcast_arrays(*arrays)
        assert (x.shape, x.dtype) == ((4000, *parameters[0].shape), dtype)
        for index in np.ndindex(parameters[0].shape):
            assert_follows(x[:, *index], family(*(float(each[index]) for each in parameters)))

    return check


def is_shuffled(shuffled, x):
    assert shuffled.dtype == x.dtype
    np.testing.assert_array_equal(shuffled[np.argsort(shuffled[:, 0])], x)
    assert abs(stats.spearmanr(shuffled[:, 0], x[:, 0]).statistic) < 0.2


def is_cropped(crop, x):
    top, left, _ = np.argwhere(x == crop[0, 0, 0])[0]
    np.testing.assert_array_equal(crop, x[top : top + 4, left : left + 5], strict=True)


def keeps(share):
    def check(dropped, x):
        assert dropped.dtype == x.dtype
        np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, x / share), rtol=2 * np.finfo(x.dtype).eps)
        assert_follows(dropped != 0, stats.bernoulli(share))

    return check


CASES = [
    random_case("random_normal", follows(stats.norm(1, 2)), 1, 2, shape=SHAPE),
    random_case("random_normal", follows(stats.norm(), dtype=np.float16), dtype="float16", shape=SHAPE),
    random_case("random_normal_truncated", follows(stats.truncnorm(-2, 2, 1, 3)), 1, 3, shape=SHAPE),
    random_case("random_log_normal", follows(stats.lognorm(0.5, scale=np.e), dtype=float), 1, 0.5, "float64", SHAPE),
    random_case("random_uniform", follows(stats.uniform(-1, 4)), -1, 3, shape=SHAPE),
    random_case("random_uniform", follows(stats.uniform(-3e38, 6e38)), -3e38, 3e38, shape=SHAPE),
    random_case("random_uniform", follows(stats.randint(0, 256), dtype=np.uint8), 0, 256, "uint8", SHAPE),
    random_case("random_uniform", follows(stats.randint(-3, 3), dtype=np.int8), -3.5, 2.5, "int8", SHAPE),
    random_case("random_uniform", follows(stats.uniform(-1.5e9, 3e9), dtype=np.int32), -1.5e9, 1.5e9, "int32", SHAPE),
    random_case("random_exponential", follows(stats.expon(scale=0.25)), 4, shape=SHAPE),
    random_case("random_bernoulli", follows(stats.bernoulli(0.2)), 0.2, shape=SHAPE),
    random_case("random_bernoulli", follows(stats.bernoulli(0.5), dtype=bool), dtype="bool", shape=SHAPE),
    random_case("random_binomial", follows(stats.binom(10, 0.3)), 10, 0.3, shape=SHAPE),
    random_case("random_binomial", follows(stats.binom(1000, 0.8), dtype=np.int32), 1000, 0.8, "int32", SHAPE),
    random_case("uniform_of_shape", follows(stats.randint(-2, 5), dtype=np.int64), SHAPE, -2, 5, "int64"),
    random_case("uniform_of_shape", follows(stats.uniform()), FED_SHAPE).but(batchable=False),
    random_case("normal_of_shape", follows(stats.norm(-1, 3)), SHAPE, -1, 3),
    random_case("normal_of_shape", follows(stats.norm()), FED_SHAPE).but(batchable=False),
    random_case("exponential_of_shape", follows(stats.expon(scale=2)), SHAPE, 0.5),
    random_case("bernoulli_of_shape", follows(stats.bernoulli(0.9)), SHAPE, 0.9),
    random_case(
        "random_gamma",
        each_follows(lambda alpha, beta: stats.gamma(alpha, scale=1 / beta)),
        4000,
        array([0.5, 3]),
        array([[2], [0.25]]),
    ),
    random_case("random_gamma", follows(stats.gamma(2), dtype=np.float16), SHAPE, 2, dtype="float16"),
    random_case("random_poisson", each_follows(stats.poisson), 4000, array([0, 0.5, 30, 9e3, 2e4, 5e6])),
    random_case("random_poisson", follows(stats.poisson(3), dtype=np.int32), SHAPE, 3, "int32"),
    random_case("random_shuffle", is_shuffled, np.arange(1000, dtype=np.int32).reshape(500, 2)),
    random_case("random_crop", is_cropped, np.arange(4800, dtype=np.float32).reshape(40, 40, 3), (4, 5, 3)),
    random_case("dropout", keeps(0.75), positive(*SHAPE), rate=0.25),
    random_case("dropout", keeps(0.3), positive(*SHAPE).astype(np.float16), keep_prob=0.3),
    case("dropout", lambda x: x, floats(2, 3), rate=0.5),
    case("dropout", lambda x: x, floats(), keep_prob=1),
]
