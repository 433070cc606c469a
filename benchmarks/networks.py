"""The networks that are trained, each with sdjax's API, in plain JAX and in PyTorch, from the same weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sdjax
from benchmarks import models
from benchmarks.by_hand import minilm
from benchmarks.timing import require

CLASSES, UNITS = 10, 128


@dataclasses.dataclass(frozen=True)
class Network:
    label: str
    steps: int  # in one timed call
    weights: Callable  # () -> arrays by name
    features: Callable  # (seed) -> one batch's arrays by name
    in_sdjax: Callable  # (weights, features, **options) -> the graph and its logits
    in_jax: Callable  # (weights, *features) -> logits
    in_torch: Callable  # (weights) -> the parameters, and a function from features to logits
    rate: float = 1e-3

    def batches(self):
        """Each is a tuple of features, and labels."""
        rng, made = np.random.default_rng(0), [tuple(self.features(seed).values()) for seed in range(self.steps)]
        return [(features, rng.integers(0, CLASSES, len(features[0]), np.int32)) for features in made]

    def build(self, **options):
        """A graph that is ready for `fit(self.batches())`. The options are those of `SameDiff`."""
        features = self.features(0)
        sd, logits = self.in_sdjax(self.weights(), features, **options)
        sd.set_loss_variables(
            sd.loss.sparse_softmax_cross_entropy(logits, sd.placeholder("y", (None,), "int32")).mean()
        )
        sd.training_config = sdjax.TrainingConfig(optax.adam(self.rate), features=list(features), labels=["y"])
        return sd


def seeded(shapes):
    """A weight `w<name>` of each shape, and its bias `b<name>`."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"w{name}"] = np.float32(rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5)
        weights[f"b{name}"] = np.zeros(shape[-1], np.float32)
    return weights


def noise(*shape):
    return lambda seed: {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def from_scratch(layers):
    def in_sdjax(weights, features, **options):
        sd = sdjax.SameDiff(seed=0, **options)
        x = sd.placeholder("x", (None, *features["x"].shape[1:]))
        return sd, layers(sd, {name: sd.var(name, array) for name, array in weights.items()}, x)

    return in_sdjax


def dense(w, x, name):
    return x @ w[f"w{name}"] + w[f"b{name}"]


def torch_layer(weights, name):
    """A linear or convolutional layer of PyTorch's, with these weights."""
    import torch

    w = torch.tensor(weights[f"w{name}"])
    layer = torch.nn.Linear(*w.shape) if w.ndim == 2 else torch.nn.Conv2d(*w.shape[2:], w.shape[:2])
    w = w.T if w.ndim == 2 else w.permute(3, 2, 0, 1)
    layer.load_state_dict({"weight": w, "bias": torch.tensor(weights[f"b{name}"])})
    return layer


def perceptron(relu, w, x):
    for layer in range(len(w) // 2):
        x = dense(w, relu(x) if layer else x, layer)
    return x


def mlp_in_torch(weights):
    from torch import nn

    layers = [each for name in range(len(weights) // 2) for each in (torch_layer(weights, name), nn.ReLU())]
    module = nn.Sequential(*layers[:-1])
    return module.parameters(), module


def mlp(sizes, batch, steps):
    return Network(
        f"MLP {'-'.join(map(str, sizes))}, batch {batch}",
        steps,
        lambda: seeded(dict(enumerate(itertools.pairwise(sizes)))),
        noise(batch, sizes[0]),
        from_scratch(lambda sd, w, x: perceptron(sd.nn.relu, w, x)),
        functools.partial(perceptron, jax.nn.relu),
        mlp_in_torch,
    )


def lenet_in_sdjax(sd, w, x):
    for layer in (0, 1):
        x = sd.cnn.max_pooling2d(sd.nn.relu(sd.cnn.conv2d(x, w[f"w{layer}"], w[f"b{layer}"])), 2, stride=2)
    return dense(w, sd.nn.relu(dense(w, x.reshape(-1, 800), 2)), 3)


def lenet_in_jax(w, x):
    x = x.transpose(0, 2, 3, 1)
    for layer in (0, 1):
        x = jax.lax.conv_general_dilated(x, w[f"w{layer}"], (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x + w[f"b{layer}"])
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return dense(w, jax.nn.relu(dense(w, x.transpose(0, 3, 1, 2).reshape(-1, 800), 2)), 3)


def lenet_in_torch(weights):
    from torch import nn

    a, b, c, d = (torch_layer(weights, name) for name in range(4))
    module = nn.Sequential(a, nn.ReLU(), nn.MaxPool2d(2), b, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), c, nn.ReLU(), d)
    return module.parameters(), module


def lstm_weights():
    weights = seeded({"x": (64, 4 * UNITS), "h": (UNITS, 4 * UNITS), "y": (UNITS, CLASSES)})
    del weights["bh"]
    return weights


def lstm_in_sdjax(sd, w, x):
    weights = {"weights": w["wx"], "r_weights": w["wh"], "bias": w["bx"]}
    (h,) = sd.rnn.lstm_layer(x, **weights, data_format="nts", ret_full_sequence=False, ret_last_h=True)
    return dense(w, h, "y")


def lstm_in_jax(w, x):
    def cell(state, projected):
        i, f, g, o = jnp.split(projected + state[0] @ w["wh"], 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(x), UNITS))
    (h, _), _ = jax.lax.scan(cell, (zeros, zeros), dense(w, x.swapaxes(0, 1), "x"))
    return dense(w, h, "y")


def lstm_in_torch(weights):
    import torch

    lstm, head = torch.nn.LSTM(64, UNITS, batch_first=True), torch_layer(weights, "y")
    given = {"weight_ih": weights["wx"].T, "weight_hh": weights["wh"].T, "bias_ih": weights["bx"]}
    lstm.load_state_dict({f"{k}_l0": torch.tensor(v) for k, v in (given | {"bias_hh": 0 * weights["bx"]}).items()})
    lstm.bias_hh_l0.requires_grad = False  # the others have one bias
    return [*lstm.parameters(), *head.parameters()], lambda x: head(lstm(x)[1][0][0])


def minilm_weights():
    return minilm.read_weights(models.path_of("minilm")) | seeded({"y": (384, CLASSES)})


def minilm_in_sdjax(weights, features, **options):
    sd = sdjax.load(models.path_of("minilm"), **options)
    return sd, dense({name: sd.var(name, weights[name]) for name in ("wy", "by")}, sd["last_hidden_state"][:, 0], "y")


def minilm_in_torch(weights):
    require("transformers")
    import torch

    bert, head = bert_module().eval(), torch_layer(weights, "y")  # without dropout, like the exported file
    turned = {name: weights[name].T if name.startswith("encoder") else weights[name] for name in bert.state_dict()}
    bert.load_state_dict({name: torch.tensor(array) for name, array in turned.items()})
    return [*bert.parameters(), *head.parameters()], lambda *features: head(bert(*features)[0][:, 0])


def bert_module():
    """MiniLM's architecture in PyTorch."""
    import transformers

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)


NETWORKS = {
    "mlp-small": mlp((64, 32, CLASSES), 32, 200),
    "mlp-large": mlp((784, 512, 256, CLASSES), 128, 40),
    "lenet": Network(
        "LeNet, batch 64",
        8,
        lambda: seeded({0: (5, 5, 1, 20), 1: (5, 5, 20, 50), 2: (800, 500), 3: (500, CLASSES)}),
        noise(64, 1, 28, 28),
        from_scratch(lenet_in_sdjax),
        lenet_in_jax,
        lenet_in_torch,
    ),
    "lstm": Network(
        f"LSTM of {UNITS} units, 64 steps of 64, batch 32",
        10,
        lstm_weights,
        noise(32, 64, 64),
        from_scratch(lstm_in_sdjax),
        lstm_in_jax,
        lstm_in_torch,
    ),
    "minilm": Network(
        "MiniLM, all weights, 16x32",
        3,
        minilm_weights,
        functools.partial(models.sentences, 16, 32),
        minilm_in_sdjax,
        lambda w, *features: dense(w, minilm.apply(w, *features)[:, 0], "y"),
        minilm_in_torch,
        rate=2e-5,
    ),
}
