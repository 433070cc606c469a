"""Refused input, custom evaluations, records and descriptions."""

import numpy as np
import pytest

import sdjax
from sdjax import evaluation as e

P = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
SEQUENCES = np.full((2, 5, 3), 1 / 3)


@pytest.mark.parametrize(
    ("evaluation", "batch", "message"),
    [
        (e.Evaluation(), ([0, 3], P), "label 3 is none"),
        (e.Evaluation(), ([0, -100], P), "mask it"),
        (e.Evaluation(), ([0, 0.5], P), "label 0.5"),
        (e.Evaluation(), ([[1, 0, 0], [0, 0, 0]], P), "not one-hot"),
        (e.Evaluation(), ([[1, 0, 1], [0, 1, 0]], P), "EvaluationBinary"),
        (e.Evaluation(), (P, [0, 2]), "do not fit"),
        (e.Evaluation(), ([0, 1], P * np.nan), "NaN"),
        (e.Evaluation(), ([0, 1], [-2.0, 3.0]), "binary_decision_threshold=0"),
        (e.Evaluation(), ([0, 2], [0, 2]), "num_classes"),
        (e.Evaluation(), ([-1, 1], [0.2, 0.9]), "label -1"),
        (e.Evaluation(), (["a", "b"], P), "real numbers"),
        (e.Evaluation(), ([[0], [1, 2]], P), "not one array"),
        (e.Evaluation(), (np.ma.array([0, 1], mask=[0, 1]), P), "masked array"),
        (e.Evaluation(), ([0, 1], P, [1, 0.5]), "only 0 and 1"),
        (e.Evaluation(), ([0, 1], P, [1, 0, 1]), "does not fit"),
        (e.Evaluation(), ([0, 1], P, [[1, 0, 1], [1, 1, 1]]), "only some classes"),
        (e.Evaluation(), (np.zeros((2, 5)), SEQUENCES), "axis=-1"),
        (e.Evaluation(), (np.eye(3)[np.zeros((2, 5), int)], SEQUENCES), "axis=-1"),
        (e.Evaluation(), (np.zeros((2, 3)), SEQUENCES[:, :3]), "Pass axis=1 or axis=-1"),
        (e.Evaluation(axis=2), ([0, 1], P), "no columns on axis 2"),
        (e.Evaluation(4), ([0, 1], P), "for 4 columns"),
        (e.Evaluation(cost_array=[1, 2]), ([0, 1], P), "2 entries"),
        (e.Evaluation(cost_array=[1, 2, 3]), ([0, 1], np.log(P)), "probabilities"),
        (e.Evaluation(binary_decision_threshold=0.3), ([0, 1], P), "two classes"),
        (e.EvaluationBinary(), (P > 0.5, np.log(P)), "decision_threshold=0"),
        (e.EvaluationBinary(), (P, P > 0.5), "label 0.7"),
        (e.EvaluationBinary(decision_threshold=[0.1, 0.2]), (P > 0.5, P), "for 2 columns"),
        (e.ROC(), ([0, 1], P), "ROCMultiClass"),
        (e.ROC(), ([0, 1], [[3, 4], [0, 2]]), "probabilities"),
        (e.ROC(10), ([0, 1], [-1, 2]), "threshold_steps"),
        (e.ROCMultiClass(), ([0, 1], [0.1, 0.2]), "use ROC"),
        (e.RegressionEvaluation(), ([1, 2], P), "do not fit"),
        (e.RegressionEvaluation(), (SEQUENCES[:, :3], SEQUENCES[:, :3], np.eye(2, 3)), "Pass axis=1 or axis=-1"),
        (e.EvaluationCalibration(), ([0, 1], P * 2), "probabilities"),
    ],
)
def test_what_could_be_misread_is_refused_and_changes_nothing(evaluation, batch, message):
    before = evaluation.to_dict()
    with pytest.raises(sdjax.SdjaxError, match=message):
        evaluation.eval(*batch)
    assert evaluation.to_dict() == before


def seen(evaluation, labels=(0, 1), predictions=P):
    evaluation.eval(labels, predictions)
    return evaluation


def altered(evaluation, **state):
    description = evaluation.to_dict()
    return e.from_dict(description | {"state": description["state"] | state})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: e.Evaluation(3, labels=["a", "b"]), "2 names for 3"),
        (lambda: e.Evaluation(labels="abc"), "list of different names"),
        (lambda: e.Evaluation(cost_array=[1, -1]), "none negative"),
        (lambda: e.Evaluation().get_value("acuracy"), "Did you mean 'accuracy'"),
        (lambda: seen(e.Evaluation()).recall(3), "no column or class 3"),
        (lambda: seen(e.Evaluation()).recall(1, averaging="macro"), "not both"),
        (lambda: e.Evaluation().merge(e.ROC()), "cannot be merged"),
        (lambda: e.ROC(10).merge(e.ROC(20)), "threshold_steps=10"),
        (lambda: e.Evaluation(labels=["a", "b"]).merge(e.Evaluation(labels=["b", "a"])), "cannot merge columns"),
        (lambda: e.Evaluation(2).merge(seen(e.Evaluation())), "for 2 columns"),
        (lambda: e.ROC.from_json(e.Evaluation().to_json()), "not of a ROC"),
        (lambda: e.ROC.from_json("{"), "not the JSON"),
        (lambda: e.from_dict({"type": "os.system"}), "no evaluation"),
        (lambda: e.from_dict({"type": "ROC", "steps": 1}), "steps"),
        (lambda: altered(seen(e.Evaluation()), pairs=[[0, -1, 1]]), "class -1"),
        (lambda: altered(seen(e.EvaluationBinary()), columns=2), "does not suit"),
        (lambda: altered(seen(e.ROCMultiClass()), labels=[[0, 1, 0]]), "as many"),
        (lambda: e.CustomEvaluation(max).to_json(), "cannot be stored"),
        (lambda: e.EvaluationRecord({"p": e.Evaluation}), "such as Evaluation"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(sdjax.SdjaxError, match=message):
        call()


def test_a_length_that_happens_to_equal_the_classes_is_no_doubt_later():
    ev = e.Evaluation()
    ev.eval(np.zeros((2, 3)), SEQUENCES)
    ev.eval(np.zeros((2, 5)), np.ones((2, 5, 5)))
    assert (ev.num_classes, ev.num_examples, ev.new_instance().num_classes) == (5, 16, None)


def test_a_mask_may_hide_whole_sequences():
    ev = e.Evaluation(axis=-1)
    ev.eval([[0] * 5, [1] * 5], SEQUENCES, [1, 0])
    assert (ev.num_examples, ev.accuracy()) == (5, 1)


def test_custom_evaluation():
    ev = e.CustomEvaluation(lambda y, p, mask: abs(y - p)[mask].max(), {"worst": max}, minimize="worst")
    other = ev.new_instance()
    ev.eval([1, 2], [1, 4], [True, True])
    other.eval([1, 2], [6, 90], [True, False])
    assert (ev.get_value("worst"), ev.merge(other).get_value("worst"), ev.get_value(sum)) == (2, 5, 7)
    assert ev.minimizes("worst") and ev.stats() == "worst  5" and other.results == [5]
    last = seen(e.CustomEvaluation(lambda y, p, mask: len(y), merge=lambda a, b: b))
    assert last.merge(seen(last.new_instance(), [1], [1])).get_value("mean") == 1


def test_record():
    probs = sdjax.SameDiff().placeholder("probs", (None, 3))
    first, roc, errors = e.Evaluation(), e.ROCMultiClass(), e.RegressionEvaluation()
    record = e.EvaluationRecord({"probs": [first, roc], "size": errors})
    record.eval({"probs": [0, 1], "size": [1, 2]}, {"probs": P, "size": [3, 9]}, {"size": [1, 0]})
    assert list(record) == ["probs", "size"] and record[probs] == [first, roc] and "other" not in record
    assert record.evaluation(e.ROCMultiClass) is record.evaluation(probs, 1) is roc
    assert record.evaluation("size") is errors
    assert (record.get_value("accuracy"), record.get_value(e.Metric.MSE, "size")) == (0.5, 4)
    assert record.minimizes("mse") and "== size: RegressionEvaluation ==" in record.stats()
    twice = e.EvaluationRecord.from_json(record.to_json()).merge(record)
    assert (twice.evaluation("probs", 0).num_examples, first.num_examples) == (4, 2)
    for call, message in [
        (lambda: record.evaluation("probs"), "more than one"),
        (lambda: record.evaluation("size", 1), "no evaluation 1"),
        (lambda: record.get_value("far"), "no evaluation with the metric 'far'"),
        (lambda: record["logits"], "was not evaluated"),
    ]:
        with pytest.raises(sdjax.SdjaxError, match=message):
            call()


def test_names_stay_text_in_reports():
    report = seen(e.Evaluation(labels=["a\x1b[2J", "b", "c"])).stats()
    assert "\x1b" not in report and "a\\x1b[2J" in report
