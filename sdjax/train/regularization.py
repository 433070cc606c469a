"""Penalties on the weights: what each adds to a gradient or an update, and the score that it reports."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from sdjax.train.hyperparameters import Described, flag, working_dtype
from sdjax.train.schedules import Scheduled, scheduled, value_of


@dataclass(frozen=True)
class Regularization(Described):
    """Base of the regularisers. The coefficient is a number, one of our schedules or one of optax's.

    Attributes:
        before_updater: Whether `term` is added to the gradient. If not, it is added to the updater's step, which is
            subtracted from the weight.
    """

    coefficient: Scheduled
    before_updater: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._check("coefficient", scheduled, "finite")

    def term(self, w: Any, learning_rate: Any = 1.0, iteration: Any = 0, epoch: Any = None) -> jax.Array:
        """What is added for the weight `w`, in its dtype."""
        c, wide = self._operands(w, iteration, epoch)
        return self._term(c, wide, learning_rate).astype(jnp.result_type(w))

    def score(self, w: Any, iteration: Any = 0, epoch: Any = None) -> jax.Array:
        """The penalty that is reported beside the losses, in float32 or wider."""
        c, wide = self._operands(w, iteration, epoch)
        return c * self._penalty(wide)

    def _operands(self, w: Any, iteration: Any, epoch: Any) -> tuple[jax.Array, jax.Array]:
        dtype = working_dtype(jnp.result_type(w))
        return jnp.asarray(value_of(self.coefficient, iteration, epoch), dtype), jnp.asarray(w, dtype)

    def _term(self, c: jax.Array, w: jax.Array, learning_rate: Any) -> jax.Array:
        return c * w

    def _penalty(self, w: jax.Array) -> jax.Array:
        return jnp.sum(w * w) / 2


@dataclass(frozen=True)
class L1Regularization(Regularization):
    """Adds c * sign(w) to the gradient, and scores c * sum(abs(w))."""

    def _term(self, c: jax.Array, w: jax.Array, learning_rate: Any) -> jax.Array:
        return c * jnp.sign(w)

    def _penalty(self, w: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(w))


@dataclass(frozen=True)
class L2Regularization(Regularization):
    """Adds c * w to the gradient, and scores c * sum(w * w) / 2."""


@dataclass(frozen=True)
class WeightDecay(Regularization):
    """Takes c * w from the weight, past the updater, and scores c * sum(w * w) / 2.

    Args:
        apply_learning_rate: Multiply the decay by the learning rate, as AdamW does.
    """

    apply_learning_rate: bool = True
    before_updater: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("apply_learning_rate", flag)

    def _term(self, c: jax.Array, w: jax.Array, learning_rate: Any) -> jax.Array:
        return (c * jnp.asarray(learning_rate, w.dtype) if self.apply_learning_rate else c) * w
