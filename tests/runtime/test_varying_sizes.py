"""Graphs whose sizes depend on data give exact results at every size, from a few programs."""

import numpy as np
import onnx
import onnxruntime
import optax
import pytest
from onnx import helper, numpy_helper

import sdjax
from sdjax.ir.errors import OutOfRangeError, ShapeError
from sdjax.runtime.padding import bucket


def model_of(nodes, feeds, outputs, **constants):
    def declared(name, x):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)

    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    inputs, results = [declared(*item) for item in feeds.items()], map(helper.make_empty_tensor_value_info, outputs)
    graph = helper.make_graph(nodes, "sizes", inputs, list(results), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options)


def parsed(text):
    return list(onnx.parser.parse_graph(f"g () => () {{{text}}}").node)


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


# For each: the shape of x, the nodes that make y from x and the mask `keep`, their constants, and the least count.
GRAPHS = {
    "dense rows": (
        (150, 6),
        """rows = Compress <axis=0> (x, keep)  h = Gemm <transB=1> (rows, w, b)  n = LayerNormalization (h, b, b)
        e = Erf (n)  both = Concat <axis=1> (e, rows)  p = Softmax (both)  mean = ReduceMean <axes=[0]> (p)
        y = Sub (p, mean)""",
        {"w": weights(5, 6), "b": weights(5)},
        1,
    ),
    "an axis that the padding would reach": (
        (150, 6),
        "rows = Compress <axis=0> (x, keep)  h = MatMul (rows, w)  p = Softmax <axis=0> (h)  y = CumSum (p, zero)",
        {"w": weights(6, 4), "zero": 0},
        0,
    ),
    "integers that padding would divide by": (
        (150, 6),
        """rows = Compress <axis=0> (x, keep)  h = MatMul (rows, w)  big = Mul (h, h)  up = Ceil (big)
        whole = Cast <to=7> (up)  y = Div (hundred, whole)""",
        {"w": weights(6, 2), "hundred": 100},
        0,
    ),
    "a batch of images": (
        (70, 2, 6, 6),
        """found = NonZero (keep)  at = Squeeze (found, first)  crops = Gather (x, at)
        c = Conv <pads=[1,1,1,1]> (crops, w)
        n = BatchNormalization (c, b, b, b, v)  r = HardSwish (n)  p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r)
        flat = Flatten (p)  y = Gemm (flat, m)""",
        {"first": [0], "w": weights(3, 2, 3, 3), "b": weights(3), "v": np.ones(3, "f"), "m": weights(27, 2)},
        0,
    ),
    "a signal": (
        (1, 4, 62),
        """s = Compress <axis=2> (x, keep)  c = Conv <pads=[2,2]> (s, w, b)  shape = Shape (c)
        zeros = ConstantOfShape (shape)  z = Add (c, zeros)  l = Log (z)  g = Sigmoid (z)  skip = Mul (g, s)
        up = ConvTranspose <strides=[4], pads=[2,1]> (skip, w, b)  r = LeakyRelu (up)
        d = Conv <dilations=[3], pads=[1,11], strides=[2]> (r, w, b)  same = Conv <auto_pad="SAME_UPPER"> (d, w)
        sum = Add (same, d)  y = Tanh (sum)""",
        {"w": weights(4, 4, 5), "b": weights(4)},
        1,
    ),
    "a signal with no stride": (
        (1, 4, 62),
        """s = Compress <axis=2> (x, keep)  c = Conv <pads=[2,3]> (s, w, b)  d = Conv <pads=[1,2]> (c, w)
        skip = Add (d, s)  up = ConvTranspose <strides=[3], pads=[2,1]> (skip, w, b)  r = LeakyRelu (up)
        y = Conv <pads=[0,4]> (r, w, b)""",
        {"w": weights(4, 4, 5), "b": weights(4)},
        1,
    ),
    "a signal in residual blocks": (
        (1, 32, 62),
        """s = Compress <axis=2> (x, keep)  c = Conv <pads=[2,2]> (s, w, b)  r = LeakyRelu (c)
        d = Conv <dilations=[2], pads=[4,4]> (r, w, b)  sum = Add (c, d)  e = Conv <pads=[2,2]> (sum, w, b)
        both = Add (sum, e)  a = Relu (both)  y = ConvTranspose <strides=[2], pads=[1,1]> (a, up, b)""",
        {"w": weights(32, 32, 5), "up": weights(32, 32, 4), "b": weights(32)},
        1,
    ),
    "indices from shapes": (
        (150, 6),
        """rows = Compress <axis=0> (x, keep)  shape = Shape (rows)  n = Gather (shape, zero)
        up = Range (zero, n, one)  last = Sub (n, one)  down = Sub (last, up)  y = Gather (rows, down)""",
        {"zero": 0, "one": 1},
        0,
    ),
    "boxes": (
        (150, 6),
        """rows = Compress <axis=0> (x, keep)  boxes, scores = Split <axis=1> (rows, parts)
        b = Unsqueeze (boxes, first)
        t = Transpose (scores)  s = Unsqueeze (t, first)  kept = NonMaxSuppression (b, s, most, overlap)
        at = Gather <axis=1> (kept, two)  best = Gather (rows, at)  sums = ReduceMax <axes=[1], keepdims=0> (best)
        k = Shape (sums)  top, order = TopK (sums, k)  rounded = Floor (top)  y, i, j, n = Unique (rounded)""",
        {"parts": [4, 2], "first": [0], "most": [40], "overlap": np.float32([0.3]), "two": 2},
        1,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_every_size_matches_onnx_runtime_and_compiling_stops(name, compilations):
    (shape, text, constants, least), rng = GRAPHS[name], np.random.default_rng(0)
    total = max(shape)

    def feeds_of(count):
        return {"x": rng.standard_normal(shape, np.float32), "keep": rng.permutation(total) < count}

    model = model_of(parsed(text), feeds_of(0), ["y"], **constants)
    sd, session = sdjax.load(model), session_of(model)
    warming = [least, 1, 40, total] + [48, 56] * ("signal" in name)
    new = rng.integers(2, total, 2 if "integers" in name else 12).tolist()  # those fall back to their exact sizes
    for number, count in enumerate(warming + new + new[-1:]):
        compilations.clear()
        feeds = feeds_of(count)
        np.testing.assert_allclose(sd.output(feeds)["y"], session.run(None, feeds)[0], 1e-4, 2e-5, strict=True)
        assert number < len(warming) or "integers" in name or not compilations, count


def masked(**options):
    sd = sdjax.SameDiff(**options)
    x = sd.placeholder("x", (90, 3))
    return sd, sd.boolean_mask(x, x[:, 0] > 0), sd.var("w", weights(3, 2))


def rows_of(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((90, 3), np.float32)
    x[:, 0] = np.abs(x[:, 0]) * np.where(np.arange(90) < count, 1, -1)
    return x


def test_results_are_the_callers_own_and_do_not_depend_on_earlier_calls():
    sd, rows, w = masked()
    y, x = sd.nn.gelu(rows @ w), rows_of(70)
    first = sd.output({"x": x}, [y, rows])
    expected = {name: result.copy() for name, result in first.items()}
    for result in first.values():
        result[...] = 0
    for count in (0, 5, 90):
        assert y.eval({"x": rows_of(count)}).shape == (count, 2)
    np.testing.assert_equal(sd.output({"x": x}, [y, rows]), expected)


def test_work_on_shapes_is_repeated_when_a_fed_size_changes_in_place():
    sd, rows, _ = masked()
    size = np.array([-1, 3])
    y = sd.reshape(sd.ones_like(rows), sd.placeholder("size", (2,), "int64")) * sd.size(rows).astype("float32")
    for count, columns in ((4, 3), (4, 3), (4, 2), (6, 2), (4, 2)):
        size[1] = columns
        found = y.eval({"x": rows_of(count), "size": size})
        np.testing.assert_array_equal(found, np.full((3 * count // columns, columns), 3 * count, "f"), strict=True)
        found[...] = 0


def test_errors_are_about_the_real_sizes():
    sd, rows, w = masked()
    picked, added = sd.gather(rows @ w, sd.constant(np.array([6]))), rows @ w + sd.placeholder("b", (None, 2))
    assert picked.eval({"x": rows_of(7)}).shape == (1, 2)
    with pytest.raises(OutOfRangeError, match="index 6 for an axis of size 6"):
        picked.eval({"x": rows_of(6)})
    with pytest.raises(ShapeError, match="6 != 64"):
        added.eval({"x": rows_of(6), "b": np.ones((64, 2))})


def test_a_branch_and_a_loop_on_varying_sizes(compilations):
    sd, rows, w = masked()
    y = sd.if_cond(sd.size(rows) > 0, lambda: (rows @ w).max(0), lambda: w[0])
    _, left = sd.while_loop(
        [y.sum(), rows], lambda _, r: sd.size(r) > 9, lambda s, r: (s, r[r[:, 1] < r[:, 1].max()]), varying=True
    )
    for number, count in enumerate([0, 9, 5, 12, 2, 0]):
        compilations.clear()
        x = rows_of(count, number)
        found = sd.output({"x": x}, [y, left])
        expected = (x[:count] @ w.value).max(0) if count else w.value[0]
        np.testing.assert_allclose(found[y.name], expected, 1e-5, 1e-6)
        np.testing.assert_array_equal(found[left.name], x[np.sort(np.argsort(x[:count, 1])[:3])])
        assert number < 2 or not compilations


def test_draws_are_those_of_the_exact_shape(compilations):
    nodes = parsed("rows = Compress <axis=0> (x, keep)  y = RandomNormalLike (rows)")
    feeds = [{"x": np.ones((9, 3), "f"), "keep": np.arange(9) < count} for count in (4, 7)]
    sd, exact = (sdjax.load(model_of(nodes, feeds[0], ["y"])) for _ in range(2))
    for number, each in enumerate(feeds):
        compilations.clear()
        found = sd.output(each)["y"]
        assert not (number and compilations)
        np.testing.assert_allclose(found, exact.output(each, check_finite=True)["y"], 1e-6, strict=True)


def test_gradients_and_training_see_no_padding():
    sd, rows, w = masked()
    loss = ((rows @ w + 1) ** 2).mean().rename("loss")
    sd.set_loss_variables(loss)
    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.5))
    x, start = rows_of(11), w.value
    gradient = x[:11].T @ (x[:11] @ start + 1) / 11
    np.testing.assert_allclose(loss.eval({"x": x}), ((x[:11] @ start + 1) ** 2).mean(), 1e-5)
    np.testing.assert_allclose(sd.calculate_gradients({"x": x}, "w")["w"], gradient, 1e-5)
    sd.fit([{"x": x}], 1)
    np.testing.assert_allclose(loss.eval({"x": x}), ((x[:11] @ (start - gradient / 2) + 1) ** 2).mean(), 1e-5)


def test_what_follows_a_scatter_into_a_fixed_shape_is_one_program(compilations):
    sd, rows, w = masked()
    x = sd["x"]
    y = sd.math.erf(sd.scatter_update(x, sd.argwhere(x[:, 0] > 0)[:, 0], rows * 2) @ w).sum(0)
    compilations.clear()
    for count in (3, 0, 50):
        y.eval({"x": rows_of(count)})
    assert len(compilations) == 2


def test_buckets_waste_little():
    lengths = np.arange(129, 5000)
    rooms = np.array([bucket(int(length)) for length in lengths])
    assert ((lengths <= rooms) & (rooms < 1.25 * lengths)).all()
    assert len(set(rooms)) <= 21
