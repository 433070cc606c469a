"""`XlaCallModule`, in graphs that are written here as jax2tf writes them, against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sdjax
from tests.importers.jax.test_import_jax import FUNCTIONS, MODELS, close, normal, standard_jax  # noqa: F401
from tests.importers.tensorflow.making import const, function, graph, node, placeholder

full = pytest.mark.full


def exported(fn, *shapes, **options):
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.export.export(jax.jit(fn), platforms=("cpu", "cuda"), **options)(*specs)


def model_of(module, shape, weights=()):
    call = node("call", "XlaCallModule", "x", *(f"w{n}" for n in range(len(weights))), version=9)
    call.attr["module"].s = bytes(module)
    call.attr["platforms"].list.s.extend([b"CPU", b"CUDA"])
    stored = [const(f"w{n}", array) for n, array in enumerate(weights)]
    return graph(placeholder("x", *shape), *stored, call)


def imported(fn, shape, weights=()):
    sizes = jax.export.symbolic_shape(",".join(f"d{axis}" if n is None else str(n) for axis, n in enumerate(shape)))
    program = exported(fn, sizes, *(each.shape for each in weights))
    outputs = [f"call:{n}" if n else "call" for n in range(len(program.out_avals))]
    model = model_of(program.mlir_module_serialized, shape, weights)
    return sdjax.import_tensorflow(model, outputs=outputs, check_gradients=False), outputs


@pytest.mark.parametrize(("model", "shapes", "row"), MODELS)
def test_a_model_runs_at_any_batch_size_and_has_the_gradients_of_jax(model, shapes, row):
    def fn(x, *weights):
        return jnp.sin(model(dict(zip(shapes, weights, strict=True)), x))

    weights = [normal(*shape) / 2 for shape in shapes.values()]
    sd, _ = imported(fn, (None, *row), weights)
    session = pytest.importorskip("onnxruntime").InferenceSession(sd.as_flat_buffers(format="onnx"))
    for x in (normal(1, *row), normal(3, *row)):
        close(sd.output({"x": x})["call"], expected := jax.jit(fn)(x, *weights))
        close(session.run(None, {"x": x})[0], expected)
    sd.convert_to_variables()
    sd.set_loss_variables("call")
    found = sd.calculate_gradients({"x": x})
    for n, gradient in enumerate(jax.jit(jax.grad(lambda w: fn(x, *w).sum()))(weights)):
        close(found[f"w{n}"], gradient)


MORE = {
    "special": lambda x: [
        *(f(x / 4) for f in (lax.erf, lax.erfc, jnp.tan, jnp.arcsin, jnp.sinh, jnp.cbrt, jnp.round)),
        jax.nn.relu(x - x[:, :1]),
        (x * jnp.asarray(normal(3, 4), "bfloat16")) + jnp.full((3, 4), -jnp.inf).clip(0),
        jnp.where(normal(3, 4) > 0, x, 1),
        jnp.cumsum(x, 0),
        lax.reduce(x, 2.0, lax.add, (1,)).astype("int32"),
    ]
}
# StableHLO does not record `stop_gradient`, nor which indices were promised to be in range.
VALUES_ONLY = ("kinks", "loops", "gather", "special")


@full
@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("name", FUNCTIONS | MORE)
def test_values_and_gradients_are_those_of_jax(name, batch):
    def fn(x):
        results = (FUNCTIONS | MORE)[name](x)
        return sum(jnp.sin(y).sum() for y in results if y.dtype == "float32") + x.sum(), *results

    (sd, outputs), x = imported(fn, (batch, 3, 4)), normal(2, 3, 4)
    found = sd.output({"x": x})
    for output, each in zip(outputs, jax.jit(fn)(x), strict=True):
        close(found[output], each)
    if name not in VALUES_ONLY and batch is None:
        sd.set_loss_variables("call")
        gradient = jax.jit(jax.grad(lambda x: fn(x)[0]))(x)
        np.testing.assert_allclose(sd.calculate_gradients({"x": x}, "x")["x"], gradient, rtol=2e-3, atol=1e-4)


@full
def test_a_scan_of_an_open_length_has_a_reverse_mode():
    def fn(x):
        return lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[0], x)[1]

    run, params = imported(fn, (None, None))[0].as_function()
    x = normal(4, 3)
    close(jax.grad(lambda x: run(params, {"x": x})["call"].sum())(x), jax.grad(lambda x: fn(x).sum())(x))


@full
def test_the_shapes_that_the_module_assumes_are_checked():
    module = exported(jnp.sin, jax.export.symbolic_shape("2 * n")).mlir_module_serialized
    sd = sdjax.import_tensorflow(model_of(module, (None,)), outputs="call")
    close(sd.output({"x": normal(4)})["call"], np.sin(normal(4)))
    with pytest.raises(sdjax.SdjaxError, match="shapes do not match"):
        sd.output({"x": normal(3)})


@full
def test_a_custom_call_is_refused():
    def fn(x):
        return jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct((2,), "float32"))(x)

    module = exported(fn, (2,), disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("my_kernel")])
    with pytest.raises(sdjax.UnsupportedError, match=r"@my_kernel .*never run"):
        sdjax.import_tensorflow(model_of(module.mlir_module_serialized, (2,)), outputs="call")


@full
def test_a_damaged_module_is_an_error_and_no_crash():
    module = exported(jnp.sin, (2,)).mlir_module_serialized
    for data in (b"", module[: len(module) // 2], module[:30] + b"\xff" * 40 + module[70:]):
        with pytest.raises(sdjax.ModelFileError, match="XlaCallModule node 'call' is malformed"):
            sdjax.import_tensorflow(model_of(data, (2,)), outputs="call")
    with pytest.raises(sdjax.ModelFileError, match="2 arguments to a module of 1"):
        sdjax.import_tensorflow(model_of(module, (2,), [normal(2)]), outputs="call")


def with_saved_gradient(fn, shape, weights):
    """The call, and the IdentityN that names a function with the VJP's module."""

    def call(program, arguments, gradient):
        kept, count = [arguments[n] for n in program.module_kept_var_idx], len(program.out_avals)
        module = node("call", "XlaCallModule", *kept, version=9)
        module.attr["module"].s = bytes(program.mlir_module_serialized)
        module.attr["platforms"].list.s.extend([b"CPU", b"CUDA"])
        module.attr["Tout"].list.type.extend([1] * count)
        return module, node("y", "IdentityN", *(f"call:{n}" for n in range(count)), *arguments, **gradient)

    sizes = jax.export.symbolic_shape(",".join("n" if size is None else str(size) for size in shape))
    program = exported(fn, sizes, *(each.shape for each in weights))
    names, stored = ["x", *(f"w{n}" for n in range(len(weights)))], [const(f"w{n}", w) for n, w in enumerate(weights)]
    backward = call(program.vjp(), [*names, "dy"], {"_gradient_op_type": "Second"})
    forward = call(program, names, {"_gradient_op_type": "First"})
    model = graph(
        placeholder("x", *shape), *stored, *forward, functions=[function("vjp", [*names, "dy"], "y", *backward)]
    )
    model.library.registered_gradients.add(gradient_func="vjp", registered_op_type="First")
    sd = sdjax.import_tensorflow(model, outputs="y")
    sd.convert_to_variables()
    return sdjax.load(sd.as_flat_buffers())  # the check must outlive the SavedModel


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, incoming: (incoming.clip(-5, 5),))
DECLARED = {
    "stopped": lax.stop_gradient,
    "straight through": lambda h: h + lax.stop_gradient(jnp.round(h) - h),
    "stopped mean": lambda h: h - lax.stop_gradient(h.mean(0)),
    "clipped": clip_gradient,
    "slightly stopped": lambda h: h + 3e-4 * lax.stop_gradient(h),
}


@full
@pytest.mark.parametrize("name", DECLARED)
def test_a_gradient_other_than_that_of_the_ops_is_refused(name):
    def fn(x, a, b):
        return DECLARED[name](x @ a) @ b

    sd, x = with_saved_gradient(fn, (None, 3), weights := [normal(3, 4), normal(4, 2)]), normal(6, 3)
    close(sd.output({"x": x})["y"], fn(x, *weights))
    with pytest.raises(sdjax.UnsupportedError, match=r"'call' .* is not that of its ops.*check_gradients=False"):
        sd.calculate_gradients({"x": x}, cotangents={"y": normal(6, 2)})


@full
@pytest.mark.parametrize(("case", "batch"), [(0, 6), (1, None), (2, None), (3, None)])
def test_a_gradient_that_agrees_with_the_saved_one_is_jaxs(case, batch):
    model, shapes, row = MODELS[case].values

    def fn(x, unused, *weights):
        return jnp.sin(model(dict(zip(shapes, weights, strict=True)), x))

    weights, x = [normal(2), *(normal(*shape) / 2 for shape in shapes.values())], normal(6, *row)
    sd = with_saved_gradient(fn, (batch, *row), weights)
    sd.set_loss_variables("y")
    found = sd.calculate_gradients({"x": x})
    for n, gradient in enumerate(jax.jit(jax.grad(lambda w: fn(x, *w).sum()))(weights)[1:], 1):
        close(found[f"w{n}"], gradient)
    assert len(sd.summary()) < 100_000


@full
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_new_head_on_an_inner_tensor_is_checked_too(is_stopped):
    def fn(x, a, b):
        return jnp.tanh(lax.stop_gradient(x @ a) if is_stopped else x @ a) @ b

    sd, x = with_saved_gradient(fn, (None, 3), [a := normal(3, 4), normal(4, 2)]), normal(6, 3)
    (features,) = (sd[node.outputs[0].name] for node in sd._graph.nodes if node.op == "tanh")
    sd.set_loss_variables((features @ sd.var("head", np.ones((4, 1), "f"))).sum())
    close(sd.calculate_gradients({"x": x}, "head")["head"][:, 0], np.tanh(x @ a).sum(0))
    if is_stopped:
        with pytest.raises(sdjax.UnsupportedError, match="is not that of its ops"):
            sd.calculate_gradients({"x": x}, "w0")
    else:
        close(sd.calculate_gradients({"x": x}, "w0")["w0"], x.T @ (1 - np.tanh(x @ a) ** 2))


def test_a_module_with_no_saved_gradient_is_not_differentiated():
    sd = sdjax.import_tensorflow(model_of(exported(jnp.sin, (2,)).mlir_module_serialized, (2,)), outputs="call")
    with pytest.raises(sdjax.UnsupportedError, match=r"'call' .* has no gradient for it.*check_gradients=False"):
        sd.calculate_gradients({"x": normal(2)}, "x", cotangents={"call": normal(2)})


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["plain", "stopped", "none saved"])
def test_what_jax2tf_saves(kind, tmp_path):
    import tensorflow as tf
    from jax.experimental import jax2tf

    def fn(p, ids):
        h = (p["table"][ids] - p["mean"]) * lax.rsqrt(p["variance"] + 1e-5)
        y = jax.nn.softmax(jax.nn.relu(lax.stop_gradient(h) if kind == "stopped" else h) @ p["w"])
        return {"y": y, "best": y.argmax(-1)}

    params = {"table": normal(5, 4), "mean": normal(4), "variance": normal(4) ** 2, "w": normal(4, 3)}
    root, ids, incoming = tf.Module(), np.arange(5, dtype="int32"), normal(5, 3)
    root.params = {name: tf.Variable(x, name=name) for name, x in params.items()}
    converted = jax2tf.convert(fn, polymorphic_shapes=[None, "n"], with_gradient=kind != "none saved")
    root.serve = tf.function(
        lambda ids: converted(dict(root.params), ids), [tf.TensorSpec([None], "int32", "ids")], autograph=False
    )
    tf.saved_model.save(root, str(tmp_path), root.serve)
    if kind != "plain":
        with pytest.raises(sdjax.UnsupportedError, match="not that of its ops" if kind == "stopped" else "no gradient"):
            sdjax.load(tmp_path).calculate_gradients({"ids": ids}, cotangents={"y": incoming})
    if kind != "stopped":
        sd = sdjax.load(tmp_path, check_gradients=kind == "plain")
        found = sd.calculate_gradients({"ids": ids}, cotangents={"y": incoming})
        for name, gradient in jax.jit(jax.grad(lambda p: (fn(p, ids)["y"] * incoming).sum()))(params).items():
            close(found[name], gradient)
