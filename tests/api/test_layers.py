"""`sd.layers` against Flax from the same weights, and what graphs of layers can do."""

import jax
import numpy as np
import optax
import pytest
from scipy import special

import sdjax


@pytest.fixture
def nn():
    linen = pytest.importorskip("flax.linen")
    with jax.numpy_dtype_promotion("standard"):
        yield linen


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def scramble(sd):
    """Zero biases and unit scales would hide mistakes."""
    for seed, each in enumerate(sd.weights()):
        values = normal(*each.shape, seed=seed + 1) / 2
        sd[each.name].value = np.abs(values) + 0.5 if each.name.endswith("variance") else values


def built(kind, x, *args, **kwargs):
    """A graph of one layer named "l", whose first two axes are open."""
    sd = sdjax.SameDiff()
    shape = (None, None, *x.shape[2:]) if x.ndim > 2 else (None, *x.shape[1:])
    getattr(sd.layers, kind)(sd.placeholder("x", shape, x.dtype), *args, name="l", **kwargs)
    scramble(sd)
    return sd


def params(sd, scope="l"):
    return {each.name.removeprefix(f"{scope}/"): sd[each.name].value for each in sd.weights(scope)}


def flax(module, weights, *args, collections=None, **kwargs):
    run = jax.jit(lambda weights: module.apply({"params": weights, **(collections or {})}, *args, **kwargs))
    return run(weights)


def assert_exports(sd, folder, **feeds):
    runtime = pytest.importorskip("onnxruntime")
    sd.save(folder / "m.onnx")
    (result,) = runtime.InferenceSession(str(folder / "m.onnx")).run(None, feeds)
    assert_close(result, sd(**feeds), 1e-4)


def test_dense_and_embedding():
    x, ids = normal(2, 3, 5), np.array([[0, 6], [3, 3]])
    sd = built("dense", x, 4, "gelu")
    y = x @ sd["l/kernel"].value + sd["l/bias"].value
    assert_close(sd(x), y * special.ndtr(y))
    sd = built("embedding", ids, 7, 3)
    assert_close(sd(ids), sd["l/embedding"].value[ids])
    with pytest.raises(sdjax.OutOfRangeError):
        sd(ids + 1)


@pytest.mark.full
def test_activations_mean_what_they_mean_in_jax():
    names = "relu relu6 leaky_relu elu selu swish silu hard_swish mish tanh sigmoid hard_sigmoid softplus softmax"
    expected = {name: getattr(jax.nn, name) for name in [*names.split(), "log_softmax"]}
    expected |= {"softsign": jax.nn.soft_sign, "gelu_tanh": jax.nn.gelu, "linear": lambda x: x}
    sd, x = sdjax.SameDiff(), 4 * normal(3, 8)
    for name in expected:
        sd.layers.dense(sd.constant(x), 8, name, init="identity", name=name)
    results = sd()
    for name, function in expected.items():
        assert_close(results[name], jax.jit(function)(x))


WINDOWS = [
    (sizes, kernel, strides, padding)
    for padding in ("same", "valid")
    for sizes, kernel, strides in [
        ((6, 7), (3, 3), (2, 2)),
        ((7, 6), (2, 4), (1, 1)),
        ((7, 8), (4, 2), (2, 3)),
        ((5, 6), (1, 1), (2, 2)),
        ((7,), (4,), (3,)),
        ((6,), (3,), (2,)),
        ((4, 5, 3), (2, 3, 1), (2, 1, 2)),
    ]
]


@pytest.mark.sample(2)
@pytest.mark.sample(8)
@pytest.mark.parametrize(("sizes", "kernel", "strides", "padding"), WINDOWS)
def test_windows(nn, tmp_path, sizes, kernel, strides, padding):
    x, n, mode = normal(2, *sizes, 3), len(sizes), padding.upper()
    modules = {
        f"conv{n}d": nn.Conv(4, kernel, strides, mode),
        f"conv{n}d_transpose": nn.ConvTranspose(4, kernel, strides, mode, transpose_kernel=True),
    }
    for kind, module in modules.items():
        sd = built(kind, x, 4, kernel, strides, padding)
        assert_close(sd(x), flax(module, params(sd), x))
        assert_exports(sd, tmp_path, x=x)
    pools = {
        "max": lambda x: nn.max_pool(x, kernel, strides, mode),
        "avg": lambda x: nn.avg_pool(x, kernel, strides, mode, count_include_pad=False),
    }
    for kind, pool in pools.items():
        sd = built(f"{kind}_pool{n}d", x, kernel, strides, padding)
        assert_close(sd(x), jax.jit(pool)(x))
        assert_exports(sd, tmp_path, x=x)


def test_groups_dilation_and_causal_padding(nn):
    x = normal(2, 7, 4)
    sd = built("conv1d", x, 6, 3, padding="causal", dilation_rate=2, groups=2, use_bias=False)
    module = nn.Conv(6, (3,), padding="CAUSAL", kernel_dilation=2, feature_group_count=2, use_bias=False)
    assert_close(sd(x), flax(module, params(sd), x))
    sd = built("conv1d_transpose", x, 2, 2, 4, "valid", dilation_rate=2)
    module = nn.ConvTranspose(2, (2,), (4,), "VALID", (2,), transpose_kernel=True)
    assert_close(sd(x), flax(module, params(sd), x))


def test_defaults():
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, 7, 8, 30))
    assert sd.layers.conv2d(x, 50, 3).shape == (None, 7, 8, 50) and sd.layers.max_pool2d(x).shape == (None, 4, 4, 30)
    assert sd.layers.conv2d_transpose(x, 5, 3, 2, init="he_normal").shape == (None, 14, 16, 5)
    assert sd["conv2d/kernel"].value.std() == pytest.approx((2 / (9 * 80)) ** 0.5, rel=0.05)
    assert sd["conv2d_transpose/kernel"].value.std() == pytest.approx((2 / (9 * 30)) ** 0.5, rel=0.1)
    sd.layers.lstm(x[:, 0], 2, bidirectional=True)
    assert sd["lstm/bias"].value.tolist() == [[0] * 4 + [1] * 2 + [0] * 10] * 2
    for each in sd["lstm/recurrent_kernel"].value:
        assert_close(each.T @ each, np.eye(2))
    assert sd.outputs == ["conv2d", "max_pool2d", "conv2d_transpose", "lstm"]


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm", "group_norm"])
def test_norms(nn, tmp_path, kind):
    x = normal(2, 3, 5, 6) + 1
    modules = {
        "layer_norm": nn.LayerNorm(1e-5),
        "rms_norm": nn.RMSNorm(1e-5),
        "group_norm": nn.GroupNorm(3, None, 1e-5),
    }
    sd = built(kind, x, *[3] * (kind == "group_norm"))
    assert_close(sd(x), flax(modules[kind], params(sd), x))
    assert_exports(sd, tmp_path, x=x)


@pytest.mark.full
def test_batch_norm_updates_in_fit_unless_frozen(nn):
    x = 2 * normal(4, 3, 5) + 1
    sd = built("batch_norm", x)
    weights = params(sd)
    old = {"batch_stats": {"mean": weights.pop("mean"), "var": weights.pop("variance")}}
    y, new = flax(nn.BatchNorm(False, momentum=0.9), weights, x, collections=old, mutable=["batch_stats"])
    sd.outputs = "l"
    sd.set_loss_variables(((sd["l"] - y) ** 2).sum() * sd.var("unit", 1.0))
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.0))
    assert sd.fit([{"x": x}]).losses[0] < 1e-8
    assert_close(sd(x), flax(nn.BatchNorm(True), weights, x, collections=new))
    sd.freeze("l")
    sd.fit([{"x": x}])
    assert_close(sd["l/mean"].value, new["batch_stats"]["mean"])
    assert_close(sd["l/variance"].value, new["batch_stats"]["var"])


def test_a_batch_norm_that_is_shared_for_inference_reads_the_trained_statistics():
    sd, x = sdjax.SameDiff(), normal(4, 2) + 1
    first = sd.layers.batch_norm(sd.placeholder("x", (None, 2)), momentum=0)
    sd.outputs = sd.layers.batch_norm(sd.placeholder("other", (None, 2)), share=first)
    sd.set_loss_variables(first.sum())
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.0))
    sd.fit([{"x": x}])
    assert_close(sd(other=2 * x), (2 * x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))


@pytest.mark.parametrize("remat", [False, True])
def test_a_shared_batch_norm_takes_in_both_batches(remat):
    sd, x = sdjax.SameDiff(), normal(4, 2) + 1
    fed = sd.placeholder("x", (None, 2))
    first = sd.layers.batch_norm(fed, name="norm")
    sd.set_loss_variables((first + sd.layers.batch_norm(3 * fed, share=first)).sum())
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.0), remat=remat)
    sd.fit([{"x": x}])
    assert_close(sd["norm/mean"].value, 0.9 * 0.1 * x.mean(0) + 0.1 * 3 * x.mean(0))


def test_dropout():
    x = np.ones((50, 40), np.float32)
    sd = built("dropout", x, 0.2)
    dropped = sd(x, training=True)
    assert (sd(x) == 1).all() and set(np.unique(dropped)) == {0, 1.25} and 0.15 < (dropped == 0).mean() < 0.25


def attention_params(sd, scope, heads):
    found = {part: params(sd, f"{scope}/{part}") for part in ("query", "key", "value")}
    found = {part: {k: v.reshape(*v.shape[:-1], heads, -1) for k, v in each.items()} for part, each in found.items()}
    out = params(sd, f"{scope}/output")
    return found | {"out": out | {"kernel": out["kernel"].reshape(heads, -1, len(out["bias"]))}}


@pytest.mark.sample(3)
@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5), (2, 2, 3, 5)])
def test_cross_attention_with_masks(nn, tmp_path, shape):
    x, context, mask = normal(2, 3, 5), normal(2, 5, 4, seed=1), (normal(*shape) > 0).astype(np.int64)
    mask[..., 0] = 1
    sd = sdjax.SameDiff()
    queries, keys = sd.placeholder("x", (None, None, 5)), sd.placeholder("context", (None, None, 4))
    hidden = sd.placeholder("mask", (None,) * len(shape), "int64")
    sd.layers.attention(queries, 2, context=keys, mask=hidden, head_dim=3, name="l")
    scramble(sd)
    full = mask.reshape(2, *(1,) * (4 - mask.ndim), *shape[1:]) > 0
    module = nn.MultiHeadDotProductAttention(2, qkv_features=6)
    assert_close(sd(x, context, mask), flax(module, attention_params(sd, "l", 2), x, context, mask=full))
    assert_exports(sd, tmp_path, x=x, context=context, mask=mask)


@pytest.mark.full
def test_transformer_block(nn, tmp_path):
    x = normal(2, 5, 6)
    sd = built("transformer_block", x, 2, causal=True, dropout=0.5)

    def block(x):
        y = flax(nn.LayerNorm(1e-5), params(sd, "l/attention_norm"), x)
        weights, mask = attention_params(sd, "l/attention", 2), np.tri(5, dtype=bool)[None, None]
        x += flax(nn.MultiHeadDotProductAttention(2), weights, y, mask=mask)
        y = flax(nn.Dense(24), params(sd, "l/up"), flax(nn.LayerNorm(1e-5), params(sd, "l/mlp_norm"), x))
        return x + flax(nn.Dense(6), params(sd, "l/down"), nn.gelu(y, approximate=False))

    assert_close(sd(x), jax.jit(block)(x))
    assert_exports(sd, tmp_path, x=x)


def test_position_embedding(tmp_path):
    x = normal(2, 3, 4)
    sd = built("position_embedding", x, 5)
    assert_close(sd(x), x + sd["l/embedding"].value[:3])
    assert_exports(sd, tmp_path, x=x)
    with pytest.raises(sdjax.OutOfRangeError):
        sd(normal(1, 6, 4))


def cell_params(sd, kind, side):
    gates = "iofg" if kind == "lstm" else "zrn"
    kernels, recurrent = (
        np.split(sd[f"l/{name}"].value[side].T, len(gates), 1) for name in ("kernel", "recurrent_kernel")
    )
    biases, found = sd["l/bias"].value[side].reshape(2, len(gates), -1), {}
    for n, gate in enumerate(gates):
        own, carried = found[f"i{gate}"], found[f"h{gate}"] = {"kernel": kernels[n]}, {"kernel": recurrent[n]}
        if gate == "n":
            own["bias"], carried["bias"] = biases[:, n]
        else:
            (carried if kind == "lstm" else own)["bias"] = biases[:, n].sum(0)
    return {"cell": found}


@pytest.mark.full
@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("sides", [2, 1])
def test_recurrent(nn, tmp_path, kind, sequences, sides):
    x, lengths, sd = normal(3, 5, 4), np.array([5, 2, 3], np.int32), sdjax.SameDiff()
    fed, counts = sd.placeholder("x", (None, None, 4)), sd.placeholder("lengths", (None,), "int32")
    getattr(sd.layers, kind)(fed, 3, return_sequences=sequences, bidirectional=sides == 2, lengths=counts, name="l")
    scramble(sd)
    expected = []
    for side in range(sides):
        cell = nn.LSTMCell(3) if kind == "lstm" else nn.GRUCell(3)
        module = nn.RNN(cell, return_carry=True, reverse=side == 1, keep_order=True)
        state, steps = flax(module, cell_params(sd, kind, side), x, seq_lengths=lengths)
        live = np.arange(5)[:, None] < lengths[:, None, None]
        expected.append(np.where(live, steps, 0) if sequences else state[1] if kind == "lstm" else state)
    assert_close(sd(x, lengths), np.concatenate(expected, -1))
    assert_exports(sd, tmp_path, x=x, lengths=lengths)


def test_shared_weights_follow_an_adapter_and_sum_their_gradients():
    sd, x = sdjax.SameDiff(), normal(2, 3)
    fed = sd.placeholder("x", (None, 3))
    first = sd.layers.dense(fed, 4, name="first")
    sd.set_loss_variables((first + sd.layers.dense(2 * fed, 4, share=first)).sum())
    gradient = sd.calculate_gradients({"x": x}, "first/kernel")["first/kernel"]
    assert sd.num_elements == 16
    assert_close(gradient, 3 * x.T @ np.ones((2, 4)))
    assert sd.add_lora("first", rank=2) == ["first/kernel"]
    scramble(sd)
    results = sd(x, outputs=[first, sd.layers.dense(fed, 4, share="first", name="later")])
    assert_close(results["later"], results["first"])


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_of_all_layers_trains_saves_and_exports(tmp_path, dtype):
    sd, x = sdjax.SameDiff(), normal(4, 6, 6, 2)
    layers = sd.layers
    h = layers.conv2d(sd.placeholder("x", (None, 6, 6, 2)).cast_to(dtype), 4, 3, 2, activation="relu")
    h = layers.avg_pool2d(layers.conv2d_transpose(layers.batch_norm(h), 4, 3, 2))
    h = layers.position_embedding(layers.group_norm(h, 2).reshape(-1, 9, 4), 9)
    h = layers.transformer_block(layers.transformer_block(h, 2, dropout=0.1, name="block"), 2, share="block")
    h = layers.gru(layers.lstm(layers.rms_norm(h), 3, return_sequences=True, bidirectional=True), 3)
    sd.outputs = y = layers.dense(layers.flatten(h), 2, name="head").cast_to("float32")
    sd.set_loss_variables(((y - 1) ** 2).mean())
    assert len(sd.add_lora("conv2d", "conv2d_transpose", "block/attention", "head", rank=2)) == 7
    assert sd.freeze("lstm") == ["lstm/kernel", "lstm/recurrent_kernel", "lstm/bias"]
    before = {each.name: sd[each.name].value for each in sd.weights()}
    sd.training_config = sdjax.TrainingConfig(optax.adam(0.03))
    losses = sd.fit([{"x": x}], 10).losses
    changed = {name for name, old in before.items() if (old != sd[name].value).any()}
    trainable = {each.name for each in sd.weights() if each.trainable}
    assert losses[-1] < losses[0] / 2
    assert changed | {"block/attention/key/bias"} == trainable | {"batch_norm/mean", "batch_norm/variance"}
    sd.save(tmp_path / "m.sdjax")
    np.testing.assert_equal(sdjax.load(tmp_path / "m.sdjax")(x), sd(x))
    if dtype == "float32":
        assert_exports(sd, tmp_path, x=x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layers, x: layers.conv2d(x, 4, 3), r"needs \[batch, height, width, channels]"),
        (lambda layers, x: layers.conv1d(x, 4, (3, 3)), "kernel_size must be one number"),
        (lambda layers, x: layers.conv1d(x, 4, 3, groups=4), "cannot split 6 channels"),
        (lambda layers, x: layers.conv1d(x, 4, 3, padding="full"), "padding"),
        (lambda layers, x: layers.dense(np.ones((2, 3)), 4), "takes a tensor of the graph"),
        (lambda layers, x: layers.dense(x, 0), "units must be"),
        (lambda layers, x: layers.dense(x, 4, "rleu"), "Did you mean 'relu'"),
        (lambda layers, x: layers.dense(x, 4, name="old"), "share='old'"),
        (lambda layers, x: layers.dense(x, 5, share="old"), r"it needs \(6, 5\)"),
        (lambda layers, x: layers.dense(x, 4, share="odl"), "Did you mean 'old/kernel'"),
        (lambda layers, x: layers.dense(x.sd["ids"], 4), "needs floats"),
        (lambda layers, x: layers.dense(x.sd["open"], 4), "size of the last axis"),
        (lambda layers, x: layers.batch_norm(x, momentum=None), "momentum must be"),
        (lambda layers, x: layers.dropout(x, 1.5), "rate"),
        (lambda layers, x: layers.transformer_block(x, 4), "4 heads cannot split 6"),
        (lambda layers, x: layers.attention(x, 2, mask=x.sd["open"]), "mask != 0"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, 5, 6))
    sd.placeholder("ids", (None, 5), "int32"), sd.placeholder("open", (None, None)), sd.layers.dense(x, 4, name="old")
    before = list(sd)
    with pytest.raises(sdjax.SdjaxError, match=message):
        mistake(sd.layers, x)
    assert list(sd) == before and (-x).name == "neg"


def test_a_layer_can_be_shared_and_followed_whatever_became_of_its_name():
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, 3))
    first = sd.layers.dense(x, 2).rename("logits")
    again = sd.layers.dense(x, 2, share=sd.layers.dense(x, 2, share=first))
    assert sd.num_elements == 8 and sd.layers.dense(x, 2).name == "dense_3"
    assert_close(again.eval({"x": np.eye(3)}), sd["dense/kernel"].value)
