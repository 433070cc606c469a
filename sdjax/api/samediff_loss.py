"""`SameDiffLoss`: a loss that is defined as a graph, and called on NumPy arrays."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sdjax.api.activation import Activation
from sdjax.api.samediff import SameDiff
from sdjax.api.variable import SDVariable
from sdjax.ir.dtypes import FLOAT64, HostArray, as_array, convert, is_float
from sdjax.ir.errors import ArgumentError, DTypeError, ShapeError


class _Built(NamedTuple):
    key: tuple[Any, ...]
    pre_output: SDVariable
    labels: SDVariable
    scores: SDVariable


class SameDiffLoss(ABC):
    """A loss function of your own. Subclass it and write `define_loss`; the gradient follows.

    The `compute_*` methods share their arguments:
        labels: With the examples along axis 0. They are converted to the dtype of `pre_output`.
        pre_output: The model's output before its activation, with the examples along axis 0.
        activation: None, the name of an `Activation`, or any object with `as_samediff(sd, x)`.
        mask: Factors for the scores and the gradient, lined up with their leading axes: [batch] or [batch, 1] has
            one for each example. Where it is 0 the result is 0, whatever the data holds.
        average: Divide the score by the number of examples, masked or not. The gradient is never divided.
    """

    __built: _Built | None = None  # on the class, so that a subclass need not call `__init__`

    @abstractmethod
    def define_loss(self, sd: SameDiff, layer_input: SDVariable, labels: SDVariable) -> SDVariable:
        """The score of each example, along axis 0, from the activated output `layer_input`.

        The graph is kept until the activation, the dtype or the shape of an example changes, so it does not follow
        later changes to the attributes that this reads.
        """

    def compute_score_array(self, labels: Any, pre_output: Any, activation: Any = None, mask: Any = None) -> HostArray:
        """The masked scores, in the shape that `define_loss` gives them."""
        built, feeds = self.__prepare(labels, pre_output, activation)
        scores, batch = built.scores.eval(feeds), len(feeds[built.pre_output.name])
        if scores.shape[:1] != (batch,):
            raise ShapeError(f"define_loss must give a score for each of {batch} examples, not shape {scores.shape}.")
        return _masked(scores, mask, "scores")

    def compute_score(
        self, labels: Any, pre_output: Any, activation: Any = None, mask: Any = None, average: bool = False
    ) -> float:
        """The sum of the masked scores, or with `average` that sum for each example."""
        scores = self.compute_score_array(labels, pre_output, activation, mask)
        return float(scores.astype(FLOAT64).sum()) / (max(len(scores), 1) if average else 1)

    def compute_gradient(self, labels: Any, pre_output: Any, activation: Any = None, mask: Any = None) -> HostArray:
        """The masked gradient of the summed scores with respect to `pre_output`."""
        built, feeds = self.__prepare(labels, pre_output, activation)
        (gradient,) = built.scores.sd.calculate_gradients(feeds, [built.pre_output]).values()
        return _masked(gradient, mask, "gradient")

    def compute_gradient_and_score(
        self, labels: Any, pre_output: Any, activation: Any = None, mask: Any = None, average: bool = False
    ) -> tuple[float, HostArray]:
        """`(score, gradient)`: despite the name, the score comes first, as in Java."""
        score = self.compute_score(labels, pre_output, activation, mask, average)
        return score, self.compute_gradient(labels, pre_output, activation, mask)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave the graph behind, and build their own."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, _Built)}

    def __prepare(self, labels: Any, pre_output: Any, activation: Any) -> tuple[_Built, dict[str, HostArray]]:
        pre_output = _floats("pre_output", pre_output)
        labels = _floats("labels", labels, like=pre_output)
        if pre_output.ndim == 0 or labels.shape[:1] != pre_output.shape[:1]:
            raise ShapeError(
                f"labels {labels.shape} and pre_output {pre_output.shape} need the same number of examples on axis 0."
            )
        key = (activation, pre_output.dtype, pre_output.shape[1:], labels.shape[1:])
        if (built := self.__built) is None or built.key != key:
            sd = SameDiff()
            x = sd.placeholder("pre_output", (None, *pre_output.shape[1:]), pre_output.dtype)
            y = sd.placeholder("labels", (None, *labels.shape[1:]), labels.dtype)
            scores = _checked(self.define_loss(sd, _activated(sd, x, activation), y))
            sd.set_loss_variables(scores)  # in place of any that `sd.loss` marked on the way
            built = self.__built = _Built(key, x, y, scores)
        return built, {built.pre_output.name: pre_output, built.labels.name: labels}


def _checked(scores: Any) -> SDVariable:
    if not isinstance(scores, SDVariable):
        raise ArgumentError(f"define_loss must return an SDVariable, not a {type(scores).__name__}.")
    if scores.ndim == 0:
        raise ShapeError(
            "define_loss must give a score for each example, not a scalar. "
            "Reduce with axis=, and give the ops of sd.loss loss_reduce='none'."
        )
    return scores


def _activated(sd: SameDiff, x: SDVariable, activation: Any) -> SDVariable:
    if activation is None:
        return x
    if isinstance(activation, str) and not hasattr(activation, "as_samediff"):
        activation = Activation(activation)
    if not hasattr(activation, "as_samediff"):
        raise ArgumentError(f"activation must be None, a name or have as_samediff(sd, x), but is {activation!r}.")
    return activation.as_samediff(sd, x)


def _floats(name: str, data: Any, like: HostArray | None = None) -> HostArray:
    try:
        array = as_array(data)
        return convert(array, like.dtype if like is not None else array.dtype if is_float(array.dtype) else FLOAT64)
    except DTypeError as error:
        raise DTypeError(f"{name} {error}.") from None


def _masked(array: HostArray, mask: Any, noun: str) -> HostArray:
    if mask is None:
        return array
    mask = _floats("mask", mask, like=array)
    shape = (*mask.shape, *[1] * array.ndim)
    fitting = (*array.shape, *[1] * mask.ndim)
    if mask.shape[:1] != array.shape[:1] or any(a not in (1, b) for a, b in zip(shape, fitting, strict=True)):
        raise ShapeError(f"the mask {mask.shape} does not fit the leading axes of the {noun} {array.shape}.")
    mask = mask.reshape(shape[: array.ndim])
    return np.where(mask == 0, np.zeros((), array.dtype), array) * mask
