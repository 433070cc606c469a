import numpy as np
from scipy import special, stats

from tests.ops.harness import array, case, floats, ints, random_case

X = array([[-200, -7, -1.5, -0.25], [0.5, 1.25, 7, 200]])
SMOOTH = np.append(X, np.float32(0))
IMAGES = floats(2, 3, 2, 3)


def leaky(x, slope):
    return np.maximum(x, 0) + slope * np.minimum(x, 0)


def elu(x, alpha=1.0):
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def rational_tanh(x):
    a = 2 * x / 3
    return 1.7159 * np.sign(a) * (1 - 1 / (1 + abs(a) + a**2 + 1.41645 * a**4))


def softmax_derivative(x, wrt):
    rows = zip(special.softmax(x, -1), wrt, strict=True)
    return np.array([(np.diag(s) - np.outer(s, s)) @ incoming for s, incoming in rows])


def has_random_slopes(result, x):
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    np.testing.assert_array_equal(result[x >= 0], x[x >= 0])
    assert stats.kstest((result / x)[x < 0], stats.uniform(1 / 8, 1 / 3 - 1 / 8).cdf).pvalue > 1e-4


CASES = [
    case("relu6", lambda x: np.clip(x, 0, 6), X),
    case("relu6", lambda x: np.clip(x, 2, 6), ints(9), 2),
    case("crelu", lambda x: np.maximum(np.hstack([x, -x]), 0), X),
    case("crelu", lambda x: np.maximum(np.vstack([x, -x]), 0), ints(2, 3), 0),
    case("thresholded_relu", lambda x: x * (x > 1), X, 1),
    case("thresholded_relu", lambda x: x * (x > -1.5), ints(20), -1.5),
    case("step", lambda x: (x > 1).astype(x.dtype), X, 1),
    case("step", lambda x: (x > 0).astype(x.dtype), array([-1, 0, 1], np.int32)),
    case("leaky_relu", lambda x: leaky(x, 0.01), X),
    case("leaky_relu", lambda x: leaky(x, 2), X, 2),
    case("leaky_relu_derivative", lambda x: np.where(x >= 0, 1, 0.3), X, 0.3),
    case("prelu", lambda x, a: leaky(x, a[:, None, None]), IMAGES, floats(3), (2, 3)),
    case("prelu", leaky, IMAGES, floats(3, 2, 3)),
    case("prelu", leaky, IMAGES, floats(1, 2, 1), shared_axes=(-1, 1)),
    case("randomized_relu", lambda x: leaky(x, 11 / 48), X),
    random_case("randomized_relu", has_random_slopes, floats(2000)),
    case("elu", elu, SMOOTH),
    case("elu", lambda x: elu(x, 0.5), X, 0.5),
    case("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), X),
    case("sigmoid_derivative", lambda x, wrt: wrt * stats.logistic.pdf(x), X, floats(2, 4)),
    case("hard_sigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1), SMOOTH),
    case("hard_sigmoid", lambda x: np.clip(x / 6 + 0.4, 0, 1), X, alpha=1 / 6, beta=0.4),
    case("log_sigmoid", special.log_expit, SMOOTH),
    case("softplus", lambda x: np.logaddexp(x, 0), SMOOTH),
    case("softsign", lambda x: x / (1 + abs(x)), SMOOTH),
    case("softsign_derivative", lambda x: (1 + abs(x)) ** -2, X),
    case("swish", lambda x: x * special.expit(x), SMOOTH),
    case("mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), SMOOTH),
    case("hard_tanh", lambda x: np.clip(x, -1, 1), SMOOTH),
    case("hard_tanh_derivative", lambda x: np.where((x >= -1) & (x <= 1), 1.0, 0.0), X),
    case("rational_tanh", rational_tanh, SMOOTH),
    case("rational_tanh", rational_tanh, array([-1e20, 1e20])).but(half=False),
    case("rectified_tanh", lambda x: np.maximum(np.tanh(x), 0), X),
    case("precise_gelu", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), SMOOTH),
    case("softmax_derivative", softmax_derivative, floats(2, 3), floats(2, 3, seed=1)),
    case("softmax_derivative", lambda x, g: softmax_derivative(x.T, g.T).T, floats(2, 3), floats(2, 3, seed=1), 0),
]
