"""Data frames as data."""

import numpy as np
import optax
import pandas as pd
import pytest

import sdjax
from sdjax.evaluation import RegressionEvaluation

RNG = np.random.default_rng(0)
AGE, PRICE, PIXELS = RNG.normal(size=8), RNG.normal(size=8), RNG.normal(size=(8, 3))
FRAME = pd.DataFrame(
    {"note": list("abcdefgh"), "price": PRICE, "pixels": list(PIXELS), "age": AGE}, index=RNG.permutation(8)
)
ARRAYS = {"age": AGE[:, None], "pixels": PIXELS, "price": PRICE}
GUESS = 2 * AGE + PIXELS.sum(1)


def model(**options):
    sd = sdjax.SameDiff()
    age, pixels = sd.placeholder("age", (None, 1)), sd.placeholder("pixels", (None, 3))
    sd.outputs = guess = (age[:, 0] * sd.var("a", 2.0) + pixels @ sd.var("b", np.ones(3, "f"))).rename("guess")
    sd.loss.mean_squared_error(sd.placeholder("price", (None,)), guess)
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.1), **options)
    return sd


def test_fit_takes_the_columns_that_name_placeholders():
    histories = [model().fit(data, 2, batch_size=4, shuffle=True, validation=data) for data in (FRAME, ARRAYS)]
    assert histories[0].to_table() == histories[1].to_table()


def test_chunks_and_parts_may_be_frames():
    expected = model().fit(ARRAYS, batch_size=4).losses
    assert model().fit([FRAME[:4], FRAME[4:]]).losses == expected
    by_role = model(features=["pixels", "age"], labels="price")
    assert by_role.fit((FRAME[["age", "pixels"]], FRAME["price"]), batch_size=4).losses == expected


def test_running_and_evaluating_take_a_frame():
    sd = model()
    for found in (sd(FRAME), sd.output(FRAME)["guess"], sd.predict(FRAME, batch_size=4)["guess"]):
        np.testing.assert_allclose(found, GUESS, atol=1e-6)
    assert sd.evaluate(FRAME) == pytest.approx(np.mean((GUESS - PRICE) ** 2), rel=1e-5)
    record = sd.evaluate(FRAME.assign(truth=AGE), "guess", RegressionEvaluation(), label="truth")
    assert record.get_value("mse") == pytest.approx(np.mean((GUESS - AGE) ** 2), rel=1e-5)


def test_a_frame_is_a_matrix_for_a_placeholder_of_wide_rows_even_if_a_column_has_its_name():
    sd = sdjax.SameDiff()
    sd.placeholder("x", (None, 2)).sum(1, name="total")
    sd.outputs = "total"
    sd.placeholder("y", (None,))
    frame = pd.DataFrame({"x": AGE, "y": PRICE})
    for found in (sd(frame), sd.predict(frame, batch_size=4)["total"]):
        np.testing.assert_allclose(found, AGE + PRICE, atol=1e-6)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME[["note"]], "no column of data feeds a placeholder"),
        (FRAME.drop(columns="age"), "need a feed for 'age'"),
        (FRAME[["age", "age", "pixels", "price"]], "several columns named 'age'"),
        (FRAME.assign(pixels=[[0.0] * n for n in range(1, 9)]), "differ in shape"),
    ],
)
def test_a_frame_that_does_not_fit_is_explained(frame, message):
    with pytest.raises(sdjax.FeedError, match=message):
        model().fit(frame, batch_size=4)


def test_labels_may_be_columns_of_mixed_types():
    found = RegressionEvaluation()
    found.eval(pd.DataFrame({"sold": [True, False], "price": [3.0, 1.0]}), np.zeros((2, 2)))
    assert found.mean_absolute_error() == 1.25


def regression():
    sd = sdjax.SameDiff()
    sd.outputs = guess = (sd.placeholder("x", (None, 3)) @ sd.var("w", np.arange(6, dtype="f").reshape(3, 2))).rename(
        "guess"
    )
    sd.loss.mean_squared_error(sd.placeholder("y", (None, 2)), guess)
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.1), features="x", labels="y")
    return sd


X, Y = pd.DataFrame(PIXELS, columns=["r", "g", "b"]), pd.DataFrame({"low": AGE, "high": PRICE})


@pytest.mark.parametrize("size", [None, 8])
def test_columns_must_be_where_fit_had_them(size, tmp_path):
    sd, mixed = regression(), X[["g", "r", "b"]]
    sd.fit((X, Y), batch_size=size)
    sd.save(tmp_path / "model.sdjax")
    for call in (
        lambda: sd(mixed),
        lambda: sd(X.set_axis(["g", "b", "new"], axis=1)),
        lambda: sd.predict(mixed, batch_size=size),
        lambda: sd.evaluate((mixed, Y), batch_size=size),
        lambda: sd.evaluate((X, Y[["high", "low"]]), "guess", RegressionEvaluation(), batch_size=size),
        lambda: sd.fit([(X, Y), (mixed, Y)]),
        lambda: sd.fit({"x": mixed, "y": Y}, batch_size=size),
        lambda: regression().fit((X, Y), validation=(mixed, Y), batch_size=size),
        lambda: sd.dup().output({"x": mixed}),
        lambda: sdjax.load(tmp_path / "model.sdjax")(mixed),
    ):
        with pytest.raises(sdjax.FeedError, match="elsewhere than in training"):
            call()
    for same in (X, X.to_numpy(), pd.DataFrame(PIXELS), X.add_prefix("scaled_")):
        np.testing.assert_allclose(sd(same), PIXELS @ sd.state_dict()["w"], atol=1e-5)


def test_features_and_labels_may_come_in_a_list():
    expected, x, y = regression(), X.to_numpy(), Y.to_numpy()
    history, sd = expected.fit((x, y), validation=(x, y)), regression()
    assert sd.fit([x, y], validation=[X, Y]).to_table() == history.to_table()
    assert sd.evaluate([x, y]) == expected.evaluate((x, y))
    found = sd.evaluate([x, y], "guess", RegressionEvaluation()).get_value("mse")
    assert found == pytest.approx(np.mean((x @ sd.state_dict()["w"] - y) ** 2), rel=1e-5)
    with pytest.raises(sdjax.FeedError, match=r"fit\(\(x, y\)\)"):
        model().fit([x, y])


def test_two_arrays_are_two_batches_where_no_label_is_needed():
    sd = sdjax.SameDiff()
    (sd.placeholder("x", (None, 3)) * sd.var("w", 1.0)).mean().mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.1), features="x")
    sd.fit([PIXELS, PIXELS])
    assert sd.state_dict()["w"] == pytest.approx(1 - 0.2 * PIXELS.mean())
