"""Printing the loss as training goes."""

import time
from collections.abc import Mapping
from typing import Any

from sdjax.ir.errors import count
from sdjax.listeners.protocol import At, Listener, Model, Operation
from sdjax.listeners.records import Loss, LossCurve

_QUICK, _LAG = 1000, 5  # batches a second, and for how many such batches a line may be held back


class ScoreListener(Listener):
    """Prints the total loss every `frequency` iterations, and waits for the device only then.

    Args:
        report_epochs: Also print each epoch's mean loss and time.
        report_iter_performance: Add the rate of batches since the last report.
    """

    def __init__(self, frequency: int = 10, report_epochs: bool = True, report_iter_performance: bool = True) -> None:
        self.frequency = count(frequency, "frequency")
        self.report_epochs = report_epochs
        self.report_iter_performance = report_iter_performance
        self._since, self._batches = time.perf_counter(), 0
        self._rate = 0.0
        self._held: tuple[At, Loss] | None = None  # what is yet to be printed

    def operation_start(self, sd: Model, operation: Operation) -> None:
        self._since, self._batches, self._rate = time.perf_counter(), 0, 0.0

    def operation_end(self, sd: Model, operation: Operation) -> None:
        self._print()

    def iteration_done(self, sd: Model, at: At, batch: Mapping[str, Any], loss: Loss) -> None:
        self._alone(sd, at, batch, loss)
        self._print()

    def _alone(self, sd: Model, at: At, batch: Mapping[str, Any], loss: Loss) -> None:
        """`iteration_done` where no other listener hears it. Among quick steps, a wait costs as much as several."""
        if due := at.iteration and not at.iteration % self.frequency:
            self._print()
            self._held = at, loss
        self._batches += 1
        if self._rate < _QUICK if due else self._held and at.iteration - self._held[0].iteration >= _LAG:
            self._print()

    def _print(self) -> None:
        if self._held:
            (at, loss), self._held = self._held, None
            line, now = f"epoch {at.epoch}, iteration {at.iteration}: loss {loss.total_loss:.6g}", time.perf_counter()
            self._rate, self._since, self._batches = self._batches / (now - self._since), now, 0
            print(f"{line} ({self._rate:.1f} batches/s)" if self.report_iter_performance else line)

    def epoch_end(self, sd: Model, at: At, loss_curve: LossCurve, millis: float) -> None:
        self._print()
        if self.report_epochs:
            print(f"epoch {at.epoch} done in {millis:.0f} ms: mean loss {loss_curve.last_mean_loss():.6g}")
