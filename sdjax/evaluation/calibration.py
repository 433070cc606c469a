"""Whether predicted probabilities mean what they say."""

from typing import Any, NamedTuple

import numpy as np

from sdjax.evaluation.accumulator import Accumulator, State, ratio
from sdjax.evaluation.rows import Rows, as_counts, bin_counts, class_probabilities, classes_of
from sdjax.evaluation.serialization import register
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import count


class ReliabilityDiagram(NamedTuple):
    """For each bin of predicted probability: its mean, how often the class was the true one, and its examples."""

    mean_predicted_value: HostArray
    fraction_positives: HostArray
    counts: HostArray


class Histogram(NamedTuple):
    """As `np.histogram` gives it: a bin holds its lower edge, and the last one also 1."""

    counts: HostArray
    edges: HostArray


@register
class EvaluationCalibration(Accumulator):
    """Reliability diagrams and histograms of a classifier's probabilities. It has no scalar metric.

    One column of predictions is the probability of class 1 of two.

    Args:
        exclude_empty_bins: Leave bins with no example out of a reliability diagram. Otherwise they are NaN.
        axis: Where the classes are. By default 1.
    """

    def __init__(
        self,
        reliability_bins: int = 10,
        histogram_bins: int = 50,
        exclude_empty_bins: bool = True,
        *,
        axis: int | None = None,
    ) -> None:
        self.reliability_bins = count(reliability_bins, "reliability_bins")
        self.histogram_bins = count(histogram_bins, "histogram_bins")
        self.exclude_empty_bins = bool(exclude_empty_bins)
        super().__init__(axis)

    @property
    def label_counts_each_class(self) -> HostArray:
        return as_counts(self._state["reliability"][1].sum(axis=1))

    @property
    def prediction_counts_each_class(self) -> HostArray:
        return self._state["predicted"].copy()

    def get_reliability_diagram(self, label: int) -> ReliabilityDiagram:
        counts, positives, sums = self._state["reliability"][:, self._position(label)]
        shown = (counts > 0) | (not self.exclude_empty_bins)
        return ReliabilityDiagram(ratio(sums, counts)[shown], ratio(positives, counts)[shown], as_counts(counts[shown]))

    def get_residual_plot(self, label: int | None = None) -> Histogram:
        """Of abs(label - probability): over all classes, or for one class on the examples that belong to it."""
        return self._histogram("residuals", label)

    def get_probability_histogram(self, label: int | None = None) -> Histogram:
        """Of the probabilities: over all classes, or for one class on the examples that belong to it."""
        return self._histogram("probabilities", label)

    def stats(self) -> str:
        counts, positives, sums = self._state["reliability"]
        gap = ratio(abs(sums - positives).sum(axis=1), counts.sum(axis=1))
        columns = {"labels": self.label_counts_each_class, "predictions": self.prediction_counts_each_class}
        return self._by_column(columns | {"mean gap to the diagonal": gap})

    def _histogram(self, name: str, label: Any) -> Histogram:
        everywhere, own = self._state[name]
        counts = everywhere.sum(axis=0) if label is None else own[self._position(label)].copy()
        return Histogram(counts, np.arange(self.histogram_bins + 1) / self.histogram_bins)

    def _width_of(self, rows: Rows) -> int:
        return max(rows.predictions.shape[1], 2)

    def _empty(self, width: int) -> State:
        histograms = np.zeros((2, width, self.histogram_bins), np.int64)
        state = {"reliability": np.zeros((3, width, self.reliability_bins)), "predicted": np.zeros(width, np.int64)}
        return state | {"residuals": histograms, "probabilities": histograms}

    def _batch_state(self, rows: Rows, width: int) -> State:
        p, weights = class_probabilities(rows), rows.weights[:, :1]
        true = classes_of(rows, width)[:, None] == np.arange(width)

        def binned(values: HostArray, bins: int, *counted: Any) -> HostArray:
            return np.stack([bin_counts(values, np.arange(bins) / bins, each * weights) for each in counted])

        return {
            "reliability": binned(p, self.reliability_bins, True, true, p),
            "predicted": as_counts(np.bincount(p.argmax(axis=1), weights[:, 0], width)),
            "residuals": as_counts(binned(abs(true - p), self.histogram_bins, True, true)),
            "probabilities": as_counts(binned(p, self.histogram_bins, True, true)),
        }
