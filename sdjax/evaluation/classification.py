"""Classification metrics: one class for each example, or several independent outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import auto
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdjax.evaluation.accumulator import Accumulator, State, checked_names, finite_numbers, mean_of_defined, ratio
from sdjax.evaluation.base import Metric, table
from sdjax.evaluation.plots import plot_confusion
from sdjax.evaluation.rows import (
    Rows,
    as_counts,
    class_probabilities,
    classes_of,
    probabilities_of,
    scores_of,
    truths_of,
    whole_classes,
)
from sdjax.evaluation.serialization import register
from sdjax.ir.dtypes import HostArray
from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError, ShapeError, count

_MOST_CLASSES_SHOWN = 20  # in a printed confusion matrix


class EvaluationAveraging(Choice):
    """MACRO is the mean of each class's metric, and MICRO the metric of the summed counts."""

    MACRO = auto()
    MICRO = auto()


class _Counts(NamedTuple):
    """For each class or output. Its metrics are NaN where they are 0 / 0."""

    tp: HostArray
    fp: HostArray
    fn: HostArray
    tn: HostArray

    def accuracy(self) -> HostArray:
        return ratio(self.tp + self.tn, sum(self))

    def precision(self) -> HostArray:
        return ratio(self.tp, self.tp + self.fp)

    def recall(self) -> HostArray:
        return ratio(self.tp, self.tp + self.fn)

    def false_positive_rate(self) -> HostArray:
        return ratio(self.fp, self.fp + self.tn)

    def false_negative_rate(self) -> HostArray:
        return ratio(self.fn, self.fn + self.tp)

    def f_beta(self, beta: float = 1.0) -> HostArray:
        found = (1 + beta**2) * self.tp
        return np.where(np.isnan(self.g_measure()), np.nan, ratio(found, found + beta**2 * self.fn + self.fp))

    def g_measure(self) -> HostArray:
        return np.sqrt(self.precision() * self.recall())

    def matthews_correlation(self) -> HostArray:
        tp, fp, fn, tn = (np.asarray(part, np.float64) for part in self)  # the product would overflow int64
        return ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)))


class _ConfusionMetrics(Accumulator):
    """Each metric is for one class or output, given by number or name, or else an average. 0 / 0 is 0 for one."""

    _METHODS: ClassVar[Mapping[Metric, str]] = {
        Metric.ACCURACY: "accuracy",
        Metric.PRECISION: "precision",
        Metric.RECALL: "recall",
        Metric.F1: "f1",
        Metric.GMEASURE: "g_measure",
        Metric.MCC: "matthews_correlation",
    }

    def precision(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.precision, label, averaging)

    def recall(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.recall, label, averaging)

    def f1(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.f_beta, label, averaging)

    def f_beta(self, beta: float, label: Any = None, *, averaging: Any = None) -> float:
        beta = finite_numbers(beta, "beta", "a number above 0", lambda x: x.ndim == 0 and x > 0)
        return self._compute(lambda counts: counts.f_beta(beta), label, averaging)

    def g_measure(self, label: Any = None, *, averaging: Any = None) -> float:
        """sqrt(precision * recall). It is a macro mean for two classes too."""
        return self._compute(_Counts.g_measure, label, averaging, positive_class=False)

    def matthews_correlation(self, label: Any = None, *, averaging: Any = None) -> float:
        """Of one class against the rest, or the mean of those."""
        return self._compute(_Counts.matthews_correlation, label, averaging)

    def false_positive_rate(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.false_positive_rate, label, averaging)

    def false_negative_rate(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.false_negative_rate, label, averaging)

    def false_alarm_rate(self, label: Any = None, *, averaging: Any = None) -> float:
        """The mean of the false positive and the false negative rate."""
        return (
            sum(rate(label, averaging=averaging) for rate in (self.false_positive_rate, self.false_negative_rate)) / 2
        )

    @property
    def true_positives(self) -> HostArray:
        return self._counts().tp

    @property
    def false_positives(self) -> HostArray:
        return self._counts().fp

    @property
    def false_negatives(self) -> HostArray:
        return self._counts().fn

    @property
    def true_negatives(self) -> HostArray:
        return self._counts().tn

    def stats(self) -> str:
        c = self._counts()
        metrics = {"precision": c.precision(), "recall": c.recall(), "f1": c.f_beta()}
        return f"{super().stats()}\n\n{self._by_column(metrics | {'TP': c.tp, 'FP': c.fp, 'FN': c.fn, 'TN': c.tn})}"

    def _compute(
        self, metric: Callable[[_Counts], HostArray], label: Any, averaging: Any, positive_class: bool = True
    ) -> float:
        if averaging is None and isinstance(label, EvaluationAveraging):
            label, averaging = None, label
        if label is not None and averaging is not None:
            raise ArgumentError("ask for one class or for an average, not both.")
        micro = averaging is not None and EvaluationAveraging(averaging) is EvaluationAveraging.MICRO
        if not self._parts:
            return math.nan
        counts = self._counts()
        if label is None and averaging is None and positive_class:
            label = self._positive_class()
        if label is not None:
            return float(np.nan_to_num(metric(counts)[self._position(label)]))
        if micro:
            return float(np.nan_to_num(metric(_Counts(*(part.sum() for part in counts)))))
        return self._macro(metric(counts), counts)

    def _positive_class(self) -> int | None:
        return None

    def _counts(self) -> _Counts:
        raise NotImplementedError

    def _macro(self, values: HostArray, counts: _Counts) -> float:
        raise NotImplementedError


@register
class Evaluation(_ConfusionMetrics):
    """Classification with one class for each example.

    Labels are class numbers or one-hot. Predictions are a score for each class, one column with the probability of
    class 1, or, given `num_classes`, one column of integer class numbers. With two classes, precision, recall and F1
    are those of `binary_positive_class`. Otherwise they are macro means, without the classes for which they are 0 / 0.

    Args:
        labels: The names of the classes.
        top_n: For `top_n_accuracy`. Ties go to the lower class, as they do for the prediction.
        cost_array: A factor for each class, by which its probability is multiplied before the largest is taken.
        binary_decision_threshold: Above which class 1 is predicted. With it, a single column may hold logits.
        axis: Where the classes are. By default 1, as in (batch, classes, time).
    """

    def __init__(
        self,
        num_classes: int | None = None,
        *,
        labels: Sequence[str] | None = None,
        top_n: int = 1,
        cost_array: Sequence[float] | None = None,
        binary_decision_threshold: float | None = None,
        binary_positive_class: int | None = 1,
        axis: int | None = None,
    ) -> None:
        self.labels, self.top_n = checked_names(labels, "labels"), count(top_n, "top_n")
        self.cost_array: Any = cost_array
        self.binary_decision_threshold: Any = binary_decision_threshold
        if binary_positive_class not in (None, 0, 1):
            raise ArgumentError(f"binary_positive_class must be 0, 1 or None, not {binary_positive_class!r}.")
        self.binary_positive_class = None if binary_positive_class is None else int(binary_positive_class)
        if cost_array is not None and binary_decision_threshold is not None:
            raise ArgumentError("give cost_array or binary_decision_threshold, not both.")
        if cost_array is not None:
            wanted = "a number for each class, and none negative"
            self.cost_array = finite_numbers(cost_array, "cost_array", wanted, lambda x: x.ndim and x.min() >= 0)
        if binary_decision_threshold is not None:
            name = "binary_decision_threshold"
            self.binary_decision_threshold = finite_numbers(
                binary_decision_threshold, name, "a number", lambda x: not x.ndim
            )
        super().__init__(axis, None if num_classes is None else max(count(num_classes, "num_classes"), 2), self.labels)

    @property
    def num_classes(self) -> int | None:
        """None until it is given or seen."""
        return self._width or None

    @property
    def num_examples(self) -> float:
        """An integer, or with weights their sum."""
        return as_counts(self._pairs()[2].sum()).item()

    @property
    def confusion_matrix(self) -> HostArray:
        """Counts by true class (rows) and predicted class (columns)."""
        actual, predicted, n = self._pairs()
        matrix = np.zeros((self._width, self._width), n.dtype)
        matrix[actual, predicted] = n
        return matrix

    @property
    def metrics(self) -> tuple[str, ...]:
        return super().metrics + ((Metric.TOP_N_ACCURACY.value,) if self.top_n > 1 else ())

    def get_value(self, metric: Any) -> float:
        return self.top_n_accuracy() if self._metric(metric) == Metric.TOP_N_ACCURACY else super().get_value(metric)

    def accuracy(self) -> float:
        return float(ratio(self.true_positives.sum(), self.num_examples))

    def top_n_accuracy(self) -> float:
        """How often the true class is among the `top_n` highest scores."""
        return float(ratio(self._state["in_top_n"], self.num_examples)) if self.top_n > 1 else self.accuracy()

    def plot(self, *, normalize: bool = False, ax: Any = None) -> Any:
        """Draw the confusion matrix on matplotlib's axes, by default new ones, and return them.

        Args:
            normalize: Show shares of each true class, and not counts.
        """
        if not self._width:
            raise ArgumentError("there is nothing to plot: this evaluation has seen no examples.")
        matrix = self.confusion_matrix
        shown = np.nan_to_num(ratio(matrix, matrix.sum(axis=1, keepdims=True))) if normalize else matrix
        return plot_confusion(shown, [str(name) for name in self.labels or range(self._width)], ax)

    def stats(self) -> str:
        text = f"{self.num_examples} examples of {self._width} classes\n{super().stats()}"
        if not 0 < self._width <= _MOST_CLASSES_SHOWN:
            return text
        names = self.labels or range(self._width)
        rows = [[name, *row] for name, row in zip(names, self.confusion_matrix.tolist(), strict=True)]
        return text + "\n\n" + table([["true \\ predicted", *names], *rows])

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"num_classes": self._given_width}

    def _positive_class(self) -> int | None:
        return self.binary_positive_class if self._width == 2 else None

    def _macro(self, values: HostArray, counts: _Counts) -> float:
        return mean_of_defined(values, 0.0)

    def _pairs(self) -> tuple[HostArray, HostArray, HostArray]:
        actual, predicted, n = self._state["pairs"].T
        return actual.astype(np.int64), predicted.astype(np.int64), n

    def _counts(self) -> _Counts:
        actual, predicted, n = self._pairs()
        groups = (actual, n * (actual == predicted)), (predicted, n), (actual, n)
        tp, positives, true = (np.bincount(c, weights, self._width).astype(n.dtype) for c, weights in groups)
        tn = n.sum() - positives - true + tp
        tn[tn < n.sum() * 1e-14] = 0  # sums of weights are rounded, and a rate of 0 / 0 must stay undefined
        return _Counts(tp, positives - tp, true - tp, tn)

    def _width_of(self, rows: Rows) -> int:
        columns = rows.predictions.shape[1]
        return columns if columns > 1 else self._width if rows.predictions.dtype.kind == "i" and self._width else 2

    def _empty(self, width: int) -> State:
        """Rows of (true class, predicted class, count): a vocabulary's full matrix would not fit in memory."""
        return {"pairs": np.zeros((0, 3), np.int64), "in_top_n": np.zeros((), np.int64)}

    def _restore(self, stored: Mapping[str, Any]) -> None:
        super()._restore(stored)
        whole_classes(self._state["pairs"][:, :2], self._width, "class")

    def _batch_state(self, rows: Rows, width: int) -> State:
        predicted, actual = self._predicted(rows, width), classes_of(rows, width)
        hits = weights = rows.weights[:, 0]
        if 1 < self.top_n < width:
            scores, own = rows.predictions, np.take_along_axis(rows.predictions, actual[:, None], axis=1)
            ahead = (scores > own) | ((scores == own) & (np.arange(width) < actual[:, None]))
            hits = weights[ahead.sum(axis=1) < self.top_n]
        pairs = np.stack([actual, predicted, weights], axis=1)
        return {"pairs": _summed(pairs, width), "in_top_n": as_counts(hits.sum())}

    def _predicted(self, rows: Rows, width: int) -> HostArray:
        threshold, columns = self.binary_decision_threshold, rows.predictions.shape[1]
        if threshold is not None and width != 2:
            raise ShapeError(f"binary_decision_threshold is for two classes, not {width}.")
        if columns == 1 and width > 2:
            if self.top_n > 1 or self.cost_array is not None:
                raise ArgumentError("top_n and cost_array need a score for each class, not a predicted class.")
            return whole_classes(rows.predictions[:, 0], width, "prediction")
        hint = ", or pass binary_decision_threshold=0. Predicted classes must be integers, and need num_classes="
        if self.cost_array is not None:
            if len(self.cost_array) != width:
                raise ShapeError(f"cost_array has {len(self.cost_array)} entries for {width} classes.")
            return (class_probabilities(rows) * np.array(self.cost_array)).argmax(axis=1)
        if columns == 1:
            above = probabilities_of(rows, hint) > 0.5 if threshold is None else scores_of(rows) > threshold
            return above[:, 0].astype(np.int64)
        if threshold is not None:
            return (probabilities_of(rows)[:, 1] > threshold).astype(np.int64)
        return scores_of(rows).argmax(axis=1)

    def _merge_states(self, parts: Sequence[State]) -> State:
        pairs = _summed(np.concatenate([part["pairs"] for part in parts]), self._width)
        return {"pairs": pairs, "in_top_n": np.asarray(sum(part["in_top_n"] for part in parts))}


def _summed(pairs: HostArray, classes: int) -> HostArray:
    keys, groups = np.unique(pairs[:, 0] * classes + pairs[:, 1], return_inverse=True)
    return as_counts(np.stack([*np.divmod(keys, classes), np.bincount(groups, pairs[:, 2])], axis=1))


@register
class EvaluationBinary(_ConfusionMetrics):
    """Independent yes-or-no outputs, with labels of 0 and 1. A mask may hide single outputs.

    The default metric is the mean over the outputs that have data, in which 0 / 0 counts as 0.

    Args:
        decision_threshold: Above which an output is positive: one number, or one for each output. By default it is
            0.5, and predictions must be probabilities.
        labels: The names of the outputs.
        axis: Where the outputs are. By default 1.
    """

    _METHODS: ClassVar[Mapping[Metric, str]] = {**_ConfusionMetrics._METHODS, Metric.FAR: "false_alarm_rate"}
    _PER_OUTPUT_MASKS = True

    def __init__(self, *, decision_threshold: Any = None, labels: Sequence[str] | None = None, axis: int | None = None):
        self.labels, self.decision_threshold = checked_names(labels, "labels"), decision_threshold
        if decision_threshold is not None:
            wanted = "a number, or one for each output"
            self.decision_threshold = finite_numbers(decision_threshold, "decision_threshold", wanted, np.size)
        super().__init__(axis, len(self.decision_threshold) if np.ndim(decision_threshold) else None, self.labels)

    def accuracy(self, label: Any = None, *, averaging: Any = None) -> float:
        return self._compute(_Counts.accuracy, label, averaging)

    def _macro(self, values: HostArray, counts: _Counts) -> float:
        return float(np.nan_to_num(values[np.sum(counts, axis=0) > 0]).mean())

    def _counts(self) -> _Counts:
        return _Counts(*self._state["counts"].copy())

    def _empty(self, width: int) -> State:
        return {"counts": np.zeros((4, width), np.int64)}

    def _batch_state(self, rows: Rows, width: int) -> State:
        true = truths_of(rows)
        if self.decision_threshold is None:
            predicted = probabilities_of(rows, ", or pass decision_threshold=0") > 0.5
        else:
            scores = scores_of(rows)
            predicted = scores > np.asarray(self.decision_threshold, scores.dtype)
        cases = (true & predicted, ~true & predicted, true & ~predicted, ~true & ~predicted)
        return {"counts": np.stack([(case * rows.weights).sum(axis=0) for case in cases])}
