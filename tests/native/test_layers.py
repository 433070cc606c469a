"""The layers between products: that they run on the native kernels with their channels last, and give lax's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sdjax
from sdjax.lowering.optimize.native import convolution, pieces, pooling, rows
from sdjax.ops.math.arithmetic import rounded
from tests.ops.cases.tensorflow_numeric import build
from tests.optimize.comparing import assert_same_as_unoptimised, normal


@pytest.fixture(autouse=True)
def small_operands(monkeypatch):
    for module in (pieces, pooling, rows):
        monkeypatch.setattr(module, "MIN_SIZE", 256)


def conv(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def norm(x, v):
    row = lambda n: v[n, : x.shape[1]].reshape(1, -1, 1, 1)  # noqa: E731
    return (x - row(0)) * row(1) + row(2)


def window(x, start, combine):
    return lax.reduce_window(
        x, np.float32(start), combine, (1, 1, 3, 2), (1, 1, 2, 1), [(0, 0), (0, 0), (1, 1), (0, 1)]
    )


def large_window(x, start, combine):
    return lax.reduce_window(
        x, np.float32(start), combine, (1, 1, 5, 10), (1, 1, 1, 2), [(0, 0), (0, 0), (2, 1), (4, 5)]
    )


def shuffled(h, v, w):
    a, b = jnp.split(h, 2, 1)
    both = jnp.concatenate([a, conv(b, w[:8, :8, :1, :1])], 1)
    return both.reshape(len(h), 2, 8, *h.shape[2:]).swapaxes(1, 2).reshape(h.shape)


def as_tokens(h, v, w):
    tokens = h.reshape(len(h), 16, -1).swapaxes(1, 2) @ w[:, :, 0, 0]
    return tokens.swapaxes(1, 2).reshape(h.shape)


def margins(x, fill):
    return jnp.pad(x, [(0, 0), (0, 0), (2, 1), (0, 3)], constant_values=fill)


# What lies between two convolutions, and the kernels that it adds.
BLOCKS = {
    "batch norm": (lambda h, v, w: jax.nn.relu(norm(conv(h, w), v) + h), ["convolution + scale + residual + clip"]),
    "residual last": (lambda h, v, w: h + jax.nn.silu(conv(h, w)), ["convolution + silu + residual"]),
    "norm of a sum": (lambda h, v, w: norm(conv(h, w) + h, v), ["convolution + residual", "copy + scale"]),
    "norm of a shared result": (
        lambda h, v, w: conv(jax.nn.relu(norm(h, v)), w) + h,
        ["convolution + residual", "copy + scale + clip"],
    ),
    "small groups": (lambda h, v, w: conv(h, w[:, :4], 4), []),
    "dense block": (
        lambda h, v, w: jax.nn.relu(norm(jnp.concatenate([h[:, 8:], conv(h, w[:8])], 1), v)),
        ["concatenation + scale + clip"],
    ),
    "channel shuffle": (shuffled, ["concatenation"]),
    "tokens": (as_tokens, ["packed matmul"]),
    "max pool": (lambda h, v, w: window(margins(h, -np.inf), -np.inf, lax.max), ["pool"]),
    "max pool of zeros": (lambda h, v, w: window(margins(h, 0), -np.inf, lax.max), ["copy", "pool"]),
    "average pool": (lambda h, v, w: jax.nn.relu(window(h, 0, lax.add) / 6), ["pool + clip"]),
    "large max pool": (lambda h, v, w: large_window(h, -np.inf, lax.max), ["pool"]),
    "large average pool": (lambda h, v, w: jax.nn.relu(large_window(h, 0, lax.add) / 50), ["pool + clip"]),
    "zero padding": (lambda h, v, w: margins(h, 0), []),
    "other padding": (lambda h, v, w: margins(h, 1.5), ["copy"]),
    "squeeze and excitation": (lambda h, v, w: h * jax.nn.sigmoid(h.mean((2, 3), keepdims=True)), ["mean"]),
    "repeats": (lambda h, v, w: h.repeat(2, 2).repeat(3, 3), ["copy"]),
    "resizing": (lambda h, v, w: jnp.take(h, np.int32([0, 0, 3, 5, 6]), 3, mode="clip") * v[0, :5], []),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("batch", [2, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BLOCKS)
def test_between_convolutions(compare, name, batch):
    rng, (block, kernels) = np.random.default_rng(0), BLOCKS[name]
    x, v, w = normal(rng, batch, 16, 9, 11), normal(rng, 3, 16), normal(rng, 16, 16, 3, 3) / 12
    x[-1, 0, 0, 0] = np.nan if batch > 1 else 0
    found = compare(lambda x, v, w: conv(block(conv(x, w), v, w), w[:9]), x, v, w)
    if batch == 1 and "excitation" in name:
        kernels = [*kernels, "copy + scale"]
    assert set(found) == {"convolution", "transpose", *kernels}
    moved = [each for each in compare.trace.equations if each.primitive.name == "transpose"]
    images = [
        each for each in moved if each.outvars[0].aval.shape[0] == batch and min(each.outvars[0].aval.shape[1:]) > 1
    ]
    assert len(images) <= 1  # at most the result's


@pytest.mark.parametrize("second", ["depthwise", "pool", "shared"])
def test_a_large_result_is_read_band_by_band(compare, monkeypatch, second):
    monkeypatch.setattr(convolution, "MIN_BANDED_SIZE", 0)

    def network(x, v, w):
        h = jax.nn.relu(norm(conv(x, w[:, :3]), v))
        y = window(h, -np.inf, lax.max) if second == "pool" else jax.nn.silu(norm(conv(h, w[:, :1], 16), v))
        return (y, h) if second == "shared" else y

    rng = np.random.default_rng(0)
    found = compare(network, normal(rng, 2, 3, 40, 9), normal(rng, 3, 16), normal(rng, 16, 16, 3, 3) / 4)
    assert "convolution + scale + clip" + ", in bands" * (second != "shared") in found


def along(axis, x):
    return lax.broadcasted_iota(np.int32, [size if n == axis else 1 for n, size in enumerate(x.shape)], axis)


# What a convolution along a signal reads, given lengths, and what its kernel takes in of that.
SIGNALS = {
    "leaky": (lambda h, n: jnp.where(h < 0, h / 4, h), "leaky_relu + "),
    "masked relu": (lambda h, n: jnp.where(along(2, h) < n[0], jax.nn.relu(h), 0), "mask + clip + "),
    "masked tanh": (lambda h, n: jnp.where(along(2, h) < n[1], jnp.tanh(h), 0), "mask + "),
    "another fill": (lambda h, n: jnp.where(along(2, h) < n[0], h, 1), ""),
    "the other side": (lambda h, n: jnp.where(along(2, h) < n[0], 0, h), ""),
    "masked channels": (lambda h, n: jnp.where(along(1, h) < n[0], h, 0), ""),
    "a length for each": (lambda h, n: jnp.where(along(2, h) < n[:, None, None], h, 0), ""),
    "reversed positions": (lambda h, n: jnp.where((along(2, h) < n[0])[..., ::-1], h, 0), ""),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", SIGNALS)
def test_a_convolution_takes_in_a_signals_mask_and_activation(compare, name):
    rng, (first, taken) = np.random.default_rng(0), SIGNALS[name]

    def network(x, n, w):
        h = lax.conv(x, w, (1,), "SAME")
        return h + lax.conv(first(h, n), w, (1,), "SAME")

    found = compare(network, normal(rng, 2, 32, 32), np.int32([21, 5]), normal(rng, 32, 32, 3) / 10, feeds=2)
    assert f"{taken}convolution + residual" in found


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(n, marks=pytest.mark.full) for n in range(9, 120))])
def test_any_moves_after_a_convolution(compare, seed):
    def move(rng, h):
        axis, kind = int(rng.integers(h.ndim)), rng.integers(8)
        size, order = h.shape[axis], rng.permutation(h.ndim)
        return [
            lambda: h.transpose(order),
            lambda: lax.collapse(h, axis, axis + 2) if 2 < h.ndim > axis + 1 else h[None],
            lambda: h.reshape(*h.shape[:axis], 2 - size % 2, -1, *h.shape[axis + 1 :]),
            lambda: jnp.concatenate(jnp.split(h, [size // 3], axis)[::-1], axis),
            lambda: jnp.pad(h, [(1, 2) if each == axis else (0, 0) for each in range(h.ndim)], constant_values=2),
            lambda: h.repeat(2, axis),
            lambda: jnp.take(h, np.arange(size, dtype=np.int32)[::-1], axis, mode="clip"),
            lambda: jax.nn.relu(h * jnp.arange(h.shape[-1], dtype=np.float32) - h.mean(axis, keepdims=True)),
        ][kind]()

    def network(x, w):
        rng, h = np.random.default_rng(seed), conv(x, w)
        for _ in range(4):
            h = move(rng, h)
        images = h.reshape(len(h), -1, 1, h.shape[-1]) if h.ndim != 4 else h
        return h, conv(images, jnp.ones((8, images.shape[1], 1, 1)) / images.shape[1])

    rng = np.random.default_rng(seed)
    assert "convolution" in compare(network, normal(rng, 1 + seed % 2, 3, 10, 12), normal(rng, 16, 3, 3, 3))


def test_attention_takes_the_scales_of_its_queries_and_keys(compare):
    def attend(x):
        q, k, v = jnp.split(x, 3, -1)
        q, k, v = (each.reshape(20, 2, 16).swapaxes(0, 1) for each in (q * 0.25, k, v))
        return jax.nn.softmax((q * 0.5) @ (k.mT * 0.5)) @ v

    assert compare(attend, normal(np.random.default_rng(0), 20, 96)) == ["attention"]
    assert not compare.trace.has("mul", "transpose")


@pytest.mark.sample(2)
@pytest.mark.parametrize("method", ["linear", "cubic", "bilinear", "lanczos3"])
def test_resizing_between_convolutions_keeps_its_channels_last(best_isa, method):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 2, 16, 9, 11), normal(rng, 16, 16, 3, 3) / 12

    def network(**options):
        sd = sdjax.SameDiff(**options)
        h = build(sd, "conv_nd", sd.placeholder("x", x.shape), sd.var("w", w))
        if method in ("linear", "cubic"):
            h = build(sd, "resample", h, sizes=(20, 5), axes=(2, 3), method=method, antialias=method == "cubic")
        else:
            h = sd.image.image_resize(h.permute(0, 2, 3, 1), (20, 5), method=method).permute(0, 3, 1, 2)
        sd.set_loss_variables((build(sd, "conv_nd", h, sd["w"]).rename("y") ** 2).mean())
        return sd

    sd, plain = network(), network(optimize=False)
    with sd.record_programs() as programs:
        np.testing.assert_allclose(sd["y"].eval({"x": x}), plain["y"].eval({"x": x}), 1e-4, 1e-5)
    assert programs[0].stablehlo.count('kernel = "blend"') == 2
    assert "gather" not in programs[0].stablehlo
    assert programs[0].stablehlo.count("stablehlo.transpose") <= 2  # the feed's and the result's
    found, expected = (each.calculate_gradients({"x": x}, "w")["w"] for each in (sd, plain))
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_the_pooling_ops(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    feeds = {"x": normal(rng, 2, 8, 12, 13)}
    h = sd.cnn.conv2d(sd.placeholder("x", (2, 8, 12, 13)), sd.var("w", normal(rng, 3, 3, 8, 24)))
    h = sd.cnn.avg_pooling2d(sd.cnn.max_pooling2d(h, 3, stride=2, padding=1, name="max"), 2, stride=1, name="average")
    h.mean((2, 3), name="y")
    with sd.record_programs() as programs:
        sd.output(feeds)
    assert "reduce_window" not in programs[-1].stablehlo
    rewrites = sd.explain(feeds).rewrites
    assert (set(rewrites["native pool"]), rewrites["native mean"]) == ({"max", "average"}, ["y"])
    assert_same_as_unoptimised(sd, feeds, "y")


def test_a_gate_reads_the_result_of_a_kernel_that_a_mean_has_rounded(compare):
    def excited(x, w):
        def convolved(x):
            return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

        y = rounded(convolved(x))
        return convolved(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)))

    rng = np.random.default_rng(0)
    assert {"copy + scale", "mean"} <= set(compare(excited, normal(rng, 1, 32, 32, 16), normal(rng, 1, 1, 16, 16)))


def standardized(x, axes):
    deviations = x - x.mean(axes, keepdims=True)
    return deviations / jnp.sqrt(jnp.square(deviations).mean(axes, keepdims=True) + 1e-3)


def as_pytorch_exports(h, v):
    y = standardized(h.reshape(2, 4, -1), 2) * v[0, :4].reshape(1, 4, 1) + v[1, :4].reshape(1, 4, 1)
    return jax.nn.silu(norm(y.reshape(h.shape), v))


# With the kernel that it must get.
GROUP_NORMS = {
    "exported": (as_pytorch_exports, "group norm + scale + silu"),
    "instance": (lambda h, v: jax.nn.relu(standardized(h, (2, 3)) + h), "group norm + residual + clip"),
    "groups": (lambda h, v: standardized(h.reshape(2, 8, 2, 9, 11), (2, 3, 4)).reshape(h.shape), "group norm"),
    "one group": (lambda h, v: standardized(h, (1, 2, 3)) * 2, "group norm"),
    "a gain along the width": (lambda h, v: standardized(h, (2, 3)) * v[0, :11], "group norm"),
    "lines": (lambda h, v: standardized(h, 3), None),
    "parts of channels": (lambda h, v: standardized(h.reshape(2, 3, -1), 2).reshape(h.shape), None),
    "across examples": (lambda h, v: standardized(h.reshape(1, 4, -1), 2).reshape(h.shape), None),
    "not centred": (lambda h, v: h / jnp.sqrt(jnp.square(h).mean((2, 3), keepdims=True) + 1e-3), None),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", GROUP_NORMS)
def test_group_norms(compare, name):
    rng, (block, kernel) = np.random.default_rng(0), GROUP_NORMS[name]
    x, v, w = normal(rng, 2, 16, 9, 11), normal(rng, 3, 16), normal(rng, 16, 16, 3, 3) / 12
    found = compare(lambda x, v, w: conv(block(conv(x, w), v), w), x, v, w)
    assert [each for each in found if "group norm" in each] == ([kernel] if kernel else [])


@pytest.mark.full
@pytest.mark.parametrize("groups", [None, 1, 4])
def test_the_group_norm_op(best_isa, groups):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    feeds = {"x": normal(rng, 2, 16, 9, 11)}
    gain, bias = (sd.var(name, normal(rng, 16)) for name in ("gain", "bias"))
    h = build(sd, "conv_nd", sd.placeholder("x", (2, 16, 9, 11)), sd.var("w", normal(rng, 16, 16, 3, 3)))
    build(sd, "conv_nd", sd.nn.group_norm(h, groups, gain, bias), sd["w"]).rename("y")
    assert any("group norm" in name for name in sd.explain(feeds).rewrites)
    assert_same_as_unoptimised(sd, feeds, "y")


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.full) for n in range(6, 60))])
def test_volumes_and_uneven_groups(compare, seed):
    rng, rank = np.random.default_rng(seed), 3 if seed % 3 else 2
    layers = [(8, 1, 2), (8, 4, 1), (8, 2, 6), (8, 4, 2)] + [(1, 3, 16), (1, 16, 9), (8, 1, 1), (2, 8, 8)] * 2 * (
        rank - 2
    )
    groups, inputs, outputs = layers[rng.integers(len(layers))]
    kernel, strides, spacing, dilation = (
        tuple(rng.choice(each, rank).tolist()) for each in ([1, 2, 3], *[[1, 1, 2]] * 3)
    )
    padding = rng.integers(-1, 3, (rank, 2)).tolist()
    if seed % 5 == 4:
        kernel, strides, spacing, padding = (
            (3, 1, 1)[:rank],
            (2, 1, 1)[:rank],
            (1,) * rank,
            [(1, 1), (0, 0), (0, 0)][:rank],
        )

    def layer(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, spacing, dilation, feature_group_count=groups)

    x, w = normal(rng, 2, groups * inputs, *(9, 12, 13)[-rank:]), normal(rng, groups * outputs, inputs, *kernel)
    x.flat[7] = np.nan
    assert any("convolution" in name or "matmul" in name for name in compare(layer, x, w))
    assert not compare.trace.has("conv_general_dilated")


@pytest.mark.full
def test_pools_and_gradients_of_volumes(compare):
    def network(x, w):
        h = lax.conv_general_dilated(x, w, (1, 1, 1), "SAME")
        geometry = (1, 1, 3, 2, 3), (1, 1, 2, 1, 2), [(0, 0), (0, 0), (1, 1), (0, 1), (2, 0)]
        return lax.reduce_window(h, -np.inf, lax.max, *geometry), lax.reduce_window(h, 0.0, lax.add, *geometry) / 18

    rng = np.random.default_rng(0)
    x, w = normal(rng, 2, 8, 18, 5, 6), normal(rng, 16, 8, 3, 3, 3)
    assert "pool" in compare(network, x, w)
    assert not compare.trace.has("conv_general_dilated", "reduce_window_max", "reduce_window_sum")
    compare(jax.grad(lambda x, w: jnp.square(network(x, w)[1]).sum(), (0, 1)), x, w)
    assert not compare.trace.has("conv_general_dilated")


GATES = {
    "WaveNet": (lambda a, b: jnp.tanh(a) * jax.nn.sigmoid(b), True),
    "GeGLU": (lambda a, b: b * (0.5 * a * (1 + lax.erf(a * 0.5**0.5))), True),
    "SwiGLU": (lambda a, b: jax.nn.silu(a) * b, True),
    "another function": (lambda a, b: jnp.sin(a) * b, False),
    "a shifted operand": (lambda a, b: a * jax.nn.sigmoid(b + 1), False),
    "of both": (lambda a, b: (a * jax.nn.sigmoid(b)) * b, False),
    "one row": (lambda a, b: jnp.tanh(a) * b[:1], False),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", GATES)
def test_gates(compare, name):
    rng, (gate, is_native) = np.random.default_rng(0), GATES[name]
    x, w = normal(rng, 30, 20), normal(rng, 20, 40)
    assert ("gate" in compare(lambda x, w: gate(*jnp.split(x @ w, 2, 1)) @ w, x, w)) == is_native


@pytest.mark.sample(1)
@pytest.mark.parametrize(("mode", "axis"), [("fill", 0), ("clip", 0), ("fill", 1)])
def test_lookups(compare, mode, axis):
    rng = np.random.default_rng(0)
    ids, table = rng.integers(-23, 23, (2, 20), np.int32), normal(rng, 20, 20)
    found = compare(lambda ids, table: jnp.take(table, ids, axis, mode=mode) @ table, ids, table)
    assert ("lookup" in found) == (axis == 0)


def test_short_sums_are_unrolled(compare):
    compare(lambda x: (x.sum(1), x.sum(3)), normal(np.random.default_rng(0), 40, 3, 50, 4))
    assert not compare.trace.has("reduce_sum")


def test_each_short_maximum_gets_its_gradient():
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    feeds = {name: normal(rng, 2, 9001) for name in "abcd"}
    a, b, c, d = (sd.placeholder(name, (2, 9001)) for name in feeds)
    ((a * b + c) * d / 3.0 - a * b).max(0).sum().mark_as_loss()
    np.testing.assert_array_equal(np.count_nonzero(sd.calculate_gradients(feeds, ["c"])["c"], 0), 1)


@pytest.mark.parametrize("largest", [pytest.param(True, marks=pytest.mark.full), False])
def test_top_k(best_isa, largest):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x = rng.choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -2]), (40, 30))
    positions = sd.top_k(sd.placeholder("x", x.shape), 27, largest=largest)[1]
    expected = np.lexsort((-x, ~np.isnan(x))) if largest else np.argsort(x, kind="stable")
    np.testing.assert_array_equal(positions.eval({"x": x}), expected[:, :27])
    assert "native top k" in sd.explain({"x": x}).rewrites
    sd.kernels = False
    np.testing.assert_array_equal(positions.eval({"x": x}), expected[:, :27])


def test_high_level_primitives_leave_the_rest_optimised(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, w = normal(rng, 32, 64), normal(rng, 64, 64)
    y = (sd.placeholder("x", x.shape) @ sd.var("w", w)).rename("y")
    sd.argwhere(y > 0, size=3, name="first")
    assert sd.explain({"x": x}).rewrites["native packed matmul"] == ["y"]
    np.testing.assert_array_equal(sd["first"].eval({"x": x}), np.argwhere(x @ w > 0)[:3])
