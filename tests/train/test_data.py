import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import sdjax
from sdjax import DataSet, MultiDataSet
from sdjax.evaluation import Evaluation, RegressionEvaluation, ROCMultiClass
from sdjax.listeners import Listener
from sdjax.train import Sgd
from tests.support import batches, classifier, variables_of

((X, Y),) = batches(count=1, size=22)
CUT = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)]


def trainable(**options):
    sd = classifier(**options)
    sd.training_config = sdjax.TrainingConfig(Sgd(0.5), features="x", labels="y")
    return sd


class Rows(Listener):
    def __init__(self):
        self.seen = []

    def iteration_start(self, sd, at, batch, etl_millis):
        rows = [int(np.flatnonzero((row == X).all(1))[0]) for row in batch["x"]]
        assert np.array_equal(batch["y"], Y[rows])
        self.seen.append(rows)


class Tensor:
    """Like PyTorch's: it converts to an array, and is no array."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


@pytest.mark.full
@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        [X, Y],
        {"x": X, "y": Y},
        DataSet(X, Y),
        MultiDataSet([X], [Y]),
        (X.tolist(), Y.tolist()),
        (Tensor(X), Tensor(Y)),
    ],
)
def test_batch_size_cuts_arrays_and_keeps_the_short_last_batch(data):
    expected, sd = trainable(), trainable()
    assert (
        sd.fit(data, batch_size=8, validation=(X, Y)).validation_losses
        == expected.fit(CUT, validation=CUT).validation_losses
    )
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


@pytest.mark.sample(2)
@pytest.mark.parametrize("wrap", [DataSet, lambda x, y: MultiDataSet([x], [y]), lambda x, y: [Tensor(x), Tensor(y)]])
def test_forms_of_batches(wrap):
    expected, sd = trainable(), trainable()
    expected.fit(CUT), sd.fit([wrap(x, y) for x, y in CUT])
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


def orders(sd, calls, **options):
    rows = Rows()
    for epochs in calls:
        sd.fit((X, Y), epochs, batch_size=8, shuffle=True, listeners=rows, **options)
    return rows.seen


@pytest.mark.full
def test_shuffling_follows_from_the_seed_and_the_epoch():
    seen = orders(trainable(), [2])
    first, second = np.concatenate(seen).reshape(2, 22).tolist()
    assert sorted(first) == sorted(second) == list(range(22)) != first != second
    assert (
        seen == orders(trainable(), [1, 1]) == orders(trainable(seed=7), [2], seed=0) != orders(trainable(seed=7), [2])
    )
    assert orders(trainable(), [2], drop_last=True) == [rows for rows in seen if len(rows) == 8]


def test_prefetching_runs_ahead_and_changes_nothing():
    events, x, y = [], np.empty((8, 4)), np.empty(8, np.int32)

    def refilled():
        for x[:], y[:] in CUT[:2] * 2:
            events.append("read")
            yield x, y
        raise OSError("the disk has gone")

    class Steps(Rows):
        def iteration_done(self, sd, at, batch, loss):
            events.append("step")

    expected, sd = trainable(), trainable()
    expected.fit(CUT[:2] * 2)
    with pytest.raises(OSError, match="gone"):
        sd.fit(refilled(), prefetch=2, listeners=Steps())
    assert " ".join(events) == "read read read step read step step step"
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


def test_an_iterable_that_is_empty_in_the_second_epoch_is_an_error():
    class Once:
        stream = iter(CUT)

        def __iter__(self):
            return self.stream

    with pytest.raises(sdjax.FeedError, match="no batch in epoch 1"):
        trainable().fit(Once(), 2)


def masked(**options):
    sd = sdjax.SameDiff()
    x, y, keep, weight = (sd.placeholder(name, (None, 1)) for name in ("x", "y", "keep", "weight"))
    sd.loss.mean_squared_error(y, (x * keep * sd.var("w", 1.0)).rename("out"), weight)
    sd.training_config = sdjax.TrainingConfig(Sgd(0.125), features=x, labels=y, feature_masks=keep, **options)
    return sd


MASKED = DataSet(*np.array([[1, 2, 3], [3, 5, 100], [1, 0, 1], [1, 1, 0]], np.float32)[..., None])


def test_masks_reach_the_loss_and_the_evaluations():
    sd = masked(label_masks="weight", train_evaluations={"out": RegressionEvaluation()})
    history = sd.fit(MASKED)
    assert history.losses == history.training_eval("mse") == [(4 + 25) / 2]
    assert sd["w"].value == 1 + 0.125 * 2
    assert sd.evaluate(MASKED, "out", RegressionEvaluation(), batch_size=2).get_value("mae") == (1.75 + 5) / 2


def test_a_label_mask_is_not_ignored_in_silence():
    with pytest.raises(sdjax.FeedError, match="label mask, which the loss would ignore"):
        masked().fit(MASKED)


@pytest.mark.parametrize("make", [trainable, classifier])
def test_outputs_over_batches_need_no_config(make):
    sd = make()
    expected = X @ sd["w"].value
    for data, options in [(CUT, {}), (X, {"batch_size": 8}), (X, {}), ((x for x, _ in CUT), {}), (DataSet(X), {})]:
        np.testing.assert_allclose(sd.predict(data, "logits", **options)["logits"], expected, atol=1e-6)
    assert [len(each["logits"]) for each in sd.output_batches(CUT, [sd["logits"]])] == [8, 8, 6]
    assert sd.predict([{"x": x, "y": y} for x, y in CUT], "loss")["loss"].shape == (3,)


@pytest.mark.parametrize("form", ["tuples", "arrays", "dicts"])
def test_evaluate_agrees_with_scikit_learn(form):
    sd = classifier()
    probs, expected = sd.nn.softmax(sd["logits"]), special.softmax(X @ sd["w"].value, 1)
    given = Evaluation(), ROCMultiClass()
    if form == "dicts":
        record = sd.evaluate([{"x": x, "digit": y} for x, y in CUT], {(probs, "digit"): given})
    else:
        record = (
            sd.evaluate(CUT, probs, *given) if form == "tuples" else sd.evaluate((X, Y), {probs: given}, batch_size=5)
        )
    assert (
        record.get_value("accuracy") == given[0].get_value("accuracy") == metrics.accuracy_score(Y, expected.argmax(1))
    )
    assert record.get_value("auroc") == pytest.approx(metrics.roc_auc_score(Y, expected, multi_class="ovr"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sd: sd.fit((X, Y[:5]), batch_size=4), r"one number of rows, but have \[5, 22\]"),
        (lambda sd: sd.fit(CUT, batch_size=4), "needs no batch_size"),
        (lambda sd: sd.fit(tuple(CUT), batch_size=4), "needs no batch_size"),
        (lambda sd: sd.fit(CUT, shuffle=True), "batch_size="),
        (lambda sd: sd.fit((X, Y), batch_size=50, drop_last=True), "no batch"),
        (lambda sd: sd.fit((X, Y), batch_size=8, seed=1), "for shuffle=True"),
        (lambda sd: sd.evaluate(X, "logits", Evaluation()), "has no label"),
        (lambda sd: sd.evaluate(CUT, "logits"), "needs an evaluation"),
        (lambda sd: classifier().evaluate([(X, (Y, Y))], "logits", Evaluation()), "has 2 labels"),
        (lambda sd: sd.predict([], "logits"), "no batch"),
        (lambda sd: sd.predict(X, "logits", batchsize=3), "no argument batchsize="),
        (lambda sd: sd.predict(CUT, sd["logits"].T), "Use output_batches"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(sdjax.SdjaxError, match=message):
        mistake(trainable())


@pytest.mark.torch
def test_a_pytorch_data_loader():
    import torch

    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y).long())
    expected, sd = trainable(), trainable()
    expected.fit(CUT, 2), sd.fit(torch.utils.data.DataLoader(dataset, batch_size=8), 2)
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


@pytest.mark.torch
def test_a_grain_data_set():
    import grain

    expected, sd = trainable(), trainable()
    (
        expected.fit(CUT, 2),
        sd.fit(grain.MapDataset.source([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]).batch(8), 2),
    )
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


def test_a_pair_of_nested_lists_is_one_batch():
    from_lists, from_arrays = trainable(), trainable()
    from_lists.fit((X.tolist(), Y.tolist()))
    from_arrays.fit((X, Y))
    assert from_lists.training_config.iteration_count == 1
    np.testing.assert_equal(from_lists.state_dict(), from_arrays.state_dict())


def test_an_error_in_a_callback_keeps_the_last_finished_step():
    def checked(x):
        if (x < 0).any():
            raise ValueError("a negative feature")
        return x

    @sdjax.custom_op
    def checked_on_host(x):
        return jax.pure_callback(checked, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    sd = sdjax.SameDiff()
    (checked_on_host(sd.placeholder("x", (2,))) * sd.var("w", np.zeros(2, np.float32))).sum().mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(Sgd(1.0))
    good, bad = {"x": np.float32([1, 2])}, {"x": np.float32([1, -2])}
    with pytest.raises(Exception, match="a negative feature"):
        sd.fit([good, good, bad, good])
    assert (sd["w"].value.tolist(), sd.training_config.iteration_count) == ([-2, -4], 2)
    sd.fit([good])
    assert sd["w"].value.tolist() == [-3, -6]
