"""Printing the loss as training goes."""

import time
from collections.abc import Mapping
from typing import Any

from sdjax.ir.errors import count
from sdjax.listeners.protocol import At, Listener, Model, Operation
from sdjax.listeners.records import Loss, LossCurve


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

    def operation_start(self, sd: Model, operation: Operation) -> None:
        self._since, self._batches = time.perf_counter(), 0

    def iteration_done(self, sd: Model, at: At, batch: Mapping[str, Any], loss: Loss) -> None:
        self._batches += 1
        if at.iteration == 0 or at.iteration % self.frequency:
            return
        line = f"epoch {at.epoch}, iteration {at.iteration}: loss {loss.total_loss:.6g}"
        now = time.perf_counter()
        if self.report_iter_performance:
            line += f" ({self._batches / (now - self._since):.1f} batches/s)"
        self._since, self._batches = now, 0
        print(line)

    def epoch_end(self, sd: Model, at: At, loss_curve: LossCurve, millis: float) -> None:
        if self.report_epochs:
            print(f"epoch {at.epoch} done in {millis:.0f} ms: mean loss {loss_curve.last_mean_loss():.6g}")
