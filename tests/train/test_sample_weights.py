"""Batches of (features, labels, weights)."""

import numpy as np
import optax
import pytest

import sdjax
from sdjax.evaluation import CustomEvaluation, RegressionEvaluation

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(6, 3)), RNG.normal(size=(6, 2)), np.array([0.5, 2, 0, 1, 3, 0.25])
START = RNG.normal(size=(3, 2))


def regression(loss, **options):
    sd = sdjax.SameDiff()
    x, y = sd.placeholder("x", (None, 3), "float64"), sd.placeholder("y", (None, 2), "float64")
    sd.set_loss_variables(loss(sd, y, (x @ sd.var("w", START)).rename("guess")))
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.125), features="x", labels="y", **options)
    return sd


def mean_of_squares(sd, y, guess):
    return ((guess - y) ** 2).mean()


LOSSES = {  # each with what it divides the sum of the squares by
    "mean": (mean_of_squares, 12),
    "mean of sums": (lambda sd, y, guess: ((guess - y) ** 2).sum(1).mean(), 6),
    "scaled sum": (lambda sd, y, guess: ((guess - y) ** 2).sum() / 4, 4),
    "sum of means": (lambda sd, y, guess: ((guess - y) ** 2).mean(0).sum(), 6),
    "masked mean": (lambda sd, y, guess: ((guess - y) ** 2).sum() / (y != 0).astype("float64").sum(), 12),
    "times a share": (lambda sd, y, guess: (1 / (y != 0).astype("float64").sum()) * ((guess - y) ** 2).sum(), 12),
    "unreduced": (lambda sd, y, guess: (guess - y) ** 2, 1),
    "loss op": (lambda sd, y, guess: sd.loss.mean_squared_error(y, guess), 12),
    "summing loss op": (lambda sd, y, guess: sd.loss.mean_squared_error(y, guess, loss_reduce="sum"), 1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_examples_loss_is_multiplied_by_its_weight(name):
    loss, divisor = LOSSES[name]
    sd, errors = regression(loss), X @ START - Y
    before = sd.summary()
    history = sd.fit((X, Y, W))
    np.testing.assert_allclose(history.losses, (W[:, None] * errors**2).sum() / divisor, rtol=1e-12)
    np.testing.assert_allclose(sd["w"].value, START - 0.25 * X.T @ (W[:, None] * errors) / divisor, rtol=1e-12)
    assert sd.summary() == before


def test_a_term_on_the_variables_alone_is_not_weighted():
    sd = regression(lambda sd, y, guess: mean_of_squares(sd, y, guess) + (sd["w"] ** 2).sum())
    expected = (W[:, None] * (X @ START - Y) ** 2).mean() + (START**2).sum()
    assert sd.evaluate((X, Y, W)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("weights", [W, W[:, None], W > 0.7, list(W), np.stack([W, W[::-1]], 1)])
def test_weights_are_cut_and_shuffled_with_their_rows(weights):
    sd = regression(mean_of_squares)
    sd.training_config.updater = optax.sgd(0)
    history = sd.fit((X, Y, weights), batch_size=4, shuffle=True, validation=(X, Y, weights))
    expected = (np.reshape(weights, (6, -1)) * (X @ START - Y) ** 2).mean()
    np.testing.assert_allclose([*history.losses, *history.validation_losses], expected, rtol=1e-12)
    np.testing.assert_allclose(sd.predict((X, Y, weights), "guess")["guess"], X @ START)


def test_batches_with_and_without_weights_share_the_updaters_state():
    sd, plain = regression(mean_of_squares), regression(mean_of_squares)
    sd.training_config.updater = plain.training_config.updater = optax.adam(0.1)
    sd.fit([(X, Y), (X, Y, np.ones(6)), (X, Y)])
    plain.fit([(X, Y)] * 3)
    np.testing.assert_allclose(sd["w"].value, plain["w"].value, rtol=1e-9)


def test_a_placeholder_among_the_label_masks_takes_them_instead():
    def loss(sd, y, guess):
        return (((guess - y) ** 2).sum(1) * sd.placeholder("worth", (None,), "float64") ** 2).sum()

    found = regression(loss, label_masks="worth").evaluate((X, Y, W))
    assert found == pytest.approx((((X @ START - Y) ** 2).sum(1) * W**2).sum())


@pytest.mark.parametrize(
    ("loss", "weights", "message"),
    [
        (lambda sd, y, guess: ((guess - y) ** 2).max(), W, "no sum or mean over the examples"),
        (lambda sd, y, guess: (guess * y).sum() / guess.sum(), W, "no sum or mean over the examples"),
        (lambda sd, y, guess: sd.loss.mean_squared_error(y, guess, y), W, "weights of its own"),
        (lambda sd, y, guess: ((guess - y).T ** 2).mean(), W, "cannot lay"),
        (mean_of_squares, W[:5], "a number for each example"),
        (mean_of_squares, np.array(list("abcdef")), "a number for each example"),
    ],
)
def test_weights_that_cannot_be_applied_are_refused(loss, weights, message):
    sd = regression(loss)
    with pytest.raises(sdjax.SdjaxError, match=message):
        sd.fit((X, Y, weights))
    np.testing.assert_array_equal(sd["w"].value, START)


def test_evaluate_gives_the_loss_whatever_the_batch_size_and_needs_no_config():
    sd, expected = regression(mean_of_squares), ((X @ START - Y) ** 2).mean()
    assert sd.evaluate((X, Y)) == pytest.approx(expected) == sd.evaluate((X, Y), batch_size=4)
    sd.training_config = None
    assert sd.evaluate({"x": X, "y": Y}, batch_size=5) == pytest.approx(expected)


def test_weights_for_each_step_reach_inside_a_sum_over_the_steps():
    sd, weights = regression(LOSSES["mean of sums"][0]), np.stack([W, W[::-1]], 1)
    assert sd.evaluate((X, Y, weights)) == pytest.approx((weights * (X @ START - Y) ** 2).sum() / 6)


@pytest.mark.parametrize("placeholder", [False, pytest.param(True, marks=pytest.mark.full)])
def test_evaluations_weigh_the_examples_too(placeholder):
    wanted = {"guess": RegressionEvaluation()}
    sd = regression(mean_of_squares, train_evaluations=wanted, validation_evaluations=wanted)
    if placeholder:
        sd.training_config.label_masks = sd.placeholder("worth", (None,), "float64")
    sd.training_config.updater = optax.sgd(0)
    history = sd.fit((X, Y, W), validation=(X, Y, W), prefetch=1)
    records = *history.training_evaluations, *history.validation_evaluations, sd.evaluate((X, Y, W), wanted)
    expected = np.average(((X @ START - Y) ** 2).mean(1), weights=W)
    assert [record.get_value("mse") for record in records] == pytest.approx([expected] * 3)


def test_an_evaluation_without_weights_takes_a_mask_and_refuses_others():
    sd, counter = regression(mean_of_squares), CustomEvaluation(lambda labels, guess, mask: mask.sum())
    assert sd.evaluate((X, Y, W > 0.7), "guess", counter).get_value("mean") == 3
    with pytest.raises(sdjax.FeedError, match="takes no weights="):
        sd.evaluate((X, Y, W), "guess", counter)
