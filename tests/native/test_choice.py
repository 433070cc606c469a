"""Which equations the optimizer gives to the native kernels, and that the results are those of lax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sdjax
from sdjax.api.graph import tensors
from sdjax.kernels.native import build
from sdjax.kernels.native.hints import FILLED, hint, hinting
from sdjax.lowering.optimize.native import matmul
from sdjax.lowering.optimize.pipeline import optimise
from sdjax.lowering.optimize.target import Job, Target
from sdjax.lowering.optimize.trace import flatten
from sdjax.ops import OPS
from sdjax.runtime.executable import recording
from sdjax.runtime.explain import ExplainedNode
from tests.optimize.comparing import assert_near, assert_same_as_unoptimised, normal, unoptimised

IS_FIRST_JAX = jax.__version_info__ == (0, 10, 0)


def native(sd, feeds, outputs=None):
    return {name for name in sd.explain(feeds, outputs).rewrites if name.startswith("native ")}


def disguised(rng, shape):
    """The shape of an array, and a function that makes one of `shape` from it by moving its elements."""
    order, kind = rng.permutation(len(shape)), rng.integers(5)
    stored = [shape[axis] for axis in order]
    moves = [
        (stored, lambda x: x),
        ([*stored[:-1], 2 * stored[-1] + 1], lambda x: lax.slice_in_dim(x, 1, None, 2, -1)),
        ([*stored[:-1], stored[-1] + 3], lambda x: jnp.split(x, [3], -1)[1]),
        (stored[::-1], lambda x: x.T.reshape(stored[::-1]).reshape(stored)),
        ([1, *stored[1:]], lambda x: jnp.broadcast_to(x, stored)),
    ]
    return moves[kind][0], lambda x: moves[kind][1](x).transpose(np.argsort(order))


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 200))])
def test_any_dot_general_of_any_views(compare, seed):
    rng = np.random.default_rng(seed)
    batch, rows, summed, columns = "abc"[: rng.integers(4)], *(x[: rng.integers(1, 3)] for x in ("ij", "kl", "mn"))
    sizes = {axis: int(rng.choice([1, 2, 3])) for axis in "abcjln"} | {"i": 17, "k": 19, "m": int(rng.choice([14, 18]))}
    left, right, out = (
        "".join(rng.permutation(list(x)))
        for x in (batch + rows + summed, batch + summed + columns, batch + rows + columns)
    )
    (a, view_a), (b, view_b) = (disguised(rng, [sizes[axis] for axis in each]) for each in (left, right))
    product = lambda a, b: jnp.einsum(f"{left},{right}->{out}", view_a(a), view_b(b))  # noqa: E731
    kernels = compare(product, normal(rng, *a), normal(rng, *b), feeds=1 + seed % 2)
    assert [name for name in kernels if name != "transpose"] in (["matmul"], ["packed matmul"])


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (jax.nn.relu, "clip"),
        (lambda x: jnp.clip(x, -1, 2), "clip"),
        (lambda x: lax.clamp(-1.0, x, 2.0), "clip"),
        (lambda x: jnp.where(x <= -1, -1, jnp.where(x >= 2, 2, x)), "clip"),
        (jax.nn.leaky_relu, "leaky_relu"),
        (jax.nn.sigmoid, "sigmoid"),
        (jnp.tanh, "tanh"),
        (jax.nn.silu, "silu"),
        (lambda x: jax.nn.sigmoid(1.702 * x) * x, "silu"),
        (jax.nn.hard_sigmoid, "hard_sigmoid"),
        (jax.nn.hard_swish, "hard_swish"),
        (jax.nn.gelu, "gelu_tanh"),
        (lambda x: jax.nn.gelu(x, approximate=False), "gelu"),
        pytest.param(
            lambda x: x * (lax.erf(x / np.float32(2**0.5)) + 1) * 0.5,
            "gelu",
            marks=pytest.mark.xfail(IS_FIRST_JAX, reason="XLA's own erf(-inf) is not -1"),
        ),
        # These only look like one.
        (lambda x: x * (lax.erf(x * 0.7) + 1) * 0.5, None),
        (lambda x: jnp.where(x > 0, x, 0), None),  # gives 0 for NaN
        (lambda x: jnp.where(x <= 1, 0, x), None),
        (lambda x: x * jax.nn.sigmoid(x + 1), None),
        (lambda x: (jax.nn.relu(x), x), None),
    ],
)
def test_activations(compare, activation, name):
    rng = np.random.default_rng(0)
    x, w, b = normal(rng, 9, 24), normal(rng, 24, 20), normal(rng, 20)
    x[0, 0], x[1, 0] = np.nan, np.inf
    assert compare(lambda x, w, b: activation(x @ w + b), x, w, b) == [
        "packed matmul + bias" + f" + {name}" * bool(name)
    ]


def test_only_a_row_is_a_bias_and_only_a_whole_array_a_residual(compare):
    rng = np.random.default_rng(0)
    x, w, b = normal(rng, 20, 20), normal(rng, 20, 20), normal(rng, 20)
    assert compare(lambda x, w, b: x @ w + b[:, None], x, w, b) == ["packed matmul"]
    assert compare(lambda x, w, b: (x @ w).reshape(2, 10, 4, 5) + b[:5], x, w, b) == ["packed matmul"]
    assert compare(lambda x, w, b: (x @ w).reshape(20, 4, 5) + b.reshape(4, 5), x, w, b) == ["packed matmul + bias"]
    assert compare(lambda x, w, b: x.T + x @ w + b, x, w, b) == ["packed matmul + bias + residual"]
    assert compare(lambda x, w, b: (y := x @ w) + y, x, w, b) == ["packed matmul"]
    assert compare(lambda x, w, b: x @ w + x @ w.T, x, w, b) == ["packed matmul", "packed matmul + residual"]
    assert compare(lambda x, w, b: [x @ w + b, x @ w[:, :13] + b[:13], x @ w.T], x, w, b) == [
        "packed matmul",
        "packed matmul + bias",
    ]


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.full) for n in range(8, 100))])
def test_any_convolution_and_its_gradients(compare, seed):
    rng = np.random.default_rng(seed)
    rank, (groups, depth, width) = 1 + seed % 2, [(1, 3, 16), (1, 17, 9), (2, 4, 8), (24, 1, 1)][seed // 2 % 4]
    kernel, strides, spacing, dilation = (rng.integers(1, most + 1, rank).tolist() for most in (3, 2, 2, 2))
    padding = rng.integers(-1, 4, (rank, 2)).tolist()
    x, w = normal(rng, 2, groups * depth, *[(200,), (13, 14)][rank - 1]), normal(rng, groups * width, depth, *kernel)

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, spacing, dilation, feature_group_count=groups)

    def with_gradients(x, w):
        y, backward = jax.vjp(convolve, x, w)
        return y, backward(y)

    assert any("convolution" in name for name in compare(with_gradients, x, w, feeds=1 + seed % 3 // 2))


def test_norms_and_softmax(compare):
    rng = np.random.default_rng(0)
    x, g, b = normal(rng, 3, 20, 20), normal(rng, 20), normal(rng, 20)

    def norm(x, g, b, axis=-1):
        x -= x.mean(axis, keepdims=True)
        return x / jnp.sqrt((x**2).mean(axis, keepdims=True) + 0.1) * g + b

    assert compare(norm, x, g, b) == compare(lambda *arrays: norm(*arrays, (1, 2)), x, g, b) == ["layer norm"]
    assert compare(lambda x, g: g * (x * (1 / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.1))), x, g) == ["RMS norm"]
    assert compare(jax.nn.softmax, x) == ["softmax"]
    assert compare(lambda *arrays: norm(*arrays, 1), x, g, b) == compare(lambda x: jax.nn.softmax(x, 1), x) == []
    assert compare(lambda x: x * lax.rsqrt((x * x).mean(-1)[:, None] + 0.1), x) == []
    assert compare(lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) / 19 + 0.1), x) == []


@pytest.mark.parametrize(
    ("key_heads", "mask", "causal"),
    [
        (2, bool, True),
        *(pytest.param(*each, marks=pytest.mark.full) for each in ((4, None, False), (1, np.float32, True))),
    ],
)
def test_attention_op(best_isa, key_heads, mask, causal):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    feeds = {
        "q": normal(rng, 2, 4, 19, 16),
        "k": normal(rng, 2, key_heads, 11, 16),
        "v": normal(rng, 2, key_heads, 11, 8),
    }
    if mask:
        kept = np.arange(11) >= np.array([0, 3]).reshape(2, 1, 1, 1)  # so that some queries see no key
        feeds["mask"] = kept if mask is bool else np.where(kept, normal(rng, 2, 1, 1, 11), np.float32(-np.inf))
    operands = [sd.placeholder(name, x.shape, x.dtype) for name, x in feeds.items()]
    sd.nn.scaled_dot_product_attention(*operands, causal=causal, name="y")
    assert native(sd, feeds) == {"native attention"}
    assert_same_as_unoptimised(sd, feeds, "y")


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.xfail(IS_FIRST_JAX, reason="its matmul transposes a batch of 1, so attention takes three kernels")
def test_attention_reads_a_cache_of_shared_heads_where_it_lies(best_isa, mapped):
    """As PyTorch exports it: repeated heads, scaled keys, and a guard for queries that see no key."""
    rng = np.random.default_rng(0)
    q, k, v, mask = (
        normal(rng, 1, 6, 2, 32),
        normal(rng, 1, 2, 300, 32),
        normal(rng, 1, 2, 300, 32),
        normal(rng, 2, 300),
    )
    mask[0] = mask[:, 200:] = -np.inf

    def attend(q, k, v, mask, scale, length):
        k, v = (jnp.broadcast_to(x[:, :, None], (1, 2, 3, 300, 32)).reshape(1, 6, 300, 32) for x in (k, v))
        weights = OPS["softmax"].rule(q @ (k.swapaxes(2, 3) * scale) + mask)
        return jnp.where(jnp.isnan(weights), np.float32(0), weights) @ hint(v, FILLED, length)

    arrays = q, k, v, mask, np.float32(0.25), np.int32(200)
    if mapped:
        attend = jax.vmap(attend, (0, 0, 0, 0, None, 0))
        arrays = *(np.stack([x, np.roll(x, 1, -2)]) for x in arrays[:4]), arrays[4], np.int32([200, 230])
    with hinting(True):
        trace = flatten(jax.make_jaxpr(attend)(*arrays), final=True)
    trace = optimise(trace, Job(Target("cpu", True, kernels=None), final=True))
    assert max(each.outvars[0].aval.size for each in trace.equations) < k.size
    np.testing.assert_allclose(jax.jit(lambda *x: trace(*x))(*arrays)[0], attend(*arrays), atol=1e-5)


def test_decomposed_attention_keeps_its_nan_for_a_hidden_row(compare):
    rng = np.random.default_rng(0)
    x, mask = normal(rng, 3, 12, 3 * 16), normal(rng, 12, 1)
    mask[4] = -np.inf

    def attend(x, mask):
        q, k, v = jnp.split(x, 3, -1)
        return (jax.nn.softmax(q @ k.mT / 4 + mask) @ v).swapaxes(0, 1)

    assert compare(attend, x, mask, feeds=2) == ["attention"]


def test_layers_that_share_a_mask(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    feeds = {"x": normal(rng, 2, 2, 20, 16), "mask": rng.random((2, 1, 1, 20)) < 0.8}
    x, mask = (sd.placeholder(name, array.shape, array.dtype) for name, array in feeds.items())
    for name in ("first", "second"):
        x = sd.nn.scaled_dot_product_attention(x, x, x, mask, causal=True, name=name)
    assert set(sd.explain(feeds).rewrites["native attention"]) == {"first", "second"}
    assert_near(x.eval(feeds), unoptimised(sd)["second"].eval(feeds))


def network():
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x = sd.placeholder("x", (None, 32, 12, 12))
    h = sd.nn.relu(sd.cnn.conv2d(x, sd.var("w", normal(rng, 3, 3, 32, 32) / 17), padding="same", name="conv"))
    logits = sd.mmul(h.mean((2, 3)), sd.var("v", normal(rng, 32, 80)), name="logits")
    sd.math.square(logits).mean(name="loss")
    return sd, {"x": normal(rng, 2, 32, 12, 12)}


@pytest.mark.sample(2)
def test_a_graph_runs_and_explains_its_kernels(isa, monkeypatch):
    monkeypatch.setenv("SDJAX_NATIVE", isa)
    sd, feeds = network()
    assert native(sd, feeds) == {"native convolution + clip", "native Winograd", "native packed matmul"}
    explanation = sd.explain(feeds)
    assert f"Native kernels: {isa}" in explanation
    assert explanation.nodes["conv"] == ExplainedNode("conv2d", "native", "convolution + clip, Winograd")
    assert explanation.nodes["loss"].implementation == "lax"
    assert_same_as_unoptimised(sd, feeds, "logits")


def test_packed_weights_follow_training(best_isa):
    sd, feeds = network()
    plain = unoptimised(sd)
    for each in (sd, plain):
        each["logits"].eval(feeds)
        each.set_loss_variables("loss")
        each.training_config = sdjax.TrainingConfig(updater=optax.sgd(0.01))
        each.fit([feeds], epochs=2)
    assert_near(sd["logits"].eval(feeds), plain["logits"].eval(feeds))


def test_packed_weights_follow_assignments(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, w = normal(rng, 20, 64), normal(rng, 64, 80)
    y = sd.mmul(sd.placeholder("x", x.shape), sd.var("w", w), name="y")
    assert native(sd, {"x": x}) == {"native packed matmul"}
    assert_near(y.eval({"x": x}), x @ w)
    sd["w"].value = w[::-1]
    assert_near(y.eval({"x": x}), x @ w[::-1])


@pytest.mark.parametrize(("rows", "limit"), [(1, 1 << 30), (50, 1 << 19)])
def test_decoding_and_large_models_keep_no_copy_of_their_weights(best_isa, monkeypatch, rows, limit):
    monkeypatch.setattr(matmul, "MOST_BYTES_TO_PACK", limit)
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, w = normal(rng, rows, 400), normal(rng, 400, 400)
    weights = sd.var("w", w)
    y = sd.placeholder("x", x.shape) @ weights @ weights.permute(1, 0)
    assert native(sd, {"x": x}) == {"native matmul"}
    assert_near(y.eval({"x": x}), x @ w @ w.T)
    assert not sd._runtime.derived.arrays


def test_the_norm_and_softmax_ops(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, gain = sd.placeholder("x", (40, 48)), sd.var("gain", normal(rng, 48))
    sd.nn.softmax(sd.nn.rms_norm(sd.nn.layer_norm(x, gain, gain, epsilon=1e-5), gain), name="y")
    feeds = {"x": normal(rng, 40, 48)}
    assert native(sd, feeds) == {"native layer norm", "native RMS norm", "native softmax"}
    assert_same_as_unoptimised(sd, feeds, "y")


@pytest.mark.sample(2)
@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.full), 137])
@pytest.mark.parametrize("arcs", [True, False])
def test_trees(isa, monkeypatch, rows, arcs):
    """Random tables, with ties, NaN, infinities, subnormal numbers, a cycle and indices out of range."""
    monkeypatch.setenv("SDJAX_NATIVE", isa)
    rng, sd, count = np.random.default_rng(rows), sdjax.SameDiff(), 400
    values = np.float32([-np.inf, -1, -1e-42, -0.0, 0, 1e-42, 0.5, 1, np.inf, np.nan])
    children = np.arange(count)[:, None] + rng.integers(1, 60, (count, 2))
    children = np.where(children < count, children, ~rng.integers(50, size=(count, 2)))
    nodes = np.int32(np.c_[rng.integers(-1, 7, count), rng.integers(16, size=count), children])
    nodes[399, 2:] = 399, ~77
    roots, scores = np.int32([~3, *range(20)]), sd.var("scores", normal(rng, 50, 3))
    if arcs:  # without NaN thresholds, and without the two tests that are no single comparison
        nodes[np.isin(nodes[:, 1], [5, 10]), 1] = 3
    tables = map(sd.constant, (rng.choice(values[: len(values) - arcs], count), nodes, roots))
    leaves = tensors.build(sd, OPS["tree_leaves"], (sd.placeholder("x", (rows, 6)), *tables, 6), {}, "leaves")
    tensors.build(sd, OPS["combine_leaves"], (leaves, scores), {}, "y")
    feeds = {"x": rng.choice(values, (rows, 6))}
    assert native(sd, feeds) == {"native tree leaves", "native sum of leaves"}
    found, expected = (
        each.output(feeds, ["leaves", "y"])
        | each.calculate_gradients(feeds, ["scores"], cotangents={"y": np.ones((rows, 3))})
        for each in (sd, unoptimised(sd))
    )
    np.testing.assert_array_equal(found["leaves"], expected["leaves"])
    for name in ("y", "scores"):
        np.testing.assert_allclose(found[name], expected[name], 1e-5, 1e-5)
    function, weights = sd.as_function("y")
    assert "native_hint" not in str(jax.make_jaxpr(function)(weights, feeds))


@pytest.mark.full
def test_resumed_training_is_bit_identical(best_isa, tmp_path):
    (straight, feeds), (interrupted, _) = network(), network()
    for sd, epochs in ((straight, 3), (interrupted, 1)):
        sd.set_loss_variables("loss")
        sd.training_config = sdjax.TrainingConfig(updater=sdjax.train.Adam(0.01))
        sd.fit([feeds], epochs=epochs)
    interrupted.save(tmp_path / "model.sdjax")
    resumed = sdjax.load(tmp_path / "model.sdjax")
    resumed.fit([feeds], epochs=2)
    assert any(name.startswith("native convolution") for name, _ in resumed._runtime.derived.rewrites)
    np.testing.assert_array_equal(resumed["w"].value, straight["w"].value)


def test_a_disk_cache_tells_versions_of_the_library_apart(best_isa):
    sd, feeds = network()
    with recording() as programs:
        sd["logits"].eval(feeds)
    assert f"sdjax_{best_isa}_{build.source_digest()}" in programs[-1].stablehlo  # the text is part of the key


def test_functions_and_exports_stay_on_lax(best_isa):
    sd, feeds = network()
    function, weights = sd.as_function("loss")
    assert "ffi_call" not in str(jax.make_jaxpr(function)(weights, feeds))
    assert "native" not in str(sd.explain(feeds, platform="tpu").rewrites)


def test_switches(best_isa, monkeypatch):
    sd, feeds = network()
    sd.optimize = "exact"
    assert native(sd, feeds) == {"native convolution + clip", "native packed matmul"}
    sd.kernels = False
    assert not native(sd, feeds)
    sd.kernels = None
    monkeypatch.setenv("SDJAX_NATIVE", "off")
    assert not native(sd, feeds)
    assert "Native kernels: off, so XLA computes everything: SDJAX_NATIVE is off" in sd.explain(feeds)
    monkeypatch.setenv("SDJAX_NATIVE", "sse")
    with pytest.raises(sdjax.ArgumentError, match="SDJAX_NATIVE must be one of"):
        sd.explain(feeds)


def test_an_l1_norm_of_a_whole_array(compare):
    x = normal(np.random.default_rng(0), 70, 80)
    assert compare(lambda x: abs(x.T).sum(), x) == ["L1 norm"]
    assert "L1 norm" not in compare(lambda x: abs(x).sum(0), x)


def test_the_weights_of_branches_are_packed_once(best_isa):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    x, (a, b) = sd.placeholder("x", (3, 64)), normal(rng, 2, 64, 80)
    first, second = sd.var("a", a), sd.var("b", b)
    y = sd.if_cond(x.sum() > 0, lambda: x @ first, lambda: x @ second + 1).rename("y")
    rows = np.abs(normal(rng, 3, 64))
    with recording() as programs:
        assert_near(y.eval({"x": rows}), rows @ a)
    assert '"pack"' not in programs[-1].stablehlo
    assert "native packed matmul" in native(sd, {"x": rows})
    assert_near(y.eval({"x": -rows}), 1 - rows @ b)
    second.value = 2 * b
    assert_near(y.eval({"x": -rows}), 1 - 2 * rows @ b)


@pytest.mark.parametrize("features", [4, 30])
def test_a_small_network_on_one_row_stays_on_the_calling_thread(best_isa, features):
    rng, sd = np.random.default_rng(0), sdjax.SameDiff()
    row, a, b = normal(rng, 1, features), normal(rng, features, 100), normal(rng, 100, 3)
    y = sd.nn.relu(sd.placeholder("x", (None, features)) @ sd.var("a", a)) @ sd.var("b", b)
    with recording() as programs:
        assert_near(y.eval({"x": row}), np.maximum(row @ a, 0) @ b)
    assert programs[-1].lowered.compile().cost_analysis().get("flops", 0) < 1000  # XLA's limit for that
