"""Evaluations with a weight for each example, against scikit-learn's `sample_weight`."""

import numpy as np
import pytest
from sklearn import metrics

import sdjax
from sdjax import evaluation as e

RNG = np.random.default_rng(0)
P, Y = RNG.dirichlet(np.ones(3), 40), RNG.integers(0, 3, 40)
W, HOT, GUESS = np.r_[np.ones(10), 0, RNG.uniform(0, 0.05, 29)], np.eye(3)[Y], P.argmax(1)


def filled(evaluation, labels, predictions=P):
    """A batch without weights, then two with, and a round trip through JSON."""
    evaluation.eval(labels[:10], predictions[:10])
    for rows in (slice(10, 20), slice(20, None)):
        evaluation.eval(labels[rows], predictions[rows], weights=W[rows])
    return type(evaluation).from_json(evaluation.to_json())


def test_classification():
    found = filled(e.Evaluation(top_n=2), np.where(W > 0, Y, -100))
    np.testing.assert_allclose(found.confusion_matrix, metrics.confusion_matrix(Y, GUESS, sample_weight=W))
    assert found.accuracy() == pytest.approx(metrics.accuracy_score(Y, GUESS, sample_weight=W))
    assert found.f1() == pytest.approx(metrics.f1_score(Y, GUESS, average="macro", sample_weight=W))
    assert found.top_n_accuracy() == pytest.approx(metrics.top_k_accuracy_score(Y, P, sample_weight=W))
    assert found.matthews_correlation(0) == pytest.approx(
        metrics.matthews_corrcoef(Y == 0, GUESS == 0, sample_weight=W)
    )
    recall = metrics.recall_score(HOT, P > 0.5, average="macro", sample_weight=W)
    assert filled(e.EvaluationBinary(), HOT).recall() == pytest.approx(recall)


def test_regression():
    found = filled(e.RegressionEvaluation(), HOT)
    assert found.mean_absolute_error() == pytest.approx(metrics.mean_absolute_error(HOT, P, sample_weight=W))
    assert found.r_squared() == pytest.approx(metrics.r2_score(HOT, P, sample_weight=W))


@pytest.mark.parametrize("steps", [0, 8])
def test_curves(steps):
    scores = np.floor(P * 8) / 8
    areas = metrics.roc_auc_score(HOT, scores, average=None, sample_weight=W)
    assert filled(e.ROC(steps), HOT[:, 0], scores[:, 0]).calculate_auc() == pytest.approx(areas[0])
    for kind in (e.ROCBinary, e.ROCMultiClass):
        assert filled(kind(steps), HOT, scores).calculate_auc() == pytest.approx(areas.mean())


def test_calibration():
    found = filled(e.EvaluationCalibration(1, 4), Y)
    assert found.get_reliability_diagram(0).fraction_positives == pytest.approx(np.average(Y == 0, weights=W))
    expected = np.histogram(P, 4, (0, 1), weights=np.tile(W[:, None], 3))[0]
    np.testing.assert_allclose(found.get_probability_histogram().counts, expected)


@pytest.mark.parametrize(("weights", "message"), [(-W, "negative"), (P, "between the classes"), (W[:5], "not fit")])
def test_weights_that_mean_nothing_are_refused(weights, message):
    with pytest.raises(sdjax.SdjaxError, match=message):
        e.Evaluation().eval(Y, P, weights=weights)
