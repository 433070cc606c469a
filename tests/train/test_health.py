import numpy as np
import optax
import pytest

import sdjax
from sdjax.listeners import Listener
from tests.support import batches, network, variables_of

DATA = batches()


def trainable(updater=None):
    sd = network()
    sd.training_config = sdjax.TrainingConfig(updater or sdjax.train.Adam(0.05), features="x", labels="y")
    return sd


def poisoned(position):
    x, y = DATA[position]
    return [*DATA[:position], (np.where(x > 1, np.nan, x), y), *DATA[position + 1 :]]


class Watching(Listener):
    def pre_update(self, sd, at, variable, update):
        assert np.isfinite(update).all()


@pytest.mark.parametrize(("position", "listeners"), [(1, []), (3, []), (0, [Watching()])])
def test_a_bad_batch_harms_nothing(position, listeners):
    sd, expected = trainable(), trainable()
    with pytest.raises(sdjax.NonFiniteError, match=f"the loss .* at iteration {position}, .* the feed 'x' holds nan"):
        sd.fit(poisoned(position), listeners=listeners, check_finite=True)
    assert sd.training_config.iteration_count == position
    sd.fit(DATA[position:], check_finite=True), expected.fit(DATA, check_finite=True)
    np.testing.assert_equal(variables_of(sd), variables_of(expected))


def test_a_listeners_exception_comes_first_and_the_count_is_taken_back():
    class Strict(Listener):
        def iteration_done(self, sd, at, batch, loss):
            assert np.isfinite(loss.total_loss), "mine"

    with pytest.raises(AssertionError, match="mine"):
        (sd := trainable()).fit(poisoned(2), listeners=Strict(), check_finite=True)
    assert sd.training_config.iteration_count == 2 and np.isfinite(sd.fit(DATA).losses).all()


def test_without_the_check_an_updater_may_skip_such_batches():
    (sd := trainable(optax.apply_if_finite(optax.sgd(0.1), 5))).fit(poisoned(1))
    assert sd.training_config.iteration_count == 4 and np.isfinite(sd["w"].value).all()


def masked_attention(sd, x, keep):
    return sd.nn.softmax(sd.where(keep, x, -np.inf), name="attention") * x


X = np.array([[0.0, 1.0], [-1.0, 100.0]], np.float32)
FAULTS = {
    r"the loss .* log 'culprit' gave nan in 2 of 4 elements.\n  its input p runs from -1.0 to 100.0\n  built at": (
        lambda sd, p: masked_attention(sd, p, X < 50) + sd.math.log(p, name="culprit") * 2
    ),
    r"the loss .* exp 'culprit' gave inf in 1 of 4": lambda sd, p: (e := sd.math.exp(p, name="culprit")) / e.sum(),
    r"the loss .* softmax 'attention' gave nan .*\n  its input .* from -inf to": lambda sd, p: masked_attention(
        sd, p, X > 50
    ),
    r"a gradient .* through sqrt 'culprit' gave inf in 1 of 4 elements.\n  its input \w+ runs from 0.0 to 10000.0": (
        lambda sd, p: sd.math.tanh(sd.math.sqrt(p * p, name="culprit"))
    ),
    r"a gradient .* through log 'culprit'": lambda sd, p: sd.where(X > 0, sd.math.log(p, name="culprit"), 0.0),
}


def graph(build):
    sd = sdjax.SameDiff()
    build(sd, (sd.placeholder("x", (2, 2)) * sd.var("w", 1.0)).rename("p")).sum(name="loss").mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.0))
    return sd


@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_the_first_op_at_fault_is_named(message):
    with pytest.raises(sdjax.NonFiniteError, match=message):
        (sd := graph(FAULTS[message])).fit({"x": X}, check_finite=True)
    assert sd["w"].value == 1
    if message.startswith("the loss"):
        with pytest.raises(sdjax.NonFiniteError, match=message.removeprefix("the loss")):
            sd.output({"x": X}, check_finite=True)


def test_masks_are_no_fault():
    sd = graph(lambda sd, p: masked_attention(sd, p, X < 50))
    scores = sd.get_variable_output_op("attention").inputs[0]
    assert np.isfinite(sd.fit({"x": X}, check_finite=True).losses).all()
    assert sd.output({"x": X}, [scores, "loss"], check_finite=True)[scores][1, 1] == -np.inf
