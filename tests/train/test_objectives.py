"""Several losses in one step, each with its own variables and updater."""

import jax
import numpy as np
import optax
import pytest

import sdjax
from sdjax.listeners import Listener

X = np.float32([[1, 2], [-1, 0.5], [0.25, -2]])
START = {"maker/w": np.float32([[0.5, -1], [2, 0.25]]), "critic/w": np.float32([1.5, -0.5])}


def losses(weights, xp=np):
    score = (X @ weights["maker/w"]) @ weights["critic/w"]
    return xp.mean((score - 1) ** 2), xp.mean(score**2) + xp.mean((X @ weights["critic/w"] - 1) ** 2)


def game(**options):
    sd = sdjax.SameDiff()
    x, maker, critic = sd.placeholder("x", (None, 2)), *(sd.var(name, array) for name, array in START.items())
    score = (x @ maker) @ critic
    ((score - 1) ** 2).mean(name="maker_loss")
    ((score**2).mean() + ((x @ critic - 1) ** 2).mean()).rename("critic_loss")
    options = {"objectives": {"maker": "maker_loss", "critic/*": sd["critic_loss"]}} | options
    sd.training_config = sdjax.TrainingConfig(options.pop("updater", sdjax.train.Sgd(0.01)), **options)
    return sd


@jax.numpy_dtype_promotion("standard")
def by_hand(updaters, steps):
    weights = dict(START)
    states = {name: updaters[name].init(weights[name]) for name in weights}
    for _ in range(steps):
        grads = {name: jax.grad(lambda w, n=n: losses(w, jax.numpy)[n])(weights)[name] for n, name in enumerate(START)}
        for name, grad in grads.items():
            update, states[name] = updaters[name].update(grad, states[name])
            weights[name] = weights[name] + update
    return weights


def assert_weights(sd, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(sd[name].value, array, rtol=2e-5)


class Gradients(Listener):
    def gradient_available(self, sd, at, batch, name, gradient):
        pass


class Ops(Listener):
    def pre_op_execution(self, sd, at, op, context):
        pass


@pytest.mark.parametrize("listeners", [(), Gradients(), pytest.param(Ops(), marks=pytest.mark.full)])
def test_each_variable_follows_its_own_loss_and_updater(listeners):
    adam, momentum = optax.adam(0.1), optax.sgd(0.01, 0.9)
    sd = game(updater=adam, updaters={"critic": momentum})
    history = sd.fit([{"x": X}] * 3, listeners=listeners)
    assert_weights(sd, by_hand({"maker/w": adam, "critic/w": momentum}, 3))
    assert history.loss_curve.loss_names == ("maker_loss", "critic_loss") == tuple(sd.loss_variables)


def test_the_step_is_one_program_and_as_step_gives_the_same(compilations):
    sd = game()
    init, step = sd.as_step()
    state, loss = jax.jit(step)(init(), {"x": X})
    np.testing.assert_allclose(loss, sum(losses(START)), rtol=1e-6)
    compilations.clear()
    sd.fit([{"x": X}])
    assert_weights(sd, state.params)
    sd.fit([{"x": X}] * 4, 2)
    assert sum("step" in str(each) for each in compilations) == 1


def test_each_objective_is_clipped_by_its_own_norm():
    sd = game(clip_norm=0.5)
    sd.fit([{"x": X}] * 2)
    assert_weights(sd, by_hand(dict.fromkeys(START, optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.01))), 2))


def test_objectives_survive_a_rename_and_a_file(tmp_path):
    sd = game()
    sd.fit([{"x": X}])
    sd["maker_loss"].rename("fooled")
    sd.save(tmp_path / "game.sdjax")
    loaded = sdjax.load(tmp_path / "game.sdjax")
    loaded.fit([{"x": X}] * 2)
    assert_weights(loaded, by_hand(dict.fromkeys(START, optax.sgd(0.01)), 3))


def test_all_objectives_see_the_same_random_numbers():
    sd = sdjax.SameDiff()
    noise = sd.random.normal(shape=(3,))
    objectives = {name: (sd.var(name, np.zeros(3, "f")) * noise).sum() for name in "ab"}
    sd.training_config = sdjax.TrainingConfig(optax.sgd(1), objectives=objectives)
    sd.fit([{}] * 2)
    assert sd["a"].value.all()
    np.testing.assert_array_equal(sd["a"].value, sd["b"].value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objectives": {"maker": "maker_loss"}}, "no loss for 'critic/w'"),
        ({"objectives": {"makr": "maker_loss"}}, "matches no stored tensor"),
        ({"objectives": {"*": "makr_loss"}}, "nothing named 'makr_loss'"),
        ({"objectives": ["maker_loss"]}, "must be a dict"),
        ({"loss_variables": "maker_loss"}, "both objectives and loss_variables"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(sdjax.SdjaxError, match=message):
        game(**options).fit([{"x": X}])


@pytest.mark.parametrize("tensors", [False, True])
def test_the_summary_names_the_objectives(tensors):
    assert "losses: maker_loss, critic_loss" in game().summary(tensors=tensors)
