"""RNN, GRU and LSTM. The weights' shapes tell `hidden_size`."""

from collections.abc import Sequence
from typing import Any

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

# Our name for each activation, and how many of alpha and beta it takes.
_ACTIVATIONS = {
    "relu": ("relu", 0),
    "tanh": ("tanh", 0),
    "sigmoid": ("sigmoid", 0),
    "softsign": ("softsign", 0),
    "softplus": ("softplus", 0),
    "leakyrelu": ("leaky_relu", 1),
    "thresholdedrelu": ("threshold_relu", 1),
    "elu": ("elu", 1),
    "affine": ("affine", 2),
    "scaledtanh": ("scaled_tanh", 2),
    "hardsigmoid": ("hard_sigmoid", 2),
}


def activation_options(names: Sequence[str | bytes], alphas: Sequence[float], betas: Sequence[float]) -> dict[str, Any]:
    """The activations, each of which takes the next alpha and beta if it has a use for them."""
    texts = [name.decode() if isinstance(name, bytes) else name for name in names]
    if unknown := [text for text in texts if text.lower() not in _ACTIVATIONS]:
        raise UnsupportedError(f"with the activation {unknown[0]!r}")
    known, next_alpha, next_beta = [_ACTIVATIONS[text.lower()] for text in texts], iter(alphas), iter(betas)
    options = {
        "activations": [kind for kind, _ in known],
        "alphas": [next(next_alpha, None) if count > 0 else None for _, count in known],
        "betas": [next(next_beta, None) if count > 1 else None for _, count in known],
    }
    return options if names else {}


@rule("RNN", 7)
def rnn(
    b: NodeBuilder,
    *inputs: Value | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Sequence[Value]:
    options = activation_options(activations, activation_alpha, activation_beta)
    return b.several("rnn_sequence", *inputs, direction=direction, batch_first=bool(layout), clip=clip, **options)


@rule("GRU", 7)
def gru(
    b: NodeBuilder,
    *inputs: Value | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Sequence[Value]:
    options = activation_options(activations, activation_alpha, activation_beta) | {
        "reset_after": bool(linear_before_reset)
    }
    return b.several("gru_sequence", *inputs, direction=direction, batch_first=bool(layout), clip=clip, **options)


@rule("LSTM", 7)
def lstm(
    b: NodeBuilder,
    *inputs: Value | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Sequence[Value]:
    options = activation_options(activations, activation_alpha, activation_beta) | {"coupled": bool(input_forget)}
    return b.several("lstm_sequence", *inputs, direction=direction, batch_first=bool(layout), clip=clip, **options)
