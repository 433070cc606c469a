"""Ops that XLA runs slowly as they are: that each gets its faster form, and that this gives NumPy's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import sdjax
from sdjax.kernels.native import calls
from tests.ops.cases.tensorflow_numeric import build
from tests.optimize.comparing import normal

full = pytest.mark.full


def run(op, x, *arguments, **options):
    """The op's last result, and the rewrites."""
    sd = sdjax.SameDiff()
    y = build(sd, op, sd.placeholder("x", x.shape, x.dtype), *arguments, **options)
    y = y[-1] if isinstance(y, tuple | list) else y
    return y.eval({"x": x}), sd.explain({"x": x}).rewrites


@pytest.mark.parametrize("op", ["argmin", pytest.param("argmax", marks=full)])
def test_extreme_positions(best_isa, op):
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, 1, -1]), (64, 37))
    x[0], x[1], x[2], x[3] = np.inf, -np.inf, abs(x[2]) * np.where(x[2], 1, -1), -abs(x[3])
    x[4, [20, 30]], x[5, [36, 7]], x[6, :9] = (-np.nan, np.nan), (-np.nan, np.nan), [0, -0.0, 0] * 3
    found, rewrites = run(op, x, 1)
    assert_array_equal(found, getattr(np, op)(x, 1))
    assert "native top k" in rewrites
    assert_array_equal(run(op, x, 0)[0], getattr(np, op)(x, 0))


@pytest.mark.parametrize("largest", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize("dtype", ["f8", *(pytest.param(each, marks=full) for each in ("i8", "u4", "f2", "?"))])
def test_top_k_of_other_dtypes(best_isa, dtype, largest):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    positions = sd.top_k(sd.placeholder("x", (8, 200), dtype), 5, largest=largest)[1]
    distinct, tied = rng.permutation(1600).reshape(8, 200), rng.integers(0, 3, (8, 200))
    # float32 ties the last ones in small groups, and then all of them.
    for x in (distinct, tied, *([distinct + 2**26, tied + 2**31] if np.dtype(dtype).itemsize > 2 else [])):
        x = x.astype(dtype)
        expected = np.argsort(x.astype("f8") * (-1 if largest else 1), kind="stable")[:, :5]
        assert_array_equal(positions.eval({"x": x}), expected)
    assert "native top k" in sd.explain({"x": x}).rewrites


@pytest.mark.parametrize("backwards", [True, pytest.param(False, marks=full)])
def test_cumulative_sums_down_columns(backwards):
    x = np.random.default_rng(0).integers(-9, 9, (4, 100, 50)).astype("f4")
    found, rewrites = run("cumsum", x, 1, exclusive=backwards, reverse=backwards)
    assert_array_equal(found, x[:, ::-1].cumsum(1)[:, ::-1] - x if backwards else x.cumsum(1))
    assert "cumulative sum by rows" in rewrites


@pytest.mark.parametrize("columns", [37, pytest.param(1, marks=full), pytest.param(5000, marks=full)])
def test_the_log_softmax_kernel(isa, quiet_numpy, columns):
    x = normal(np.random.default_rng(0), 8, columns)
    x[0], x[1, -1], x[2, -1], x[3, -1], x[4, 0], x[5], x[6] = -np.inf, np.inf, np.nan, -np.inf, 30, 7, x[6] - 1e4
    shifted = x.astype("f8") - x.max(1, keepdims=True)
    expected = shifted - np.log1p(np.sort(np.exp(shifted))[:, :-1].sum(1, keepdims=True))
    expected[1] = np.nan  # as in lax, the whole row
    assert_allclose(jax.jit(lambda x: calls.log_softmax(x, isa=isa))(x), expected, 5e-6)


@full
def test_log_softmax_and_its_gradient(best_isa):
    x, sd = normal(np.random.default_rng(0), 16, 1024), sdjax.SameDiff()
    y = sd.nn.log_softmax(sd.placeholder("x", x.shape), name="y")
    assert "native log-softmax" in sd.explain({"x": x}).rewrites
    assert_allclose(y.eval({"x": x}), log_softmax(x, 1), 1e-6)
    sd.set_loss_variables(y.sum())
    assert_allclose(sd.calculate_gradients({"x": x}, "x")["x"], 1 - 1024 * softmax(x, 1), 1e-5, 1e-5)


@pytest.mark.parametrize("kind", ["scan", pytest.param("while", marks=full)])
def test_weights_are_packed_before_a_loop(compare, kind):
    def loop(x, rows, w):
        if kind == "scan":
            return lax.scan(lambda state, row: (jnp.tanh(state @ w + row), state), x, rows, reverse=True)
        return lax.while_loop(lambda s: s[0] < rows.max(), lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0.0, x))

    rng = np.random.default_rng(0)
    arrays = normal(rng, 4, 128), normal(rng, 3, 4, 128), normal(rng, 128, 128) / 30
    assert any(name.startswith("packed matmul") for name in compare(loop, *arrays, feeds=2))
    assert any("pack" in each.primitive.name for each in compare.trace.equations)
    assert compare(loop, *arrays, feeds=3) == []


@full
def test_a_loop_follows_its_weights(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, w = normal(rng, 3, 4, 128), sd.var("w", np.zeros((128, 128), "f4"))
    y = sd.scan(lambda state, row: (state @ w + row,) * 2, sd.constant(x[0]), sd.placeholder("x", x.shape))[0]
    for array in normal(rng, 2, 128, 128) / 30:
        w.value = array
        assert_allclose(y.eval({"x": x}), ((x[0] @ array + x[0]) @ array + x[1]) @ array + x[2], atol=1e-5)


def test_float16_products(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, w = (rng.integers(-40, 40, (64, 64)).astype("f2") for _ in range(2))
    x[0], w[:, 0] = 40, 40
    y = (sd.placeholder("x", x.shape, "float16") @ sd.var("w", w)).cast_to("float32")
    with np.errstate(over="ignore"):
        assert_array_equal(y.eval({"x": x}), (x.astype("f8") @ w).astype("f2"))
    assert {"float16 product widened", "native packed matmul"} <= set(sd.explain({"x": x}).rewrites)


@pytest.mark.parametrize(
    ("rows", "is_block"),
    [((1, 4, 1), True), ((0, 6, 2), False), *(pytest.param(r, False, marks=full) for r in [(3, 0, -1), (-3, 0, 1)])],
)
def test_a_scatter_of_one_block(best_isa, rows, is_block):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, updates = normal(rng, 6, 4), normal(rng, 3, 4)
    fed = sd.placeholder("x", (None, 4))
    indices = sd.range(*rows, dtype="int64") + (sd.shape(fed)[0] - 6)
    y = build(sd, "scatter_slices", fed, indices.reshape(3, 1), sd.var("updates", updates))
    expected = x.copy()
    expected[list(range(*rows))] = updates
    assert_array_equal(y.eval({"x": x}), expected)
    assert ("scatter as a slice update" in sd.explain({"x": x}).rewrites) == is_block


@full
def test_a_scatter_follows_its_coordinates(best_isa):
    sd, x = sdjax.SameDiff(), np.zeros((3, 4), "f4")
    block = np.argwhere(np.ones((2, 3)))
    coordinates = sd.constant("coordinates", block)
    y = build(
        sd, "scatter_slices", sd.placeholder("x", x.shape), coordinates, sd.var("new", np.arange(1, 7, dtype="f4"))
    )
    for array, is_block in ((block, True), (block + 1, True), (block[[0, 2, 1, 3, 4, 5]], False)):
        coordinates.value, expected = array, x.copy()
        expected[*array.T] = range(1, 7)
        assert_array_equal(y.eval({"x": x}), expected)
        assert ("scatter as a slice update" in sd.explain({"x": x}).rewrites) == is_block
    coordinates.value = block + 2
    with pytest.raises(IndexError):
        y.eval({"x": x})


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [
        ((3, 4), (2, 3), (2, 1)),
        *(pytest.param(*each, marks=full) for each in [((2, 1), (5, 2), (1, 3)), ((3, 18), (1, 1), (1, 1))]),
    ],
)
def test_overlapping_windows_are_summed(best_isa, kernel, stride, dilation):
    padded, cells = np.zeros((2, 3, 11, 22), "f4"), list(np.ndindex(kernel))
    counts = (np.array(padded.shape[2:]) - np.multiply(np.subtract(kernel, 1), dilation) - 1) // stride + 1
    x = np.random.default_rng(0).integers(-9, 9, (2, 3, len(cells), *counts)).astype("f4")
    x[0, 0, 1, 1, 1] = np.inf
    for n, (row, column) in enumerate(np.multiply(cells, dilation)):
        padded[:, :, row :: stride[0], column :: stride[1]][:, :, : counts[0], : counts[1]] += x[:, :, n]
    options = {"stride": stride, "dilation": dilation, "padding": (1, 1)}
    found, _ = run("col2im_nd", x.reshape(2, 3 * len(cells), -1), (9, 20), kernel, **options)
    assert_array_equal(found, padded[:, :, 1:-1, 1:-1])
