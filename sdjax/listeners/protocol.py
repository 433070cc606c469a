"""The callbacks that a listener may override."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import auto
from typing import Any, Protocol

from sdjax.ir.dtypes import HostArray
from sdjax.ir.enums import Choice
from sdjax.listeners.records import Loss, LossCurve


class Operation(Choice):
    """What a graph is running for."""

    TRAINING = auto()
    TRAINING_VALIDATION = auto()
    INFERENCE = auto()
    EVALUATION = auto()

    @property
    def is_training_phase(self) -> bool:
        return self in (Operation.TRAINING, Operation.TRAINING_VALIDATION)


class ListenerResponse(Choice):
    """What `epoch_end` and `validation_done` may return. None means CONTINUE."""

    CONTINUE = auto()
    STOP = auto()


@dataclass(frozen=True, slots=True)
class At:
    """Where a run stands. Both counts start at 0 and go on across epochs and calls of `fit`.

    A validation pass counts its own iterations from 0.
    """

    epoch: int
    iteration: int
    operation: Operation


class Model(Protocol):
    """The graph as listeners see it. What they get is the user's own `SameDiff`."""

    def __getitem__(self, name: str, /) -> Any: ...

    def output(self, feeds: Any = None, outputs: Any = None) -> dict[str, HostArray]: ...


class Listener:
    """Override the callbacks that you need; each does nothing by default. Times are in milliseconds.

    A `batch` is a dict by placeholder name. A callback may read or set the graph's weights, and run it.
    """

    def is_active(self, operation: Operation) -> bool:
        """Whether to be called during this operation. By default, only during training."""
        return operation is Operation.TRAINING

    def operation_start(self, sd: Model, operation: Operation) -> None:
        """Before `fit`, and before each validation pass."""

    def operation_end(self, sd: Model, operation: Operation) -> None:
        """After `fit` and after each validation pass, also when it ends in an exception."""

    def epoch_start(self, sd: Model, at: At) -> None:
        """Before an epoch's first batch."""

    def epoch_end(self, sd: Model, at: At, loss_curve: LossCurve, millis: float) -> ListenerResponse | None:
        """After an epoch's last batch. STOP ends training, with no validation for this epoch."""
        return None

    def validation_done(self, sd: Model, at: At, millis: float) -> ListenerResponse | None:
        """After a validation pass, on the listeners that are active in training. STOP ends training."""
        return None

    def iteration_start(self, sd: Model, at: At, batch: Mapping[str, Any], etl_millis: float) -> None:
        """Before a batch, with the time spent waiting for it."""

    def iteration_done(self, sd: Model, at: At, batch: Mapping[str, Any], loss: Loss) -> None:
        """After a batch: the graph has the new weights, and `loss` is from before the update."""


BaseListener = Listener  # Java's name for the class whose callbacks do nothing
