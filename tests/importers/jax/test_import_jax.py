"""`import_jax` and `sd.call`, against JAX itself and ONNX Runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sdjax

full = pytest.mark.full


@pytest.fixture(autouse=True)
def standard_jax():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


def mlp(p, x):
    return jax.nn.log_softmax(jax.nn.gelu(jax.nn.relu(x @ p["a"] + p["b"]) @ p["c"]))


def cnn(p, x):
    x = jax.nn.relu(lax.conv_general_dilated(x, p["a"], (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
    return (x - x.mean(0)).reshape(x.shape[0], -1) @ p["b"]


def rnn(p, x):
    def step(h, row):
        h = jnp.tanh(row @ p["a"] + h @ p["b"])
        return h, 2 * h

    last, rows = lax.scan(step, jnp.zeros((x.shape[0], 4)), x.swapaxes(0, 1), reverse=True)
    return last + rows[1]


def attention(p, x):
    q, k, v = jnp.split(jnp.einsum("btd,dhf->bthf", jax.nn.standardize(x), p["a"]), 3, -1)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) + x


MODELS = [
    pytest.param(mlp, {"a": (3, 4), "b": (4,), "c": (4, 2)}, (3,)),
    pytest.param(cnn, {"a": (3, 3, 2, 3), "b": (18, 2)}, (6, 5, 2), marks=full),
    pytest.param(rnn, {"a": (3, 4), "b": (4, 4)}, (5, 3), marks=full),
    pytest.param(attention, {"a": (4, 2, 6)}, (3, 4), marks=full),
]


@pytest.mark.full
@pytest.mark.parametrize(("model", "shapes", "row"), MODELS)
def test_a_model_runs_trains_saves_and_exports(model, shapes, row):
    def fn(p, feeds):
        y = model(p, feeds["x"])
        return {"y": y, "loss": jnp.sin(y).mean()}

    params, feeds = {name: normal(*shape) / 2 for name, shape in shapes.items()}, {"x": normal(5, *row)}
    sd = sdjax.import_jax(fn, params, {"x": normal(2, *row)})
    assert sd["x"].shape == (None, *row)
    gradients, expected = jax.jit(jax.grad(lambda p: (lambda r: (r["loss"], r["y"]))(fn(p, feeds)), has_aux=True))(
        params
    )
    close(sdjax.load(sd.as_flat_buffers()).output(feeds)["y"], expected)
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    close(session.run(["y"], feeds)[0], expected)
    sd.training_config = sdjax.TrainingConfig(optax.sgd(1.0), loss_variables=["loss"])
    sd.fit([feeds])
    for name, gradient in gradients.items():
        close(sd[name].eval(), params[name] - gradient)


IDS = np.array([[2, -1], [7, 0], [-9, 2]])
NCW = ("NCH", "OIH", "NCH")
FUNCTIONS = {
    "kinks": lambda x: [
        f(jnp.round(x) + x - lax.stop_gradient(x))
        for f in (
            jnp.abs,
            jax.nn.relu,
            jax.nn.relu6,
            jax.nn.softplus,
            jax.nn.leaky_relu,
            jax.nn.hard_tanh,
            lambda y: lax.clamp(-1.0, y, 1.0),
            lambda y: jnp.maximum(y, 0),
            lambda y: y.max(1),
        )
    ],
    "elementary": lambda x: [
        x**3,
        x**-2,
        x**0,
        2**x,
        jnp.exp2(x),
        x % 0.7,
        x // 0.7,
        jax.nn.mish(x),
        jax.nn.elu(x),
        jnp.log2(x * x),
        jnp.sinc(x),
        jax.grad(lambda y: jnp.tanh(y).sum())(x),
    ],
    "integers": lambda x: [
        (n := (x * 9).astype("int8")) // 4,
        n % 3,
        lax.div(n, n // 4),  # by 0 in places
        lax.rem(n, n // 4),
        n >> 1,
        lax.shift_right_logical(n, np.int8(1)),
        n << 2,
        ~n & 5,
        n.sum(1, dtype="int8"),
        (n > 0).all(1),
        x.argmax(1),
        jnp.cumsum(n, 1),
    ],
    "sizes": lambda x: [
        x.reshape(-1)[1::2],
        jnp.arange(x.shape[0]) * x[:, 0, 0],
        x.mean(),
        jnp.tile(x, (2, 1, 1)),
        jnp.concatenate([x, x])[::-1],
        x @ x.mT,
        jnp.stack(jnp.unstack(x, axis=1)),
        jnp.eye(x.shape[0]),
    ],
    "pad": lambda x: [
        lax.pad(x, x[0, 0, 0], [(1, 0, 1), (-1, 2, 2), (3, -5, 0)]),
        jnp.pad(x, ((0, 0), (1, 1), (2, 0)), "reflect"),
    ],
    "gather": lambda x: [
        x[:, IDS],
        x[:, IDS, IDS],
        jnp.take(x, IDS, 2, fill_value=3),
        jnp.take(x, IDS, 1, mode="clip"),
        jnp.take_along_axis(x, x.argsort(1), 1),
        x[:, 1:, IDS[0]],
        jax.vmap(lambda row: lax.dynamic_slice(row, (row.argmax() - 3, 1), (2, 2)))(x),
    ],
    "scatter": lambda x: [
        x.at[:, IDS[:, 0]].add(x),
        x.at[:, 1, 1:3].set(x[:, 0, :2]),
        x.at[:, IDS].max(0.1),
        x.at[:, IDS].add(1, mode="clip"),
        jax.vmap(lambda row: row.at[row[0].argmax()].set(2))(x),
    ],
    "dynamic": lambda x: [
        lax.dynamic_slice_in_dim(x, x.argmax(), 2, 2),
        lax.dynamic_update_slice(x, x[:, :2, :2] * 2, (0, 9, 1)),
    ],
    "sorting": lambda x: [jnp.sort(x, 1), *lax.top_k(x, 2), jnp.cumprod(x, 2), lax.cumsum(x, 1, reverse=True)],
    "windows": lambda x: [
        lax.conv_transpose(x, normal(2, 4, 3), (2,), "SAME"),
        lax.conv_general_dilated(x, normal(6, 1, 2), (1,), [(-1, 2)], None, (2,), NCW, 3),
        lax.reduce_window(x, jnp.inf, lax.min, (1, 2, 2), (1, 1, 2), "SAME"),
    ],
    "branches": lambda x: [
        lax.cond(x.sum() > 0, jnp.sin, lambda y: y, x),
        *(lax.switch(x.argmax() * 0 + n, [jnp.sin, jnp.cos, jnp.tanh], x) for n in (-1, 1, 5)),
    ],
    "loops": lambda x: [
        lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) + x[:, i, None], x),
        lax.map(jnp.sin, x),
        lax.while_loop(lambda y: y.max() < 9, lambda y: y * 2, lax.stop_gradient(x)),
        jax.checkpoint(jnp.sin)(x),
    ],
}


EDGES = np.array([-1, 0, 0, 1, np.nan], "float32")
# Those that are not also tested as StableHLO.
TRACED = FUNCTIONS | {
    "searching": lambda x: [
        *(jnp.searchsorted(EDGES, jnp.where(x > 1, np.nan, jnp.round(x)), side) for side in ("left", "right")),
        jnp.interp(x, np.arange(-2.0, 2), x[0, 0]),
        jnp.lexsort([x, jnp.round(x)], 1),
        jnp.diagonal(x, 1, 1, 2),
    ],
    "running": lambda x: [lax.cummax(x, 2), lax.cummin(x, 1, reverse=True), lax.cumlogsumexp(x, 2), jnp.cbrt(x)],
    "mapped": lambda x: [
        jax.vmap(lambda row: row - lax.pmean(row, "rows"), 1, axis_name="rows")(x),
        *jax.vmap(lambda row: lax.while_loop(lambda s: s[0].max() < 9, lambda s: (s[0] * 2, s[1] + 1), (row, 0)))(
            lax.stop_gradient(abs(x[:, :, :1]) * jnp.arange(1, 2 * x.shape[0], 2)[:, None, None] ** 2)
        ),
    ],
}


@pytest.mark.parametrize("name", [name if name == "kinks" else pytest.param(name, marks=full) for name in TRACED])
def test_values_and_gradients_are_those_of_jax(name):
    def fn(x):
        results = TRACED[name](x)
        return sum(jnp.sin(y).sum() for y in results if y.dtype == "float32") + x.sum(), results

    sd, x = sdjax.SameDiff(), normal(2, 3, 4)
    loss, results = sd.call(fn, sd.placeholder("x", (None, 3, 4)))
    gradient, expected = jax.jit(jax.grad(fn, has_aux=True))(x)
    found = sd.output({"x": x}, results)
    for tensor, each in zip(results, expected, strict=True):
        close(found[tensor.name], each)
    sd.set_loss_variables(loss)
    np.testing.assert_allclose(sd.calculate_gradients({"x": x}, "x")["x"], gradient, rtol=2e-3, atol=1e-4)


@full
def test_a_narrow_result_of_a_matmul_does_not_round_its_operands():
    sd = sdjax.SameDiff()
    x, w = sd.constant(np.float32([[1 + 2**-10, -1]])), np.ones((2, 1), "float32")
    assert sd.call(lambda x: jnp.dot(x, w, preferred_element_type="bfloat16"), x).eval() == 2**-10


def test_call_takes_and_gives_pytrees():
    sd = sdjax.SameDiff()
    x, w = sd.placeholder("x", (None, 3), "float64"), sd.var("w", normal(3, 2))
    result = sd.call(lambda p, x, how: {how: x @ p["w"] + p["b"]}, {"w": w, "b": np.ones(2)}, x, "sum", name="f")
    assert sd.outputs == [result["sum"].name] == ["f/sum"]
    close(result["sum"].eval({"x": np.ones((4, 3))}), np.ones((4, 3)) @ normal(3, 2) + 1)


def test_call_in_the_body_of_a_loop():
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, 3)) * 2
    total, _ = sd.scan(lambda total, row: (sd.call(lambda t, r: t + r.mean(), total, row), row), sd.constant(0.0), x)
    assert total.eval({"x": [[1, 2, 3], [4, 5, 6]]}) == 14


def test_sizes_that_were_traced_as_equal_must_be_equal():
    sd = sdjax.SameDiff()
    mean = sd.call(lambda x, y: (x + y).mean(), sd.placeholder("x", (None,)), sd.placeholder("y", (None,)))
    assert mean.eval({"x": [1, 2], "y": [3, 4]}) == 5
    with pytest.raises(sdjax.ShapeError):
        mean.eval({"x": [1], "y": [3, 4]})


def test_two_sequences_with_their_masks_may_differ_in_length():
    sd = sdjax.SameDiff()
    feeds = {"a": np.ones((1, 2)), "b": np.ones((1, 3)), "a_mask": [[1, 0]], "b_mask": [[1, 1, 0]]}
    total = sd.call(
        lambda a, b, p, q: (a * p).sum(1) + (b * q).sum(1), *(sd.placeholder(n, (None, None)) for n in feeds)
    )
    assert total.eval(feeds) == 3
    with pytest.raises(sdjax.ShapeError):
        total.eval(feeds | {"b_mask": [[1]]})


def test_a_function_that_needs_its_batch_size_keeps_it():
    sd = sdjax.import_jax(lambda p, feeds: {"y": sum(feeds["x"]) * p[0][0]}, [[2.0]], {"x": normal(2, 3)})
    assert (sd["x"].shape, sd["0/0"].eval()) == ((2, 3), 2)


def with_jvp(function, rule):
    (fn := jax.custom_jvp(function)).defjvp(lambda x, t: (fn(*x), rule(*x, *t)))
    return fn


def with_vjp(function, rule):
    (fn := jax.custom_vjp(function)).defvjp(lambda *x: (fn(*x), x), lambda x, g: rule(*x, g))
    return fn


def relu(x, w):  # not JAX's, whatever its name
    return jnp.round(x) @ w


def rounded(x):
    return jnp.round(x)


CUSTOM = {
    "jvp": with_jvp(relu, lambda x, w, dx, dw: jnp.where(x > 0, dx, 0) @ w - jnp.cumsum(x @ dw, 1)),
    "vjp": with_vjp(relu, lambda x, w, g: (jnp.where(x > 0, (g - g.mean(0)) @ w.T, 0), -x.T @ g[::-1])),
    "infinite": lambda x, w: (
        jnp.tanh(with_vjp(lambda x: jnp.divide(x, 0), lambda x, g: (g,))(x)) + jnp.sinc(x @ w[:, :1])
    ),
    "two results": lambda x, w: jnp.multiply(
        *with_vjp(lambda x, n: (x * n, x.argmax(1)[:, None]), lambda x, n, g: (-g[0], None))(x @ w, 2)
    ),
}


@pytest.mark.parametrize("name", [name if name == "vjp" else pytest.param(name, marks=full) for name in CUSTOM])
def test_a_custom_derivative_is_kept(name):
    def fn(params, feeds):
        return {"y": jnp.sin(CUSTOM[name](feeds["x"] * params["scale"], params["w"]))}

    params, feeds = {"scale": normal(3), "w": normal(3, 2)}, {"x": normal(4, 3)}
    sd = sdjax.load(sdjax.import_jax(fn, params, feeds).as_flat_buffers())
    close(sd.output(feeds)["y"], expected := fn(params, feeds)["y"])
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    close(session.run(["y"], feeds)[0], expected)
    sd.set_loss_variables("y")
    found = sd.calculate_gradients(feeds)
    for key, gradient in jax.jit(jax.grad(lambda p: fn(p, feeds)["y"].sum()))(params).items():
        close(found[key], gradient)


@pytest.mark.parametrize(
    "fn",
    [
        with_vjp(rounded, lambda x, g: (g.clip(-0.1, 0.1),)),
        with_vjp(rounded, lambda x, g: (g + x,)),
        with_jvp(rounded, lambda x, t: t * t),
    ],
)
def test_a_custom_derivative_that_is_not_linear_runs_but_is_not_replaced_in_silence(fn):
    sd = sdjax.SameDiff()
    sd.set_loss_variables(y := sd.call(fn, sd.var("w", -1.2)))
    assert y.eval() == -1
    with pytest.raises(sdjax.UnsupportedError, match="rounded has a custom derivative"):
        sd.calculate_gradients({}, "w")


def test_a_custom_derivative_in_float64():
    sd = sdjax.SameDiff()
    sd.set_loss_variables(sd.call(with_vjp(rounded, lambda x, g: (g * x / 3,)), sd.var("w", np.array([1.1]))))
    np.testing.assert_allclose(sd.calculate_gradients({}, "w")["w"], 1.1 / 3, rtol=1e-14)


def test_a_custom_derivative_gives_no_wrong_second_derivative():
    sd = sdjax.SameDiff()
    slope = sd.grad(w := sd.var("w", 1.0), sd.call(with_jvp(jnp.sin, lambda x, t: jnp.cos(x) * t), w))
    assert slope.eval() == pytest.approx(np.cos(1))
    with pytest.raises(sdjax.UnsupportedError, match="only once"):
        sd.grad(w, slope).eval()


@pytest.mark.parametrize(
    ("fn", "text"),
    [(jnp.fft.fft, "primitive fft"), (lambda x: x + jax.random.normal(jax.random.key(0), (2,)), "sd.random")],
)
def test_a_refusal_leaves_the_graph_as_it_was(fn, text):
    sd = sdjax.SameDiff()
    with pytest.raises(sdjax.UnsupportedError, match=text):
        sd.call(fn, sd.placeholder("x", (2,)))
    assert list(sd) == ["x"]


@full
def test_a_flax_module():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.avg_pool(nn.Conv(4, (3,))(nn.Embed(9, 4)(ids)), (2,))
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))
            return nn.Dense(2)(nn.RNN(nn.GRUCell(3))(x)[:, -1])

    def fn(params, feeds):
        return {"y": Model().apply(params, feeds["ids"])}

    feeds = {"ids": np.arange(15, dtype="int32").reshape(3, 5) % 9}
    shapes = jax.eval_shape(Model().init, jax.random.key(0), feeds["ids"])
    params = jax.tree.map(lambda x: normal(*x.shape) / 2, shapes)
    sd = sdjax.import_jax(fn, params, {"ids": feeds["ids"][:1]})
    expected, gradients = jax.jit(jax.value_and_grad(lambda p: fn(p, feeds)["y"].sum()))(params)
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    close(session.run(["y"], feeds)[0].sum(), expected)
    sd.set_loss_variables("y")
    found = sd.calculate_gradients(feeds)
    for path, gradient in jax.tree.leaves_with_path(gradients):
        close(found["/".join(each.key for each in path)], gradient)


@full
def test_statistics_and_settings_are_not_trained():
    linen, eqx = map(pytest.importorskip, ("flax.linen", "equinox"))

    def trained(apply, params):
        sd = sdjax.import_jax(lambda p, feeds: {"y": apply(p, feeds["x"])}, params, {"x": normal(2, 3)})
        return {name.removesuffix("/value") for name in sd.as_function()[1]}

    class Scaled(eqx.Module):
        weight: jax.Array
        temperature: float

    norm = linen.BatchNorm(use_running_average=True)
    assert trained(norm.apply, norm.init(jax.random.key(0), normal(2, 3))) == {"params/scale", "params/bias"}
    assert trained(lambda p, x: x * p.weight / p.temperature, Scaled(normal(3), 2.0)) == {"weight"}
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest jax
    structure, state = nnx.split(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
    assert trained(lambda p, x: nnx.merge(structure, p)(x), state) == {"scale", "bias"}


def equinox_modules(eqx, key):
    """For each kind of model: its module, how to apply that to one example, and an example's shape."""
    nn = eqx.nn

    def scanned(cell, rows):
        return lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(3), rows)[0]

    def block(layers, x):
        return jax.vmap(layers[1])(x + layers[0](x, x, x, mask=jnp.tri(3, dtype=bool)))

    convolutions = [
        nn.Conv2d(2, 4, 3, padding=1, key=key),
        nn.GroupNorm(2, 4),
        nn.Lambda(jax.nn.relu),
        nn.MaxPool2d(2, 2),
    ]
    return {
        "mlp": (nn.MLP(3, 2, 4, 2, jax.nn.gelu, key=key), lambda module, x: module(x), (3,)),
        "cnn": (nn.Sequential(convolutions), lambda module, x: module(x), (2, 4, 6)),
        "scan": (nn.GRUCell(2, 3, key=key), scanned, (5, 2)),
        "attention": ((nn.MultiheadAttention(2, 4, key=key), nn.LayerNorm(4)), block, (3, 4)),
    }


@full
@pytest.mark.parametrize("kind", ["mlp", "cnn", "scan", "attention"])
def test_an_equinox_module_trains_and_exports(kind):
    eqx = pytest.importorskip("equinox")
    module, apply, row = equinox_modules(eqx, jax.random.key(0))[kind]

    def fn(module, feeds):
        y = jax.vmap(lambda x: apply(module, x))(feeds["x"])
        return {"y": y, "loss": jnp.sin(y).mean()}

    feeds, start = {"x": normal(5, *row)}, module
    sd = sdjax.import_jax(fn, module, {"x": normal(2, *row)})
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.5), loss_variables=["loss"])
    sd.fit([feeds] * 3)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda module: fn(module, feeds)["loss"]))
    for _ in range(3):
        module = eqx.apply_updates(module, jax.tree.map(lambda each: -0.5 * each, gradient(module)))
    run = eqx.filter_jit(fn)
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    close(session.run(["y"], feeds)[0], expected := run(module, feeds)["y"])
    assert not np.allclose(expected, run(start, feeds)["y"], atol=1e-2)
