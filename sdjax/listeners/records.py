"""What training reports: the losses of a step, of each epoch, and of a whole call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdjax.evaluation import EvaluationRecord
from sdjax.evaluation.plots import plot_epochs
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, OutOfRangeError, UnknownNameError, listing
from sdjax.ir.markup import html_table

_UNREAD = 1024  # losses that may wait on the device before the older half is added up


def _position(names: Sequence[str], loss: Any) -> int:
    name = getattr(loss, "name", loss)
    if name not in names:
        raise UnknownNameError(f"{name!r} is none of the losses, which are {listing(names)}.")
    return names.index(name)


class Loss:
    """The losses of one batch, each summed over its elements, and then the score of each kind of regulariser.

    Reading one waits for the device.
    """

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

    def add(self, other: Loss) -> Loss:
        return Loss(self.loss_names, np.add(self.losses, self._alike(other)))

    def sub(self, other: Loss) -> Loss:
        return Loss(self.loss_names, np.subtract(self.losses, self._alike(other)))

    def div(self, divisor: float) -> Loss:
        return Loss(self.loss_names, np.divide(self.losses, divisor))

    __add__, __sub__, __truediv__ = add, sub, div

    @staticmethod
    def sum(losses: Iterable[Loss]) -> Loss:
        first, *rest = list(losses) or [Loss((), [])]
        return Loss(first.loss_names, np.sum([first.losses, *map(first._alike, rest)], axis=0))

    @staticmethod
    def average(losses: Iterable[Loss]) -> Loss:
        return Loss.sum(items := list(losses)).div(len(items) or 1)

    def _alike(self, other: Loss) -> list[float]:
        if not isinstance(other, Loss) or other.loss_names != self.loss_names:
            raise ArgumentError(f"{other!r} does not have the losses {listing(self.loss_names)}.")
        return other.losses

    def __repr__(self) -> str:
        return f"Loss({dict(zip(self.loss_names, self.losses, strict=True))})"


class Tally:
    """The sums of many batches' losses, which it reads late, so as not to wait for the device."""

    def __init__(self, sums: Mapping[str, float] | None = None, batches: int = 0) -> None:
        self.batches, self._sums = batches, dict(sums or {})
        self._unread: list[tuple[tuple[str, ...], Any]] = []

    def add(self, names: tuple[str, ...], values: Any) -> None:
        self._unread.append((names, values))
        self.batches += 1
        if len(self._unread) == _UNREAD:
            self._read(_UNREAD // 2)

    def sums(self) -> dict[str, float]:
        self._read(len(self._unread))
        return dict(self._sums)

    def means(self) -> dict[str, float]:
        return {name: total / self.batches for name, total in self.sums().items()}

    def _read(self, number: int) -> None:
        for names, group in itertools.groupby(self._unread[:number], key=lambda item: item[0]):
            totals = np.array([np.asarray(values) for _, values in group], np.float64).sum(axis=0)
            self._sums |= {name: self._sums.get(name, 0.0) + x for name, x in zip(names, totals.tolist(), strict=True)}
        del self._unread[:number]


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


def curve_of(means: Sequence[Mapping[str, float]], names: Sequence[str] = ()) -> LossCurve:
    """The curve of each epoch's means. A regulariser that came or went scores 0 in the other epochs."""
    names = tuple(dict.fromkeys(itertools.chain(names, *means)))
    rows = [[each.get(name, 0.0) for name in names] for each in means]
    return LossCurve(names, np.array(rows, np.float64).reshape(len(means), len(names)))


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """What one call of `fit` did.

    Attributes:
        training_evaluations, validation_evaluations: A record for each pass, if the config asks for evaluations.
        validated_after: For each validation pass, how many epochs of this call came before it.
    """

    loss_curve: LossCurve
    validation_loss_curve: LossCurve
    training_time_millis: float
    validation_times_millis: list[float] = field(default_factory=list)
    training_evaluations: list[EvaluationRecord] = field(default_factory=list)
    validation_evaluations: list[EvaluationRecord] = field(default_factory=list)
    validated_after: list[int] = field(default_factory=list)

    def training_eval(self, metric: Any, variable: Any = None, which: int | type | None = None) -> list[float]:
        """A metric in each epoch. `variable`, and an evaluation's index or class, narrow the choice."""
        return [record.get_value(metric, variable, which) for record in _asked(self.training_evaluations, "train")]

    def validation_eval(self, metric: Any, variable: Any = None, which: int | type | None = None) -> list[float]:
        """A metric in each validation pass."""
        return [
            record.get_value(metric, variable, which) for record in _asked(self.validation_evaluations, "validation")
        ]

    @property
    def final_training_evaluations(self) -> EvaluationRecord:
        return _asked(self.training_evaluations, "train")[-1]

    @property
    def final_validation_evaluations(self) -> EvaluationRecord:
        return _asked(self.validation_evaluations, "validation")[-1]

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

    def to_table(self) -> dict[str, list[float]]:
        """Columns by name, with a row for each epoch, as `pandas.DataFrame` takes them. NaN fills the gaps.

        They are "epoch", from 1; "loss"; "loss/name" if there are several; each metric, as "variable/metric" if that
        tells them apart; and the same again after "validation_".
        """
        epochs = range(1, self.training_epochs + 1)
        columns: dict[str, list[float]] = {"epoch": list(epochs)}
        for prefix, (when, series) in self._series().items():
            for name, values in series.items():
                found = dict(zip(when, values, strict=False))
                columns[prefix + name] = [found.get(epoch, math.nan) for epoch in epochs]
        return columns

    def plot(self, metric: Any = "loss", *, ax: Any = None) -> Any:
        """Draw a column of `to_table` for training and validation on matplotlib's axes, and return those."""
        phases, name = self._series().values(), str(metric)
        lines = {
            label: (when[: len(values)], values)
            for label, (when, series) in zip(("training", "validation"), phases, strict=True)
            for key, values in series.items()
            if key.lower() == name.lower()
        }
        if not lines:
            known = listing(dict.fromkeys(key for _, series in phases for key in series), most=20)
            raise UnknownNameError(f"the history has no {name!r}. It has {known}.")
        return plot_epochs(lines, name, ax)

    def _series(self) -> dict[str, tuple[Sequence[int], dict[str, list[float]]]]:
        """For training and for validation: the epochs, and the values of each column in them."""
        passes = self.validated_after or range(1, self.validation_epochs + 1)
        return {
            "": (range(1, self.training_epochs + 1), _columns(self.loss_curve, self.training_evaluations)),
            "validation_": (passes, _columns(self.validation_loss_curve, self.validation_evaluations)),
        }

    def _repr_html_(self) -> str:
        columns = self.to_table()
        rows = [
            ["" if math.isnan(x) and name.startswith("validation_") else f"{x:.6g}" for x in values]
            for name, values in columns.items()
        ]
        return f'<div style="overflow:auto">{html_table(list(columns), list(zip(*rows, strict=True)))}</div>'

    def __repr__(self) -> str:
        last = {"loss": self.losses, "validation loss": self.validation_losses}
        figures = "".join(f", last {name} {values[-1]:.6g}" for name, values in last.items() if values)
        return f"<History: {self.training_epochs} epochs{figures}>"


def _columns(curve: LossCurve, records: Sequence[EvaluationRecord]) -> dict[str, list[float]]:
    if not len(curve.loss_values):
        return {}
    columns = {"loss": curve.total_losses}
    if len(curve.loss_names) > 1:
        columns |= {f"loss/{name}": x for name, x in zip(curve.loss_names, curve.loss_values.T.tolist(), strict=True)}
    found = [
        (variable, index, metric)
        for variable, evaluations in (records[0].items() if records else ())
        for index, evaluation in enumerate(evaluations)
        for metric in evaluation.metrics
    ]
    for variable, index, metric in found:
        rivals = [other for other, _, name in found if name == metric]
        name = metric if len(rivals) == 1 and metric not in columns else f"{variable}/{metric}"
        name += f"/{index}" if rivals.count(variable) > 1 else ""
        columns[name] = [record[variable][index].get_value(metric) for record in records]
    return columns


def _asked(records: list[EvaluationRecord], kind: str) -> list[EvaluationRecord]:
    if not records:
        raise UnknownNameError(f"nothing was evaluated: that needs TrainingConfig({kind}_evaluations=...), and a pass.")
    return records
