"""What layers repeat is traced once, and what only looks alike is not mixed up."""

from dataclasses import replace

import numpy as np
import pytest

import sdjax
from sdjax.ops import OPS
from tests.optimize.comparing import assert_near, assert_same_as_unoptimised, normal

X = normal(np.random.default_rng(0), 6, 6)


def test_the_rule_of_a_repeated_op_runs_twice(monkeypatch):
    sd, calls, op = sdjax.SameDiff(), [], OPS["softplus"]
    y, expected = sd.placeholder("x", X.shape), X
    for _ in range(12):
        y, expected = sd.nn.softplus(y), np.logaddexp(expected, 0)
    monkeypatch.setitem(OPS, "softplus", replace(op, rule=lambda *a, **k: calls.append(1) or op.rule(*a, **k)))
    assert_near(y.eval({"x": X}), expected)
    assert len(calls) == 2


def test_attributes_scalars_and_types_tell_ops_apart():
    sd = sdjax.SameDiff()
    y = sd.placeholder("x", X.shape)
    for axis, divisor, dtype in [(0, 2, "float32")] * 3 + [(1, 2, "float32"), (0, -3, "float32"), (0, 2, "float64")]:
        y = (sd.nn.softmax(y.astype(dtype), axis=axis) / divisor + sd.math.sin(y)).astype("float32")
    assert_same_as_unoptimised(sd, {"x": X}, y.name)


def test_each_use_of_an_op_checks_its_own_indices():
    sd = sdjax.SameDiff()
    y, indices = sd.placeholder("x", X.shape), sd.placeholder("i", (6,), "int64")
    for shift in (0, 0, 0, 0, 1):
        y = sd.gather(y, indices + shift)
    with pytest.raises(sdjax.OutOfRangeError, match=y.name):
        y.eval({"x": X, "i": np.arange(6)})


@pytest.mark.parametrize(("dtype", "bad"), [("int64", -7), ("int32", 6), ("uint8", 200)])
def test_many_computed_indices_are_checked(dtype, bad):
    sd, indices = sdjax.SameDiff(), (np.arange(40) % 6).astype(dtype).reshape(5, 8)
    y = sd.gather(sd.constant("table", X), sd.placeholder("i", (5, 8), dtype) * 1)
    np.testing.assert_array_equal(y.eval({"i": indices}), X[indices])
    indices[3, 5] = bad
    with pytest.raises(sdjax.OutOfRangeError, match=str(bad)):
        y.eval({"i": indices})


def layer_norms(math, x, epsilons):
    """The result, and each layer's standard deviation."""
    deviations = []
    for epsilon in epsilons:
        centred = x - x.mean(axis=-1, keepdims=True)
        deviations.append(math.sqrt((centred * centred).mean(axis=-1, keepdims=True) + epsilon))
        x = math.sin(centred / deviations[-1])
    return x, deviations


def test_a_decomposed_op_is_traced_only_where_it_differs_or_is_read(monkeypatch):
    sd, calls, op, epsilons = sdjax.SameDiff(), [], OPS["sqrt"], [0.1, 0.1, 0.5, 0.1, 0.1, 0.5]
    y, deviations = layer_norms(sd.math, sd.placeholder("x", X.shape), epsilons)
    monkeypatch.setitem(OPS, "sqrt", replace(op, rule=lambda *a, **k: calls.append(1) or op.rule(*a, **k)))
    found = sd.output({"x": X}, [y.name, deviations[3].name])
    expected, deviations_expected = layer_norms(np, X, epsilons)
    assert_near(found[y.name], expected)
    assert_near(found[deviations[3].name], deviations_expected[3])
    assert len(calls) == 3
    assert_same_as_unoptimised(sd, {"x": X}, y.name)
