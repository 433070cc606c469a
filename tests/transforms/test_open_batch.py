"""`load(shapes=)`: the opened model against the fixed one, run on each row."""

import io

import numpy as np
import optax
import pytest

import sdjax
from sdjax.api.cli import main

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f4")


def fixed(build, shape):
    sd = sdjax.SameDiff()
    build(sd, sd.placeholder("x", shape), shape[0]).rename("y")
    return sd


def heads(sd, x, n):
    q = sd.permute(sd.reshape(sd.permute(x, (1, 0, 2)), (4, n * 2, 3)), (1, 0, 2))
    bias = np.tile(normal(2, 4, 4), (n, 1, 1))
    mixed = sd.nn.softmax(sd.mmul(q, q, transpose_y=True) + bias) @ q
    flat = sd.reshape(sd.permute(mixed, (1, 0, 2)), (4 * n, 6)) @ sd.var("w", normal(6, 5))
    return sd.permute(sd.reshape(flat, (4, n, 5)), (1, 0, 2))


def token(sd, x, n):
    joined = sd.concat(sd.var("token", np.tile(normal(1, 1, 6), (n, 1, 1))), x, axis=1)
    return sd.slice(joined, (0, 0, 0), (n, 2, 6)) + sd.broadcast_to(x.mean(1, keepdims=True), (n, 2, 6))


def windows(sd, x, n):
    parts = sd.reshape(x, (n * 2, 2, 6))
    return sd.reshape(sd.tile(sd.nn.softmax(parts, 1), (1, 2, 1)), (n, -1))


def recurrence(sd, x, n):
    w = sd.var("w", normal(6, 6))
    _, steps = sd.scan(
        lambda h, row: ((new := sd.math.tanh(h @ w + row)), new),
        sd.constant(np.zeros((n, 6), "f4")),
        sd.permute(x, (1, 0, 2)),
    )
    return sd.strided_slice(steps, (3, 0), (4, n), shrink_axis_mask=1)


def own_rows(sd, x, n):
    indices = np.stack(np.meshgrid(np.arange(n), [3, 1], indexing="ij"), -1)
    return sd.gather_nd(x, indices) + sd.gather(sd.reshape(x, (-1,)), 24 * np.arange(n).reshape(n, 1, 1) + 5)


def shape_arithmetic(sd, x, n):
    return sd.reshape(x, [sd.size_at(x, 0) * 2, -1]).reshape(n, 24) / sd.size(x)


def squeezed(sd, x, n):
    vector = sd.squeeze(x.mean(1, keepdims=True))
    return sd.expand_dims(sd.nn.softmax(vector @ sd.var("w", normal(6, 3)) + normal(3)), 0)


def transposed_by_reshape(sd, x, n):
    return sd.reshape(sd.cumsum(sd.reshape(x, (4, 1, 6)), 0), (1, 4, 6))


def batch_restored_late(sd, x, n):
    return sd.expand_dims(sd.nn.softmax(sd.reshape(x, (4, 6))), 0)


def among_other_units(sd, x, n):
    return sd.reshape(sd.reshape(x, (24,)), (1, 1, 24))


def fused_lstm(sd, x, n):
    weights = {"weights": normal(6, 8), "r_weights": normal(2, 8)}
    return sd.permute(sd.rnn.lstm_layer(sd.permute(x, (1, 0, 2)), **weights)[0], (1, 0, 2))


def without_a_rule(sd, x, n):
    return sd.math.trace(x[:, :, :4])


def own_filters(sd, x, n):
    return sd.cnn.conv1d(x, sd.reshape(x * 2, (2, 6, 2)), data_format="NWC")


def branching(sd, x, n):
    start = sd.constant(normal(1, 4, 6))
    return sd.if_cond(x.mean((1, 2)).reshape(()) > 0, lambda: x * 2, lambda: start + 1)


def assert_row_by_row(data, feeds, axes=None, rows=None):
    """The feeds have the new batch along `axes`, by default 0. It returns the opened model."""
    axes = {name: (axes or {}).get(name, 0) for name in feeds}
    old = sdjax.load(data)
    shapes = {k: [None if a == axes[k] else n for a, n in enumerate(old[k].shape)] for k in feeds}
    opened, name = sdjax.load(data, shapes=shapes), old.outputs[0]
    first = next(iter(feeds))
    batch, found = old[first].shape[axes[first]], opened.output(feeds, name)[name]
    count = feeds[first].shape[axes[first]]
    for row in range(count):
        one = {k: x.take([row] * batch, axes[k]) for k, x in feeds.items()}
        expected = old.output(one, name)[name]
        np.testing.assert_allclose(found[row], expected[0], rtol=1e-4, atol=2e-5, strict=True)
    assert len(found) == count and opened.outputs == old.outputs
    return opened


EITHER = [heads, token, windows, recurrence, own_rows, shape_arithmetic, fused_lstm]
ONLY_ONE = [
    squeezed,
    transposed_by_reshape,
    batch_restored_late,
    among_other_units,
    without_a_rule,
    own_filters,
    branching,
]
CASES = [(build, 1) for build in (*EITHER, *ONLY_ONE)]
CASES += [pytest.param(build, 2, marks=pytest.mark.sample(2)) for build in EITHER]


@pytest.mark.parametrize(("build", "batch"), CASES)
def test_an_opened_model_equals_the_fixed_one_row_by_row(build, batch):
    opened = assert_row_by_row(fixed(build, (batch, 4, 6)).as_flat_buffers(), {"x": normal(3, 4, 6)})
    assert opened["x"].shape == (None, 4, 6)


def test_other_axes_may_be_open_already():
    def build(sd, x, n):
        parts = sd.reshape(sd.reshape(x, (-1, 6)) @ normal(6, 6), (1, -1, 2, 3))
        return sd.reshape(sd.nn.softmax(parts, 1), [1, sd.size_at(x, 1), 6])

    assert_row_by_row(fixed(build, (1, None, 6)).as_flat_buffers(), {"x": normal(3, 5, 6)})


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "mix",
    [
        lambda sd, x: sd.mean(x, 0, name="mixer"),
        lambda sd, x: sd.max(sd.reshape(x, (x.shape[0], 2, 3)), name="mixer"),
        lambda sd, x: sd.nn.softmax(x, 0, name="mixer"),
        lambda sd, x: sd.mmul(x, x, transpose_y=True, name="mixer"),
        lambda sd, x: sd.mmul(sd.permute(x), x, name="mixer"),
        lambda sd, x: sd.concat(x, x * 2, axis=0, name="mixer"),
    ],
)
def test_an_op_that_mixes_rows_is_refused_by_name(mix, batch):
    data = fixed(lambda sd, x, n: mix(sd, x + 1) * 2, (batch, 6)).as_flat_buffers()
    with pytest.raises(sdjax.UnsupportedError, match=r"cannot open axis 0 of 'x': \w+ 'mixer'"):
        sdjax.load(data, shapes={"x": (None, 6)})


def test_a_constant_that_differs_between_rows_is_refused():
    data = fixed(lambda sd, x, n: x + sd.constant("table", normal(2, 6)), (2, 6)).as_flat_buffers()
    with pytest.raises(sdjax.UnsupportedError, match="add 'y' reads 'table'"):
        sdjax.load(data, shapes={"x": (None, 6)})


def test_each_row_draws_its_own_noise():
    data = fixed(lambda sd, x, n: x + sd.random.normal(0.0, 1.0, "float32", (1, 6)), (1, 6)).as_flat_buffers()
    found = sdjax.load(data, shapes={"x": (None, 6)}).output({"x": np.zeros((3, 6), "f4")})["y"]
    assert np.unique(found).size == 18


def test_bad_shapes_and_other_sizes():
    data = fixed(token, (1, 4, 6)).as_flat_buffers()
    for shapes, error in [({"X": (None, 4, 6)}, KeyError), ({"x": (None, 4)}, sdjax.ShapeError), ([1], TypeError)]:
        with pytest.raises(error):
            sdjax.load(data, shapes=shapes)
    assert sdjax.load(data, shapes={"x": (5, 4, 6)})["y"].shape == (5, 2, 6)


def assert_trains_saves_and_exports(sd, feeds):
    import onnxruntime

    name = sd.outputs[0]
    before = sd.output(feeds, name)[name]
    (sd[name] ** 2).mean().mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.adam(1e-4))
    sd.fit(feeds, 2)
    after = sd.output(feeds, name)[name]
    assert (after**2).mean() < (before**2).mean()
    np.testing.assert_allclose(sdjax.load(sd.as_flat_buffers()).output(feeds, name)[name], after, atol=1e-6)
    sd.save(file := io.BytesIO(), format="onnx", outputs=[name])
    session = onnxruntime.InferenceSession(file.getvalue())
    assert not isinstance(session.get_outputs()[0].shape[0], int)
    np.testing.assert_allclose(session.run(None, feeds)[0], after, atol=1e-4)


def test_the_command_opens_an_onnx_file_which_then_trains(tmp_path):
    fixed(token, (1, 4, 6)).save(source := tmp_path / "fixed.onnx")
    assert main(["convert", str(source), str(target := tmp_path / "open.onnx"), "--input-shape", "x=-1,4,6"]) == 0
    assert sdjax.load(target)["x"].shape == (None, 4, 6)
    feeds = {"x": normal(3, 4, 6)}
    assert_trains_saves_and_exports(assert_row_by_row(source, feeds), feeds)


def torch_case(kind, batch):
    import torch
    from torch import nn

    from tests.importers.pytorch import modules

    class Wrapper(nn.Module):
        def __init__(self, inner, call):
            super().__init__()
            self.inner, self.call = inner, call

        def forward(self, *inputs):
            return self.call(self.inner, *inputs)

    def swin():
        models = pytest.importorskip("torchvision.models")
        return models.SwinTransformer([1, 1], 8, [2], [2], [4, 4], stochastic_depth_prob=0.0, num_classes=3)

    make, call, example = {
        "resnet": (modules.resnet, lambda m, x: m(x), modules.images),
        "vit": (modules.vit, lambda m, x: m(x).logits, modules.images),
        "bert": (modules.bert, lambda m, x, mask: m(x, mask).logits, modules.tokens),
        "lstm": (lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True), lambda m, x: m(x)[0][:, -1], None),
        "encoder": (lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), lambda m, x: m(x), None),
        "swin": (swin, lambda m, x: m(x), lambda n: {"x": torch.randn(n, 3, 8, 8)}),
    }[kind]
    example = example or (lambda n: {"x": torch.randn(n, 4, 6)})
    torch.manual_seed(0)
    return Wrapper(make(), call).eval(), example(batch), {k: x.numpy() for k, x in example(3).items()}


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "batch"), [(True, 1), (False, 1), (True, 2), (False, 2)])
@pytest.mark.parametrize("kind", ["resnet", "vit", "bert", "lstm", "encoder", "swin"])
def test_pytorch_exports(kind, dynamo, batch, tmp_path):
    import torch

    module, example, feeds = torch_case(kind, batch)
    path = tmp_path / "model.onnx"
    torch.onnx.export(module, tuple(example.values()), path, input_names=list(feeds), dynamo=dynamo, verbose=False)
    opened = assert_row_by_row(path, feeds)
    expected = module(*map(torch.tensor, feeds.values())).detach()
    np.testing.assert_allclose(next(iter(opened.output(feeds).values())), expected, atol=2e-5)
    assert not any(node.op == "scan" for node in opened._graph.nodes)
    if batch == 1:
        assert_trains_saves_and_exports(opened, feeds)
