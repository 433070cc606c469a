"""`import_torch` against PyTorch itself."""

import contextlib
import copy
import dataclasses
import io
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import optax
import pytest

import sdjax

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def modules(torch):
    from tests.importers.pytorch import modules

    return modules


def numpy(tensors):
    return {name: x.detach().numpy().copy() for name, x in tensors.items()}


def call(module, feeds):
    result = module(*feeds.values()) if len(feeds) == 1 else module(**feeds)
    return getattr(result, "logits", result)


def assert_same_state(found, module, tolerance=0.0):
    expected = numpy(module.state_dict())
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 0, tolerance, err_msg=name, strict=True)


def assert_trains_alike(torch, sd, module, feeds, prepare=lambda module: None):
    """The outputs and gradients in eval mode, then five steps of SGD, then the way back."""
    (output,), arrays = sd.outputs, dict(zip(sd.inputs, numpy(feeds).values(), strict=True))
    fresh, expected = copy.deepcopy(module), call(module.eval(), feeds)
    np.testing.assert_allclose(sd.output(arrays)[output], expected.detach(), atol=2e-5)
    target = torch.randn_like(expected)
    ((sd[output] - target.numpy()) ** 2).mean().mark_as_loss()
    ((expected - target) ** 2).mean().backward()
    gradients = numpy({name: x.grad for name, x in module.named_parameters() if x.grad is not None})
    for name, found in sd.calculate_gradients(arrays, list(gradients)).items():
        np.testing.assert_allclose(found, gradients[name], atol=2e-5, err_msg=name)

    sd.training_config = sdjax.TrainingConfig(optax.sgd(0.05))
    sd.fit(arrays, 5)
    prepare(module.train())
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        ((call(module, feeds) - target) ** 2).mean().backward()
        optimizer.step()
    assert_same_state(sd.state_dict(), module, 3e-5)
    fresh.load_state_dict({name: torch.tensor(array) for name, array in sd.state_dict().items()}, strict=True)
    expected = call(fresh.eval(), feeds).detach()
    np.testing.assert_allclose(sd.output(arrays, output)[output], expected, atol=2e-5)
    return arrays, expected


@pytest.mark.parametrize(("kind", "training", "batch"), [("resnet", True, 2), ("vit", False, 1), ("bert", False, 2)])
def test_a_model_trains_as_in_pytorch_and_goes_back(torch, modules, kind, training, batch, tmp_path):
    import onnxruntime
    from safetensors.torch import load_file

    module, example = getattr(modules, kind)().train(training), modules.tokens if kind == "bert" else modules.images
    before = numpy(module.state_dict())
    if kind == "resnet":
        sd = sdjax.import_torch(module, tuple(example(batch).values()))
    else:
        sd = sdjax.import_torch(module, kwargs=example(batch))
        assert (sd.inputs, sd.outputs) == (list(example(1)), ["logits"])
    assert all(each.training == training for each in module.modules())
    assert_same_state(before, module)
    trainable = {name for name, x in module.named_parameters() if x.requires_grad}
    assert {each.name for each in sd.weights() if each.trainable} == trainable

    arrays, expected = assert_trains_alike(torch, sd, module, example(3))
    session = onnxruntime.InferenceSession(sd.as_flat_buffers(format="onnx"))
    np.testing.assert_allclose(session.run(None, arrays)[0], expected, atol=2e-5)
    sd.save(tmp_path / "model.sdjax")
    sd.save_weights(tmp_path / "weights.safetensors")
    module.load_state_dict(load_file(tmp_path / "weights.safetensors"), strict=True)
    assert_same_state((loaded := sdjax.load(tmp_path / "model.sdjax")).state_dict(), module)
    module.load_state_dict({name: torch.tensor(array) for name, array in before.items()})
    loaded.load_weights(module.state_dict())
    assert_same_state(loaded.state_dict(), module)


@pytest.mark.parametrize("kind", ["resnet", "vit", "bert"])
def test_tensorflow_serves_a_tuned_model(torch, modules, kind, tmp_path):
    """TensorFlow has an environment of its own, which `make test-tensorflow` sets up."""
    python = Path(os.environ.get("SDJAX_TENSORFLOW_PYTHON", ".venv-tensorflow/bin/python"))
    if not python.exists():
        pytest.skip(f"there is no {python}")
    module, example = getattr(modules, kind)(), modules.tokens if kind == "bert" else modules.images
    feeds = example(3)
    args, kwargs = (tuple(feeds.values()), None) if kind == "resnet" else ((), feeds)
    sd = sdjax.import_torch(module, args, kwargs=kwargs)
    (output,) = sd.outputs
    arrays, expected = assert_trains_alike(torch, sd, module, feeds)
    sd.save(tmp_path / "m.sdjax")
    np.savez(tmp_path / "data.npz", expected=expected, **arrays)
    run = subprocess.run([python, "-c", SERVING, tmp_path, output], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:]


SERVING = """
import sys, numpy as np, sdjax, tensorflow as tf

folder, output = sys.argv[1:]
feeds = dict(np.load(f"{folder}/data.npz"))
expected = feeds.pop("expected")
sdjax.load(f"{folder}/m.sdjax").save(f"{folder}/served", format="savedmodel", outputs=[output])
model = tf.saved_model.load(f"{folder}/served")
for rows in (1, 3):
    found = model.signatures["serving_default"](**{name: tf.constant(x[:rows]) for name, x in feeds.items()})
    np.testing.assert_allclose(found[output], expected[:rows], atol=2e-5)
"""


def test_an_instance_norm_keeps_running_statistics(torch):
    nn = torch.nn
    norm = nn.InstanceNorm2d(3, momentum=0.3, affine=True, track_running_stats=True)
    module = nn.Sequential(nn.Conv2d(2, 3, 1), norm, nn.InstanceNorm2d(3, track_running_stats=True), nn.Conv2d(3, 2, 1))
    sd = sdjax.import_torch(module, torch.randn(2, 2, 4, 4))
    arrays, expected = assert_trains_alike(torch, sd, module, {"x": torch.randn(3, 2, 4, 4)})
    np.testing.assert_allclose(
        sdjax.load(sd.as_flat_buffers(format="onnx")).output(arrays)["output"], expected, atol=2e-5
    )


def test_branches_on_the_mode_stopped_gradients_and_a_layer_held_in_eval_mode(torch, modules):
    module = modules.Quirks()
    module.held.eval()
    sd = sdjax.import_torch(module, torch.randn(2, 4))
    assert module.training and not module.held.training
    assert sum(op.op == "by_mode" for op in sd._graph.nodes) == 2
    arrays, expected = assert_trains_alike(torch, sd, module, {"x": torch.randn(5, 4)}, lambda each: each.held.eval())
    for format in ("native", "onnx"):
        found = sdjax.load(sd.as_flat_buffers(format=format)).output(arrays, "output")
        np.testing.assert_allclose(found["output"], expected, atol=2e-5)


@pytest.mark.parametrize("form", ["module", "training program", "eval program"])
def test_dropout_is_active_only_in_training(torch, modules, form):
    module, x = modules.Noisy(form == "module").train(form == "training program"), torch.rand(64, 4, 3, 3) + 1
    source = module if form == "module" else torch.export.export(module, (x,))
    before = str(source)
    with pytest.warns(match="stay off in fit") if form == "eval program" else contextlib.nullcontext([]) as said:
        sd = sdjax.import_torch(source, (x,))
    assert any("rate of the attention" in str(each.message) for each in said) == (form == "eval program")
    assert str(source) == before
    expected = numpy(module.eval()(x))
    for name, found in sd.output({"x": x.numpy()}).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5, err_msg=name)
    trained = sd.output({"x": x.numpy()}, training=True)
    assert trained["residual"].min() >= 1
    rates = {"plain": 0.25, "channels": 0.5} | ({"path": 0.5} if form == "module" else {})
    for name, rate in rates.items():
        kept = trained[name] != 0
        assert abs(kept.mean() - (1 - rate)) < (0.2 if name == "path" else 0.1)
        np.testing.assert_allclose(trained[name][kept], x.numpy()[kept] / (1 - rate), 1e-6)
    assert np.allclose(trained["attended"], expected["attended"], atol=1e-3) == (form == "eval program")
    np.testing.assert_allclose(trained["normed"], module.train()(x)["normed"].detach(), atol=1e-4)


def test_adapters_are_merged_and_names_survive_edits(torch, tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)), torch.randn(3, 5, 4)
    sd = sdjax.import_torch(module, (x,))
    feeds = {sd.inputs[0]: x.numpy()}
    assert sd.add_lora("0.*", rank=2) == ["0.weight"]
    sd["0.weight/lora_b"].value = np.ones(sd["0.weight/lora_b"].shape)
    sd["2.bias"].rename("shift")
    module.load_state_dict({name: torch.tensor(array) for name, array in sd.state_dict().items()})
    np.testing.assert_allclose(sd.output(feeds)["output"], module(x).detach(), atol=1e-5)
    sd.save_weights(file := io.BytesIO())
    sd.load_weights(file.getvalue())
    np.testing.assert_allclose(sd.output(feeds)["output"], module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "doubles", [lambda n: n > 4, lambda n: n % 2 == 0, lambda n: n == 1], ids=["many", "even", "one"]
)
def test_a_batch_that_the_code_branches_on_stays_fixed(torch, modules, doubles):
    sd = sdjax.import_torch(modules.Calling(lambda _, x: x * 2 if doubles(x.shape[0]) else x), (torch.randn(3, 4),))
    assert sd["x"].shape == (3, 4)


def test_a_batch_of_one_that_is_broadcast_stays_fixed(torch, modules):
    module, x = modules.Calling(lambda own, x: x * own.layer.weight), torch.randn(1, 4)
    sd = sdjax.import_torch(module, (x,))
    assert sd["x"].shape == (1, 4)
    np.testing.assert_allclose(sd(x.numpy()), module(x).detach(), atol=1e-6)


def test_the_deviation_of_equal_values_has_a_gradient(torch, modules):
    module = modules.Calling(lambda _, x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.5))
    x = torch.randn(3, 4) * torch.tensor([[1], [0], [1]])
    torch.nn.init.zeros_(module.layer.bias)
    assert_trains_alike(torch, sdjax.import_torch(module, (x,)), module, {"x": x})


def test_what_would_train_differently_is_refused(torch, modules, tmp_path):
    x = (torch.randn(3, 4),)
    for function, words in [
        (lambda _, x: modules.Reversal.apply(x), "backward pass of its own"),
        (lambda module, x: x + module.seen.add_(1), "changes 'seen'"),
        (lambda module, x: (x, x) if module.training else x, "returns the same in both"),
        (lambda _, x: x if x.sum() > 0 else -x, "PyTorch cannot export"),
    ]:
        with pytest.raises(sdjax.UnsupportedError, match=words):
            sdjax.import_torch(modules.Calling(function), x)
    with pytest.raises(sdjax.UnsupportedError, match="also draws in eval mode"):
        sdjax.import_torch(torch.export.export(modules.Noisy(True), (torch.rand(2, 4, 3, 3),)))
    with pytest.raises(sdjax.ArgumentError, match="example inputs"):
        sdjax.import_torch(torch.nn.ReLU())
    torch.export.save(torch.export.export(torch.nn.Linear(4, 2), x), tmp_path / "m.pt2")
    torch.save(torch.nn.Linear(4, 2).state_dict(), tmp_path / "m.pt")
    for name, words in {"m.pt2": r"import_torch\(torch.export.load", "m.pt": r"import_torch\(module"}.items():
        with pytest.raises(sdjax.UnsupportedError, match=words):
            sdjax.load(tmp_path / name)
    assert list(sdjax.import_torch(torch.export.load(tmp_path / "m.pt2")).state_dict()) == ["weight", "bias"]


def test_every_way_to_stop_a_gradient_and_a_cumulative_batch_norm(torch, modules):
    def forward(module, h):
        with torch.inference_mode():
            inferred = h.sin()
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            projected = module.layer(h)
        with torch.no_grad():
            taught = module.teacher(h)
        edited = h.cos().detach()
        edited[:, 0] = 0
        edited /= 2
        if module.training and torch.rand([]) < 0.0:
            h = h * 3
        module.width, module.last = h.shape[1], h  # caches
        corners = module.clip(module.corners + 0 * h)
        stopped = inferred.clone() + projected + taught + edited + h.data + torch.tensor(h)
        return module.norm(h) + stopped * h + corners

    nn = torch.nn
    parts = {"norm": nn.BatchNorm1d(4, momentum=None), "teacher": nn.BatchNorm1d(4), "clip": nn.ReLU6(True)}
    module = modules.Calling(forward, corners=nn.Parameter(torch.tensor([0.0, 6, 1, -1])), width=0, last=None, **parts)
    sd = sdjax.import_torch(module, torch.randn(1, 4))
    assert (module.norm.momentum, module.width, module.last) == (None, 0, None)
    assert_trains_alike(torch, sd, module, {"x": torch.randn(6, 4)})


def test_masked_attention_from_an_example_of_one_row(torch, modules):
    def forward(module, h):
        padding = (torch.arange(3) > 1).expand(h.shape[0], 3)
        return module.encoder(h, mask=torch.ones(3, 3, dtype=torch.bool).triu(1), src_key_padding_mask=padding)

    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    module = modules.Calling(forward, encoder=torch.nn.TransformerEncoder(layer, 1))
    sd = sdjax.import_torch(module, torch.randn(1, 3, 4))
    assert_trains_alike(torch, sd, module, {"x": torch.randn(5, 3, 4)})


def test_a_time_first_lstm_takes_other_lengths_and_batches(torch, modules):
    def forward(module, h):
        steps = module.lstm(h)[0]
        return steps.sum(0) / steps.shape[0]

    module = modules.Calling(forward, lstm=torch.nn.LSTM(4, 2))
    sd = sdjax.import_torch(module, torch.randn(3, 2, 4))
    assert_trains_alike(torch, sd, module, {"x": torch.randn(5, 3, 4)})


def test_a_plain_rnn_drops_between_its_layers(torch, modules):
    rnn, x = torch.nn.RNN(4, 2, 2, batch_first=True, dropout=0.5, bidirectional=True), torch.randn(8, 2, 4)
    module = modules.Calling(lambda module, h: module.rnn(h)[1], rnn=rnn)
    sd, expected = sdjax.import_torch(module, x), module.eval()(x).detach()
    np.testing.assert_allclose(sd(x.numpy()), expected, atol=1e-5)
    trained = sd.output({"x": x.numpy()}, training=True)["output"]
    np.testing.assert_allclose(trained[:2], expected[:2], atol=1e-5)
    assert not np.allclose(trained[2:], expected[2:], atol=1e-2)


def test_a_dataclass_result_and_bfloat16_weights(torch, modules):
    result = dataclasses.make_dataclass("Result", ["scores", "absent"])
    module, other = (modules.Calling(lambda _, h: result(h.relu(), None)).bfloat16() for _ in range(2))
    sd = sdjax.import_torch(module, torch.randn(2, 4).bfloat16())
    assert sd.outputs == ["scores"]
    sd.load_weights(other.state_dict(keep_vars=True))
    module.load_state_dict({name: torch.tensor(array) for name, array in sd.state_dict().items()})
    assert torch.equal(module.layer.weight, other.layer.weight)


def test_what_a_trace_would_drop_is_refused(torch, modules):
    def averaging(module, h):
        module.mean = module.mean * 0.9 + h.detach().mean(0)
        return h - module.mean

    def annealing(module, h):
        module.heat *= 0.99
        return h / module.heat

    def calling(function):
        return modules.Calling(function, mean=torch.zeros(4), heat=1.0)

    merging, hooked, tied = modules.Merging(4, 4), torch.nn.Linear(4, 4), modules.Quirks()
    hooked.weight.register_hook(torch.triu)
    tied.last.weight = torch.nn.Parameter(tied.first.weight.T)
    weights = merging.weight.detach().clone()
    for module, words in [
        (calling(averaging), "changes 'mean'"),
        (annealed := calling(annealing), "changes 'heat'"),
        (calling(lambda module, h: h + module.seen.data.add_(1)), "changes 'seen'"),
        (calling(lambda _, h: setattr(h, "data", h.sign()) or h), "assigns to a tensor's .data"),
        (calling(lambda _, h: (h.data.clamp_(-1, 1), h * 2)[1]), "shares memory"),
        (calling(lambda _, h: torch.no_grad()(h.clamp_)(-1, 1) * 2), "under no_grad"),
        (calling(lambda _, h: h * random.random()), "random generator"),
        (calling(lambda _, h: (h.register_hook(torch.neg), h)[1]), "a tensor's hook"),
        (hooked, "a hook on 'weight'"),
        (merging, "changes its weights"),
        (tied, "different views"),
        (torch.nn.LazyLinear(2), "lazy layer"),
    ]:
        with pytest.raises(sdjax.UnsupportedError, match=words):
            sdjax.import_torch(module, torch.randn(3, 4))
    assert annealed.heat == 1.0 and merging.training and torch.equal(merging.weight, weights)
