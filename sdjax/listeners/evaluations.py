"""Filling evaluations from the batches of a run, with no pass of their own."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sdjax.evaluation import EvaluationRecord
from sdjax.evaluation.rows import is_mask
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, FeedError, GraphError, listing
from sdjax.listeners.history import History
from sdjax.listeners.losses import Loss, LossAccumulator, LossCurve, curve_of
from sdjax.listeners.protocol import At, Batch, Listener, ListenerResponse, ListenerVariables, Model, Operation


@dataclass(frozen=True)
class EvaluationRequest:
    """One evaluation of one variable, against a label by position or by name. None is the only label."""

    variable: str
    label: int | str | None
    evaluation: Any


def read_evaluations(given: Any, label: Any = None) -> tuple[EvaluationRequest, ...]:
    """What a dict asks for, whose keys are variables or (variable, label), and whose values are evaluations."""
    if not isinstance(given, Mapping):
        if given is None or (
            isinstance(given, list | tuple) and all(isinstance(each, EvaluationRequest) for each in given)
        ):
            return tuple(given or ())
        raise ArgumentError(f'evaluations go in a dict by variable, such as {{"probs": Evaluation()}}, not {given!r}.')
    found = []
    for key, evaluations in given.items():
        variable, own = (getattr(part, "name", part) for part in (key if isinstance(key, tuple) else (key, label))[:2])
        if not isinstance(variable, str) or not isinstance(own, int | str | None):
            raise ArgumentError(f"{key!r} is neither a variable nor (variable, the position or name of its label).")
        for each in evaluations if isinstance(evaluations, list | tuple) else [evaluations]:
            if isinstance(each, type) or not hasattr(each, "eval"):
                raise ArgumentError(f"{each!r} is no evaluation: pass an instance, such as evaluation.Evaluation().")
            found.append(EvaluationRequest(variable, own, each))
    return tuple(found)


def fill(requested: EvaluationRequest, sd: Model, batch: Any, predictions: HostArray) -> None:
    """Evaluate one batch, with its sample weights and the label's mask if it has those."""
    label, config = requested.label, sd.training_config
    labels, masks = getattr(batch, "labels", ()), getattr(batch, "label_masks", ())
    if isinstance(label, str) and config is not None and label in config.labels:
        label = config.labels.index(label)
    if isinstance(label, str):
        found, mask = batch.get(label), None
    elif label is None and len(labels) > 1:
        raise FeedError(
            f"the batch has {len(labels)} labels: say which is {requested.variable!r}'s, with the key "
            f"({requested.variable!r}, position)."
        )
    else:
        found, mask = (each[label or 0] if 0 <= (label or 0) < len(each) else None for each in (labels, masks))
    if found is None:
        raise FeedError(
            f"the batch has no label{'' if label is None else f' {label!r}'} for {requested.variable!r}. Give batches "
            f"of (features, labels), or name one of the batch's {listing(batch)} in the key (variable, label)."
        )
    evaluation, weights = requested.evaluation, getattr(batch, "weights", None)
    if weights is None:
        evaluation.eval(found, predictions, mask)
    elif "weights" in inspect.signature(evaluation.eval).parameters:
        evaluation.eval(found, predictions, mask, weights=weights)
    elif is_mask(np.asarray(weights)):
        evaluation.eval(found, predictions, weights)
    else:
        raise FeedError(
            f"the batch has sample weights, but {type(evaluation).__name__}.eval takes no weights=. Give batches "
            "without them, or subclass BaseEvaluation."
        )


def fresh(requested: Sequence[EvaluationRequest]) -> list[EvaluationRequest]:
    return [replace(each, evaluation=each.evaluation.new_instance()) for each in requested]


def record_of(filled: Iterable[EvaluationRequest]) -> EvaluationRecord:
    by_variable: dict[str, list[Any]] = {}
    for each in filled:
        by_variable.setdefault(each.variable, []).append(each.evaluation)
    return EvaluationRecord(by_variable)


class ListenerEvaluations:
    """What a `BaseEvaluationListener` evaluates in training and in validation, as `SameDiff.evaluate` takes it."""

    def __init__(self, train: Any = None, validation: Any = None) -> None:
        self.train, self.validation = read_evaluations(train), read_evaluations(validation)


class BaseEvaluationListener(Listener):
    """Fills fresh evaluations in each epoch, from the training pass itself and from validation.

    Override `evaluations`, and the hooks whose names end in `_evaluations`.
    """

    def evaluations(self) -> ListenerEvaluations:
        return ListenerEvaluations()

    def other_required_variables(self, sd: Model) -> ListenerVariables:
        """More tensors, for `activation_available_evaluations`."""
        return ListenerVariables()

    def epoch_start_evaluations(self, sd: Model, at: At) -> None:
        """As `epoch_start`."""

    def epoch_end_evaluations(
        self, sd: Model, at: At, loss_curve: LossCurve, millis: float, evaluations: EvaluationRecord
    ) -> ListenerResponse | None:
        """As `epoch_end`, with the evaluations of the training pass."""
        return None

    def validation_done_evaluations(
        self, sd: Model, at: At, millis: float, evaluations: EvaluationRecord
    ) -> ListenerResponse | None:
        """As `validation_done`, with the evaluations of the validation pass."""
        return None

    def activation_available_evaluations(
        self, sd: Model, at: At, batch: Batch, op: Any, name: str, activation: HostArray
    ) -> None:
        """As `activation_available`."""

    def is_active(self, operation: Operation) -> bool:
        return operation.is_training_phase

    def required_variables(self, sd: Model) -> ListenerVariables:
        wanted = self.evaluations()
        train, validation = ([each.variable for each in part] for part in (wanted.train, wanted.validation))
        return ListenerVariables(training=train, validation=validation).merge(self.other_required_variables(sd))

    def epoch_start(self, sd: Model, at: At) -> None:
        wanted = self.evaluations()
        self._filling = {
            Operation.TRAINING: fresh(wanted.train),
            Operation.TRAINING_VALIDATION: fresh(wanted.validation),
        }
        self.epoch_start_evaluations(sd, at)

    def activation_available(self, sd: Model, at: At, batch: Batch, op: Any, name: str, activation: HostArray) -> None:
        # Outside an epoch, as in calculate_gradients, there is nothing to fill.
        for each in getattr(self, "_filling", {}).get(at.operation, ()):
            if each.variable == name:
                fill(each, sd, batch, activation)
        self.activation_available_evaluations(sd, at, batch, op, name, activation)

    def epoch_end(self, sd: Model, at: At, loss_curve: LossCurve, millis: float) -> ListenerResponse | None:
        return self.epoch_end_evaluations(sd, at, loss_curve, millis, record_of(self._filling.pop(Operation.TRAINING)))

    def validation_done(self, sd: Model, at: At, millis: float) -> ListenerResponse | None:
        filled = self._filling.pop(Operation.TRAINING_VALIDATION)
        return self.validation_done_evaluations(sd, at, millis, record_of(filled))


class HistoryListener(BaseEvaluationListener):
    """Keeps the `History` of the last `fit` as it goes, so that it is there after an exception too."""

    def __init__(self, train_evaluations: Any = None, validation_evaluations: Any = None) -> None:
        self._wanted = ListenerEvaluations(train_evaluations, validation_evaluations)
        self.fit_planned(None, 0, None)

    def evaluations(self) -> ListenerEvaluations:
        return self._wanted

    def fit_planned(self, sd: Model | None, epochs: int, batches: int | None) -> None:
        self.training_evaluations: list[EvaluationRecord] = []
        self.validation_evaluations: list[EvaluationRecord] = []
        self._curve: LossCurve | None = None
        self._earlier_epochs = 0 if sd is None else sd.training_config.epoch_count
        self._validation_means: list[dict[str, float]] = []
        self._validation_times: list[float] = []
        self._validated_after: list[int] = []
        self._validation_losses, self._began, self._millis = LossAccumulator(), time.perf_counter(), 0.0

    def iteration_done(self, sd: Model, at: At, batch: Batch, loss: Loss) -> None:
        if at.operation is Operation.TRAINING_VALIDATION:
            self._validation_losses.add(loss)

    def epoch_end_evaluations(
        self, sd: Model, at: At, loss_curve: LossCurve, millis: float, evaluations: EvaluationRecord
    ) -> None:
        self._curve, self._millis = loss_curve, 1000 * (time.perf_counter() - self._began)
        self.training_evaluations += [evaluations] if self._wanted.train else []

    def validation_done_evaluations(self, sd: Model, at: At, millis: float, evaluations: EvaluationRecord) -> None:
        self._validation_means.append(self._validation_losses.means())
        self._validation_times.append(millis)
        self._validated_after.append(0 if self._curve is None else len(self._curve.loss_values))
        self._validation_losses, self._millis = LossAccumulator(), self._millis + millis
        self.validation_evaluations += [evaluations] if self._wanted.validation else []

    @property
    def report(self) -> History:
        if self._curve is None:
            raise GraphError("there is no history until an epoch has ended.")
        return History(
            self._curve,
            curve_of(self._validation_means),
            self._millis,
            [*self._validation_times],
            [*self.training_evaluations],
            [*self.validation_evaluations],
            [*self._validated_after],
            self._earlier_epochs,
        )
