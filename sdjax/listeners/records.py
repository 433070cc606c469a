"""What training reports: the losses of a step, of each epoch, and of a whole call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import OutOfRangeError, UnknownNameError, listing


def _position(names: Sequence[str], loss: Any) -> int:
    name = getattr(loss, "name", loss)
    if name not in names:
        raise UnknownNameError(f"{name!r} is none of the losses, which are {listing(names)}.")
    return names.index(name)


class Loss:
    """The losses of one batch, each summed over its elements. Reading one waits for the device."""

    __slots__ = ("_values", "loss_names")

    def __init__(self, loss_names: Sequence[str], losses: Any) -> None:
        self.loss_names = tuple(loss_names)
        self._values = losses

    @property
    def losses(self) -> list[float]:
        return np.asarray(self._values).tolist()

    @property
    def total_loss(self) -> float:
        return sum(self.losses)

    def get_loss(self, name: Any) -> float:
        """One loss, by its name or its variable."""
        return self.losses[_position(self.loss_names, name)]

    def __repr__(self) -> str:
        return f"Loss({dict(zip(self.loss_names, self.losses, strict=True))})"


@dataclass(frozen=True, eq=False)
class LossCurve:
    """Each loss's plain mean over the batches of each epoch of one `fit`; batch sizes do not weigh in."""

    loss_names: tuple[str, ...]
    loss_values: HostArray  # (epochs, losses)

    @property
    def total_losses(self) -> list[float]:
        return self.loss_values.sum(axis=1).tolist()

    def mean_loss(self, name: Any = None, epoch: int = -1) -> float:
        """One loss, or by default their total, in an epoch of this call. -1 is the last."""
        if not -len(self.loss_values) <= epoch < len(self.loss_values):
            raise OutOfRangeError(f"there is no epoch {epoch} among the {len(self.loss_values)} recorded.")
        row = self.loss_values[epoch]
        return float(row.sum() if name is None else row[_position(self.loss_names, name)])

    def last_mean_loss(self, name: Any = None) -> float:
        return self.mean_loss(name)

    def last_mean_delta(self, name: Any = None) -> float:
        """The last epoch's mean, less the one before."""
        return self.mean_loss(name, -1) - self.mean_loss(name, -2)


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """What one call of `fit` did."""

    loss_curve: LossCurve
    validation_loss_curve: LossCurve
    training_time_millis: float
    validation_times_millis: list[float] = field(default_factory=list)

    @property
    def losses(self) -> list[float]:
        """The mean total loss of each epoch."""
        return self.loss_curve.total_losses

    @property
    def validation_losses(self) -> list[float]:
        """The mean total loss of each validation pass."""
        return self.validation_loss_curve.total_losses

    @property
    def training_epochs(self) -> int:
        return len(self.losses)

    @property
    def validation_epochs(self) -> int:
        return len(self.validation_losses)

    def __repr__(self) -> str:
        last = {"loss": self.losses, "validation loss": self.validation_losses}
        figures = "".join(f", last {name} {values[-1]:.6g}" for name, values in last.items() if values)
        return f"<History: {self.training_epochs} epochs{figures}>"
