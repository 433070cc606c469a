import numpy as np
import pytest
from scipy import special

import sdjax
from sdjax.api.activation import Activation

X = np.array([[-3, -0.5, 0.5], [0.75, 2, 7]])
A = 2 * X / 3
EXPECTED = {
    "cube": X**3,
    "elu": np.where(X > 0, X, np.expm1(X)),
    "gelu": X * special.expit(1.702 * X),
    "hardsigmoid": np.clip(0.2 * X + 0.5, 0, 1),
    "hardtanh": np.clip(X, -1, 1),
    "identity": X,
    "leakyrelu": np.maximum(X, 0.01 * X),
    "mish": X * np.tanh(np.log1p(np.exp(X))),
    "rationaltanh": 1.7159 * np.sign(A) * (1 - 1 / (1 + abs(A) + A**2 + 1.41645 * A**4)),
    "rectifiedtanh": np.maximum(np.tanh(X), 0),
    "relu": np.maximum(X, 0),
    "relu6": np.clip(X, 0, 6),
    "rrelu": np.maximum(X, 11 / 48 * X),
    "selu": 1.05070099 * np.where(X > 0, X, 1.67326324 * np.expm1(X)),
    "sigmoid": special.expit(X),
    "softmax": special.softmax(X, -1),
    "softplus": np.log1p(np.exp(X)),
    "softsign": X / (1 + abs(X)),
    "swish": X * special.expit(X),
    "tanh": np.tanh(X),
    "thresholdedrelu": X * (X > 1),
}


@pytest.mark.parametrize("activation", Activation)
def test_each_activation_computes_its_formula(activation):
    sd = sdjax.SameDiff()
    result = activation.as_samediff(sd, sd.placeholder("x", (None, 3), "float64"), name="y")
    assert (result.name, result.shape) == ("y", (None, 3))
    np.testing.assert_allclose(result.eval({"x": X}), EXPECTED[activation], rtol=1e-7)


def test_rrelu_is_random_in_training():
    sd = sdjax.SameDiff(seed=0)
    result = Activation.RRELU.as_samediff(sd, -np.ones(50, np.float32))
    slopes = -sd.output({}, [result], training=True)[result.name]
    assert 1 / 8 <= slopes.min() < 0.2 < slopes.max() <= 1 / 3


def test_names_are_read_in_any_case():
    assert Activation("LeakyReLU") is Activation.LEAKYRELU
    with pytest.raises(sdjax.ArgumentError, match="no Activation"):
        Activation("relu7")


def test_a_variable_of_another_graph_is_refused():
    with pytest.raises(sdjax.GraphError):
        Activation.RELU.as_samediff(sdjax.SameDiff(), sdjax.SameDiff().placeholder("x", ()))
