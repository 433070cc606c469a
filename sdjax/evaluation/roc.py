"""Ranking quality: ROC and precision-recall curves, and the areas under them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdjax.evaluation.accumulator import Accumulator, State, checked_names, mean_of_defined, ratio
from sdjax.evaluation.base import Metric
from sdjax.evaluation.plots import plot_roc
from sdjax.evaluation.rows import Rows, as_counts, bin_counts, classes_of, probabilities_of, scores_of, truths_of
from sdjax.evaluation.serialization import register
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ShapeError, count

_MASKED = -1


class RocCurve(NamedTuple):
    """The rates when scores of at least each threshold count as positive. Thresholds fall, from infinity."""

    thresholds: HostArray
    fpr: HostArray
    tpr: HostArray


class PrecisionRecallCurve(NamedTuple):
    """At the same thresholds as the ROC curve. Precision is 1 where nothing is predicted."""

    thresholds: HostArray
    precision: HostArray
    recall: HostArray


class _Ranking(Accumulator):
    _METHODS: ClassVar[Mapping[Metric, str]] = {Metric.AUROC: "calculate_auc", Metric.AUPRC: "calculate_aucpr"}

    def __init__(self, threshold_steps: int, axis: int | None, names: Sequence[str] | None = None) -> None:
        self.threshold_steps = count(threshold_steps, "threshold_steps", least=0)
        super().__init__(axis, names=names)

    def _scores(self, rows: Rows) -> HostArray:
        return probabilities_of(rows, ", or leave threshold_steps out") if self.threshold_steps else scores_of(rows)

    def _edges(self) -> HostArray:
        return np.arange(self.threshold_steps + 1) / self.threshold_steps

    def _empty(self, width: int) -> State:
        if self.threshold_steps:
            return {"counts": np.zeros((2, width, self.threshold_steps + 1), np.int64)}
        return {"scores": np.zeros((0, width)), "labels": np.zeros((0, width), np.int8)}

    def _ranking_state(self, true: HostArray, scores: HostArray, weights: HostArray) -> State:
        """An exact state has "weights" only if some were given."""
        if self.threshold_steps:
            counts = [bin_counts(scores, self._edges(), side * weights) for side in (~true, true)]
            return {"counts": as_counts(np.stack(counts))}
        state = {"scores": scores.copy(), "labels": np.where(weights, true, _MASKED).astype(np.int8)}
        return state if weights.dtype == np.bool_ else state | {"weights": weights.copy()}

    def _merge_states(self, parts: Sequence[State]) -> State:
        if self.threshold_steps:
            return super()._merge_states(parts)
        if any("weights" in part for part in parts):
            parts = [{"weights": np.ones(part["scores"].shape)} | part for part in parts]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _restore(self, stored: Mapping[str, Any]) -> None:
        super()._restore(stored)
        if "weights" in stored and not self.threshold_steps:
            self._state["weights"] = np.array(stored["weights"], np.float64).reshape(self._state["scores"].shape)
        if len({len(array) for array in self._state.values()}) > 1:
            raise ShapeError("there are not as many scores as labels.")

    def _points(self, column: int) -> tuple[HostArray, HostArray, HostArray]:
        """Falling thresholds, and the false and true positives at each."""
        state = self._state if self._parts else self._empty(column + 1)
        if self.threshold_steps:
            thresholds, (negatives, positives) = self._edges(), state["counts"][:, column]
        else:
            seen = state["labels"][:, column] != _MASKED
            thresholds, groups = np.unique(state["scores"][seen, column], return_inverse=True)
            true = state["labels"][seen, column] == 1
            weights = state["weights"][seen, column] if "weights" in state else 1
            negatives, positives = (np.bincount(groups, side * weights, len(thresholds)) for side in (~true, true))
        return np.r_[np.inf, thresholds[::-1]], np.r_[0, negatives[::-1].cumsum()], np.r_[0, positives[::-1].cumsum()]

    def _roc_curve(self, column: int) -> RocCurve:
        thresholds, fp, tp = self._points(column)
        return RocCurve(thresholds, ratio(fp, fp[-1]), ratio(tp, tp[-1]))

    def _precision_recall_curve(self, column: int) -> PrecisionRecallCurve:
        thresholds, fp, tp = self._points(column)
        return PrecisionRecallCurve(thresholds, np.nan_to_num(ratio(tp, tp + fp), nan=1.0), ratio(tp, tp[-1]))

    def _auc(self, column: int) -> float:
        curve = self._roc_curve(column)
        return _area(curve.fpr, curve.tpr)

    def _aucpr(self, column: int) -> float:
        curve = self._precision_recall_curve(column)
        return _area(curve.recall, curve.precision)


def _area(x: HostArray, y: HostArray) -> float:
    return float(np.trapezoid(y, x)) if len(x) > 1 else math.nan


@register
class ROC(_Ranking):
    """Two classes. Predictions are one column of scores for class 1, or two columns of probabilities.

    Areas are sums of trapezoids. Without a positive example both are NaN, and without a negative one AUROC is.

    Args:
        threshold_steps: 0 keeps every score and is exact. Otherwise probabilities are counted in that many bins.
        axis: Where the columns are. By default 1.
    """

    def __init__(self, threshold_steps: int = 0, *, axis: int | None = None) -> None:
        super().__init__(threshold_steps, axis)

    def calculate_auc(self) -> float:
        return self._auc(0)

    def calculate_aucpr(self) -> float:
        return self._aucpr(0)

    @property
    def roc_curve(self) -> RocCurve:
        return self._roc_curve(0)

    @property
    def precision_recall_curve(self) -> PrecisionRecallCurve:
        return self._precision_recall_curve(0)

    def plot(self, *, ax: Any = None) -> Any:
        """Draw the ROC curve on matplotlib's axes, by default new ones, and return them."""
        return plot_roc({f"AUC {self.calculate_auc():.3f}": self.roc_curve[1:]}, ax)

    def _width_of(self, rows: Rows) -> int:
        if (columns := rows.predictions.shape[1]) > 2:
            raise ShapeError(f"ROC takes one or two columns, not {columns}. Use ROCMultiClass or ROCBinary.")
        return 1

    def _batch_state(self, rows: Rows, width: int) -> State:
        # One logit of two does not rank the examples as their probabilities do.
        scores = self._scores(rows) if rows.predictions.shape[1] == 1 else probabilities_of(rows)[:, 1:]
        return self._ranking_state(classes_of(rows, 2)[:, None] == 1, scores, rows.weights[:, :1])


class _MultiColumnRanking(_Ranking):
    def __init__(
        self, threshold_steps: int = 0, *, labels: Sequence[str] | None = None, axis: int | None = None
    ) -> None:
        self.labels = checked_names(labels, "labels")
        super().__init__(threshold_steps, axis, self.labels)

    def calculate_auc(self, label: Any = None) -> float:
        """For one column, by number or name, or else the mean over those for which it is defined."""
        return mean_of_defined(self._each(self._auc)) if label is None else self._auc(self._position(label))

    def calculate_aucpr(self, label: Any = None) -> float:
        return mean_of_defined(self._each(self._aucpr)) if label is None else self._aucpr(self._position(label))

    def get_roc_curve(self, label: Any) -> RocCurve:
        return self._roc_curve(self._position(label))

    def get_precision_recall_curve(self, label: Any) -> PrecisionRecallCurve:
        return self._precision_recall_curve(self._position(label))

    def plot(self, *labels: Any, ax: Any = None) -> Any:
        """Draw the ROC curves of some columns, by default all, on matplotlib's axes, and return those."""
        columns, names = list(map(self._position, labels)) or range(self._width), self.labels or range(self._width)
        return plot_roc({f"{names[c]} (AUC {self._auc(c):.3f})": self._roc_curve(c)[1:] for c in columns}, ax)

    def stats(self) -> str:
        areas = {"auroc": self._each(self._auc), "auprc": self._each(self._aucpr)}
        return f"{super().stats()}\n\n{self._by_column(areas)}"

    def _each(self, area: Callable[[int], float]) -> HostArray:
        return np.array([area(column) for column in range(self._width)])


@register
class ROCBinary(_MultiColumnRanking):
    """A `ROC` for each of several independent outputs, which `labels` names. A mask may hide single outputs."""

    _PER_OUTPUT_MASKS = True

    def _batch_state(self, rows: Rows, width: int) -> State:
        return self._ranking_state(truths_of(rows), self._scores(rows), rows.weights)


@register
class ROCMultiClass(_MultiColumnRanking):
    """A `ROC` for each class against the rest, on the scores as they are given. `labels` names the classes."""

    def _batch_state(self, rows: Rows, width: int) -> State:
        if width == 1:
            raise ShapeError("ROCMultiClass needs a column for each class. For a single column, use ROC.")
        true = classes_of(rows, width)[:, None] == np.arange(width)
        return self._ranking_state(true, self._scores(rows), rows.weights)
