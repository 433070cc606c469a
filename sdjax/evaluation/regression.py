"""Errors and correlation of predicted numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from sdjax.evaluation.accumulator import Accumulator, State, checked_names, ratio
from sdjax.evaluation.base import Metric
from sdjax.evaluation.rows import Rows
from sdjax.evaluation.serialization import register
from sdjax.ir.dtypes import HostArray


@register
class RegressionEvaluation(Accumulator):
    """Each metric is for one column, given by number or name, or else the mean over the columns that have data.

    A mask may hide single outputs. NaN in the data gives NaN, and a column of equal labels has no finite RSE or R2.

    Args:
        axis: Where the columns are. By default 1.
    """

    _METHODS: ClassVar[Mapping[Metric, str]] = {
        Metric.MSE: "mean_squared_error",
        Metric.MAE: "mean_absolute_error",
        Metric.RMSE: "root_mean_squared_error",
        Metric.RSE: "relative_squared_error",
        Metric.PC: "pearson_correlation",
        Metric.R2: "r_squared",
    }
    _PER_OUTPUT_MASKS, _CLASS_NUMBERS = True, False

    def __init__(self, column_names: Sequence[str] | None = None, *, axis: int | None = None) -> None:
        self.column_names = checked_names(column_names, "column_names")
        super().__init__(axis, names=self.column_names)

    def mean_squared_error(self, column: Any = None) -> float:
        return self._compute(Metric.MSE, column)

    def mean_absolute_error(self, column: Any = None) -> float:
        return self._compute(Metric.MAE, column)

    def root_mean_squared_error(self, column: Any = None) -> float:
        """For all columns, the mean of the roots."""
        return self._compute(Metric.RMSE, column)

    def relative_squared_error(self, column: Any = None) -> float:
        """The squared error, over that of predicting the labels' mean."""
        return self._compute(Metric.RSE, column)

    def pearson_correlation(self, column: Any = None) -> float:
        return self._compute(Metric.PC, column)

    def r_squared(self, column: Any = None) -> float:
        return self._compute(Metric.R2, column)

    def stats(self) -> str:
        return f"{super().stats()}\n\n{self._by_column(self._compute_all())}"

    def _compute(self, metric: Metric, column: Any) -> float:
        if not self._parts:
            return math.nan
        values = self._compute_all()[metric]
        return float(values[self._state["count"] > 0].mean() if column is None else values[self._position(column)])

    def _compute_all(self) -> dict[str, HostArray]:
        state = self._state
        (absolute, squared), (labels, predictions, both) = state["errors"], state["products"]
        mse, rse = ratio(squared, state["count"]), ratio(squared, labels)
        correlation = np.clip(ratio(both, np.sqrt(labels) * np.sqrt(predictions)), -1, 1)
        values = mse, ratio(absolute, state["count"]), np.sqrt(mse), rse, correlation, 1 - rse
        return dict(zip(self.metrics, values, strict=True))

    def _empty(self, width: int) -> State:
        """Products are of deviations from the means: raw sums would cancel where the mean is large."""
        return {"count": np.zeros(width, np.int64)} | {
            name: np.zeros((n, width)) for name, n in {"errors": 2, "means": 2, "products": 3}.items()
        }

    def _batch_state(self, rows: Rows, width: int) -> State:
        values = np.stack([rows.labels, rows.predictions], axis=1).astype(np.float64, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = abs(values[:, 0] - values[:, 1])
            sums = [(rows.weights * each).sum(axis=0) for each in (errors, errors**2)]
            return _moments(values, rows.weights) | {"errors": np.stack(sums)}

    def _merge_states(self, parts: Sequence[State]) -> State:
        stacked = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
        with np.errstate(over="ignore", invalid="ignore"):
            between = _moments(stacked["means"], stacked["count"])
            products = between["products"] + stacked["products"].sum(axis=0)
            return between | {"products": products, "errors": stacked["errors"].sum(axis=0)}


def _moments(values: HostArray, weights: HostArray) -> State:
    """Of (rows, label and prediction, columns), with weights of (rows, columns)."""
    n = weights.sum(axis=0)
    origin = np.take_along_axis(values, weights.argmax(axis=0)[None, None], axis=0)[0]  # equal values then give 0
    shifted = values - origin
    offset = (shifted * weights[:, None]).sum(axis=0) / np.where(n > 0, n, 1)
    a, b = np.moveaxis(shifted - offset, 1, 0)
    products = np.stack([(weights * x * y).sum(axis=0) for x, y in ((a, a), (b, b), (a, b))])
    return {"count": n, "means": origin + offset, "products": products}
