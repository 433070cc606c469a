"""`Activation`: an activation function as a value, for code that is told which one to use."""

from __future__ import annotations

from enum import auto
from typing import TYPE_CHECKING, Any

from sdjax.ir.enums import Choice
from sdjax.ops import OPS

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff
    from sdjax.api.variable import SDVariable


class Activation(Choice):
    """Java's activation functions, each with its default parameters. `Activation("relu")` reads a name."""

    CUBE = auto()
    ELU = auto()
    GELU = auto()  # x * sigmoid(1.702 x)
    HARDSIGMOID = auto()  # slope 0.2
    HARDTANH = auto()
    IDENTITY = auto()
    LEAKYRELU = auto()  # slope 0.01
    MISH = auto()
    RATIONALTANH = auto()
    RECTIFIEDTANH = auto()
    RELU = auto()
    RELU6 = auto()
    RRELU = auto()  # random slopes from 1/8 to 1/3 in training, and their mean otherwise
    SELU = auto()
    SIGMOID = auto()
    SOFTMAX = auto()  # along the last axis
    SOFTPLUS = auto()
    SOFTSIGN = auto()
    SWISH = auto()
    TANH = auto()
    THRESHOLDEDRELU = auto()  # x above 1, and 0 elsewhere

    def as_samediff(self, sd: SameDiff, x: Any, name: str | None = None) -> SDVariable:
        """Add this activation of the operand `x` to the graph `sd`."""
        attributes = {"cutoff": 1.0} if self is Activation.THRESHOLDEDRELU else {}
        return sd._build(OPS[_OTHER_NAMES.get(self, self.value)], (x,), attributes, name)


_OTHER_NAMES = {
    Activation.HARDSIGMOID: "hard_sigmoid",
    Activation.HARDTANH: "hard_tanh",
    Activation.LEAKYRELU: "leaky_relu",
    Activation.RATIONALTANH: "rational_tanh",
    Activation.RECTIFIEDTANH: "rectified_tanh",
    Activation.RRELU: "randomized_relu",
    Activation.THRESHOLDEDRELU: "thresholded_relu",
}
