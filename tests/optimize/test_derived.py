"""Work on weights alone is done once, and again when they change."""

import gc

import numpy as np
import optax
import pytest

import sdjax
from sdjax.runtime import executable
from tests.optimize.comparing import assert_near, normal, primitives, rewrites

RNG = np.random.default_rng(0)
W, V, X = normal(RNG, 80, 80) / 9, normal(RNG, 80, 80) / 9, normal(RNG, 3, 80)


def graph(**options):
    sd = sdjax.SameDiff(**options)
    w, v = sd.var("w", W), sd.var("v", V)
    y = ((sd.placeholder("x", (None, 80)) @ sd.math.tanh(w)) @ sd.math.sin(v)).rename("y")
    sd.set_loss_variables((y * y).mean(name="loss"))
    return sd


def check(sd, x=X):
    assert_near(sd["y"].eval({"x": x}), x @ np.tanh(sd["w"].value) @ np.sin(sd["v"].value))


def derived(sd):
    return [each.result for each in sd._runtime.derived.arrays.values()]


def test_the_run_does_none_of_it_and_all_shapes_share_it():
    sd = graph()
    with sd.record_programs() as programs:
        check(sd)
        first = derived(sd)
        check(sd, X[:2])
    assert [each.name for each in programs] == ["derive", "derive", "forward", "forward"]
    assert set(primitives(programs[-1])) == {"dot_general"}
    assert list(map(id, derived(sd))) == list(map(id, first))


def test_an_edit_redoes_its_own_part_and_compiles_nothing(compilations):
    sd = graph()
    check(sd)
    check(sd, X[:2])
    before, compiled = derived(sd), len(compilations)
    sd["w"].value = V
    check(sd)
    check(sd, X[:2])
    assert sorted(a is b for a, b in zip(derived(sd), before, strict=True)) == [False, True]
    assert len(compilations) == compiled


@pytest.mark.full
def test_outputs_follow_training_and_a_frozen_weight_is_prepared_once():
    def trained(optimize):
        sd = graph(optimize=optimize)
        sd.convert_to_constants("w")
        sd.training_config = sdjax.TrainingConfig(optax.sgd(0.5))
        with sd.record_programs() as programs:
            for w in (W, V, W):
                sd["w"].value = w
                sd.fit([{"x": X}] * 2)
                check(sd)
        (step,) = (each for each in programs if each.name == "step")
        assert ("tanh" in primitives(step)) is not optimize
        return sd["v"].value

    assert_near(trained(True), trained(False))


def test_a_graph_that_assigns_sees_its_new_weights():
    sd = sdjax.SameDiff()
    w = sd.var("w", W)
    y, stored = sd.placeholder("x", (3, 80)) @ sd.math.tanh(w), sd.assign_variable(w, sd.math.sin(w))
    expected = W
    for _ in range(3):
        assert_near(sd.output({"x": X}, [y, stored])[y], X @ np.tanh(expected))
        expected = np.sin(expected)


def test_a_result_of_weights_alone_belongs_to_the_caller():
    sd = sdjax.SameDiff()
    y = sd.math.sin(sd.math.tanh(sd.var("w", W)))
    y.eval()[:] = 0
    assert_near(y.eval(), np.sin(np.tanh(W)))


def test_graphs_that_differ_only_in_a_scalar_or_a_weight_share_nothing_wrongly():
    sd = sdjax.SameDiff()
    x, w, v = sd.placeholder("x", (3, 80)), sd.var("w", W), sd.var("v", V)
    for weights, array in ((w * 2, W * 2), (w * 3, W * 3), (v * 2, V * 2), (w - v, W - V), (v - w, V - W)):
        assert_near((x @ weights).eval({"x": X}), X @ array)


@pytest.mark.full
def test_it_is_freed_with_its_programs():
    sd = graph(max_executables=1)
    check(sd)
    sd["x"].sum().eval({"x": X})
    gc.collect()
    assert not derived(sd)


def test_what_is_far_larger_than_its_weights_is_not_kept():
    sd = sdjax.SameDiff()
    w = sd.var("w", W.ravel()[:5000])
    y = (w[:, None] * w[None, :200] * sd.placeholder("x", ())).sum()
    np.testing.assert_allclose(y.eval({"x": 2}), 2 * W.ravel()[:5000].sum() * W.ravel()[:200].sum(), rtol=1e-3)
    assert all(each.size <= 5000 for each in derived(sd))


@pytest.mark.parametrize(("limit", "done_once"), [(W.nbytes * 2, True), (W.nbytes * 2 - 1, False)])
def test_a_model_beyond_the_limit_keeps_its_memory(monkeypatch, limit, done_once):
    monkeypatch.setattr(executable, "MOST_BYTES_TO_DERIVE_FROM", limit)
    sd = graph()
    assert ("work on weights done once" in rewrites(sd, {"x": X})) is done_once
    check(sd)


def test_small_arithmetic_on_weights_compiles_nothing():
    sd, codes = sdjax.SameDiff(), RNG.integers(-128, 128, (80, 80), np.int8)
    scale, variance = sd.var("scale", V[0]), sd.var("variance", np.abs(V[:, :1]))
    w = (sd.constant(codes).astype("int32") - 3).astype("float32") * scale / sd.math.sqrt(variance + 1)
    with sd.record_programs() as programs:
        found = (sd.placeholder("x", X.shape) @ (w * sd.math.rsqrt(variance))).eval({"x": X})
    assert_near(found, X @ ((codes - 3.0) * V[0] / np.sqrt((np.abs(V[:, :1]) + 1) * np.abs(V[:, :1]))))
    assert [each.name for each in programs] == ["forward"]


def test_what_numpy_defines_otherwise_is_left_to_xla():
    sd = sdjax.SameDiff()
    saturated = (sd.var("w", W) * 1e4).astype("int8").astype("float32")
    found = (sd.placeholder("x", X.shape) @ saturated).eval({"x": X})
    assert_near(found, X @ np.trunc(np.clip(W * np.float32(1e4), -128, 127)))
