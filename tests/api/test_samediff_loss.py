import copy
import re

import numpy as np
import pytest
from scipy import special

import sdjax
from sdjax.api.samediff_loss import SameDiffLoss
from tests.ops.harness import floats

LABELS, OUTPUT = floats(3, 3), floats(3, 3, seed=1)
ERRORS = OUTPUT - LABELS


class Squared(SameDiffLoss):
    def __init__(self):
        self.definitions = 0

    def define_loss(self, sd, layer_input, labels):
        self.definitions += 1
        return sd.math.square(layer_input - labels).sum(axis=1)


class Tanh:
    def as_samediff(self, sd, x):
        return sd.math.tanh(x)


def loss_of(definition):
    return type("Loss", (SameDiffLoss,), {"define_loss": staticmethod(definition)})()


def test_it_is_abstract():
    with pytest.raises(TypeError, match="define_loss"):
        SameDiffLoss()


def test_the_score_is_averaged_on_request_and_the_gradient_never():
    loss = Squared()
    np.testing.assert_allclose(loss.compute_score_array(LABELS, OUTPUT), (ERRORS**2).sum(1), rtol=1e-6)
    assert loss.compute_score(LABELS, OUTPUT) == pytest.approx((ERRORS**2).sum())
    score, gradient = loss.compute_gradient_and_score(LABELS, OUTPUT, average=True)
    assert score == pytest.approx((ERRORS**2).sum() / 3)
    np.testing.assert_allclose(gradient, 2 * ERRORS, strict=True)


def check_tanh(activation):
    score, gradient = Squared().compute_gradient_and_score(LABELS, OUTPUT, activation=activation)
    activated = np.tanh(OUTPUT)
    assert score == pytest.approx(((activated - LABELS) ** 2).sum())
    np.testing.assert_allclose(gradient, 2 * (activated - LABELS) * (1 - activated**2), atol=1e-5)


def test_the_gradient_goes_back_through_the_activation():
    check_tanh(Tanh())


def test_an_activation_by_name():
    check_tanh("tanh")


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_a_mask_weighs_examples_and_hides_their_padding(shape):
    weights, labels = np.array([1, 0, 0.5]), LABELS.copy()
    labels[1] = np.nan
    score, gradient = Squared().compute_gradient_and_score(labels, OUTPUT, mask=weights.reshape(shape), average=True)
    assert score == pytest.approx(weights @ (ERRORS**2).sum(1) / 3)
    np.testing.assert_allclose(gradient, 2 * ERRORS * weights[:, None])


def test_a_mask_for_each_output():
    loss = loss_of(lambda sd, x, y: sd.loss.mean_squared_error(y, x, loss_reduce="none") / 2)
    mask = np.eye(3, dtype=bool)
    np.testing.assert_allclose(loss.compute_score_array(LABELS, OUTPUT, mask=mask), mask * ERRORS**2 / 2)
    np.testing.assert_allclose(loss.compute_gradient(LABELS, OUTPUT, mask=mask), mask * ERRORS)


def test_class_numbers_as_labels():
    loss = loss_of(lambda sd, x, y: sd.loss.sparse_softmax_cross_entropy(x, y.astype("int32")))
    expected = special.softmax(OUTPUT, 1) - np.eye(3)[[2, 0, 1]]
    np.testing.assert_allclose(loss.compute_gradient([2, 0, 1], OUTPUT), expected, atol=1e-6)


def test_the_graph_is_kept_across_batch_sizes_but_not_dtypes_or_activations():
    loss = Squared()
    loss.compute_score(LABELS, OUTPUT)
    loss.compute_gradient(LABELS[:2], OUTPUT[:2])
    assert loss.definitions == 1
    assert loss.compute_gradient(LABELS, OUTPUT.astype(np.float64)).dtype == np.float64
    assert loss.compute_score(LABELS, OUTPUT, Tanh()) != loss.compute_score(LABELS, OUTPUT)


def test_it_can_be_copied_after_use():
    loss = Squared()
    score = loss.compute_score(LABELS, OUTPUT)
    assert copy.deepcopy(loss).compute_score(LABELS, OUTPUT) == score


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Squared().compute_score(LABELS[:1], OUTPUT), "same number of examples"),
        (lambda: Squared().compute_score("abc", OUTPUT), "labels must hold numbers"),
        (lambda: Squared().compute_score(LABELS, OUTPUT, mask=np.ones((3, 3))), "mask (3, 3) does not fit"),
        (lambda: Squared().compute_gradient(LABELS, OUTPUT, mask=np.ones((1, 3))), "mask (1, 3) does not fit"),
        (lambda: Squared().compute_score(LABELS, OUTPUT, np.tanh), "as_samediff"),
        (lambda: loss_of(lambda sd, x, y: None).compute_score(LABELS, OUTPUT), "must return an SDVariable"),
        (lambda: loss_of(lambda sd, x, y: x.sum()).compute_gradient(LABELS, OUTPUT), "not a scalar"),
        (lambda: loss_of(lambda sd, x, y: x.sum(0)).compute_score(LABELS[:2], OUTPUT[:2]), "each of 2 examples"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(sdjax.SdjaxError, match=re.escape(message)):
        mistake()
