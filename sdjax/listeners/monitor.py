"""Scoring each epoch, for the listeners that look for the best."""

from collections.abc import Callable
from typing import Any

from sdjax.evaluation import EvaluationRecord
from sdjax.ir.errors import ArgumentError, GraphError
from sdjax.listeners.evaluations import BaseEvaluationListener, ListenerEvaluations
from sdjax.listeners.losses import Loss, LossAccumulator, LossCurve
from sdjax.listeners.protocol import At, Batch, ListenerResponse, Model, Operation

Monitor = str | Callable[[Any], float] | None

_LOSSES = {"loss": "loss", "validation_loss": "validation_loss", "val_loss": "validation_loss"}


class MonitoringListener(BaseEvaluationListener):
    """Calls `_scored` whenever the monitored score has a new value. `EarlyStoppingListener` explains the arguments."""

    def __init__(self, monitor: Monitor, evaluation: Any, mode: str | None) -> None:
        self._wanted = ListenerEvaluations(validation=evaluation)
        if evaluation is not None and (len(self._wanted.validation) != 1 or not isinstance(monitor, str)):
            raise ArgumentError(
                'evaluation= takes one, and its metric: ("accuracy", evaluation={"probs": Evaluation()}).'
            )
        if evaluation is None and not (monitor is None or callable(monitor) or monitor in _LOSSES):
            raise ArgumentError(f'monitor is "loss", "validation_loss", or a metric with evaluation=, not {monitor!r}.')
        self._monitor = _LOSSES.get(monitor, monitor) if isinstance(monitor, str) else monitor
        self._follows_config = mode is None and evaluation is None
        if mode is None and not callable(monitor):
            mode = "min" if evaluation is None or self._wanted.validation[0].evaluation.minimizes(monitor) else "max"
        if mode not in ("min", "max"):
            raise ArgumentError(f'mode must be "min" or "max", not {mode!r}.')
        self.mode, self._sign = mode, 1 if mode == "min" else -1
        self._validation_losses = LossAccumulator()

    def _scored(self, sd: Model, at: At, score: float) -> ListenerResponse | None:
        raise NotImplementedError

    def evaluations(self) -> ListenerEvaluations:
        return self._wanted

    def fit_planned(self, sd: Model, epochs: int, batches: int | None) -> None:
        self._validation_losses = LossAccumulator()
        if self._follows_config:  # a loss that training maximises is best when it is highest
            self.mode, self._sign = ("min", 1) if sd.training_config.minimize else ("max", -1)
        if isinstance(self._monitor, str) and self._monitor != "loss" and not sd._validates():
            raise GraphError(f"watching {self._monitor!r} needs fit(..., validation=...).")

    def iteration_done(self, sd: Model, at: At, batch: Batch, loss: Loss) -> None:
        if at.operation is Operation.TRAINING_VALIDATION:
            self._validation_losses.add(loss)

    def epoch_end_evaluations(
        self, sd: Model, at: At, loss_curve: LossCurve, millis: float, evaluations: EvaluationRecord
    ) -> ListenerResponse | None:
        if callable(self._monitor):
            return self._scored(sd, at, float(self._monitor(sd)))
        if self._monitor == "loss" or not sd._validates():
            return self._scored(sd, at, loss_curve.last_mean_loss())
        return None

    def validation_done_evaluations(
        self, sd: Model, at: At, millis: float, evaluations: EvaluationRecord
    ) -> ListenerResponse | None:
        totals, self._validation_losses = self._validation_losses, LossAccumulator()
        if self._wanted.validation:
            return self._scored(sd, at, float(evaluations.get_value(self._monitor)))
        if self._monitor in (None, "validation_loss"):
            return self._scored(sd, at, sum(totals.means().values()))
        return None
